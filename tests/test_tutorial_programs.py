"""Stock DSPy programs of the kinds in its tutorials run on a real base model once converted."""

import dataclasses
import datetime
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from typing import Annotated, Literal

import dspy
import pytest
from dspy.experimental import Choice, Noul, Score
from pydantic import BaseModel, Field, TypeAdapter

from tapp_dspy import TAPP, TAPPTeleprompter, load_lm
from tests.support import SMALL_MODEL


class Priority(Enum):
    LOW = "low"
    HIGH = "high"


class Address(BaseModel):
    city: str
    postcode: str | None = None


class Shop(BaseModel):
    name: str = Field(description="the name of the shop", max_length=40)
    address: Address


@dataclasses.dataclass
class Item:
    name: str
    quantity: int


class Email(dspy.Signature):
    """Classify the email."""

    subject: str = dspy.InputField()
    body: str = dspy.InputField()
    priority: Priority = dspy.OutputField()
    needs_reply: bool = dspy.OutputField(desc="whether the sender expects an answer")
    deadline: str | None = dspy.OutputField()


class Rag(dspy.Module):
    def __init__(self):
        super().__init__()
        self.write_query = dspy.Predict("question -> query")
        self.respond = dspy.ChainOfThought("context: list[str], question -> response")

    def forward(self, question):
        query = self.write_query(question=question).query
        return self.respond(context=[f"About {query}:", "Lima is in Peru."], question=question)


class Outline(dspy.Module):
    def __init__(self):
        super().__init__()
        self.plan = dspy.Predict(build_signature("Give two headings.", list[str], max_length=2))
        self.writers = [dspy.Predict("heading -> sentence")]

    def forward(self, text):
        headings = self.plan(text=text).value
        return dspy.Prediction(value=[self.writers[0](heading=one).sentence for one in headings])


def build_signature(instruction, annotation, input_type=str, **options):
    output = dspy.OutputField(**options)
    fields = {"text": (input_type, dspy.InputField()), "value": (annotation, output)}
    return dspy.Signature(fields, instruction)


def build_case(instruction, annotation, text, input_type=str, **options):
    program = dspy.Predict(build_signature(instruction, annotation, input_type, **options))
    return program, {"text": text}, {"value": annotation}


def get_population(city: str) -> int:
    """Give the population of a city."""
    return 7000


SHOP = "Corner Books is a shop in Leeds."
HISTORY = dspy.History(messages=[{"question": "What is the capital of Peru?", "answer": "Lima"}])
QUESTION = {"question": "What is the capital of Peru?"}
Topics = Literal["price", "battery", "screen"]
Team = Choice[("billing", "charges and invoices"), ("shipping", "deliveries")]
PROGRAMS = {
    "question answering": (dspy.Predict("question -> answer"), QUESTION, {"answer": str}),
    "chain of thought": (
        dspy.ChainOfThought("question -> answer: float"),
        {"question": "What is 2 + 3?"},
        {"reasoning": dspy.Reasoning, "answer": float},
    ),
    "several outputs": (
        dspy.Predict(Email),
        {"subject": "Outage", "body": "Please fix it by Friday."},
        {"priority": Priority, "needs_reply": bool, "deadline": str | None},
    ),
    "retrieval": (Rag(), QUESTION, {"response": str}),
    "two stages": (Outline(), {"text": "Tea"}, {"value": list[str]}),
    "history": (
        dspy.Predict("history: dspy.History, question -> answer"),
        {"history": HISTORY, "question": "And of France?"},
        {"answer": str},
    ),
    "agent": (
        dspy.ReAct("question -> answer: int", [get_population], max_iters=1),
        {"question": "How many people live in Oban?"},
        {"answer": int},
    ),
    "best of n": (
        dspy.BestOfN(dspy.Predict("question -> answer: bool"), 2, lambda *_: 0.5, 1.0),
        {"question": "Is ice cold?"},
        {"answer": bool},
    ),
    "sentiment": build_case("Give the sentiment.", Literal["good", "bad"], "I love it."),
    "optional label": build_case("Give the topic.", Topics | None, "Hello."),
    "optional number": build_case("Extract the amount of money.", float | None, "It never came."),
    "several labels": build_case("Tag the review.", list[Topics], "Cheap, but the screen is dim."),
    "set of labels": build_case("Tag the review.", set[Topics], "The battery died."),
    "bounded number": build_case("Rate the review.", int, "Superb, 10 of 10.", ge=1, le=5),
    "short text": build_case("Write a title.", str, SHOP, max_length=12),
    "entities": build_case("Extract the cities.", list[str], "From Paris to Rome."),
    "numbers": build_case("Extract the prices.", list[float], "It is $1,250, or $40 a month."),
    "nested record": build_case("Describe the shop.", Shop, SHOP),
    "list of records": build_case("List the items.", list[Item], "Two pens and a ruler."),
    "dictionary": build_case("Count each fruit.", dict[str, int], "Two pears and six plums."),
    "pair": build_case("Give the city and the year.", tuple[str, int], "Rome, in 1960."),
    "union": build_case("Give the room.", int | str, "Go to room 12."),
    "date": build_case("Give the date.", datetime.date, "We met on 9 March 2021."),
    "time": build_case("Give the time.", datetime.time, "Come at 7 pm."),
    "code": build_case("Write Python.", dspy.Code["python"], "Print hello."),
    "record as input": build_case("Give the city.", str, Address(city="Leeds"), Address),
    "choice": build_case("Route the ticket.", Team, "I was charged twice."),
    "described labels": build_case(
        "Route it.", Annotated[Literal["billing", "shipping"], Team], "?"
    ),
    "noul": build_case("Is it a complaint?", Noul, "It broke."),
    "score": build_case("Rate the review.", Score["poor", "fair", "excellent"], "Superb."),
}


@pytest.fixture(scope="module")
def predictions():
    """All programs run at once, so that the engine batches them."""
    lm = load_lm(SMALL_MODEL, cache=False)

    def run_program(program, inputs):
        converted = TAPPTeleprompter(convert=True).compile(program)
        assert all(isinstance(predictor, TAPP) for predictor in converted.predictors())
        with dspy.context(lm=lm):
            return converted(**inputs)

    with ThreadPoolExecutor(len(PROGRAMS)) as threads:
        return {name: threads.submit(run_program, *case[:2]) for name, case in PROGRAMS.items()}


@pytest.mark.parametrize("name", PROGRAMS)
def test_converted_program_returns_valid_values(predictions, name):
    prediction = predictions[name].result()
    for field, annotation in PROGRAMS[name][2].items():
        value = prediction[field]
        assert TypeAdapter(annotation).validate_python(value, strict=True) == value
        assert value != ""


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("entities", ["Paris", "Rome"]),
        ("date", datetime.date(2021, 3, 9)),
        ("pair", ("Rome", 1960)),
        ("numbers", [1250, 40]),
    ],
)
def test_small_model_gets_easy_extractions_right(predictions, name, expected):
    assert predictions[name].result().value == expected
