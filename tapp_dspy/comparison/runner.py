"""Compiles and tests each method on each problem, or resumes doing so."""

import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from math import inf
from pathlib import Path
from statistics import fmean
from typing import Any

import dspy

from tapp_dspy.comparison.examples import format_answer
from tapp_dspy.comparison.journal import open_comparison_journal
from tapp_dspy.comparison.methods import REFERENCE, Method
from tapp_dspy.comparison.optimizers import (
    FEW_SHOT_OPTIMIZERS,
    HAS_GEPA,
    OptimizerInputs,
    run_optimizer,
)
from tapp_dspy.comparison.problems import Examples, Problem
from tapp_dspy.comparison.proposer import build_routing_adapter, mark_as_proposer
from tapp_dspy.comparison.report import build_report
from tapp_dspy.comparison.results import Standings, Trial
from tapp_dspy.comparison.usage import track_usage
from tapp_dspy.comparison.winner import InAdapter
from tapp_dspy.errors import TappError, describe_error, require_extra
from tapp_dspy.evaluation.runner import JOURNAL_FILE
from tapp_dspy.execution.journal import JobResult, Journal
from tapp_dspy.execution.output_directory import check_output_directory
from tapp_dspy.execution.runner import (
    Job,
    ProgressFactory,
    disable_progress,
    get_concurrency,
    run_jobs,
)
from tapp_dspy.reporting.elements import REPORT_FILE, SUMMARY_FILE
from tapp_dspy.reporting.writers import write_html, write_summary

ADAPTERS = ("XMLAdapter", "ChatAdapter", "JSONAdapter")
PROGRAMS_DIRECTORY, WINNER_DIRECTORY, LOG_FILE = "programs", "winner", "optimizers.log"
_NUM_ADAPTER_SELECTION_EXAMPLES = 8


@dataclass
class Comparison:
    """`Comparison(problems, methods, directory, lm).run()`. `tapp` is always among the methods.

    Attributes:
        chat_lm: An instruction-tuned model, for the methods that start with `chat-`.
        proposer: The model that writes instructions for COPRO, MIPROv2, GEPA and SIMBA.
        candidates: The approximate number of prompts that each search may try.
    """

    problems: Sequence[Problem]
    methods: Sequence[Method]
    directory: Path | str
    lm: dspy.BaseLM
    chat_lm: dspy.BaseLM | None = None
    proposer: dspy.BaseLM | None = None
    candidates: int = 6
    seed: int = 1
    progress: ProgressFactory = disable_progress
    announce: Callable[[str], object] = lambda _: None
    # Test results by problem, starting program, adapter and compiled state.
    _test_cache: dict[tuple[str | None, ...], list[JobResult]] = field(init=False, repr=False)

    def run(self) -> Standings:
        """Rank the methods, and write the summary, report and winning programs to `directory`."""
        # Methods compiled by an earlier run stay in the ranking.
        methods = [Method(REFERENCE), *list_stored_methods(self._get_path()), *self.methods]
        self.methods, self._test_cache = [*dict.fromkeys(methods)], {}
        self._validate()
        self._get_path().mkdir(parents=True, exist_ok=True)
        with open_comparison_journal(
            self._get_path(JOURNAL_FILE),
            self.problems,
            self.lm,
            {"chat model": self.chat_lm, "proposer": self.proposer},
            candidates=self.candidates,
            seed=self.seed,
        ) as journal:
            trials = [
                self._run_trial(journal, *pair) for pair in product(self.problems, self.methods)
            ]
            standings = Standings(self.problems, trials, self.lm.model)
            write_summary(standings.summary, self._get_path())
            write_html([build_report(standings)], self._get_path())
            for trial in trials:
                if trial.method == standings.winner:
                    self._save_winner(trial)
        return standings

    def _validate(self) -> None:
        if len({problem.name.casefold() for problem in self.problems}) < max(len(self.problems), 1):
            raise TappError("problems must be non-empty, and their names must be unique.")
        if self.candidates < 2:
            raise TappError(f"candidates must be at least 2, got {self.candidates}.")
        smallest = min(self.problems, key=lambda problem: problem.max_labels)
        for method in self.methods:
            if method.uses_chat_model and self.chat_lm is None:
                raise TappError(f"{method} needs an instruction-tuned model: pass --chat-model.")
            if method.uses_proposer and self.proposer is None:
                raise TappError(f"{method} needs a model to write instructions: pass --proposer.")
            if method.labels > smallest.max_labels:
                available = f"{smallest.max_labels} labels besides its test examples"
                raise TappError(f"{smallest.name} has {available}, too few for {method}.")
            if method.optimizer == "reanchor" and not any(
                p.has_decision_output for p in self.problems
            ):
                raise TappError(f"{method} needs a categorical output: pass --choices.")
            if method.optimizer == "gepa" and not HAS_GEPA:
                raise TappError(f"{method} needs the gepa package, which requires Python 3.14.")
            if method.optimizer == "mipro":
                with require_extra("compare", "MIPROv2"):
                    import optuna  # noqa: F401
        outputs = SUMMARY_FILE, REPORT_FILE, f"{PROGRAMS_DIRECTORY}/**", f"{WINNER_DIRECTORY}/**"
        check_output_directory(
            self._get_path(), job_name="a comparison", markers=[JOURNAL_FILE], patterns=outputs
        )

    def _run_trial(self, journal: Journal, problem: Problem, method: Method) -> Trial:
        self.announce(f"{problem.name}: {method}")
        adapter = self._select_adapter(journal, problem, method) if method.is_stock else None
        key = f"{problem.name}/{method}" + (f" {adapter}" if adapter else "")
        with self._configure_dspy(method, adapter):
            compiled = journal.get(key)
            if not compiled or compiled.error or not self._get_state_path(problem, method).exists():
                journal.append(compiled := self._compile_program(key, problem, method))
            if compiled.error:
                return Trial(problem, method, adapter, compiled)
            program = self._load_program(problem, method)
            # A search often returns its starting program, or one that another search found.
            state = json.dumps(program.dump_state(), default=str)
            cache_key = problem.name, method.start, adapter, state
            for index, result in enumerate(self._test_cache.get(cache_key, [])):
                if not journal.get(f"{key}/{index}"):
                    journal.append(replace(result, key=f"{key}/{index}"))
            tests = self._evaluate_program(journal, key, problem, program, problem.test)
        self._test_cache[cache_key] = tests
        original = method.prepare_program(problem.program)
        is_reworded = _get_instructions(program) != _get_instructions(original)
        return Trial(problem, method, adapter, compiled, tests, is_reworded)

    def _select_adapter(self, journal: Journal, problem: Problem, method: Method) -> str:
        """Select on validation examples, which are not charged to the method's labels or calls.

        The best adapter for a zero-shot prompt is often not the best one with demonstrations.
        """
        examples = problem.validation[:_NUM_ADAPTER_SELECTION_EXAMPLES]
        demos = [*problem.train[: method.labels]] if method.optimizer in FEW_SHOT_OPTIMIZERS else []
        program = problem.program
        if demos:
            program = dspy.LabeledFewShot(len(demos)).compile(program, trainset=demos)

        def score_adapter(adapter: str) -> tuple[float, ...]:
            key = f"{problem.name}/{'chat ' * method.uses_chat_model}{adapter}@{len(demos)}"
            with self._configure_dspy(method, adapter):
                jobs = self._evaluate_program(journal, key, problem, program, examples)
            score, unparsed, calls = (
                fmean(job.result.get(name, worst) for job in jobs)
                for name, worst in (("score", 0), ("unparsed", 1), ("calls", inf))
            )
            return score, -unparsed, -calls  # a fallback to JSON ties with it, but makes two calls

        return max(ADAPTERS, key=score_adapter) if examples else ADAPTERS[0]

    def _configure_dspy(self, method: Method, adapter: str | None) -> AbstractContextManager[None]:
        lm = self.chat_lm if method.uses_chat_model and self.chat_lm else self.lm
        context: AbstractContextManager[None] = dspy.context(
            lm=lm.copy(cache=False),  # cache hits would make later methods look cheaper
            adapter=build_routing_adapter(adapter or ADAPTERS[0]),
            num_threads=get_concurrency(lm),
        )
        return context

    def _compile_program(self, key: str, problem: Problem, method: Method) -> JobResult:
        program, failure = method.prepare_program(problem.program), None
        with track_usage() as usage:
            # ReAnchor leaves a problem with only free-text outputs unchanged.
            if method.optimizer and (method.optimizer != "reanchor" or problem.has_decision_output):
                proposer = self.proposer and mark_as_proposer(self.proposer)
                splits = problem.get_labelled_splits(method.labels)
                inputs = OptimizerInputs(
                    problem.metric, *splits, self.candidates, proposer, self.seed
                )
                try:
                    with _redirect_output(self._get_path(LOG_FILE)):
                        program = run_optimizer(method.optimizer, program, inputs)
                except Exception as error:
                    failure = error
        # Optimizers score a failed call 0 and continue, so a back-end error voids the result.
        if cause := usage.last_error or failure:
            return JobResult(key, error=describe_error(cause))
        (path := self._get_state_path(problem, method)).parent.mkdir(parents=True, exist_ok=True)
        program.save(path)
        return JobResult(key, usage.get_totals())

    def _load_program(self, problem: Problem, method: Method) -> dspy.Module:
        program = method.prepare_program(problem.program)
        program.load(self._get_state_path(problem, method))
        return program

    def _save_winner(self, trial: Trial) -> None:
        program = self._load_program(trial.problem, trial.method)
        winner = InAdapter(program, trial.adapter) if trial.adapter else program
        with _redirect_output(self._get_path(LOG_FILE)):
            winner.save(self._get_path(WINNER_DIRECTORY, trial.problem.name), save_program=True)

    def _evaluate_program(
        self, journal: Journal, key: str, problem: Problem, program: dspy.Module, examples: Examples
    ) -> list[JobResult]:
        keys = [f"{key}/{index}" for index in range(len(examples))]
        concurrency = get_concurrency(dspy.settings.lm)
        executor = ThreadPoolExecutor(concurrency)  # not every program implements `aforward`

        async def run_example(example: dspy.Example) -> dict[str, Any]:
            future = executor.submit(copy_context().run, _score_example, problem, program, example)
            return await asyncio.wrap_future(future)

        try:
            with self.progress(len(keys), "examples") as update_progress:
                calls = (partial(run_example, example) for example in examples)
                run_jobs(map(Job, keys, calls), journal, concurrency, update_progress)
        finally:
            executor.shutdown(wait=False)
        return list(filter(None, map(journal.get, keys)))

    def _get_state_path(self, problem: Problem, method: Method) -> Path:
        return self._get_path(PROGRAMS_DIRECTORY, problem.name, f"{method}.json")

    def _get_path(self, *parts: str) -> Path:
        return Path(self.directory, *parts).expanduser()


def list_stored_methods(directory: Path) -> list[Method]:
    """Return the methods that have been compiled in the comparison `directory`."""
    names = {path.stem for path in (directory / PROGRAMS_DIRECTORY).glob("*/*.json")}
    return [*map(Method.from_name, sorted(names))]


def _get_instructions(program: dspy.Module) -> list[str]:
    return [predictor.signature.instructions for predictor in program.predictors()]


def _score_example(problem: Problem, program: dspy.Module, example: dspy.Example) -> dict[str, Any]:
    """An unparsable completion or an oversized prompt is the method's failure, and scores 0."""
    with track_usage() as usage, dspy.context(trace=[]):  # BestOfN and Refine need a trace
        try:
            prediction = program(**example.inputs())
        except dspy.AdapterParseError, dspy.ContextWindowExceededError:
            prediction = None
        except ValueError, LookupError:  # the program's own code rejected a completion
            if usage.last_error or not usage.counts["calls"]:
                raise
            prediction = None
    score = 0.0 if prediction is None else problem.score_prediction(example, prediction)
    answer = None if prediction is None else format_answer(example, prediction)
    return {"score": score, "unparsed": prediction is None, "answer": answer, **usage.get_totals()}


@contextmanager
def _redirect_output(path: Path) -> Iterator[None]:
    """Append stdout and stderr to `path`, as DSPy's optimizers are verbose."""
    with path.open("a", encoding="utf-8") as log, redirect_stdout(log), redirect_stderr(log):
        yield
