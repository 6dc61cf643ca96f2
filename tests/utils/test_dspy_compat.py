"""One test for each private DSPy name that the package relies on."""

import dspy
from dspy.experimental import Noul
from dspy.lm15 import Usage

from tapp_dspy.backends.base import build_response
from tapp_dspy.utils import dspy_compat as compat
from tests.support import Scripted


def test_request_round_trips_through_openai_format():
    request = compat.build_request(Scripted("").lm(), "Hi", {"max_tokens": 3, "extra": 1})
    assert (request.config.max_tokens, request.config.extensions) == (3, {"extra": 1})
    assert compat.request_kwargs(request, "chat")["messages"] == [{"role": "user", "content": "Hi"}]
    body = {"choices": [{"message": {"content": "Hel"}, "finish_reason": "abort"}]}
    response = compat.response_value(body, "chat", request)
    assert (response.text, compat.get_finish_reason(response)) == ("Hel", "error")


def test_client_keys_name_the_address():
    assert {"api_base", "api_key"} <= compat.CLIENT_KEYS


def test_text_prompt_ends_with_a_cue():
    assert compat.text_prompt([{"role": "user", "content": "Hi"}]) == "Hi\n\nBEGIN RESPONSE:"


def test_dspy_reads_the_cost_where_it_is_written():
    lm = Scripted(response := build_response("m", "x", Usage(1, 1), cost=0.5)).lm()
    lm("Hi")
    assert lm.history[-1]["cost"] == compat.get_cost(response) == 0.5


def test_child_is_saved_once_its_compiled_flag_is_cleared():
    parent = dspy.Module()
    parent.steps = [dspy.ChainOfThought("a -> b")]
    parent.child = child = dspy.ChainOfThought("a -> b")
    child._compiled = True
    assert "child.predict" not in parent.dump_state()
    compat.clear_compiled_flag(child)
    assert "child.predict" in parent.dump_state()
    compat.magicattr.set(parent, "steps[0]", child)
    assert parent.steps == [child]


def test_prediction_can_change_class_in_place():
    subclass = type("Subclass", (dspy.Prediction,), {})
    compat.set_class(prediction := dspy.Prediction(a=1), subclass)
    assert (type(prediction), prediction.toDict()) == (subclass, {"a": 1})


def test_bool_field_has_a_decision_type():
    fields = dspy.Signature("a -> b: bool").fields
    assert [*map(compat.decision_type, fields.values())] == [None, Noul]


def test_cache_class_is_that_of_the_global_cache():
    assert isinstance(dspy.cache, compat.Cache)


def test_one_decision_is_decoded_without_the_others():
    signature = dspy.Signature({name: (Noul, dspy.OutputField()) for name in "ab"})
    state = compat.DecisionState(signature, {"b": {"threshold": 0.9}})
    assert [compat.decode_decision(state, name, {"noul": 0.8}).value for name in "ab"] == [1, 0]
    assert list(compat.evidence_type(Noul).model_fields) == ["noul"]
