"""Extract a nested record, an optional field and several labels from each order.

python programs/extract.py                   # the default model
python programs/extract.py ollama/llama3.2   # or any name that `tapp models` lists
"""

import datetime
import sys
from typing import Literal

import dspy
from pydantic import BaseModel, Field

from tapp_dspy import TAPP, load_lm

MESSAGES = [
    "Please send two desk lamps and a kettle to Leeds by 3 May 2027. My voucher is SPRING10.",
    "I need 12 mugs in Cardiff on 20 June 2027, gift wrapped, and an invoice for them.",
]


class Item(BaseModel):
    name: str
    quantity: int = Field(ge=1)


class Order(BaseModel):
    items: list[Item]
    city: str
    delivery_date: datetime.date


class ReadOrder(dspy.Signature):
    """Extract the order."""

    message: str = dspy.InputField()
    order: Order = dspy.OutputField()


class FindVoucher(dspy.Signature):
    """Extract the voucher code."""

    message: str = dspy.InputField()
    voucher: str | None = dspy.OutputField()


class TagExtras(dspy.Signature):
    """Which extras does the customer ask for?"""

    message: str = dspy.InputField()
    extras: list[Literal["gift wrap", "invoice", "assembly"]] = dspy.OutputField()


def main(model: str | None = None) -> None:
    read_order, find_voucher, tag_extras = TAPP(ReadOrder), TAPP(FindVoucher), TAPP(TagExtras)
    with dspy.context(lm=load_lm(model)):
        for message in MESSAGES:
            print(read_order(message=message).order.model_dump_json())
            voucher = find_voucher(message=message).voucher
            print(f"  voucher: {voucher}, extras: {tag_extras(message=message).extras}")


if __name__ == "__main__":
    main(*sys.argv[1:])
