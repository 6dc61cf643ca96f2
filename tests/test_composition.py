"""TAPP among DSPy's other modules, optimizers and tools."""

import asyncio
import json

import dspy
from dspy.utils.callback import BaseCallback

from tapp_dspy import TAPP, Prefix, TAPPTeleprompter
from tapp_dspy.backends.base import RequestHints
from tests.support import Scripted

PREFIX_START = Prefix.default().open_demos[0].text


class Pipeline(dspy.Module):
    def __init__(self):
        super().__init__()
        self.topic = TAPP("text -> topic")
        self.explain = dspy.ChainOfThought("topic -> answer")

    def forward(self, text):
        return self.explain(topic=self.topic(text=text).topic)


def reply_in_either_format(request):
    return "<plan>p</plan><answer>a</answer>" if request.system else " sport"


def test_a_neighbour_keeps_its_own_adapter():
    backend = Scripted(reply_in_either_format)
    with dspy.context(lm=backend.lm()):
        assert Pipeline()(text="Goal!").answer == "a"
    assert [prompt.startswith(PREFIX_START) for prompt in backend.prompts] == [True, False]


def test_bootstrapped_demos_follow_the_prefix_and_survive_saving(tmp_path):
    trainset = [dspy.Example(text="Goal!", answer="a").with_inputs("text")]
    with dspy.context(lm=Scripted(reply_in_either_format).lm()):
        compiled = dspy.BootstrapFewShot(metric=lambda *_: True).compile(
            Pipeline(), trainset=trainset
        )
    compiled.save(tmp_path / "program", save_program=True)
    prompt = dspy.load(tmp_path / "program", allow_pickle=True).topic.render(text="Vote!")
    assert prompt.startswith(PREFIX_START)
    assert prompt.endswith("Input: Goal!\nOutput: sport\n\nInput: Vote!\nOutput:")


def test_history_usage_and_callbacks_see_the_call():
    seen = []

    class Recorder(BaseCallback):
        def on_lm_end(self, call_id, outputs, exception=None):
            seen.append("lm")

        def on_module_end(self, call_id, outputs, exception=None):
            seen.append(outputs.topic)

    module = TAPP("text -> topic")
    with dspy.context(lm=Scripted(" sport").lm(), track_usage=True, callbacks=[Recorder()]):
        usage = module(text="Goal!").get_lm_usage()
    assert usage["scripted/model"]["prompt_tokens"] == 10
    assert module.history[0]["messages"][0]["content"] == module.render(text="Goal!")
    assert seen == ["lm", "sport"]


def test_best_of_n_and_parallel():
    replies = iter([" bad", " good", " bad"])
    best = dspy.BestOfN(TAPP("q -> a"), 3, lambda _, result: float(result.a == "good"), 1.0)
    with dspy.context(lm=Scripted(lambda request: next(replies)).lm()):
        assert best(q="?").a == "good"
    with dspy.context(lm=Scripted(" 7").lm()):
        pairs = [(TAPP("q -> a: int"), {"q": "?"}), (TAPP("q -> a"), {"q": "?"})]
        assert [result.a for result in dspy.Parallel()(pairs)] == [7, "7"]


def test_streamify_ends_with_the_prediction():
    async def last():
        with dspy.context(lm=Scripted(reply_in_either_format).lm()):
            return [item async for item in dspy.streamify(Pipeline())(text="Goal!")][-1]

    assert asyncio.run(last()).answer == "a"


def test_each_step_has_its_own_model_across_copies_threads_and_asyncify():
    first, second = Scripted(" sport"), Scripted(reply_in_either_format)
    program = Pipeline()
    program.topic.set_lm(first.lm())
    program.explain.set_lm(second.lm())
    assert asyncio.run(dspy.asyncify(program.deepcopy())(text="Goal!")).answer == "a"
    examples = [dspy.Example(text=str(n)).with_inputs("text") for n in range(40)]
    assert [one.answer for one in program.batch(examples, num_threads=8)] == ["a"] * 40
    assert {prompt.startswith(PREFIX_START) for prompt in first.prompts} == {True}
    assert {prompt.startswith(PREFIX_START) for prompt in second.prompts} == {False}


def test_as_a_tool_of_react():
    topic, base = TAPP("text -> topic"), Scripted(" sport")
    topic.set_lm(base.lm())

    def find_topic(text: str) -> str:
        return topic(text=text).topic

    def step(tool, **args):
        calls = {"tool_calls": [{"name": tool, "args": args}]}
        return json.dumps({"next_thought": "t", "tool_calls": calls})

    replies = iter([step("find_topic", text="Goal!"), step("submit", answer="a")])
    agent = Scripted(lambda _: next(replies))
    with dspy.context(lm=agent.lm(), adapter=dspy.JSONAdapter()):
        assert dspy.ReAct("question -> answer", [find_topic])(question="?").answer == "a"
    assert base.prompts == [topic.render(text="Goal!")]
    assert ["sport" in str(request) for request in agent.requests] == [False, True]


def test_adapter_callbacks_fire_and_the_adapter_does_not_leak_into_the_lm_call():
    events = []

    class Recorder(BaseCallback):
        def on_adapter_format_end(self, call_id, outputs, exception=None):
            events.append(outputs.messages[0].text[-20:])

        def on_lm_start(self, call_id, instance, inputs):
            events.append(dspy.settings.adapter)

        def on_adapter_parse_end(self, call_id, outputs, exception=None):
            events.append(outputs)

    outer = dspy.JSONAdapter()
    with dspy.context(lm=Scripted(" sport").lm(), adapter=outer, callbacks=[Recorder()]):
        TAPP("text -> topic")(text="Goal!")
    assert events == ["Input: Goal!\nOutput:", outer, {"topic": "sport"}]


def test_converted_react_calls_its_tool_and_sees_the_result():
    def get_height(peak: str) -> int:
        """Give the height in metres."""
        return 1345

    calls = iter([("get_height", {"peak": "Ben Nevis"}), ("submit", {"answer": 1345})])

    def script(request):
        if RequestHints.from_request(request).json_schema is None:
            return " I will use a tool."
        return json.dumps(dict(zip(("name", "args"), next(calls), strict=True)))

    agent = dspy.ReAct("question -> answer: int", [get_height], max_iters=1)
    with dspy.context(lm=(backend := Scripted(script)).lm()):
        assert TAPPTeleprompter(convert=True).compile(agent)(question="How high?").answer == 1345
    assert 'get_height {"peak": string} Give the height in metres.' in backend.prompts[0]
    assert "Result: 1345" in backend.prompts[-1]
    variants = [RequestHints.from_request(backend.requests[i]).json_schema["anyOf"] for i in (1, 3)]
    assert [len(one) for one in variants] == [2, 1]  # the last turn may only submit
