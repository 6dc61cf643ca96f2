"""Runs jobs on Ray Data. Each worker loads the model, and the driver writes the journal."""

import asyncio
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from itertools import batched, chain, islice
from typing import Any, Self
from unittest.mock import patch

import cloudpickle
import dspy
import pyarrow as pa
from dspy.lm15 import Request, Response

from tapp_dspy.adapters.field_request import mute_truncation_warnings
from tapp_dspy.backends.base import Backend
from tapp_dspy.backends.bridge import build_lm, load_lm
from tapp_dspy.backends.load import get_portable_settings
from tapp_dspy.errors import TappError, describe_error, require_extra
from tapp_dspy.execution.journal import Journal
from tapp_dspy.execution.runner import (
    FatalError,
    Job,
    JobOutcome,
    ProgressCallback,
    ResultRecorder,
    UnavailableError,
    check_connection,
    classify_error,
    disable_history,
    get_concurrency,
    run_job,
)

# The unit of scheduling, and so the maximum work lost when a worker dies.
JOBS_PER_BLOCK = 128
# The blocks that are read ahead of the results.
_BLOCKS_PER_WORKER = 8
# The engine runs one forward pass per core on up to four cores; more do not scale.
_CORES_PER_WORKER = 4


@dataclass(frozen=True)
class WorkerResources:
    """The number of workers, and the CPUs and GPUs that each reserves."""

    size: int
    cpus: int
    gpus: int

    @classmethod
    def from_nodes(
        cls, nodes: Sequence[Mapping[str, float]], size: int | None, in_process: bool
    ) -> Self:
        """Fit `size` workers to `nodes`. Each needs one core unless the model is `in_process`."""
        cpus = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
        gpus = sum(int(node.get("GPU", 0)) for node in nodes) if in_process else 0
        capacity, unit = (gpus, "GPUs") if gpus else (sum(cpus), "cores")
        if (size or 1) > capacity:
            raise TappError(f"{size or 1} workers need as many {unit}; the cluster has {capacity}.")
        if gpus or not in_process:
            return cls(size or gpus or len(cpus), 1, min(gpus, 1))
        if size is None:
            cores = min(_CORES_PER_WORKER, *cpus)
            return cls(sum(count // cores for count in cpus), cores, 0)
        fitting = (n for n in range(max(cpus), 0, -1) if sum(c // n for c in cpus) >= size)
        return cls(size, next(fitting), 0)

    def to_ray_options(self) -> dict[str, Any]:
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}


class Cluster:
    """A Ray cluster. `run_jobs` is a `Runner`, and `lm` is a placeholder with the model's name."""

    def __init__(self, settings: dict[str, Any], in_process: bool, workers: int | None) -> None:
        import ray

        self._settings = settings
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.resources = WorkerResources.from_nodes(nodes, workers, in_process)
        # `max_calls=1` ends the process afterwards, which frees the model's memory.
        load_remotely = ray.remote(max_calls=1, **self.resources.to_ray_options())(_load_identity)
        identity, error = ray.get(load_remotely.remote(settings))
        if not identity:
            raise TappError(error)
        self.lm = build_lm(_PlaceholderBackend(identity, error), cache=False)

    def run_jobs(
        self, jobs: Iterable[Job], journal: Journal, concurrency: int, on_result: ProgressCallback
    ) -> None:
        """Run `jobs` on the workers. Each uses its back end's limit in place of `concurrency`."""
        import ray
        from ray.util.queue import Queue

        recorder = ResultRecorder(journal, on_result)
        blocks = map(_serialize, batched(filter(recorder.needs_run, jobs), JOBS_PER_BLOCK))
        first_blocks = list(islice(blocks, _BLOCKS_PER_WORKER * self.resources.size))
        if not first_blocks:
            return
        # The queue and its reader stay on this node, so that a worker's death loses no input.
        node_id = ray.get_runtime_context().get_node_id()
        placement = {"num_cpus": 0, "label_selector": {"ray.io/node-id": node_id}}
        queue = Queue(actor_options=placement)
        remaining = chain(blocks, [None])
        queue.put_nowait_batch([*first_blocks, next(remaining)])
        # A retry would lose the blocks already read. Ray has no named `max_retries` parameter.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            inputs = ray.data.from_items([0]).map_batches(
                _read_queue, fn_args=[queue], batch_size=1, max_retries=0, **placement
            )
        results = inputs.map_batches(
            Worker,
            fn_constructor_args=[self._settings],
            batch_size=1,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(
                size=min(self.resources.size, len(first_blocks)), max_tasks_in_flight_per_actor=1
            ),
            **self.resources.to_ray_options(),
        )
        # One block goes in for each that comes out, which bounds the input held by Ray.
        for block in results.iter_batches(batch_size=1, batch_format="pyarrow", prefetch_batches=0):
            for key, outcome in _deserialize(block):
                recorder.record(key, outcome)
            queue.put_nowait_batch(list(islice(remaining, 1)))
        recorder.check_backend()


def _read_queue(_: object, queue: Any) -> Iterator[pa.Table]:
    """Yield the blocks in `queue`, up to the None that ends them."""
    while (block := queue.get()) is not None:
        yield block


class Worker:
    def __init__(self, settings: dict[str, Any]) -> None:
        mute_truncation_warnings()
        self._lm = load_lm(cache=False, **settings)

    def __call__(self, block: pa.Table) -> pa.Table:
        with dspy.context(lm=self._lm), disable_history():
            return _serialize(asyncio.run(self._run_block(_deserialize(block))))

    async def _run_block(self, jobs: Sequence[Job]) -> list[Any]:
        semaphore = asyncio.Semaphore(get_concurrency(self._lm))

        async def run_limited(job: Job) -> tuple[str, JobOutcome]:
            async with semaphore:
                outcome = await run_job(job)
            if isinstance(outcome, Exception):  # not every error can be pickled
                outcome = classify_error(outcome)(describe_error(outcome))
            return job.key, outcome

        return [*await asyncio.gather(*map(run_limited, jobs))]


@contextmanager
def connect_cluster(
    address: str | None, model: str | None, workers: int | None = None, **settings: Any
) -> Iterator[Cluster]:
    """Join the cluster at `address` or `$RAY_ADDRESS`, or else start one on this machine."""
    if sys.version_info >= (3, 15):
        raise TappError("--ray needs Python 3.14, because Ray has no build for later versions.")
    settings, in_process = get_portable_settings(model, **settings)
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if address == "local":  # Ray runs any code that it is sent, so keep it off the network
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with require_extra("ray", "--ray"):
        import ray.data
    _init_ray(address)
    try:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        context.target_max_block_size = 1  # or Ray would hold blocks back to merge them
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        with redirect_stdout(sys.stderr):  # Ray reports worker deaths on stdout
            yield Cluster(settings, in_process, workers)
    except ray.exceptions.RayError as error:
        cause = describe_error(getattr(error, "cause", error))[:300]
        raise UnavailableError(f"The Ray job failed: {cause}") from error
    finally:
        ray.shutdown()


def _init_ray(address: str) -> None:
    import ray

    # Even with usage stats disabled, Ray's API server queries the cloud metadata address.
    with patch("ray._private.node.Node.start_api_server"):
        try:
            ray.init(address, include_dashboard=False, log_to_driver=False, logging_level="error")
        except Exception as error:  # Ray raises a bare `Exception` if its start times out
            raise TappError(
                f"Cannot join a Ray cluster at {address}: {describe_error(error)}"
            ) from error


class _PlaceholderBackend(Backend):
    chat, concurrency = False, JOBS_PER_BLOCK

    def __init__(self, identity: str, connection_error: str) -> None:
        self.identity, self._connection_error = identity, connection_error

    def check_connection(self) -> None:
        if self._connection_error:
            raise FatalError(self._connection_error)

    def submit(self, request: Request) -> Future[Response]:
        raise TappError(f"{self.identity} is loaded on Ray workers and cannot be called here.")

    def dump_settings(self) -> dict[str, Any]:
        raise TappError("A model on Ray's workers cannot be saved.")


def _load_identity(settings: dict[str, Any]) -> tuple[str, str]:
    """Return the model's identity, or "" if it cannot be loaded, and any error message."""
    identity = ""
    try:
        lm = load_lm(cache=False, **settings)
        identity = lm.model
        check_connection(lm)
    except (TappError, dspy.DSPyError) as error:
        return identity, describe_error(error)
    return identity, ""


def _serialize(items: Sequence[Any]) -> pa.Table:
    """Pickle `items` together, so that the module they share is serialized once."""
    return pa.table({"pickle": [cloudpickle.dumps(items)]})


def _deserialize(block: pa.Table) -> list[Any]:
    return [item for cell in block["pickle"].to_pylist() for item in cloudpickle.loads(cell)]
