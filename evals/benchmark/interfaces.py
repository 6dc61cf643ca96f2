"""This engine, called directly and through each public interface."""

import asyncio
import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Semaphore

import dspy

from evals.benchmark.peers import Runner, Setup
from evals.benchmark.workloads import Workload
from tapp_dspy import load_lm
from tapp_dspy.adapters.field_specs import get_field_specs
from tapp_dspy.adapters.lm_calls import build_call, format_continuations
from tapp_dspy.backends.base import get_scores
from tapp_dspy.backends.bridge import get_backend
from tapp_dspy.cli import app

Timed = Callable[[], Sequence[str]]
Interface = Callable[[dspy.LM, Workload], Timed]


@contextmanager
def start_interface(setup: Setup, interface: Interface, dtype: str = "") -> Iterator[Runner]:
    lm = load_lm(f"local/{setup.model}", cache=False, dtype=dtype or setup.dtype)
    with dspy.context(lm=lm):
        yield partial(interface, lm)


def prepare_backend(lm: dspy.LM, workload: Workload) -> Timed:
    """Submit rendered prompts to the back end. Tokenization is timed, as for the peers."""
    backend = get_backend(lm)
    assert backend is not None
    requests = []
    for row in workload.rows:
        module = row.build_module()
        (spec,) = get_field_specs(module.signature)
        prompt = module.get_adapter_config(lm).build_prompt(spec, [], {"input": row.input})
        requests.append(build_call(lm, {}, prompt, format_continuations(row.choices)).request)

    def run() -> list[str]:
        semaphore = Semaphore(1 if workload.is_sequential else backend.concurrency)
        futures = []
        for request in requests:
            semaphore.acquire()
            futures.append(backend.submit(request))
            futures[-1].add_done_callback(lambda _: semaphore.release())
        answers = []
        for row, future in zip(workload.rows, futures, strict=True):
            scores = get_scores(response := future.result())
            answers.append(row.choices[scores.index(max(scores))] if scores else response.text)
        return answers

    return run


def prepare_without_prefix(lm: dspy.LM, workload: Workload) -> Timed:
    rows = [replace(row, prefix=None) for row in workload.rows]
    return prepare_backend(lm, replace(workload, rows=rows))


def prepare_tenfold_batch(lm: dspy.LM, workload: Workload) -> Timed:
    return prepare_batch(lm, replace(workload, rows=workload.rows * 10))


def prepare_batch(lm: dspy.LM, workload: Workload) -> Timed:
    module, examples = workload.rows[0].build_module(), _to_examples(workload)
    return lambda: [result.answer for result in module.batch(examples, disable_progress_bar=True)]


def prepare_async(lm: dspy.LM, workload: Workload) -> Timed:
    module = workload.rows[0].build_module()

    async def call_all() -> list[str]:
        calls = (module.acall(input=row.input) for row in workload.rows)
        return [result.answer for result in await asyncio.gather(*calls)]

    return lambda: asyncio.run(call_all())


def prepare_evaluate(threads: int | None, lm: dspy.LM, workload: Workload) -> Timed:
    module, examples = workload.rows[0].build_module(), _to_examples(workload)
    evaluate = dspy.Evaluate(devset=examples, metric=lambda *_: 0, num_threads=threads)
    return lambda: [result.answer for _, result, _ in evaluate(module).results]


def prepare_cli(lm: dspy.LM, workload: Workload) -> Timed:
    """Run `tapp run` from file to file, reusing the loaded model."""
    first, temporary = workload.rows[0], TemporaryDirectory()
    directory = Path(temporary.name)
    with (directory / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text"], *([row.input] for row in workload.rows)])
    assert first.prefix is not None
    first.prefix.save(directory / "prefix.json")
    command = ["run", f"{directory}/in.csv", "--column", "text", "--output", f"{directory}/out.csv"]
    command += ["--instruction", first.instruction, "--prefix", f"{directory}/prefix.json"]
    command += ["--model", lm.engine.backend.dump_settings()["model"]]
    command += ["--choices", ",".join(first.choices)] if first.choices else []

    def run() -> list[str]:
        with temporary, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            app(command, standalone_mode=False)
            with (directory / "out.csv").open(newline="") as file:
                return [row["answer"] for row in csv.DictReader(file)]

    return run


def _to_examples(workload: Workload) -> list[dspy.Example]:
    return [dspy.Example(input=row.input).with_inputs("input") for row in workload.rows]
