import asyncio
import json
from concurrent.futures import Future
from enum import Enum

import dspy
import pytest
from dspy.lm15 import Usage

from tapp_dspy import TAPP, Demo, Prefix, TappError
from tapp_dspy.backends.base import PromptTooLongError, RequestHints, build_response
from tests.support import Scripted

PREFIX = Prefix(demos=[Demo(instruction=f"Task {n}.", input="i", output="o") for n in range(3)])
ROUTE = "ticket -> team: Literal['billing', 'shipping']"


class Urgency(Enum):
    LOW = "low"
    HIGH = "high"


class Triage(dspy.Signature):
    """Triage the ticket."""

    ticket: str = dspy.InputField()
    urgency: Urgency = dspy.OutputField()
    days: int = dspy.OutputField(ge=0)
    title: str = dspy.OutputField()


def script_triage(request):
    definition = request.messages[0].text.rpartition("Definition:")[2]
    return (
        " High."
        if "only the urgency" in definition
        else " 3"
        if "the days" in definition
        else " Late"
    )


@pytest.fixture(params=["sync", "async"])
def call(request):
    def run(module, backend, **inputs):
        if request.param == "sync":
            return module(lm=backend.lm(), **inputs)
        return asyncio.run(module.acall(lm=backend.lm(), **inputs))

    return run


def test_model_receives_the_rendered_prompt(call):
    backend, module = Scripted(" Lisbon"), TAPP("country -> capital")
    assert call(module, backend, country="Portugal").toDict() == {"capital": "Lisbon"}
    assert backend.prompts == [module.render(country="Portugal")]
    assert backend.prompts[0].startswith(Prefix.default().open_demos[0].text)
    assert backend.requests[0].system is None


def test_each_output_is_typed_and_sees_those_before_it(call):
    backend = Scripted(script_triage)
    result = call(TAPP(Triage, PREFIX), backend, ticket="Where is it?")
    assert result.toDict() == {"urgency": Urgency.HIGH, "days": 3, "title": "Late"}
    assert backend.prompts[-1].endswith("Ticket: Where is it?\nUrgency: high\nDays: 3\nOutput:")


@pytest.mark.parametrize("answer", ["3.14", "Dr. Lee went home.", "one\ntwo", "Dear all,\n\nNo."])
def test_answer_is_not_cut_at_punctuation(answer):
    backend = Scripted(f" {answer}\n\nDefinition: Something else.\n\nInput: x\nOutput: y")
    assert TAPP("q -> a")(q="?", lm=backend.lm()).a == answer


@pytest.mark.parametrize(("chat", "answer"), [(False, "one"), (True, "one\n\ntwo")])
def test_a_blank_line_ends_only_a_base_model_that_has_seen_no_example(chat, answer):
    assert TAPP("q -> a", None)(q="?", lm=Scripted("\n\none\n\ntwo", chat).lm()).a == answer


def test_truncated_text_is_flagged_and_truncated_number_raises():
    lm = Scripted(build_response("m", " 12", Usage(), truncated=True)).lm()
    assert TAPP("q -> a")(q="?", lm=lm).get_details().truncated
    with pytest.raises(dspy.AdapterParseError, match="token limit"):
        TAPP("q -> a: int")(q="?", lm=lm)


def test_scores_pick_the_choice_and_give_its_probability(call):
    backend = Scripted(
        lambda request: [-3.0, -1.0] if "parcel" in request.messages[0].text[-30:] else [-1.0, -1.0]
    )
    details = call(TAPP(ROUTE), backend, ticket="parcel").get_details()
    assert details.value == "shipping"
    assert details.confidence == pytest.approx(0.8808, abs=1e-4)
    assert RequestHints.from_request(backend.requests[0]).choices == [" billing", " shipping"]


def score_with_bias(request):
    """Favours billing by 3 on any input, and by only 1 on a ticket about a parcel."""
    return [-1.0, -2.0 if "parcel" in request.messages[0].text else -4.0]


def test_calibration_removes_the_bias_and_measures_it_once(call):
    backend = Scripted(score_with_bias)
    teams = [call(TAPP(ROUTE, PREFIX), backend, ticket=f"parcel {n}").team for n in range(5)]
    assert (teams, len(backend.requests)) == (["shipping"] * 5, 5 + 3)
    assert call(TAPP(ROUTE, PREFIX, calibrate=False), backend, ticket="parcel").team == "billing"


def test_uninformative_input_gets_the_preferred_label():
    assert TAPP(ROUTE)(ticket="x", lm=Scripted([-4.0, -1.0]).lm()).team == "shipping"


def test_a_failed_calibration_fails_the_row_and_is_tried_again(call):
    backend, failed = Scripted(score_with_bias), Future()
    failed.set_exception(dspy.LMServerError("down"))
    submit = backend.submit
    backend.submit = lambda r: failed if "N/A" in r.messages[0].text else submit(r)
    with pytest.raises(dspy.LMServerError):
        call(TAPP(ROUTE, PREFIX), backend, ticket="parcel")
    backend.submit = submit
    assert call(TAPP(ROUTE, PREFIX), backend, ticket="parcel").team == "shipping"


def test_a_choice_that_begins_another_is_scored_to_the_end_of_its_line():
    backend = Scripted(" no")
    TAPP("q -> a: Literal['no', 'yes', 'no refund']")(q="?", lm=backend.lm())
    assert RequestHints.from_request(backend.requests[0]).choices == [
        " no\n",
        " yes\n",
        " no refund\n",
    ]


@pytest.mark.parametrize(("signature", "text"), [(ROUTE, " sales"), (ROUTE, ""), (Triage, " -2")])
def test_unparsable_reply_raises_with_its_text(call, signature, text):
    backend = Scripted(lambda r: " low" if "only the urgency" in r.messages[0].text else text)
    with pytest.raises(dspy.AdapterParseError) as raised:
        call(TAPP(signature), backend, ticket="x")
    assert raised.value.lm_response.strip() == text.strip()


@pytest.mark.parametrize(
    ("signature", "name"),
    [
        ("q -> a: list[dspy.Audio]", "a: Audio"),
        ("picture: dspy.Image -> a", "picture: Image"),
    ],
)
def test_media_type_is_refused_by_name(signature, name):
    with pytest.raises(TappError, match=name):
        TAPP(signature)


def test_a_missing_input_is_an_error_and_not_an_empty_prompt():
    with pytest.raises(TappError, match="`ticket`"):
        TAPP(ROUTE)(tiket="x", lm=Scripted(" billing").lm())


def test_render_fills_defaults_and_misses_inputs_as_a_call_does():
    class Translate(dspy.Signature):
        text: str = dspy.InputField()
        note: str = dspy.InputField()
        language: str = dspy.InputField(default="French")
        translation: str = dspy.OutputField()

    module, backend, inputs = TAPP(Translate), Scripted(" x"), {"text": "hi", "note": float("nan")}
    module(**inputs, lm=backend.lm())
    assert backend.prompts == [module.render(**inputs)]
    assert backend.prompts[0].endswith("Input: Text: hi\nLanguage: French\nOutput:")
    with pytest.raises(TappError, match="`text`"):
        module.render(note="x")


def test_details_survive_a_copy_and_name_the_outputs():
    result = TAPP("q -> a")(q="?", lm=Scripted(" x").lm()).copy()
    assert result.get_details("a").text == "x"
    with pytest.raises(TappError, match="only a"):
        result.get_details("b")


def build_limited_backend(characters):
    def script(request):
        if (length := len(request.messages[0].text)) > characters:
            raise PromptTooLongError(length, characters, characters)
        return " ok"

    return Scripted(script)


def test_long_prompt_drops_whole_demonstrations_and_warns(call, caplog):
    expected = TAPP("q -> a", Prefix(demos=PREFIX.demos[:1])).render(q="long")
    backend = build_limited_backend(len(expected) + 5)
    assert call(TAPP("q -> a", PREFIX), backend, q="long").get_details().shed == 2
    assert backend.prompts[-1] == expected
    assert "2 of 3 demonstrations" in caplog.text


def test_an_input_that_cannot_fit_gives_both_sizes(call):
    size = len(TAPP("q -> a", None).render(q="x" * 500))
    with pytest.raises(dspy.ContextWindowExceededError, match=rf"alone.*{size} tokens.*is 100"):
        call(TAPP("q -> a", PREFIX), build_limited_backend(100), q="x" * 500)


def test_n_gives_that_many_completions():
    backend = Scripted(lambda request: f" {request.config.seed}")
    assert TAPP("q -> a: int", n=3, seed=5)(q="?", lm=backend.lm()).completions.a == [5, 6, 7]


def test_batch_and_evaluate():
    examples = [dspy.Example(q=str(n), a=n).with_inputs("q") for n in range(20)]
    echo = Scripted(lambda request: request.messages[0].text.split()[-2])
    module = TAPP("q -> a: int")
    with dspy.context(lm=echo.lm()):
        assert [result.a for result in module.batch(examples)] == list(range(20))
        assert dspy.Evaluate(devset=examples, metric=lambda e, p: e.a == p.a)(module).score == 100


def test_state_keeps_prefix_demos_and_instructions(tmp_path):
    saved = TAPP(Triage.with_instructions("Sort it."), PREFIX, lead_in="Now:\n")
    saved.demos = [dspy.Example(ticket="a", urgency=Urgency.LOW, days=1, title="b")]
    saved.save(tmp_path / "state.json")
    loaded = TAPP(Triage)
    loaded.load(tmp_path / "state.json")
    assert loaded.render(ticket="x") == saved.render(ticket="x")
    assert "Output: low" in loaded.render(ticket="x")


def test_state_of_another_kind_or_a_later_format_is_refused():
    module = TAPP(ROUTE, PREFIX)
    later = json.loads(json.dumps(module.dump_state()))
    later["tapp"]["format"] = 3
    for state, cause in ((dspy.Predict(ROUTE).dump_state(), "no prefix"), (later, "upgrade")):
        with pytest.raises(TappError, match=cause):
            module.load_state(state)
    assert module.prefix == PREFIX
