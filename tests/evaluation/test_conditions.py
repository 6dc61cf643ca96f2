"""Tests of each condition's prompts, without a model."""

import zlib
from dataclasses import replace

import numpy as np
import pytest

from tapp_dspy import TAPP, Demo, Prefix, TappError
from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.evaluation import nearest
from tapp_dspy.evaluation.baselines import predict_baseline
from tapp_dspy.evaluation.conditions import BUILT_IN_CONDITIONS, Condition
from tapp_dspy.evaluation.dataset import load_superni_dataset
from tapp_dspy.evaluation.descriptions import describe_condition
from tapp_dspy.evaluation.experiment import Experiment
from tapp_dspy.evaluation.plan import Plan
from tapp_dspy.evaluation.protocols import PROTOCOLS, Query
from tapp_dspy.prefix import rules
from tapp_dspy.prefix.pools import load_pool
from tapp_dspy.utils.text import contains_phrase
from tests.evaluation.toy import PARITY, TITLE, build_plan
from tests.support import ROOT


@pytest.fixture(scope="module")
def plan(toy):
    # The built-in pool has no generation tasks, nor eight tasks with the identical choices.
    excluded = ("nearest", "overlap", "classification")
    names = [name for name in BUILT_IN_CONDITIONS if not name.startswith(excluded)]
    return build_plan(toy, conditions=names, instances=3, seeds=[1, 2])


def find_query(plan, condition, task="task001_parity", seed=1):
    rows = (r for r in plan.rows if (r.condition, r.task) == (condition, task))
    return plan.queries[next(row for row in rows if row.seed in (seed, None)).call]


def test_base_has_no_prefix_and_default_matches_module(plan):
    assert find_query(plan, "base").prompt() == f"Definition: {PARITY}\n\nInput: item 0\nOutput:"
    assert find_query(plan, "default").prompt() == TAPP(build_text_signature(PARITY)).render(
        input="item 0"
    )


def test_tapp_prefix_varies_by_seed_not_task(plan):
    demos = find_query(plan, "tapp").demos
    assert len(demos) == 8 and all(map(rules.names_its_choices, demos))
    assert (
        find_query(plan, "tapp", "task003_title").demos
        == demos
        != find_query(plan, "tapp", seed=2).demos
    )


def test_prompts_exclude_scored_references(plan):
    titles = [q.prompt() for q in plan.queries.values() if q.definition == TITLE]
    assert any("secret51" in prompt for prompt in titles)
    assert not any(f"secret{n} " in prompt for prompt in titles for n in range(3))


def test_few_shot_samples_are_nested_and_unscored(plan):
    four, eight = find_query(plan, "few-shot").shots, find_query(plan, "few-shot-8").shots
    assert len(set(eight)) == 8 and eight[:4] == four
    assert not {text.lower() for text, _ in eight} & {"item 0", "item 1", "item 2"}
    both = find_query(plan, "tapp-few-shot")
    assert (len(both.demos), both.shots) == (4, four)


@pytest.mark.parametrize("field", ["instruction", "input", "output"])
def test_corruption_changes_only_its_field(plan, field):
    pairs = zip(
        find_query(plan, "tapp").demos, find_query(plan, f"random-{field}").demos, strict=True
    )
    for original, corrupt in pairs:
        old, new = getattr(original, field), getattr(corrupt, field)
        assert corrupt.model_copy(update={field: old}) == original and new != old
        assert len(new.split()) == (1 if field == "output" else len(old.split()))


def test_random_instruction_choices_keeps_choices(plan):
    plain, kept = (find_query(plan, f"random-instruction{end}").demos for end in ("", "-choices"))
    for news, demo in zip(plain, kept, strict=True):
        assert demo.instruction.startswith(news.instruction)
        assert any(
            contains_phrase(demo.instruction.removeprefix(news.instruction), c)
            for c in demo.choices
        )


def test_shuffle_reorders_same_demos(plan):
    ordered, shuffled = find_query(plan, "tapp").demos, find_query(plan, "shuffled").demos
    assert set(ordered) == set(shuffled) and ordered != shuffled


def test_category_uses_other_tasks_of_category(plan):
    assert {demo.task for demo in find_query(plan, "category").demos} == {"task002_size"}
    assert find_query(plan, "category", "task003_title").demos == ()


def test_output_pairs_task_labels_with_news(plan):
    demos = find_query(plan, "output").demos
    assert {(d.instruction, d.output) for d in demos} == {(PARITY, "even"), (PARITY, "odd")}
    assert not any("item" in demo.input.lower() for demo in demos)


def test_choices_are_declared_only_on_request(plan):
    assert find_query(plan, "tapp-choices").choices == ("even", "odd")
    assert (
        find_query(plan, "tapp").choices
        == find_query(plan, "tapp-choices", "task003_title").choices
        == ()
    )


def test_overlap_and_classification_share_on_superni_pool(superni):
    names = ["overlap", "classification-2"]
    plan = build_plan(superni, conditions=names, tasks=["task020"], instances=1)
    overlap, mixed = (item.demos for item in plan.queries.values())
    assert all(rules.get_shared_choices(overlap[0], demo) for demo in overlap)
    assert (len(mixed), sum(bool(demo.choices) for demo in mixed)) == (8, 2)
    assert not any(demo.task.startswith("task020") for demo in overlap + mixed)


def test_nearest_puts_most_similar_last(monkeypatch):
    class BagOfWords:
        def encode(self, texts, **_):
            vectors = np.zeros((len(texts), 512))
            for vector, text in zip(vectors, texts, strict=True):
                vector[[zlib.crc32(word.encode()) % 512 for word in text.split()]] = 1
            return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    monkeypatch.setattr(nearest, "_load_encoder", BagOfWords)
    tasks = load_pool().tasks[:6]
    instance = tasks[3].instances[0]
    target = replace(
        tasks[3], instances=(replace(instance, input=instance.input + " indeed"), instance)
    )
    similar, identical = nearest.NeighbourIndex(tasks).find_nearest(target, 3)
    assert (len(similar), similar[-1].task, similar[-1].input) == (3, target.name, instance.input)
    assert instance.input not in [demo.input for demo in identical]


def test_prefix_filename_substitutes_seed(toy, paper_demos):
    files = str(paper_demos / "ICIL" / "ICIL_seed{seed}.json")
    experiment = Experiment(conditions=["tapp"], seeds=[1, 2]).with_prefix(files)
    plan = Plan(experiment, load_superni_dataset(toy, experiment))
    assert find_query(plan, "tapp", seed=2).demos == Prefix.load(files.format(seed=2)).demos


def test_plan_rejects_prefix_with_scored_instance(toy, tmp_path):
    Prefix(demos=[Demo(instruction=PARITY, input="item 1", output="odd")]).save(tmp_path / "p.json")
    mine = Condition(source="file", file=str(tmp_path / "p.json"))
    with pytest.raises(TappError, match="answer to the scored instance task001_parity-1"):
        build_plan(toy, conditions=["mine"], define={"mine": mine})


def test_no_model_picks_named_choice_or_copies_input(plan):
    parity, _, title = plan.tasks
    punctuated = replace(parity, labels=("Even.", "Odd."))
    assert set(predict_baseline("no-model", punctuated, 1)) <= {"Even.", "Odd."}
    unnamed = replace(parity, definition="Is it evenly divisible, or odd?")
    assert predict_baseline("no-model", unnamed, 1) == predict_baseline("no-model", title, 1)
    assert predict_baseline("no-model", title, 1) == ["item 0", "item 1", "item 2"]


def test_paper_protocol_formats_truncates_and_parses(toy):
    plan = build_plan(toy, protocol="paper", instances=1)
    lead_in = "Now complete the following example -\n"
    assert find_query(plan, "base").prompt().endswith(f"?\n\n{lead_in}Input: item 0.\nOutput:")
    assert lead_in not in find_query(plan, "tapp").prompt()
    paper, default = PROTOCOLS["paper"], PROTOCOLS["default"]
    assert (
        paper.parse_answer("3.14"),
        paper.parse_answer("a\n\nb"),
        default.parse_answer("3.14"),
    ) == ("3", "a", "3.14")
    demos = find_query(plan, "tapp").demos
    fitted = paper.fit_query(Query("Sum up.", "word " * 1700, demos))
    assert 0 < len(fitted.demos) < 8 and fitted.demos == demos[: len(fitted.demos)]
    assert paper.fit_query(Query("Sum up.", "word " * 2000, demos)) is None


def test_one_per_category_selects_shortest_eligible_task(plan):
    def build_task(name, text, count):
        instances = (replace(plan.tasks[0].instances[0], input=text),) * count
        return replace(plan.tasks[0], name=name, instances=instances)

    tasks = [
        build_task("long", "a b c", 40),
        build_task("few", "a", 29),
        build_task("short", "a b", 30),
    ]
    assert [item.name for item in Experiment(one_per_category=True).select_tasks(tasks)] == [
        "short"
    ]


@pytest.mark.parametrize("path", sorted((ROOT / "evals").glob("*.toml")), ids=lambda p: p.stem)
def test_experiment_file_resolves(path):
    conditions = Experiment.load(path).resolve_conditions()
    assert {"base", "tapp", "no-model"} <= conditions.keys()
    assert all(Prefix.load(item.file).demos for item in conditions.values() if item.file)


def test_built_in_conditions_have_distinct_descriptions():
    descriptions = set(map(describe_condition, BUILT_IN_CONDITIONS.values()))
    assert len(descriptions) == len(BUILT_IN_CONDITIONS)
