"""Executes a plan in an output directory, or resumes it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import dspy

from tapp_dspy.adapters.answer import Answer, CompletionParseError
from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.analyses import Analysis, build_attention_analysis, build_judge_analysis
from tapp_dspy.evaluation.module_query import ModuleQuery
from tapp_dspy.evaluation.outputs import format_output
from tapp_dspy.evaluation.plan import Plan
from tapp_dspy.evaluation.protocols import Protocol, Query
from tapp_dspy.evaluation.record import (
    LOG_FILE,
    PREDICTIONS_FILE,
    EvalSample,
    EvalSpec,
    Run,
)
from tapp_dspy.evaluation.resume import SETTINGS_FOR_REUSE, prepare_directory
from tapp_dspy.evaluation.stopwatch import Stopwatch
from tapp_dspy.execution.call_result import CallResult
from tapp_dspy.execution.journal import JobResult, Journal, open_journal
from tapp_dspy.execution.runner import (
    Job,
    ProgressFactory,
    Runner,
    disable_progress,
    get_concurrency,
    run_jobs,
)
from tapp_dspy.reporting.elements import REPORT_FILE, SUMMARY_FILE
from tapp_dspy.utils.files import write_atomic
from tapp_dspy.utils.statistics import group_by

JOURNAL_FILE = "journal.jsonl"

ResultsByCall = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class EvalCallResult(CallResult):
    """If a call answers several tasks, `outputs` has the prediction and confidence of each."""

    prediction: str
    truncated: bool
    seconds: float
    outputs: Mapping[str, Mapping[str, Any]] | None = None


@dataclass
class Evaluation:
    """`Evaluation(plan, directory, lm).run()`. A plan with only baselines needs no `lm`.

    Attributes:
        reuse: Directories of runs of the same model, whose answers replace calls here.
        training_clusters: The clusters and tables that `lm` was tuned on.
    """

    plan: Plan
    directory: Path
    lm: dspy.BaseLM | None = None
    judge: dspy.BaseLM | None = None
    reuse: Sequence[Path] = ()
    progress: ProgressFactory = disable_progress
    runner: Runner = run_jobs
    training_clusters: Sequence[str] = ()

    def run(self) -> Run:
        """Make the calls that the journal in `directory` lacks, and return all rows."""
        log = self.plan.build_log(self.lm and self.lm.model, self.judge and self.judge.model)
        log.tuned_on = list(self.training_clusters)
        reusable = _load_reusable_results(self.reuse, log.settings)
        analyses = [build_attention_analysis(self.lm)] if log.settings.attention else []
        analyses += [build_judge_analysis(self.judge)] if self.judge else []
        prepare_directory(self.directory, log)
        run = Run(log, [row.model_copy() for row in self.plan.rows])
        settings = log.settings.model_dump(mode="json")
        with open_journal(self.directory / JOURNAL_FILE, settings) as journal:
            write_atomic(self.directory / LOG_FILE, [json.dumps(log.model_dump())])
            for stale_file in (SUMMARY_FILE, REPORT_FILE):
                (self.directory / stale_file).unlink(missing_ok=True)
            self._run_calls(run, journal, reusable)
            for analysis in analyses:
                self._run_analysis(run, journal, analysis)
            write_atomic(self.directory / PREDICTIONS_FILE, map(EvalSample.to_line, run.rows))
        return run

    def _run_calls(self, run: Run, journal: Journal, reusable: ResultsByCall) -> None:
        rows_by_call = group_by(run.rows, lambda row: row.call)
        with (
            (self.directory / PREDICTIONS_FILE).open("w", encoding="utf-8", buffering=1) as file,
            self.progress(len(self.plan.queries), "calls") as update_progress,
            dspy.context(lm=self.lm),
        ):

            def record_result(job_result: JobResult, resumed: bool) -> None:
                result = dict(job_result.result)
                outputs = result.pop("outputs", {})
                for row in rows_by_call[job_result.key]:
                    vars(row).update(result | outputs.get(row.task, {}), error=job_result.error)
                    file.write(row.to_line())
                update_progress(job_result, resumed)

            file.write("".join(row.to_line() for row in run.rows if row.call is None))
            jobs = self._build_jobs(journal, reusable)
            self.runner(jobs, journal, get_concurrency(self.lm), record_result)

    def _run_analysis(self, run: Run, journal: Journal, analysis: Analysis) -> None:
        answered = (row for row in run.rows if row.prediction is not None)
        row_jobs = [(row, job) for row in answered if (job := analysis.build_job(run, row))]
        jobs = {job.key: job for _, job in row_jobs}
        with self.progress(len(jobs), analysis.unit) as update_progress:
            run_jobs(jobs.values(), journal, analysis.concurrency, update_progress)
        for row, job in row_jobs:
            if stored := journal.get(job.key):
                vars(row).update(stored.result, analysis_error=stored.error or row.analysis_error)

    def _build_jobs(self, journal: Journal, reusable: ResultsByCall) -> Iterator[Job]:
        max_tokens = self.plan.experiment.max_tokens
        config = {"max_tokens": max_tokens} if max_tokens else {}
        run_query = partial(_run_query, self.plan.protocol, config, Stopwatch(uuid4()))
        for call, query in self.plan.queries.items():
            if call in reusable and ((stored := journal.get(call)) is None or stored.error):
                journal.append(JobResult(call, reusable[call]))
            yield Job(call, partial(run_query, query))


async def _run_query(
    protocol: Protocol, config: dict[str, Any], stopwatch: Stopwatch, query: Query
) -> dict[str, Any]:
    answers, seconds = await stopwatch.time_call(partial(_get_answers, query, config))

    def get_prediction(answer: Answer) -> str:
        # The paper's decoding scores the raw text. The others score the value that users receive.
        is_raw = query.decoding == "text" or None in answers
        return protocol.parse_answer(answer.text if is_raw else format_output(answer.value))

    *earlier, last = answers.values()
    outputs = {
        name: {"prediction": get_prediction(answer), "confidence": answer.confidence}
        for name, answer in answers.items()
        if earlier
    }
    is_failed = None in answers and isinstance(query, ModuleQuery)  # `tapp run` writes no answer
    return EvalCallResult.from_answer(
        last,
        *earlier,
        prediction="" if is_failed else get_prediction(last),
        truncated=any(answer.truncated for answer in answers.values()),
        seconds=seconds,
        outputs=outputs or None,
    ).to_dict()


async def _get_answers(query: Query, config: dict[str, Any]) -> dict[Any, Answer]:
    """Return the answers by output field. One that could not be parsed has the key None."""
    try:
        prediction = await query.module().acall(**query.get_inputs(), config=config)
    except CompletionParseError as error:  # scored as wrong: excluding it would raise the score
        return {None: error.answer}
    return {name: prediction.get_details(name) for name in query.module().signature.output_fields}


def _load_reusable_results(directories: Sequence[Path], settings: EvalSpec) -> ResultsByCall:
    result_fields = {field.name for field in fields(EvalCallResult)}
    results: dict[str, dict[str, Any]] = {}
    for directory in directories:
        run = Run.load(directory)
        for name in SETTINGS_FOR_REUSE:
            stored, current = getattr(run.record.settings, name), getattr(settings, name)
            if stored != current:
                raise TappError(f"Cannot reuse {directory}: its {name} is {stored}, not {current}.")
        answered = (row for row in run.rows if row.call and row.prediction is not None)
        for call, rows in group_by(answered, lambda row: row.call or "").items():
            outputs = {
                row.task: row.model_dump(include={"prediction", "confidence"}) for row in rows
            }
            results[call] = rows[0].model_dump(include=result_fields) | {"outputs": outputs}
    return results
