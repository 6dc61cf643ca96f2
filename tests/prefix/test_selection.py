import os
import subprocess
import sys
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tapp_dspy import TappError, load_pool
from tapp_dspy.prefix.selection import SelectionConfig, select_prefix
from tapp_dspy.prefix.tokens import count_tokens

LONG_TEXT = "word " * 300
WORDS = ["red", "blue", "green", "pink", "grey", "teal", "gold", "lime"]


def build_row(task, choices, input="x", named=True, **fields):
    instruction = f"Answer with {' or '.join(choices)}." if named else "Answer."
    row = {"instruction": instruction, "input": input, "output": choices[0], "choices": choices}
    return {"task": task, **row, **fields}


def select_from_rows(rows, **config):
    return select_prefix(load_pool(rows), SelectionConfig.from_settings(**config))


def build_binary_tasks(count, **fields):
    return [build_row(f"t{n}", [f"a{n}", f"b{n}"], **fields) for n in range(count)]


def normalize_choices(choices):
    return {choice.lower().rstrip(".") for choice in choices}


def are_disjoint(choice_lists):
    return all(
        not normalize_choices(a) & normalize_choices(b) for a, b in combinations(choice_lists, 2)
    )


def assert_four_rules(demos):
    """An independent implementation, so that a bug in rules.py is detected."""
    for demo in demos:
        assert len(normalize_choices(demo.choices)) > 1
        assert normalize_choices([demo.output]) <= normalize_choices(demo.choices)
        assert all(choice in demo.instruction.lower() for choice in normalize_choices(demo.choices))
        assert count_tokens(demo.text) <= 256
    assert are_disjoint([demo.choices for demo in demos])
    sort_keys = [(len(normalize_choices(demo.choices)), count_tokens(demo.text)) for demo in demos]
    assert sort_keys == sorted(sort_keys)
    assert len({demo.task for demo in demos}) == len(demos)


@st.composite
def generate_task(draw):
    words = draw(st.lists(st.sampled_from(WORDS), min_size=2, max_size=3, unique=True))
    spelling = draw(st.sampled_from([str, str.upper, "{}.".format]))
    inputs = draw(
        st.lists(st.sampled_from(["x", "some more", "x", LONG_TEXT]), min_size=1, max_size=2)
    )
    return [*map(spelling, words)], inputs, draw(st.integers(0, 5)) < 5


@settings(max_examples=200)
@given(st.lists(generate_task(), min_size=3, max_size=10), st.integers(1, 4), st.integers(0, 99))
def test_selection_succeeds_exactly_when_brute_force_does(tasks, k, seed):
    rows = [
        build_row(f"t{n}", choices, text, named)
        for n, (choices, inputs, named) in enumerate(tasks)
        for text in inputs
    ]
    usable = [choices for choices, inputs, named in tasks if named and set(inputs) != {LONG_TEXT}]
    if any(map(are_disjoint, combinations(usable, k))):
        demos = select_from_rows(rows, k=k, seed=seed).demos
        assert len(demos) == k
        assert_four_rules(demos)
        reversed_demos = select_from_rows(rows[::-1], k=k, seed=seed).demos
        assert {demo.task for demo in reversed_demos} == {demo.task for demo in demos}
    else:
        with pytest.raises(TappError, match="too few tasks"):
            select_from_rows(rows, k=k, seed=seed)


def test_solver_recovers_when_greedy_selection_fails():
    all_choices = [choice for task in build_binary_tasks(8) for choice in task["choices"]]
    rows = build_binary_tasks(8) + [build_row(f"blocker{n}", all_choices) for n in range(200)]
    assert {demo.task for demo in select_from_rows(rows).demos} == {f"t{n}" for n in range(8)}


@pytest.mark.parametrize(
    "choice_lists",
    [
        list(combinations([f"c{n}" for n in range(41)], 2)),
        [pair for n in range(20) for pair in combinations([f"a{n}", f"b{n}", f"c{n}"], 2)],
    ],
    ids=["every pair of 41", "20 triangles"],
)
def test_solver_proves_infeasibility_before_its_timeout(choice_lists):
    rows = [build_row(f"t{n}", choices) for n, choices in enumerate(choice_lists)]
    with pytest.raises(TappError, match=r"Rule 2 .* expected 21 .* got 20"):
        select_from_rows(rows, k=21)


@pytest.mark.parametrize(
    ("rows", "cause", "rule"),
    [
        (build_binary_tasks(3, named=False), "Rule 1", "classification"),
        (
            [build_row(f"t{n}", ["Yes." if n else "yes", f"b{n}"]) for n in range(3)],
            "Rule 2",
            "overlap",
        ),
        (build_binary_tasks(3, input=LONG_TEXT), "Rule 3", "length"),
    ],
)
def test_error_names_the_rule_and_without_disables_it(rows, cause, rule):
    with pytest.raises(TappError, match=f"^{cause}"):
        select_from_rows(rows, k=2)
    assert len(select_from_rows(rows, k=2, without=rule).demos) == 2


def test_choice_inside_a_longer_word_is_not_named():
    rows = [build_row("t", ["yes", "no"]) | {"instruction": "Say yes, or do not."}]
    with pytest.raises(TappError, match="Rule 1"):
        select_from_rows(rows, k=1)


def test_max_tokens_counts_the_whole_text_and_is_inclusive():
    size = count_tokens(select_from_rows(build_binary_tasks(1), k=1).demos[0].text)
    assert select_from_rows(build_binary_tasks(1), k=1, max_tokens=size).demos
    with pytest.raises(TappError, match="Rule 3"):
        select_from_rows(build_binary_tasks(1), k=1, max_tokens=size - 1)


def test_without_order_shuffles_the_same_demos():
    for seed in range(1, 11):
        ordered, shuffled = (
            select_from_rows(None, seed=seed),
            select_from_rows(None, seed=seed, without="order"),
        )
        assert set(ordered.demos) == set(shuffled.demos)
        assert ordered.demos != shuffled.demos


def test_same_choices_selects_one_label_set():
    rows = build_binary_tasks(9) + [
        build_row(f"same{n}", ["No." if n else "no", "yes"]) for n in range(3)
    ]
    assert {demo.task for demo in select_from_rows(rows, k=3, same_choices=True).demos} == {
        f"same{n}" for n in range(3)
    }
    with pytest.raises(TappError, match="same choices, got 3"):
        select_from_rows(rows, k=4, same_choices=True)


@pytest.mark.parametrize("categorical_count", [0, 2, 4, 6, 8])
def test_classification_share_fills_the_rest_with_generation_tasks(categorical_count):
    demos = select_from_rows(None, classification_share=categorical_count / 8).demos
    assert (len(demos), sum(bool(demo.choices) for demo in demos)) == (8, categorical_count)


def test_smaller_k_selects_a_subset():
    selected = [set(select_from_rows(None, k=k).demos) for k in (0, 2, 4, 8)]
    assert set() == selected[0] < selected[1] < selected[2] < selected[3]


def test_held_out_tasks_and_categories_are_excluded():
    rows = [
        task | {"category": "Odd" if n % 2 else "Even"}
        for n, task in enumerate(build_binary_tasks(6))
    ]
    prefix = select_from_rows(rows, k=2, hold_out_categories="odd", hold_out_tasks=["t0"])
    assert {demo.task for demo in prefix.demos} == {"t2", "t4"}
    with pytest.raises(TappError, match=r"pool's 3 \(3 more are held out"):
        select_from_rows(rows, k=4, hold_out_categories="Odd")


def test_unknown_hold_out_is_rejected_and_test_category_accepted():
    with pytest.raises(TappError, match="Did you mean `Science`"):
        select_from_rows(None, hold_out_categories="Sceince")
    with pytest.raises(TappError, match="no task 'zzz'"):
        select_from_rows(None, hold_out_tasks="zzz")
    assert (
        select_from_rows(None, hold_out_categories="Textual Entailment").demos
        == select_from_rows(None).demos
    )


@pytest.mark.parametrize(
    "fields", [{"category": "Toxic Language"}, {"input": "What a shitty day."}]
)
def test_sensitive_text_needs_allow_sensitive(fields):
    with pytest.raises(TappError, match="sensitive"):
        select_from_rows(build_binary_tasks(1, **fields), k=1)
    assert select_from_rows(build_binary_tasks(1, **fields), k=1, allow_sensitive=True).demos


@pytest.mark.parametrize(
    "setting", [{"k": -1}, {"without": "sorting"}, {"classification_share": 50}, {"sed": 1}]
)
def test_invalid_setting_error_names_it(setting):
    with pytest.raises(TappError, match=f"`{next(iter(setting))}"):
        SelectionConfig.from_settings(**setting)


def test_selection_is_independent_of_hash_seed():
    command = [sys.executable, "-m", "tapp_dspy", "prefix", "build", "--seed", "7"]
    outputs = {
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": hash_seed}, text=True)
        for hash_seed in "12"
    }
    assert outputs == {select_from_rows(None, seed=7).to_json() + "\n"}


def test_superni_seeds_1_to_50_pass_the_rules_and_skip_sensitive_tasks(superni):
    pool = load_pool(superni)
    train = (superni / "splits/default/train_tasks.txt").read_text().split()
    prefixes = [select_prefix(pool, SelectionConfig(seed=seed)).demos for seed in range(1, 51)]
    assert len(set(prefixes)) == 50
    for demos in prefixes:
        assert len(demos) == 8
        assert_four_rules(demos)
    selected = set().union(*prefixes)
    categories = {task.name: task.category for task in pool.tasks}
    assert all(demo.task in train for demo in selected)
    assert not {categories[demo.task] for demo in selected} & {
        "Toxic Language Detection",
        "Stereotype Detection",
    }
    # These have harmless categories, and only their sources identify them.
    assert {
        "task280_stereoset_classification_stereotype_type",
        "task138_detoxifying-lms_classification_fluency",
        "task195_sentiment140_classification",
    } <= pool.sensitive
    test_task = "task020_mctaco_span_based_question"
    assert select_prefix(pool, SelectionConfig(hold_out_tasks=test_task)).demos == prefixes[0]
