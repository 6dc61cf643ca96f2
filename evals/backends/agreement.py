"""Measures how often other back ends match the in-process engine's greedy answers.

python -m evals.backends.agreement SUPERNI_DIRECTORY local/MODEL NAME...
"""

import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import dspy

from evals.backends.sample import PREFIX, select_short_tasks
from tapp_dspy import TAPP, load_lm
from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.data.task import Task
from tapp_dspy.errors import describe_error


def predict_answers(lm: dspy.LM, tasks: Sequence[Task], categorical: bool) -> Iterator[str]:
    for task in tasks:
        signature = build_text_signature(task.definition, task.labels if categorical else ())
        # Not every server can calibrate, and none scores inferred choices.
        module = TAPP(signature, PREFIX, calibrate=False, read_choices=False, max_tokens=12)
        for instance in task.instances:
            try:
                yield module(input=instance.input, lm=lm).answer
            except dspy.utils.exceptions.DSPyError as error:
                yield f"(failed: {describe_error(error)[:60]})"


def main(directory: str, reference: str, *names: str) -> None:
    logging.getLogger("dspy.clients.lm").setLevel(logging.ERROR)  # truncation is intended
    tasks = select_short_tasks(Path(directory), tasks=60, instances=5)
    task_sets = {
        False: tasks[:20],
        True: [task for task in tasks if 2 <= len(task.labels) <= 5][:8],
    }
    engine = load_lm(reference, cache=False, dtype="float32")
    expected = {
        categorical: [*predict_answers(engine, subset, categorical)]
        for categorical, subset in task_sets.items()
    }
    for name in names:
        lm = load_lm(name, cache=False)
        for categorical, subset in task_sets.items():
            pairs = [
                *zip(expected[categorical], predict_answers(lm, subset, categorical), strict=True)
            ]
            mismatches = [pair for pair in pairs if pair[0] != pair[1]]
            kind = "categorical" if categorical else "free-text"
            print(f"{name}: {len(pairs) - len(mismatches)} of {len(pairs)} {kind} answers agree")
            for local, remote in mismatches:
                print(f"  {local!r} in process, {remote!r} on the server", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
