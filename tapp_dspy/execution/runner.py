"""The resumable job runner that all commands use."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from typing import Any

import dspy
from dspy.utils import exceptions

from tapp_dspy.backends.bridge import get_backend
from tapp_dspy.errors import TappError, describe_error
from tapp_dspy.execution.journal import JobResult, Journal

MAX_CONSECUTIVE_FAILURES = 20
# A server that rejects this many inputs before it accepts one is rejecting the request itself.
MAX_INITIAL_REJECTIONS = 1000


class RowError(TappError):
    """An error caused by one job's input, not by the back end."""


class RejectedError(exceptions.LMProviderError):
    """The back end responded without an answer to one input, as a content filter does."""


class UnavailableError(exceptions.LMServerError):
    """The back end did not respond, or failed for a reason that may affect every job."""


class FatalError(exceptions.LMConfigurationError):
    """No job can succeed until the user changes something."""


_ROW_ERRORS = (RowError, exceptions.AdapterParseError, exceptions.ContextWindowExceededError)
_FATAL_ERRORS = (
    exceptions.LMConfigurationError,
    exceptions.LMAuthError,
    exceptions.LMBillingError,
    exceptions.LMUnsupportedFeatureError,
    exceptions.LMUnsupportedModelError,
)
_AVAILABILITY_ERRORS = (
    exceptions.LMTransportError,
    exceptions.LMTimeoutError,
    exceptions.LMRateLimitError,
    exceptions.LMServerError,
    exceptions.LMUnexpectedError,
)


@dataclass(frozen=True)
class Job:
    """`key` identifies the job across runs. `work` returns a JSON-serializable result.

    To run on a cluster, `work` must be picklable and call the LM of the DSPy context.
    """

    key: str
    work: Callable[[], Awaitable[Mapping[str, Any]]]


type JobOutcome = Mapping[str, Any] | Exception
# Receives each result, and whether it comes from an earlier run.
type ProgressCallback = Callable[[JobResult, bool], object]
# Receives the job count and the name of its unit.
type ProgressFactory = Callable[[int, str], AbstractContextManager[ProgressCallback]]
# `run_jobs` or `Cluster.run_jobs`.
type Runner = Callable[[Iterable[Job], Journal, int, ProgressCallback], None]


def get_concurrency(lm: dspy.BaseLM | None) -> int:
    backend = get_backend(lm)
    return int(dspy.settings.num_threads) if backend is None else backend.concurrency


def check_connection(lm: dspy.BaseLM) -> None:
    """Raise if a server of `lm` was unreachable at load time, which changes `lm.model`."""
    if backend := get_backend(lm):
        backend.check_connection()


def disable_progress(total: int, unit: str) -> AbstractContextManager[ProgressCallback]:
    return nullcontext(lambda *_: None)


def run_jobs(
    jobs: Iterable[Job],
    journal: Journal,
    concurrency: int,
    on_result: ProgressCallback = lambda *_: None,
) -> None:
    """Run the `jobs` that have no result in `journal`, `concurrency` at a time, and record them.

    An error fails only its own job, unless the back end is unavailable: then it is raised.
    `jobs` and `on_result` run in the caller's thread, and the work in the caller's DSPy context.
    """
    recorder = ResultRecorder(journal, on_result)
    with disable_history(), _start_event_loop() as loop:
        pending = _PendingJobs(recorder, loop)
        remaining = filter(recorder.needs_run, jobs)
        try:
            while pending.submit(list(islice(remaining, concurrency - pending.count))):
                pending.record_next()
                pending.record_finished()
        except KeyboardInterrupt:
            pending.record_finished()
            raise
    recorder.check_backend()


def disable_history() -> AbstractContextManager[None]:
    """Stop DSPy from keeping the last 10,000 prompts in memory."""
    context: AbstractContextManager[None] = dspy.context(disable_history=True, trace=None)
    return context


def classify_error(error: Exception) -> type[Exception]:
    """Return the picklable type that has the same effect on a run as `error`."""
    if isinstance(error, _ROW_ERRORS):
        return RowError
    if isinstance(error, _FATAL_ERRORS):
        return FatalError
    is_rejection = isinstance(error, dspy.LMError) and not isinstance(error, _AVAILABILITY_ERRORS)
    return RejectedError if is_rejection else UnavailableError


class ResultRecorder:
    """Writes finished jobs to the journal, and raises if the back end is unavailable."""

    def __init__(self, journal: Journal, on_result: ProgressCallback) -> None:
        self._journal = journal
        self._on_result = on_result
        self._has_success = False
        self._last_error: Exception | None = None
        self._consecutive_failures = 0
        self._rejection_count = 0

    def needs_run(self, job: Job) -> bool:
        stored = self._journal.get(job.key)
        if stored is None or stored.error:
            return True
        self._has_success = True
        self._on_result(stored, True)
        return False

    def record(self, key: str, outcome: JobOutcome) -> None:
        if isinstance(outcome, Exception):
            self._count_failure(key, outcome)
            result = JobResult(key, error=describe_error(outcome))
        else:
            self._has_success, self._consecutive_failures = True, 0
            result = JobResult(key, outcome)
        self._journal.append(result)
        self._on_result(result, False)

    def check_backend(self) -> None:
        if self._last_error and not self._has_success:
            raise self._last_error

    def _count_failure(self, key: str, error: Exception) -> None:
        error_type = classify_error(error)
        if error_type is RowError:
            return
        self._last_error = error
        # Retries do not count, or rows on which a server always fails would stop every resume.
        is_first_attempt = self._journal.get(key) is None
        if error_type is RejectedError:
            self._rejection_count += is_first_attempt
            self._consecutive_failures = 0
        else:
            self._consecutive_failures += is_first_attempt
        if error_type is FatalError or self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
            raise error
        if self._rejection_count >= MAX_INITIAL_REJECTIONS:
            self.check_backend()


class _PendingJobs:
    """The `count` jobs that are submitted to `loop` and not yet recorded."""

    def __init__(self, recorder: ResultRecorder, loop: asyncio.AbstractEventLoop) -> None:
        self._recorder, self._loop = recorder, loop
        self._finished: SimpleQueue[asyncio.Task[JobOutcome]] = SimpleQueue()
        self._keys: dict[asyncio.Task[JobOutcome], str] = {}
        self.count = 0

    def submit(self, jobs: Sequence[Job]) -> int:
        """Start `jobs` with one wake-up of the loop's thread, and return the pending count."""
        if jobs:
            self._loop.call_soon_threadsafe(self._create_tasks, jobs)
        self.count += len(jobs)
        return self.count

    def record_next(self) -> None:
        """Wait for a job to finish, and record it."""
        task = self._finished.get()
        self.count -= 1
        self._recorder.record(self._keys.pop(task), task.result())

    def record_finished(self) -> None:
        while not self._finished.empty():
            self.record_next()

    def _create_tasks(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            task = self._loop.create_task(run_job(job))
            self._keys[task] = job.key
            task.add_done_callback(self._finished.put)


async def run_job(job: Job) -> JobOutcome:
    try:
        return await job.work()
    except Exception as error:
        return error


@contextmanager
def _start_event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Run a loop in a new thread, as the caller may have its own. Exiting cancels its tasks."""
    loop = asyncio.new_event_loop()

    def run_loop() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_forever()

    thread = Thread(target=run_loop, name="tapp-runner", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join(timeout=1)  # blocking work cannot be cancelled
