import json
from itertools import count

import dspy
import pytest

from tapp_dspy import TAPP, Prefix, Search, TAPPTeleprompter, load_pool
from tapp_dspy.prefix.check import check_prefix
from tests.support import Scripted

ROWS = [
    {"instruction": f"Task {task}: say w0, w1 or w2.", "input": f"w{n}", "output": f"w{n}"}
    for task in range(60)
    for n in range(3)
]


def build_backend(seed, identity):
    """Return a back end that answers correctly only after the prefix of `seed`."""
    start = "\n\n".join(demo.text for demo in TAPPTeleprompter(seed=seed).build().demos)

    def get_reply(request):
        prompt = request.messages[-1].text
        return prompt.rpartition("Input: ")[2].split()[0] if prompt.startswith(start) else "no"

    backend = Scripted(get_reply)
    backend.identity = identity
    return backend


def test_search_selects_the_best_seed_and_scores_it_on_held_out_tasks():
    backend = build_backend(3, "scripted/three")
    teleprompter = TAPPTeleprompter(search=Search(ROWS, candidates=5))
    with dspy.context(lm=backend.lm()):
        prefix = teleprompter.compile(TAPP("q -> a")).prefix
        call_count = len(backend.requests)
        assert teleprompter.build() == prefix
    assert len(backend.requests) == call_count
    assert (prefix.source["seed"], prefix.open_demos) == (3, Prefix.default().open_demos)
    assert {result.status for result in check_prefix(prefix)} == {"pass"}
    assert prefix.source["search"]["against built-in"][0] == 100

    def get_instruction(prompt):
        return prompt.rpartition("Definition: ")[2].partition("\n")[0]

    reported = {
        get_instruction(prompt) for prompt in backend.prompts if prompt.count("Definition:") == 1
    }
    rounds = backend.prompts[: -3 * 3 * len(reported)]
    assert len(reported) == prefix.source["search"]["tasks"]
    assert rounds and not reported & set(map(get_instruction, rounds))


def test_time_budget_ends_each_round(monkeypatch):
    monkeypatch.setattr("tapp_dspy.teleprompt.search.monotonic", count(step=10).__next__)
    search = Search(
        ROWS, minutes=25 * 2 / 60, candidates=2, lm=build_backend(2, "scripted/timed").lm()
    )
    prefix = TAPPTeleprompter(search=search).build(load_pool())
    assert prefix.source["search"]["tasks"] == 8  # two blocks of ten seconds


def test_command_resumes_after_a_failed_call(tapp, tmp_path, monkeypatch):
    backend = build_backend(2, "scripted/command")
    get_reply = backend.script
    backend.script = lambda request: 1 / 0 if len(backend.requests) == 30 else get_reply(request)
    monkeypatch.setattr("tapp_dspy.backends.bridge.load_lm", lambda *_, **__: backend.lm())
    (data := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    command = ["prefix", "search", "--data", data, "--candidates", 2, "--output", tmp_path / "p"]
    assert tapp(*command)[0] == 2
    code, _, stderr = tapp(*command)
    assert (code, Prefix.load(tmp_path / "p").source["seed"]) == (0, 2)
    assert "Against no prefix: +100.0" in stderr
    assert len(backend.requests) == 30 * 3 * (2 + 3) + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": ROWS[:6]}, "needs 8 tasks that name their choices, got 2"),
        ({"candidates": 1}, "candidates must be at least 2, got 1"),
        ({"minutes": 0}, "minutes must be positive, got 0"),
        ({"lm": None}, "needs a model"),
    ],
)
def test_search_rejects_invalid_arguments(arguments, message):
    search = Search(**{"data": ROWS, "lm": Scripted("").lm()} | arguments)
    with pytest.raises(ValueError, match=message):
        TAPPTeleprompter(search=search).build()


def test_built_in_prefix_is_kept_unless_the_winner_is_better_or_settings_differ():
    search = Search(ROWS[:24], candidates=2, lm=build_backend(9, "scripted/no-gain").lm())
    prefix = TAPPTeleprompter(search=search).build()
    assert prefix.model_copy(update={"source": Prefix.default().source}) == Prefix.default()
    assert prefix.source["search"]["rejected"]["seed"] == 1
    assert len(TAPPTeleprompter(k=3, search=search).build().demos) == 3


def test_scores_of_an_unidentified_model_are_not_reused():
    for seed in (2, 3):
        backend = build_backend(seed, "scripted/unidentified")
        backend.cacheable = False
        search = Search(ROWS[:24], candidates=3, lm=backend.lm())
        assert TAPPTeleprompter(search=search).build().source["seed"] == seed
