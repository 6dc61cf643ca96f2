import pytest

from tapp_dspy import Demo, Prefix
from tapp_dspy.prefix.check import check_prefix, find_sensitive_demos


def build_demo(*choices, **overrides):
    fields = {"instruction": " or ".join(choices), "input": "x", "output": choices[0]}
    return Demo(choices=choices, **fields | overrides)


def get_failures(*demos):
    results = check_prefix(Prefix(demos=demos))
    return {r.rule: " ".join(r.reasons) for r in results if r.status != "pass"}


def test_default_and_empty_prefixes_pass():
    assert get_failures(*Prefix.default().demos) == get_failures() == {}


@pytest.mark.parametrize(
    ("demos", "rule", "reason"),
    [
        (
            [build_demo("yes", "no", instruction="yes or not")],
            "classification",
            "1 does not name 'no'",
        ),
        (
            [build_demo("a", "b", output="c")],
            "classification",
            "'c', which is not one of its choices",
        ),
        ([build_demo("a")], "classification", "fewer than two choices"),
        ([build_demo("a", "b"), build_demo("c", "d", "B.")], "overlap", "1 and 2 share 'b'"),
        ([build_demo("a", "b", input="word " * 300)], "length", "and the limit is 256"),
        ([build_demo("a", "b", "c"), build_demo("d", "e")], "order", "2 (2 choices"),
        ([build_demo("a", "b", input="x x x"), build_demo("d", "e")], "order", "belongs before 1"),
    ],
)
def test_violation_fails_only_its_own_rule(demos, rule, reason):
    failures = get_failures(*demos)
    assert list(failures) == [rule]
    assert reason in failures[rule]


@pytest.mark.parametrize(
    ("file", "statuses"),
    [
        ("ICIL/ICIL_seed1.json", ["unknown", "unknown", "pass", "unknown"]),
        ("analysis/distribution/irr_output.json", ["fail", "unknown", "pass", "unknown"]),
        (
            "analysis/answer_choice_overlap/eight_overlap_mixed.json",
            ["unknown", "fail", "fail", "unknown"],
        ),
    ],
)
def test_undeclared_choices_fail_or_are_unknown(paper_demos, file, statuses):
    assert [result.status for result in check_prefix(Prefix.load(paper_demos / file))] == statuses


def test_find_sensitive_demos_reports_abusive_topic():
    demos = [build_demo("a", "b"), build_demo("c", "d", instruction="Is it hate speech? c or d")]
    assert find_sensitive_demos(Prefix(demos=demos)) == [2]
    assert find_sensitive_demos(Prefix(demos=demos[:1], open_demos=demos)) == [3]
