import asyncio
import itertools
import json
import pickle
import signal
import subprocess
import sys
from functools import partial
from uuid import uuid4

import pytest
from dspy.lm15 import Usage
from dspy.utils.exceptions import DSPyError, LMServerError

from tapp_dspy import TappError, load_lm
from tapp_dspy.backends.base import PromptTooLongError, build_response
from tapp_dspy.evaluation.analyses import compute_attention_ratio
from tapp_dspy.evaluation.protocols import Query
from tapp_dspy.evaluation.record import Run
from tapp_dspy.evaluation.report.verdict import list_warnings
from tapp_dspy.evaluation.runner import Evaluation
from tapp_dspy.evaluation.stopwatch import Stopwatch
from tapp_dspy.evaluation.summary import EvalResults
from tests.evaluation.toy import answer_toy_task, build_plan
from tests.support import ROOT, SMALL_MODEL, Scripted

KILLED_HALFWAY = """
import os, sys
from pathlib import Path
from tapp_dspy.evaluation.runner import Evaluation
from tests.evaluation.toy import build_plan, answer_toy_task
from tests.support import Scripted

def answer_or_die(request):
    return answer_toy_task(request) if len(backend.requests) < 45 else os.kill(os.getpid(), 9)

backend = Scripted(answer_or_die)
Evaluation(build_plan(Path(sys.argv[1]), seeds=[1, 2]), Path(sys.argv[2]), backend.lm()).run()
"""


def run_plan(plan, directory, script=answer_toy_task, **options):
    backend = Scripted(script)
    return EvalResults(Evaluation(plan, directory, backend.lm(), **options).run()), backend


def build_failing_script(text, error):
    def script(request):
        if text in request.messages[-1].text:
            raise error
        return answer_toy_task(request)

    return script


def test_summary_metrics(toy, tmp_path):
    summary = run_plan(build_plan(toy, seeds=[1, 2]), tmp_path)[0].summary
    base, tapp = summary.conditions["base"], summary.conditions["tapp"]
    assert (base.score, base.n, base.deviation, base.outside_choices) == (20, 30, None, 80)
    assert (tapp.score, tapp.n, tapp.seeds, tapp.deviation) == (100, 60, {1: 100, 2: 100}, 0)
    assert (tapp.calls, tapp.input_tokens, tapp.output_tokens, tapp.cost) == (60, 600, 120, None)
    assert base.kinds == {"classification": 20, "generation": 20}
    (gain,) = (d for d in summary.differences if (d.condition, d.against) == ("tapp", "base"))
    assert (gain.overall.mean, gain.overall.n, gain.overall.tasks) == (80, 30, 3)
    assert gain.categories["Title Generation"].sign == 1


def test_prompts_are_sent_once_and_can_be_rebuilt(toy, tmp_path):
    names = ["base", "tapp", "twin", "tapp-few-shot"]
    twin = {"twin": {"source": "rules"}}
    plan = build_plan(toy, conditions=names, define=twin, instances=2, protocol="paper")
    results, backend = run_plan(plan, tmp_path)
    stored = Run.load(tmp_path)
    assert sorted(backend.prompts) == sorted(
        {stored.query(r).prompt() for r in stored.rows if r.call}
    )
    assert len(backend.prompts) == 18
    assert EvalResults(stored).summary == results.summary


def test_rebuilt_prompt_omits_dropped_demos(toy, tmp_path):
    def reject_long_prompts(request):
        if request.messages[-1].text.count("Definition:") > 4:
            raise PromptTooLongError(11, 10, 10)
        return answer_toy_task(request)

    plan = build_plan(toy, conditions=["tapp"], tasks=["task001"], instances=1)
    results, backend = run_plan(plan, tmp_path, reject_long_prompts)
    assert results.run.query(results.run.rows[0]).prompt() == backend.prompts[-1]
    assert list(list_warnings(results)) == [
        "tapp: 1 of the prompts lost demonstrations to fit the context window."
    ]


def test_resumed_run_equals_uninterrupted_run(toy, tmp_path):
    command = [sys.executable, "-c", KILLED_HALFWAY, toy, tmp_path / "killed"]
    assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL
    halfway = EvalResults(Run.load(tmp_path / "killed"))
    assert 0 < halfway.summary.missing < 60 and "unfinished" in next(list_warnings(halfway))
    with (tmp_path / "killed" / "journal.jsonl").open("a") as journal:
        journal.write('{"key": "torn')
    resumed, backend = run_plan(build_plan(toy, seeds=[1, 2]), tmp_path / "killed")
    uninterrupted, _ = run_plan(build_plan(toy, seeds=[1, 2]), tmp_path / "whole")
    assert 45 <= len(backend.requests) <= 45 + Scripted.concurrency + 1
    assert resumed.summary.model_dump_json() == uninterrupted.summary.model_dump_json()
    untimed = [
        [r.model_dump(exclude={"seconds"}) for r in results.run.rows]
        for results in (resumed, uninterrupted)
    ]
    assert untimed[0] == untimed[1]


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        ({"instances": 2}, "--instances or --data"),
        ({"tasks": ["task001"]}, "--tasks or --data"),
        ({"seeds": [2]}, "--seeds"),
        ({"protocol": "paper"}, "--protocol"),
        ({"max_tokens": 5}, "--max-tokens"),
        ({"define": {"tapp": {"source": "rules", "k": 2}}}, "--experiment"),
    ],
)
def test_changed_settings_are_refused_without_writes(toy, tmp_path, change, flag):
    run_plan(build_plan(toy, instances=1), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.json*")}
    with pytest.raises(TappError, match=rf"other settings \({flag}\)"):
        run_plan(build_plan(toy, **{"instances": 1, **change}), tmp_path)
    assert before == {path: path.read_bytes() for path in before}


def test_baseline_run_and_foreign_files_are_not_overwritten(toy, tmp_path):
    Evaluation(build_plan(toy, conditions=["copy-input"]), tmp_path / "baselines").run()
    with pytest.raises(TappError, match=r"other settings \(--conditions\)"):
        Evaluation(build_plan(toy, conditions=["copy-demo"]), tmp_path / "baselines").run()
    (tmp_path / "summary.json").write_text("mine")
    with pytest.raises(TappError, match="not from a run"):
        run_plan(build_plan(toy), tmp_path)


def test_reuse_skips_known_prompts_of_same_model(toy, tmp_path):
    run_plan(build_plan(toy, instances=4), tmp_path / "a")
    extended, backend = run_plan(build_plan(toy), tmp_path / "b", reuse=[tmp_path / "a"])
    assert len(backend.requests) == 2 * 3 * 6
    assert extended.summary == run_plan(build_plan(toy), tmp_path / "c")[0].summary
    backend.identity = "scripted/other"
    with pytest.raises(TappError, match="its model is scripted/model, not scripted/other"):
        Evaluation(build_plan(toy), tmp_path / "d", backend.lm(), reuse=[tmp_path / "a"]).run()


def test_failed_call_is_unscored_and_retried(toy, tmp_path):
    results, _ = run_plan(
        build_plan(toy), tmp_path, build_failing_script("item 7", LMServerError(message="Boom."))
    )
    tapp = results.summary.conditions["tapp"]
    assert (tapp.score, tapp.n, tapp.errors) == (100, 27, 3)
    assert results.compute_difference("tapp", "no-model").overall.n == 27
    assert "6 of the rows failed" in next(list_warnings(results)) and "Boom" in next(
        list_warnings(results)
    )
    again, backend = run_plan(build_plan(toy), tmp_path)
    assert (len(backend.requests), again.summary.conditions["tapp"].errors) == (6, 0)


@pytest.mark.parametrize(
    ("condition", "text", "truncated"), [("base", "\xa0\xa0", True), ("base-choices", "eh", False)]
)
def test_unparsable_completion_scores_zero(toy, tmp_path, condition, text, truncated):
    plan = build_plan(toy, conditions=[condition])
    results, _ = run_plan(
        plan, tmp_path, lambda _: build_response("m", text, Usage(9, 2), truncated=truncated)
    )
    actual = results.summary.conditions[condition]
    assert (actual.score, actual.n, actual.errors) == (0, 30, 0)


def test_unreachable_backend_aborts_and_directory_is_reusable(toy, tmp_path):
    dead = Scripted(build_failing_script("", LMServerError(message="Down.")))
    dead.identity = "scripted/mistyped"
    with pytest.raises(DSPyError):
        Evaluation(build_plan(toy, seeds=[1, 2, 3]), tmp_path, dead.lm()).run()
    assert len(dead.requests) < 40
    assert EvalResults(Run.load(tmp_path)).summary.conditions["base"].score is None
    assert run_plan(build_plan(toy), tmp_path)[0].summary.conditions["base"].score == 20


def test_mixed_models_produce_warning(toy, tmp_path):
    def answer_from_two_revisions(request):
        return build_response(f"m@{len(request.messages[-1].text) > 200}", "odd", Usage(1, 1))

    results, _ = run_plan(build_plan(toy, instances=1), tmp_path, answer_from_two_revisions)
    assert list(list_warnings(results)) == ["The answers mix several models: m@False, m@True."]


def test_judge_rates_each_distinct_generation_answer(toy, tmp_path):
    def rate_answer(request):
        good = "Candidate: secret" in request.messages[-1].text
        return [-99, -99, -99, 0, 0] if good else [0, -99, -99, -99, -99]

    judge = Scripted(rate_answer)
    results, _ = run_plan(build_plan(toy), tmp_path, judge=judge.lm())
    judged = {name: results.judged for name, results in results.summary.conditions.items()}
    assert judged == pytest.approx({"base": 17.5, "tapp": 87.5, "no-model": 0})
    assert results.compute_change("tapp", "judged").mean == pytest.approx(70)
    assert len(judge.requests) == 8 + 10 + 10


def test_judge_failure_keeps_prediction(toy, tmp_path):
    results, _ = run_plan(build_plan(toy, instances=1), tmp_path, judge=Scripted("Fine!").lm())
    tapp = results.summary.conditions["tapp"]
    assert (tapp.score, tapp.judged, tapp.analysis_errors) == (100, None, 1)


def test_attention_ratio_uses_target_instruction_and_input():
    query = Query("AAA AAA", "BB", shots=(("AAA", "BB"),))
    prompt = query.prompt()
    start, last = prompt.index("AAA AAA"), prompt.rindex("BB")
    weights = [(0, start - 1, 9), (start - 1, start + 3, 4), (start + 3, start + 7, 8)]
    weights += [(start + 7, last - 1, 9), (last - 1, last + 2, 2), (last + 2, len(prompt), 9)]
    assert compute_attention_ratio(query, weights) == 3


def test_attention_requires_in_process_model(toy, tmp_path):
    with pytest.raises(TappError, match="require an in-process model"):
        run_plan(build_plan(toy, attention=True), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_real_model_identity_and_attention_are_recorded(toy, tmp_path):
    plan = build_plan(toy, tasks=["task001"], instances=2, attention=True, max_tokens=4)
    results = EvalResults(Evaluation(plan, tmp_path, load_lm(SMALL_MODEL, cache=False)).run())
    model = json.loads((tmp_path / "run.json").read_text())["settings"]["model"]
    assert model.startswith(f"{SMALL_MODEL}@") and "float" in model
    tapp = results.summary.conditions["tapp"]
    assert (tapp.n, tapp.errors) == (2, 0) and tapp.attention > 0
    assert results.compute_change("tapp", "attention").n == 2


def test_time_excludes_start_up(toy, tmp_path, monkeypatch):
    clock = [0.0]

    def answer_after_start_up(request):
        clock[0] += 1 if clock[0] else 500
        return answer_toy_task(request)

    monkeypatch.setattr("tapp_dspy.evaluation.stopwatch.monotonic", lambda: clock[0])
    monkeypatch.setattr(Scripted, "concurrency", 1)
    results, _ = run_plan(build_plan(toy, instances=2), tmp_path, answer_after_start_up)
    assert [results.estimate_seconds(name) for name in ("base", "tapp")] == [6, 6]


def test_category_without_other_tasks_produces_warning(toy, tmp_path):
    results, _ = run_plan(build_plan(toy, conditions=["category"], instances=2), tmp_path)
    assert next(list_warnings(results)).startswith("category: 2 of the prompts had no prefix")


def test_unpickled_stopwatch_warms_up_once_per_worker(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr("tapp_dspy.evaluation.stopwatch.monotonic", lambda: next(clock))
    pickled, call = pickle.dumps(Stopwatch(uuid4())), partial(asyncio.sleep, 0)
    assert [asyncio.run(pickle.loads(pickled).time_call(call))[1] for _ in range(3)] == [0, 1, 1]
