"""The report, in a real browser and as Markdown."""

import shutil

import pytest

from tapp_dspy.evaluation.report.builder import build_run_reports
from tapp_dspy.evaluation.runner import Evaluation
from tapp_dspy.evaluation.summary import EvalResults
from tapp_dspy.reporting.writers import write_html
from tests.evaluation.toy import answer_toy_task, build_plan
from tests.support import Scripted, unavailable

MARKUP = '</script><img src="x" onerror="document.title=1"><b>{{ 1 }}</b>\x1b[2J'
SWEEPS = ["base", "tapp", "k-2", "k-4", "shuffled"]


def run_evaluation(toy, directory, script, **settings):
    backend = Scripted(script)
    backend.identity = f"scripted/{directory.name}"
    return EvalResults(Evaluation(build_plan(toy, **settings), directory, backend.lm()).run())


def answer_with_markup(request):
    return answer_toy_task(request).replace("no idea", MARKUP)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or unavailable("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def report(toy, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report") / "toy"
    results = run_evaluation(
        toy, directory, answer_with_markup, conditions=SWEEPS, seeds=[1, 2], title=MARKUP[:-4]
    )
    return write_html(build_run_reports([("toy", results)]), directory), results


@pytest.fixture
def page(browser, report):
    page, errors, fetched = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(report[0].as_uri())
    yield page
    page.close()
    assert not errors and [u for u in fetched if not u.startswith("data:")] == [report[0].as_uri()]


def test_page_shows_verdict_and_all_plots(page):
    assert page.inner_text("h1").startswith("On toy, tapp is not clearly different from base: +80")
    titles = page.locator("h2").all_inner_texts()
    assert titles[1:3] == ["The number of demonstrations", "The order of the demonstrations"]
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 4
    row = page.locator("tbody tr", has_text="tapp").first.inner_text().split()
    assert (row[1], row[-1]) == ("100.0", "44.24")


def test_page_escapes_model_output(page):
    assert page.locator(".answer .text").first.text_content() == MARKUP
    assert page.title() == MARKUP[:-4] and not page.locator('img[src="x"]').count()


def test_browser_filters_instances_and_shows_prompts(page, report):
    assert page.inner_text(".counts") == "base is ahead on 0, tapp on 24."
    page.click("text=Show more")
    assert page.locator(".card").count() == 12
    page.select_option("[name=category]", "Title Generation")
    page.fill("[name=search]", "ITEM 7")
    assert page.locator(".card").count() == 1
    page.locator(".ahead summary").click()
    run = report[1].run
    row = next(r for r in run.rows if (r.condition, r.id) == ("tapp", "task003_title-7"))
    assert page.inner_text(".ahead pre") == run.query(row).prompt()
    page.select_option("[name=winner]", "-1")
    assert page.inner_text(".counts") == "No instance matches."


def test_page_fits_narrow_viewport(page):
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_report_merges_runs_with_markdown_and_images(tapp, toy, tmp_path):
    def fail_with_prefix(request):
        return (
            "no" if request.messages[-1].text.count("Definition:") > 1 else answer_toy_task(request)
        )

    run_evaluation(toy, tmp_path / "good", answer_toy_task, tasks=["task003"], title="a|b <i>")
    run_evaluation(toy, tmp_path / "odd", fail_with_prefix, tasks=["task003"], instances=2)
    runs, docs = (tmp_path / "good", tmp_path / "odd"), tmp_path / "docs"
    code, out, _ = tapp("report", *runs, "--out", tmp_path / "both", "--markdown", docs)
    assert code == 0 and "The prefix helps good; it makes no clear difference to odd." in out
    assert "| good | 10 | 20.0 | 100.0 | **+80.0** [" in (docs / "all.md").read_text()
    assert r"# a\|b \<i\>" in (docs / "good.md").read_text()
    assert "Davinci 175B" in (docs / "all-models.svg").read_text()
    assert tapp("report", runs[0], "--markdown", docs, "--png")[0] == 0
    assert (docs / "good-scores.png").read_bytes().startswith(b"\x89PNG")
    assert tapp("report", *runs[::-1], "--out", tmp_path / "both", "--markdown", docs)[0] == 0
    assert "| good tapp | 100.0 | 2 | +0.0 | +100.0 |" in (docs / "all.md").read_text()
    assert tapp("report", *runs, "--out", runs[0])[0] == 2


def test_merged_report_pairs_runs_with_first(toy, tmp_path):
    def run(name, script, tasks, **settings):
        settings |= {"conditions": ["base"], "tasks": tasks}
        return name, run_evaluation(toy, tmp_path / name, script, **settings)

    first = run("first", answer_toy_task, ["task003"])
    mute = run("mute", "", ["task003"], max_tokens=6)
    merged, *_ = build_run_reports([first, mute, run("apart", answer_toy_task, ["task001"])])
    assert merged.verdict == "Not clearly different from first: mute (base)."
    assert merged.warnings == [
        "mute also differs from first in max_tokens.",
        "apart has no instance and condition to pair with those of first.",
    ]


def test_page_explains_every_condition(page):
    assert page.locator(".glossary dt").all_inner_texts() == [*SWEEPS, "no-model"]
    assert "a prefix of 2 sampled" in page.locator("td abbr", has_text="k-2").first.get_attribute(
        "title"
    )
