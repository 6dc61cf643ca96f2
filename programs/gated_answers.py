"""Retrieve a passage, check that it can answer the question, and only then extract the answer.

python programs/gated_answers.py [MODEL]
"""

import re
import sys
from typing import Literal

import dspy

from tapp_dspy import TAPP, load_lm

PASSAGES = {
    "delivery": "Standard delivery takes four working days.",
    "returns": "You can return an item within 30 days, as long as it is unused.",
    "opening hours": "The support desk opens at 9 am and closes at 5 pm.",
}
QUESTIONS = [
    "How long does standard delivery take?",
    "When does the support desk close?",
    "Who founded the company?",
]


# A small model sorts a question by subject far better than it judges a passage's relevance.
class Gate(dspy.Signature):
    """Give the subject of the customer's question."""

    question: str = dspy.InputField()
    subject: Literal["delivery", "returns", "opening hours", "something else"] = dspy.OutputField()


class Extract(dspy.Signature):
    """Answer the question with a few words from the passage."""

    passage: str = dspy.InputField()
    question: str = dspy.InputField()
    answer: str = dspy.OutputField()


def retrieve(question: str) -> tuple[str, str]:
    """The subject and passage that share the most words with it. Put your own retriever here."""
    words = set(re.findall(r"\w+", question.lower()))
    return max(PASSAGES.items(), key=lambda one: len(words & set(one[1].lower().split())))


class GatedAnswers(dspy.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = TAPP(Gate)
        self.extract = TAPP(Extract, max_tokens=32)

    def forward(self, question: str) -> dspy.Prediction:
        subject, passage = retrieve(question)
        if self.gate(question=question).subject != subject:
            return dspy.Prediction(answer=None)
        answer = self.extract(passage=passage, question=question).answer
        # A question can slip through the gate, and the model then makes an answer up.
        return dspy.Prediction(answer=answer if answer.lower() in passage.lower() else None)


def main(model: str | None = None) -> None:
    program = GatedAnswers()
    with dspy.context(lm=load_lm(model)):
        for question in QUESTIONS:
            print(question, "->", program(question=question).answer or "(not in the passages)")


if __name__ == "__main__":
    main(*sys.argv[1:])
