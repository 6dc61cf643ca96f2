"""Scores a predictions file written by another evaluation harness."""

from pathlib import Path
from statistics import fmean

from pydantic import BaseModel, Field

from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.metrics import exact_match, official_rouge_l, rouge_l
from tapp_dspy.evaluation.scoring import compute_scores
from tapp_dspy.utils.validation import parse_json, read_text, validate_model


class PredictionLine(BaseModel):
    prediction: str
    references: tuple[str, ...] = Field(min_length=1)


def score_predictions(path: Path) -> tuple[int, dict[str, float]]:
    """Return the line count and mean scores of `path`, JSONL of `prediction` and `references`."""
    pairs = []
    for line_number, text in enumerate(read_text(path).split("\n"), 1):
        if text.strip():
            location = f"Line {line_number} of {path}"
            line = validate_model(PredictionLine, parse_json(text, location), location)
            pairs.append((line.prediction, line.references))
    if not pairs:
        raise TappError(f"{path} has no predictions.")
    metrics = {
        "Exact match": exact_match,
        "ROUGE-L, official": official_rouge_l,
        "ROUGE-L, any script": rouge_l,
    }
    return len(pairs), {name: fmean(compute_scores(metrics[name], pairs)) for name in metrics}
