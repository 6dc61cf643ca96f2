"""The threads that run models.

One engine thread drives all models, because a second would start another OpenMP pool on the same
cores. On a CPU with few cores, large batches are sharded among single-threaded workers, which
avoids OpenMP's barrier after every operation.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import torch

from tapp_dspy.errors import TappError

# More workers would contend for the GIL.
_MAX_WORKERS = 4

_engine_thread = ThreadPoolExecutor(1, "tapp-engine")


@cache
def _get_first_pid() -> int:
    return os.getpid()


def require_original_process() -> None:
    """Raise TappError in a fork of a process that has loaded a model, where torch would hang."""
    if os.getpid() != _get_first_pid():
        raise TappError(
            "A local model cannot run in a process that was forked after a model was loaded: "
            "start it with multiprocessing's 'spawn' method, or use threads."
        )


def run_on_engine_thread[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` in inference mode. Raises RuntimeError during interpreter shutdown."""
    require_original_process()
    return _engine_thread.submit(torch.inference_mode()(function))


def get_num_workers(device: torch.device) -> int:
    num_threads = torch.get_num_threads()
    return num_threads if device.type == "cpu" and num_threads <= _MAX_WORKERS else 1


def run_on_workers[T](function: Callable[[T], None], shards: Iterable[T]) -> None:
    """Call `function` on each of `shards` in parallel, and wait for all calls."""
    run = torch.inference_mode()(function)
    for future in [_get_worker(index).submit(run, shard) for index, shard in enumerate(shards)]:
        future.result()


@cache
def _get_worker(index: int) -> ThreadPoolExecutor:
    worker, num_threads = ThreadPoolExecutor(1, f"tapp-worker-{index}"), torch.get_num_threads()
    worker.submit(torch.get_num_threads)  # the first call on a thread resets its count
    worker.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(num_threads)  # the previous call also changed the process default
    return worker
