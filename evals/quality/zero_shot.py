"""The zero-shot classifier that a user would otherwise pick, in its multi-label mode."""

from collections.abc import Sequence
from pathlib import Path

from evals.quality.harness import Problem, get_journal_path
from evals.quality.jobs import LABEL_SETS
from tapp_dspy.execution.journal import JobResult, open_journal

MODEL = "facebook/bart-large-mnli"


def run_classifier(directory: Path, problems: Sequence[Problem]) -> None:
    from transformers import pipeline

    classify = pipeline("zero-shot-classification", MODEL, batch_size=8)
    directory.mkdir(parents=True, exist_ok=True)
    with open_journal(get_journal_path(directory, MODEL, "bart"), {"model": MODEL}) as journal:
        for problem in problems:
            for index, (text, _) in enumerate(problem.examples):
                if journal.get(key := f"{problem.name}/{index}") is None:
                    output = classify(text, [*LABEL_SETS[problem.name]], multi_label=True)
                    scores = dict(zip(output["labels"], output["scores"], strict=True))
                    labels = [label for label, score in scores.items() if score >= 0.5]
                    journal.append(JobResult(key, {"value": labels, "probabilities": scores}))
