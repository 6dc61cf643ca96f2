"""Run one method on a suite, resumably, and print the scores of every method stored so far.

python -m evals.quality instruct SUPERNI_DIRECTORY runs/quality --model local/... --method tapp
python -m evals.quality optional JOBS_DIRECTORY runs/quality --model local/... --method xml
python -m evals.quality multilabel JOBS_DIRECTORY runs/quality --method bart
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from evals.quality import harness, jobs, scores, superni_tasks, zero_shot
from tapp_dspy.backends.load import DEFAULT_MODEL

SUITES = {
    "instruct": (superni_tasks.load_problems, scores.summarize_tasks),
    "optional": (jobs.load_optional_problems, scores.summarize_fields),
    "multilabel": (jobs.load_multilabel_problems, scores.summarize_labels),
}


def main(
    suite: Literal["instruct", "optional", "multilabel"],
    data: Path,
    output_directory: Path,
    method: Annotated[str | None, typer.Option(help=f"bart, {', '.join(harness.MODULES)}")] = None,
    model: str = DEFAULT_MODEL,
    half: Literal["tuning", "reporting"] = "reporting",
    problem_count: int | None = None,
    row_count: int | None = None,
) -> None:
    load_problems, summarize = SUITES[suite]
    problems = load_problems(data, half)[:problem_count]
    problems = [replace(problem, examples=problem.examples[:row_count]) for problem in problems]
    directory = output_directory / suite / half
    if method == "bart":
        zero_shot.run_classifier(directory, problems)
    elif method:
        harness.run_method(directory, model, method, problems)
    results = {
        path.stem: harness.read_results(path, problems) for path in directory.glob("*.jsonl")
    }
    complete = {name: rows for name, rows in sorted(results.items()) if rows}
    print(*summarize(complete), sep="\n")


if __name__ == "__main__":
    typer.run(main)
