import json
import subprocess
import sys
import threading

import dspy
import pytest
from dspy.utils.callback import BaseCallback

from tapp_dspy import TAPP, Prefix, TappError, TAPPTeleprompter, load_pool
from tests.support import Scripted

SIGNATURE = "question -> answer"


class Container(dspy.Module):
    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)


class CallCounter(BaseCallback):
    calls = 0

    def on_module_start(self, call_id, instance, inputs):
        self.calls += 1


def build_nested_program(predictor_type):
    frozen = Container(step=predictor_type(SIGNATURE))
    frozen._compiled = True
    steps = [predictor_type(SIGNATURE), (predictor_type(SIGNATURE),)]
    return Container(
        steps=steps, by_name={"a": predictor_type(SIGNATURE)}, frozen=frozen, alias=steps[0]
    )


def get_predictors(program):
    return [predictor for _, predictor in program.named_sub_modules(dspy.Predict)]


@pytest.mark.parametrize("predictor_type", [TAPP, dspy.Predict])
def test_compile_sets_the_prefix_on_every_predictor_of_a_copy(predictor_type):
    student, teleprompter = (
        build_nested_program(predictor_type),
        TAPPTeleprompter(k=3, seed=2, convert=True),
    )
    before = [(type(p), dict(vars(p))) for p in get_predictors(student)]
    compiled = teleprompter.compile(student)
    assert [p.prefix for p in get_predictors(compiled)] == [teleprompter.build()] * 4
    assert len(compiled.alias.prefix.demos) == 3 and compiled.alias is compiled.steps[0]
    assert [(type(p), vars(p)) for p in get_predictors(student)] == before
    assert student.frozen._compiled


def test_prefix_of_a_compiled_child_is_saved(tmp_path):
    compiled = TAPPTeleprompter(seed=2).compile(Container(child=build_nested_program(TAPP).frozen))
    compiled.save(tmp_path / "program.json")
    loaded = Container(child=Container(step=TAPP(SIGNATURE)))
    loaded.load(tmp_path / "program.json")
    assert loaded.child.step.prefix == compiled.child.step.prefix != Prefix.default()


def test_saved_program_renders_the_same_prompt_in_a_new_process(tmp_path):
    student = TAPP(dspy.Signature(SIGNATURE, "Answer briefly."))
    student.demos = [dspy.Example(question="Où?", answer="Ici.")]
    compiled = TAPPTeleprompter(k=4, seed=5).compile(student, trainset=load_pool())
    compiled.save(tmp_path / "program.json")
    script = (
        f"import json, sys, tapp_dspy; module = tapp_dspy.TAPP({SIGNATURE!r}); "
        "module.load(sys.argv[1]); print(json.dumps(module.render(question='Why?')))"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script, tmp_path / "program.json"])
    assert json.loads(stdout) == compiled.render(question="Why?") != student.render(question="Why?")


def test_convert_preserves_lm_demos_config_and_callbacks():
    backend, counter = Scripted(" Lisbon"), CallCounter()
    student = dspy.Predict(dspy.Signature(SIGNATURE, "Be brief."), [counter], max_tokens=7)
    student.lm, student.demos = backend.lm(), [dspy.Example(question="France?", answer="Paris")]
    compiled = TAPPTeleprompter(convert=True).compile(student)
    assert not backend.requests
    assert compiled(question="Portugal?").answer == "Lisbon"
    target = "Definition: Be brief.\n\nInput: France?\nOutput: Paris\n\nInput: Portugal?\nOutput:"
    assert backend.prompts == [
        "\n\n".join([*(d.text for d in Prefix.default().open_demos), target])
    ]
    assert (backend.requests[0].config.max_tokens, counter.calls) == (7, 1)
    assert type(student) is dspy.Predict


def test_converted_chain_of_thought_runs():
    compiled = TAPPTeleprompter(convert=True).compile(dspy.ChainOfThought(SIGNATURE))
    replies = iter([" Add them.", " 4"])
    with dspy.context(lm=Scripted(lambda request: next(replies)).lm()):
        prediction = compiled(question="2 + 2?")
    assert (str(prediction.reasoning), prediction.answer) == ("Add them.", "4")


def test_convert_is_opt_in_and_skips_subclasses():
    class CustomPredict(dspy.Predict):
        pass

    student = Container(
        tapp=TAPP(SIGNATURE), plain=dspy.Predict(SIGNATURE), custom=CustomPredict(SIGNATURE)
    )
    for convert, plain in [(False, dspy.Predict), (True, TAPP)]:
        compiled = TAPPTeleprompter(convert=convert).compile(student)
        assert [*map(type, get_predictors(compiled))] == [TAPP, plain, CustomPredict]
    with pytest.raises(TappError, match="convert=True"):
        TAPPTeleprompter().compile(student.plain)


def test_unsupported_predictor_is_named_and_can_be_skipped():
    student = Container(
        step=dspy.ChainOfThought(SIGNATURE), steps=[dspy.Predict("a -> b: dspy.Image")]
    )
    with pytest.raises(TappError, match=r"`steps\[0\]` cannot be converted.*`b: Image`"):
        TAPPTeleprompter(convert=True).compile(student)
    compiled = TAPPTeleprompter(convert=["step"]).compile(student)
    assert (type(compiled.step.predict), type(compiled.steps[0])) == (TAPP, dspy.Predict)
    with pytest.raises(TappError, match=r"`stp` contains no .*step\.predict"):
        TAPPTeleprompter(convert="stp").compile(student)


def test_uncopyable_submodule_raises_and_student_is_unchanged():
    locked = Container(lock=threading.Lock(), step=TAPP(SIGNATURE))
    assert TAPPTeleprompter(seed=2).compile(locked).step.prefix != Prefix.default()
    with pytest.raises(TappError, match=r"`steps\[0\]` cannot be copied"):
        TAPPTeleprompter(seed=2).compile(Container(steps=[locked]))
    assert locked.step.prefix == Prefix.default()


@pytest.mark.parametrize(
    "fields",
    [{"question": "q", "answer": "a"}, {"instruction": "Say a.", "input": "q", "output": "a"}],
)
def test_trainset_of_one_task_is_rejected(fields):
    with pytest.raises(TappError, match="LabeledFewShot"):
        TAPPTeleprompter().compile(TAPP(SIGNATURE), trainset=[dspy.Example(**fields)] * 20)
