import json
import math
from typing import Annotated, Literal

import dspy
import pytest
from dspy.experimental import Choice, Noul, ReAnchor, Score

from tapp_dspy import TAPP
from tapp_dspy.backends.bridge import build_lm
from tests.support import Scripted

Team = Choice[("billing", "charges and invoices"), ("shipping", "deliveries")]


def build_module(annotation):
    fields = {"text": (str, dspy.InputField()), "value": (annotation, dspy.OutputField())}
    return TAPP(dspy.Signature(fields, "Decide."), None, calibrate=False)


def decide(module, *probabilities):
    return module(text="x", lm=Scripted([*map(math.log, probabilities)]).lm())


@pytest.mark.parametrize("annotation", [Team, Annotated[Literal["billing", "shipping"], Team]])
def test_descriptions_reach_the_prompt(annotation):
    expected = 'Decide. "billing": charges and invoices. "shipping": deliveries.'
    assert expected in build_module(annotation).render(text="x")


def test_criteria_and_instructions_set_on_the_module_reach_the_prompt():
    module = build_module(Noul[(True, "it is broken")])
    assert '"yes": it is broken.' in module.render(text="x")
    module.set_criteria("value", {"false": "it works"})
    module.fields["value"]["instructions"] = "Is it faulty?"
    assert 'Value: Is it faulty? "no": it works.' in module.render(text="x")


def test_choice_has_measured_probabilities_and_applies_weights():
    module = build_module(Team)
    value = decide(module, 0.3, 0.1).value
    assert (value.value, value.confidence) == ("billing", pytest.approx(0.75))
    assert value.probabilities == pytest.approx({"billing": 0.75, "shipping": 0.25})
    module.fields["value"] = {"weights": {"shipping": 4}}
    details = decide(module, 0.3, 0.1).get_details()
    assert (details.value.value, details.confidence) == ("shipping", pytest.approx(0.25))


def test_noul_threshold_survives_saving(tmp_path):
    saved, loaded = build_module(Noul), build_module(Noul)
    saved.fields["value"] = {"threshold": 0.9}
    saved.save(tmp_path / "state.json")
    assert decide(loaded, 0.8, 0.2).value.value is True
    loaded.load(tmp_path / "state.json")
    value = decide(loaded, 0.8, 0.2).value
    assert (value.value, value.probability) == (False, pytest.approx(0.8))


@pytest.mark.parametrize("levels", [("bad", "fair", "good"), ("a very long level name", "b", "c")])
def test_score_is_the_mean_level(levels):
    module = build_module(Score[levels])
    value = decide(module, 0.1, 0.2, 0.7).value
    assert (value.value, value.level) == (pytest.approx(1.6), 2)
    module.demos = [dspy.Example(text="a", value=value), {"text": "b", "value": {"value": 0.2}}]
    labels = levels if len(levels[0]) == 3 else "012"
    assert f"Output: {labels[2]}\n\nInput: b\nOutput: {labels[0]}\n" in module.render(text="x")


def test_reanchor_fits_the_threshold_of_a_plain_bool():
    def score_by_input(request):
        probability = float(request.messages[0].text.split()[-2])
        return [math.log(probability), math.log(1 - probability)]

    inputs = [0.55 + index / 100 for index in range(40)]
    trainset = [dspy.Example(text=str(p), value=p > 0.755).with_inputs("text") for p in inputs]
    with dspy.context(lm=build_lm(backend := Scripted(score_by_input))):
        optimizer = ReAnchor(lambda example, prediction: float(example.value == prediction.value))
        fitted = optimizer.compile(build_module(bool), trainset=trainset)
    assert fitted.fields["value"]["threshold"] == pytest.approx(0.755, abs=0.006)
    assert optimizer.report["train_score"] == 1
    assert len(set(backend.prompts)) == len(inputs)  # fitting changes no prompt


def test_model_writes_the_probabilities_where_they_cannot_be_measured():
    evidence = {"probabilities": {"billing": 0.6, "shipping": 0.4}, "confidence": 0.6}
    replies = iter(["billing", json.dumps(evidence)])
    value = build_module(Team)(text="x", lm=Scripted(lambda _: next(replies)).lm()).value
    assert (value.value, value.probabilities) == ("billing", evidence["probabilities"])
