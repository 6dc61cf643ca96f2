"""Fit a decision's weights to a few labels with DSPy's ReAnchor. The prompt does not change.

python programs/reanchor.py                   # the default model
python programs/reanchor.py ollama/llama3.2   # or any name that `tapp models` lists
"""

import csv
import sys
from pathlib import Path

import dspy
from dspy.experimental import Choice, ReAnchor

from tapp_dspy import TAPP, load_lm

TICKETS = Path(__file__).parent.parent / "examples" / "labelled-tickets.csv"

Team = Choice[
    ("billing", "charges, refunds and invoices"),
    ("shipping", "deliveries and parcels"),
    ("technical", "faults in the app or the website"),
]


class Route(dspy.Signature):
    """Decide which team should handle the ticket."""

    ticket: str = dspy.InputField()
    team: Team = dspy.OutputField()  # type: ignore[valid-type]


def score_team(example: dspy.Example, prediction: dspy.Prediction) -> float:
    return float(prediction.team.value == example.team)


def main(model: str | None = None) -> None:
    with TICKETS.open(encoding="utf-8") as file:
        examples = [dspy.Example(**row).with_inputs("ticket") for row in csv.DictReader(file)]
    optimizer = ReAnchor(score_team)
    with dspy.context(lm=load_lm(model)):
        fitted = optimizer.compile(TAPP(Route), trainset=examples[::2], valset=examples[1::2])
        team = fitted(ticket="My parcel is a week late.").team
    before, after = optimizer.report["val_score_before"], optimizer.report["val_score"]
    print(f"Held-out accuracy: {before:.0%} before, {after:.0%} after. Settings: {fitted.fields}")
    print(team.value, {label: round(value, 2) for label, value in team.probabilities.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
