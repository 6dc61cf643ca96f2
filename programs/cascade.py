"""A small model answers, and sends the tickets that it doubts to a larger one.

python programs/cascade.py                 # SmolLM2-360M, then the default model
python programs/cascade.py LARGE [SMALL]   # any names that `tapp models` lists
"""

import csv
import sys
from pathlib import Path
from statistics import fmean
from typing import Literal

import dspy

from tapp_dspy import TAPP, load_lm

TICKETS = Path(__file__).parent.parent / "examples" / "labelled-tickets.csv"
SMALL_MODEL = "local/HuggingFaceTB/SmolLM2-360M"


class Route(dspy.Signature):
    """Decide which team should handle the ticket."""

    ticket: str = dspy.InputField()
    team: Literal["billing", "shipping", "technical"] = dspy.OutputField()


class Cascade(dspy.Module):
    def __init__(self, small: dspy.LM, large: dspy.LM, threshold: float) -> None:
        super().__init__()
        self.route = TAPP(Route)
        self.small, self.large, self.threshold = small, large, threshold

    def forward(self, ticket: str) -> dspy.Prediction:
        first = self.route(ticket=ticket, lm=self.small).get_details()
        if (first.confidence or 0.0) >= self.threshold:
            return dspy.Prediction(team=first.value, sent_on=False)
        return dspy.Prediction(team=self.route(ticket=ticket, lm=self.large).team, sent_on=True)


def main(large_model: str | None = None, small_model: str = SMALL_MODEL) -> None:
    with TICKETS.open(encoding="utf-8") as file:
        examples = [dspy.Example(row).with_inputs("ticket") for row in csv.DictReader(file)]
    small, large = load_lm(small_model), load_lm(large_model)
    print("Threshold  Accuracy  Calls to the large model")
    for threshold in (0.0, 0.5, 0.6, 0.8, 1.0):  # DSPy's cache answers each ticket only once
        cascade = Cascade(small, large, threshold)
        results = cascade.batch(examples, num_threads=64, disable_progress_bar=True)
        accuracy = fmean(one.team == gold.team for one, gold in zip(results, examples, strict=True))
        calls = sum(one.sent_on for one in results)
        print(f"{threshold:9.1f}  {accuracy:8.0%}  {calls:2} of {len(examples)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
