"""Route a ticket, rate its urgency and give it a title, with typed outputs.

python programs/triage.py                   # the default model
python programs/triage.py ollama/llama3.2   # or any name that `tapp models` lists
"""

import sys
from enum import Enum
from typing import Literal

import dspy

from tapp_dspy import TAPP, load_lm

TICKETS = [
    "I was charged twice for my order, please refund one payment.",
    "No hurry, but could you tell me whether you deliver parcels to Norway?",
    "The app crashes on start for all our staff, and we cannot work until it is fixed!",
]


class Urgency(Enum):
    LOW = "can wait"
    HIGH = "urgent"


class Route(dspy.Signature):
    """Decide which team should handle the ticket."""

    ticket: str = dspy.InputField()
    team: Literal["billing", "shipping", "technical"] = dspy.OutputField()


class Rate(dspy.Signature):
    """Decide how soon the ticket needs an answer."""

    ticket: str = dspy.InputField()
    urgency: Urgency = dspy.OutputField()


class Title(dspy.Signature):
    """Write a short subject line for the ticket."""

    ticket: str = dspy.InputField()
    subject: str = dspy.OutputField()


class Triage(dspy.Module):
    def __init__(self) -> None:
        super().__init__()
        self.route = TAPP(Route)
        self.rate = TAPP(Rate)
        self.title = TAPP(Title, max_tokens=32)

    def forward(self, ticket: str) -> dspy.Prediction:
        return dspy.Prediction(
            team=self.route(ticket=ticket).team,
            urgency=self.rate(ticket=ticket).urgency,
            subject=self.title(ticket=ticket).subject,
        )


def main(model: str | None = None) -> None:
    triage = Triage()
    with dspy.context(lm=load_lm(model)):
        for ticket in TICKETS:
            result = triage(ticket=ticket)
            print(f"{result.team:11}{result.urgency.name:6}{result.subject}")


if __name__ == "__main__":
    main(*sys.argv[1:])
