"""A stock DSPy program, written for a chat model, runs on a base model with one added line.

python programs/convert.py [MODEL]
"""

import sys

import dspy

from tapp_dspy import TAPPTeleprompter, load_lm

REVIEWS = [
    "I love this kettle: it boils in a minute and looks great.",
    "Terrible headphones. They broke after two days.",
]


class ReviewReader(dspy.Module):
    def __init__(self) -> None:
        super().__init__()
        self.product = dspy.Predict(
            dspy.Signature("review -> product", "Name the product that the review is about.")
        )
        self.sentiment = dspy.Predict("review -> sentiment: Literal['positive', 'negative']")

    def forward(self, review: str) -> dspy.Prediction:
        return dspy.Prediction(
            product=self.product(review=review).product,
            sentiment=self.sentiment(review=review).sentiment,
        )


def main(model: str | None = None) -> None:
    reader = ReviewReader()
    reader = TAPPTeleprompter(convert=True).compile(reader)  # the added line
    with dspy.context(lm=load_lm(model)):
        for review in REVIEWS:
            result = reader(review=review)
            print(f"{result.sentiment:10}{result.product}")


if __name__ == "__main__":
    main(*sys.argv[1:])
