// All text from the run is inserted with textContent, so it is never parsed as markup.
const PAGE_SIZE = 6;

function cloneTemplate(id, texts) {
  const node = document.querySelector(`template#${id}`).content.firstElementChild.cloneNode(true);
  for (const [selector, text] of Object.entries(texts)) {
    node.querySelector(selector).textContent = text;
  }
  return node;
}

function initBrowser(section) {
  const { conditions, pair, instances, texts } = JSON.parse(section.querySelector("script").text);
  const form = section.querySelector("form");
  const moreButton = section.querySelector("button");
  let limit = PAGE_SIZE;

  const getSelectedIndices = () => [form.left.selectedIndex, form.right.selectedIndex];

  function compareScores({ answers }) {
    const [left, right] = getSelectedIndices().map((side) => answers[side]);
    return left && right ? Math.sign(right.score - left.score) : 0;
  }

  function matchesFilters(instance) {
    if (!compareScores(instance) || compareScores(instance) === -form.winner.value) return false;
    if (form.category.value && form.category.value !== instance.category) return false;
    const answers = getSelectedIndices().map((side) => texts[instance.answers[side].text]);
    const all = [instance.task, texts[instance.input], ...instance.references, ...answers];
    return all.join("\n").toLowerCase().includes(form.search.value.toLowerCase());
  }

  function renderAnswer(instance, side, isAhead) {
    const { text, score, prompt } = instance.answers[side];
    const box = cloneTemplate("answer", {
      b: conditions[side],
      ".score": score.toFixed(0),
      ".text": texts[text],
    });
    box.classList.toggle("ahead", isAhead);
    box.querySelector("details").hidden = !prompt.length;
    box.querySelectorAll("pre span").forEach((span, part) => {
      span.textContent = texts[prompt[part]] ?? "";
    });
    return box;
  }

  function renderCard(instance) {
    const node = cloneTemplate("card", {
      summary: `${instance.task} · ${instance.category}`,
      ".definition": texts[instance.definition],
      ".input": texts[instance.input],
      ".references": instance.references.join("\n"),
    });
    const [left, right] = getSelectedIndices();
    node.querySelector(".answers").append(
      renderAnswer(instance, left, compareScores(instance) < 0),
      renderAnswer(instance, right, compareScores(instance) > 0),
    );
    return node;
  }

  function renderPage(offset) {
    const matches = instances.filter(matchesFilters);
    const cards = section.querySelector(".cards");
    if (!offset) cards.replaceChildren();
    limit = offset + PAGE_SIZE;
    cards.append(...matches.slice(offset, limit).map(renderCard));
    const wins = matches.filter((instance) => compareScores(instance) > 0).length;
    section.querySelector(".counts").textContent = matches.length
      ? `${form.left.value} is ahead on ${matches.length - wins}, ${form.right.value} on ${wins}.`
      : "No instance matches.";
    moreButton.hidden = matches.length <= limit;
  }

  [form.left, form.right].forEach((select, side) => {
    select.append(...conditions.map((name) => new Option(name)));
    select.value = pair[side];
  });
  const categories = [...new Set(instances.map((instance) => instance.category))].sort();
  form.category.append(...categories.map((name) => new Option(name, name)));
  form.addEventListener("input", () => renderPage(0));
  form.addEventListener("submit", (event) => event.preventDefault());
  moreButton.addEventListener("click", () => renderPage(limit));
  renderPage(0);
}

document.querySelectorAll(".browser").forEach(initBrowser);
