"""TAPP under an optimizer: its demonstrations of your task go after the prefix.

python programs/optimize.py [MODEL]
"""

import csv
import sys
from pathlib import Path
from typing import Literal

import dspy

from tapp_dspy import TAPP, load_lm
from tapp_dspy.evaluation.metrics import exact_match

TICKETS = Path(__file__).parent.parent / "examples" / "labelled-tickets.csv"
LABELS = 6


class Route(dspy.Signature):
    """Decide which team should handle the ticket."""

    ticket: str = dspy.InputField()
    team: Literal["billing", "shipping", "technical"] = dspy.OutputField()


def main(model: str | None = None) -> None:
    with TICKETS.open(encoding="utf-8") as file:
        examples = [dspy.Example(row).with_inputs("ticket") for row in csv.DictReader(file)]
    evaluate = dspy.Evaluate(devset=examples[LABELS:], metric=exact_match, num_threads=64)
    with dspy.context(lm=load_lm(model)):
        route = TAPP(Route)
        optimized = dspy.BootstrapFewShot(exact_match).compile(route, trainset=examples[:LABELS])
        before, after = evaluate(route).score, evaluate(optimized).score
    print(f"No labels: {before:.0f}% right. With {LABELS}: {after:.0f}%.")


if __name__ == "__main__":
    main(*sys.argv[1:])
