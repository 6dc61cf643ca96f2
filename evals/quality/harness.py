"""Runs methods on problems, resumably, and stores every raw prediction."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dspy
from pydantic_core import to_jsonable_python

from tapp_dspy import TAPP, load_lm
from tapp_dspy.errors import describe_error
from tapp_dspy.execution.journal import open_journal
from tapp_dspy.execution.runner import Job, run_jobs

STOCK_ADAPTERS = {"xml": dspy.XMLAdapter, "chat": dspy.ChatAdapter, "json": dspy.JSONAdapter}
MODULES: dict[str, Callable[[Any], dspy.Module]] = {
    "tapp": TAPP,
    "no-prefix": partial(TAPP, prefix=None),
    "no-encoder": partial(TAPP, encoder=None),
    **dict.fromkeys(STOCK_ADAPTERS, partial(dspy.Predict, max_tokens=128)),
}


@dataclass(frozen=True)
class Problem:
    """A signature with one input and one output, and (input, expected) `examples`."""

    name: str
    signature: type[dspy.Signature]
    examples: Sequence[tuple[str, Any]]


@dataclass(frozen=True)
class Result:
    """`prediction` has a `value` and perhaps `probabilities`, or a `failure` and the `reply`."""

    problem: Problem
    expected: Any
    prediction: Mapping[str, Any]


def get_journal_path(directory: Path, model: str, method: str) -> Path:
    return directory / f"{model.rpartition('/')[2]}.{method}.jsonl"


def run_method(directory: Path, model: str, method: str, problems: Iterable[Problem]) -> None:
    """Store the predictions of `method` on `problems` that `directory` does not have yet."""
    directory.mkdir(parents=True, exist_ok=True)
    # The default budget would take 10 GB more for a 1.7B model in float32.
    lm = load_lm(model, cache=False, token_budget=4096 if "1.7B" in model else 24_576)
    adapter = STOCK_ADAPTERS[method]() if method in STOCK_ADAPTERS else None
    jobs = (
        Job(f"{problem.name}/{index}", partial(_predict, module, text))
        for problem in problems
        for module in [MODULES[method](problem.signature)]
        for index, (text, _) in enumerate(problem.examples)
    )
    path = get_journal_path(directory, model, method)
    with dspy.context(lm=lm, adapter=adapter), open_journal(path, {"model": model}) as journal:
        run_jobs(jobs, journal, 64)


def read_results(path: Path, problems: Iterable[Problem]) -> list[Result]:
    """Return a result for each example of `problems`, or none if the journal `path` lacks any."""
    records = map(json.loads, path.read_text().splitlines()[1:])
    stored = {record["key"]: record["result"] for record in records if not record["error"]}
    results = [
        Result(problem, expected, stored.get(f"{problem.name}/{index}", {}))
        for problem in problems
        for index, (_, expected) in enumerate(problem.examples)
    ]
    return results if all(result.prediction for result in results) else []


async def _predict(module: dspy.Module, text: str) -> dict[str, Any]:
    """A reply that cannot be parsed is a result, so that it is scored as wrong."""
    (input_name,), (output_name,) = module.signature.input_fields, module.signature.output_fields
    try:
        prediction = await module.acall(**{input_name: text})
    except dspy.AdapterParseError as error:
        return {"failure": describe_error(error), "reply": error.lm_response}
    result = {"value": to_jsonable_python(prediction[output_name])}
    if isinstance(module, TAPP):
        result["probabilities"] = dict(prediction.get_details().probabilities)
    return result
