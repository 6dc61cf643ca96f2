import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapp_dspy.evaluation.confidence import Reliability


def test_reliability_matches_hand_computed_values():
    actual = Reliability.from_answers(
        [(0.95, True), (0.55, False), (0.95, True), (0.55, False), (0.55, True)]
    )
    assert actual.error == pytest.approx(100 * (2 * 0.05 + 3 * (0.55 - 1 / 3)) / 5)
    assert (actual.accuracy[100], actual.accuracy[40], actual.threshold[40]) == (60, 100, 95)


@given(st.lists(st.tuples(st.floats(0.01, 1), st.booleans()), min_size=1))
def test_calibration_error_bounds_mean_difference(answers):
    actual = Reliability.from_answers(answers)
    mean = 100 * sum(confidence for confidence, _ in answers) / len(answers)
    assert abs(mean - actual.accuracy[100]) - 1e-6 <= actual.error <= 100 + 1e-6
    assert [*actual.threshold.values()] == sorted(actual.threshold.values())


def test_rank_decoding_is_uncalibrated_and_omits_options(tapp, toy, model, tmp_path):
    def favour_first_choice(request):
        return [-1.0, -3.0] if request.config.extensions["tapp"]["choices"] else "even"

    model.script = favour_first_choice
    conditions = "flan,flan-rank,task-name,base-choices"
    command = ["eval", "--data", toy, "--tasks", "task001", "--instances", 1, "--out", tmp_path]
    code, stdout, _ = tapp(*command, "--conditions", conditions)
    assert (code, "Calibration error" in stdout) == (0, True)
    assert set(model.prompts) >= {
        "Is the number even or odd?\n\nitem 0\nOPTIONS:\n- even\n- odd\nAnswer:",
        "Is the number even or odd?\n\nitem 0\nAnswer:",
        "[task001_parity] item 0\nOutput:",
    }
    actual = json.loads((tmp_path / "summary.json").read_text())["conditions"]
    assert actual["flan"]["reliability"] is None
    assert actual["flan-rank"]["reliability"]["threshold"]["100"] == pytest.approx(88.08, abs=0.01)
    assert actual["base-choices"]["reliability"]["threshold"]["100"] == pytest.approx(
        50.5, abs=0.01
    )
