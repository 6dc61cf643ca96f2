"""The benchmark entries. Each is timed in a separate process, after a warm-up."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter

import psutil

from evals.benchmark import interfaces, peers
from evals.benchmark.peers import Runner, Setup
from evals.benchmark.workloads import STOPS, Workload
from tapp_dspy.adapters.replies import extract_answer

OURS = "tapp-dspy"
BULK_WORKLOADS = ("classification", "generation")


@dataclass(frozen=True)
class Entry:
    """An engine or interface that runs every `step`-th row of `workloads` (by default, of all)."""

    name: str
    start: Callable[[Setup], AbstractContextManager[Runner]]
    workloads: Sequence[str] = BULK_WORKLOADS
    step: int = 1
    is_peer: bool = True

    def is_comparable(self, workload: Workload) -> bool:
        """Peers that generate are not constrained to the choices, so their labels can differ."""
        return not (self.is_peer and workload.rows[0].choices) or self.name == "lm-eval"


@dataclass(frozen=True)
class Timing:
    rows_per_second: float
    peak_megabytes: int
    answers: list[str]

    def summarize(self, reference: Sequence[str]) -> dict[str, float]:
        """Return the results to store. They exclude `answers`, which contain data set text."""
        matches = [*map(str.__eq__, self.answers, reference)]
        return {
            "rows_per_second": round(self.rows_per_second, 3),
            "peak_megabytes": self.peak_megabytes,
            "same": sum(matches),
            "compared": len(matches),
        }


def list_entries(setup: Setup) -> list[Entry]:
    def build_entry(
        name: str, interface: interfaces.Interface, workloads: Sequence[str], dtype: str = ""
    ) -> Entry:
        start = partial(interfaces.start_interface, interface=interface, dtype=dtype)
        return Entry(name, start, workloads, is_peer=False)

    llama = partial(peers.start_llama_server, flags="-fa off -cram 0")
    servers = [
        Entry("llama-server, 1 slot", partial(llama, slots=1), ()),
        Entry("llama-server, 8 slots", partial(llama, slots=8)),
    ]
    openvino = Entry("openvino-genai", peers.start_openvino, ())
    lm_eval = Entry("lm-eval", peers.start_lm_eval, ["classification"], step=16)
    prepare_evaluate = interfaces.prepare_evaluate
    return [
        build_entry(OURS, interfaces.prepare_backend, ()),
        *(servers if setup.llama_gguf and setup.llama_server else []),
        *([openvino] if setup.openvino_gguf and find_spec("openvino_genai") else []),
        Entry("generate_batch", peers.start_generate_batch, step=2),
        *([lm_eval] if find_spec("lm_eval") else []),
        Entry("generate loop", peers.start_generate_loop, step=16),
        build_entry("batch", interfaces.prepare_batch, BULK_WORKLOADS),
        build_entry("async", interfaces.prepare_async, BULK_WORKLOADS),
        build_entry("Evaluate, 64 threads", partial(prepare_evaluate, 64), BULK_WORKLOADS),
        build_entry("Evaluate, 8 threads", partial(prepare_evaluate, None), BULK_WORKLOADS),
        build_entry("tapp run", interfaces.prepare_cli, BULK_WORKLOADS),
        build_entry("batch, 10x the rows", interfaces.prepare_tenfold_batch, ["classification"]),
        build_entry("no prefix", interfaces.prepare_without_prefix, ["classification"]),
        build_entry("int8", interfaces.prepare_backend, BULK_WORKLOADS, dtype="int8"),
    ]


def time_in_subprocess(
    entry: Entry, setup: Setup, warm_up: Workload, workloads: Sequence[Workload]
) -> dict[str, Timing]:
    selected = [w for w in workloads if not entry.workloads or w.name in entry.workloads]
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return (
            pool.submit(_time_entry, entry, setup, warm_up, selected).result() if selected else {}
        )


def _time_entry(
    entry: Entry, setup: Setup, warm_up: Workload, workloads: Sequence[Workload]
) -> dict[str, Timing]:
    logging.disable(logging.WARNING)
    timings = {}
    with entry.start(setup) as prepare:
        prepare(warm_up.subsample(2 * entry.step - 1))()
        for workload in workloads:
            run = prepare(workload.subsample(entry.step))
            start = perf_counter()
            answers = run()
            rate = len(answers) / (perf_counter() - start)
            answers = [extract_answer(answer, STOPS)[0] for answer in answers]
            timings[workload.name] = Timing(rate, _get_peak_megabytes(), answers)
    return timings


def _get_peak_megabytes() -> int:
    """Return the peak RSS of the child server if there is one, or else of this process."""
    children = (child for child in psutil.Process().children() if "server" in child.name())
    status = Path(f"/proc/{next(children, psutil.Process()).pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024
