"""Replies go through the whole module, so that every stage of the parser is exercised."""

# ruff: noqa: RUF001
import datetime
from decimal import Decimal
from enum import Enum, auto
from typing import Literal

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from tapp_dspy import TAPP
from tapp_dspy.adapters.field_types import get_field_parser
from tapp_dspy.errors import TappError
from tests.support import Scripted


class Mood(Enum):
    GLAD = "glad"
    SAD = "sad"


class Size(Enum):
    small = auto()
    large = auto()


class Invoice(BaseModel):
    total: float
    codes: list[str] = []


Refund = Literal["refund", "no refund"]
Team = Literal["billing", "shipping"]


def parse_reply(annotation, reply, text="Peru", **field_options):
    fields = {
        "q": (str, dspy.InputField()),
        "city": (annotation, dspy.OutputField(**field_options)),
    }
    module = TAPP(dspy.Signature(fields, "Answer."), None)
    return module(q=text, lm=Scripted(reply, chat=True).lm()).city


@pytest.mark.parametrize(
    ("annotation", "reply", "expected"),
    [
        (str, "<think>Hm.\nInput: x</think>\n\nLima", "Lima"),
        (str, "The template opened this.</think>Lima", "Lima"),
        (str, "[THINK]Hm.[/THINK]Lima", "Lima"),
        (str, "<|channel|>analysis<|message|>Hm.<|end|><|channel|>final<|message|>Lima", "Lima"),
        (str, "\nOutput: Lima", "Lima"),
        (str, "Input: Peru\nOutput: Lima", "Lima"),
        (str, "Definition: Answer.\n\nInput: Peru\nOutput: Lima\n\nInput: Chile", "Lima"),
        (str, "**City:** Lima", "Lima"),
        (str, "Output: **Lima**", "Lima"),
        (str, "```text\nLima\n```", "Lima"),
        (str, "Sure! Here is the capital:\n\n«Lima»", "Lima"),
        (str, '"Yes," she said, "now"', '"Yes," she said, "now"'),
        (str, "Here is Lima. It is large.", "Here is Lima. It is large."),
        (Refund, '"No  Refund".', "no refund"),
        (Refund, "**refund.**", "refund"),
        (Refund, "refund\n\nNot no refund, because it broke.", "refund"),
        (Team, "<think>shipping?</think>billing", "billing"),
        (Team, "billing\nThey were charged twice.", "billing"),
        (Team, "Billing - they were charged twice", "billing"),
        (Team, "**Output:** billing", "billing"),
        (Team, "The answer is: billing.", "billing"),
        (Team, '```json\n{"team": "billing"}\n```', "billing"),
        (Literal["US", "us"], "us", "us"),
        (Literal["U.S.", "U.K."], "u.k", "U.K."),
        (Literal["C", "C++", "C#"], "`c++`", "C++"),
        (Literal["да", "нет"], "„Нет“.", "нет"),
        (Literal["好评", "差评"], "「差评」。", "差评"),
        (Literal["हाँ", "नहीं"], "नहीं।", "नहीं"),
        (Literal[1, 2], "2.", 2),
        (Mood, "Sad", Mood.SAD),
        (Size, "large", Size.large),
        (bool, "No, it is too late.", False),
        (bool, "True", True),
        (Team | None, "None.", None),
        (int, "1,234.", 1234),
        (int, "-7", -7),
        (int, "42 years", 42),
        (int, "12 miles", 12),
        (int, "**42**", 42),
        (int, "12345678901234567890", 12345678901234567890),
        (int, "1.250.000 Einwohner", 1250000),
        (int, "12,34,567", 1234567),
        (int, "2.5 million", 2500000),
        (int, "约3万人", 30000),
        (int, "٤٢", 42),
        (float, "3.14", 3.14),
        (float, "3.141", 3.141),
        (float, "-$0.5", -0.5),
        (float, "$-0.5", -0.5),
        (float, ".5", 0.5),
        (float, "1e-3", 0.001),
        (float, "0,125", 0.125),
        (float, "1.234,56 €", 1234.56),
        (float, "1 234,5", 1234.5),
        (float, "CHF 1'234.50", 1234.5),
        (float, "–45.20", -45.2),
        (float, "(45.20)", -45.2),
        (float, "45.20-", -45.2),
        (float, "minus 3 degrees", -3.0),
        (float, "1/36", 1 / 36),
        (float, "1½ cups", 1.5),
        (float, "70 m²", 70.0),
        (Decimal, "$19.99", Decimal("19.99")),
        (int | None, "N/A", None),
        (str | None, '"Lima"', "Lima"),
        (str | None, "null", None),
        (datetime.date, "**2021-03-09**.", datetime.date(2021, 3, 9)),
        (list[str], 'red, "black, matt", blue', ["red", "black, matt", "blue"]),
        (list[str], "- red\n- black, matt\n\nI hope that helps!", ["red", "black, matt"]),
        (list[str], "['red', 'blue']", ["red", "blue"]),
        (list[str], "None.", []),
        (list[str], "a, b, and c", ["a", "b", "c"]),
        (list[str], '```json\n["E11", "K21.9"]\n```', ["E11", "K21.9"]),
        (list[str], 'Found these:\n```\n["a", "b"]\n```\nAnything else?', ["a", "b"]),
        (list[str], "Here are the codes:\nE11, K21.9", ["E11", "K21.9"]),
        (list[str], "Codes:\n1. E11\n2. K21.9", ["E11", "K21.9"]),
        (list[str], "<think>a, b</think>c, d", ["c", "d"]),
        (list[str], "北京、上海。", ["北京", "上海"]),
        (list[str], "$1,250, $40", ["$1,250", "$40"]),
        (list[str], "E11, K21.9.\n", ["E11", "K21.9"]),
        (list[str], "Acme, Initech Inc.", ["Acme", "Initech Inc."]),
        (list[str], "- **E11**\n- `K21.9`", ["E11", "K21.9"]),
        (list[str], "E11, K21.9\n\nThese are the two codes.", ["E11", "K21.9"]),
        (str | None, "No city is mentioned in the text.", None),
        (str, "**Answer:** Lima", "Lima"),
        *((str, f"{lead}\nOutput: Lima", "Lima") for lead in ("It is:", "Sure!", "Peru")),
        *((str, reply, "Lima") for reply in ("<answer>Lima</answer>", "### Output\nLima")),
        *((str, reply, "Lima") for reply in ("Sure!\n\nLima", "Lima<|im_end|>")),
        (str, "Lima\n\n**Input:** Chile\n**Output:** Santiago", "Lima"),
        (str, "Lima\nOutput: Santiago", "Lima"),
        (str, "Here is my problem:\nit leaks.", "Here is my problem:\nit leaks."),
        (int, "42\n\nExplanation: 6 times 7 is 42.", 42),
        (list[int], "[1,000,000]", [1000000]),
        *(
            (list[str], reply, ["a", "b"])
            for reply in (
                *('The list is ["a", "b"].', '["a", "b"] are the codes', "The codes are: a, b"),
                *("Sure!\na, b", "a, b\nHope this helps!", "I found two codes.\n\n- a\n- b"),
                "1. a 2. b",
            )
        ),
        (list[str], "Boil\nPour it over the tea.\nWait", ["Boil", "Pour it over the tea.", "Wait"]),
        (list[str], "a\nb\n\nThese are the codes.", ["a", "b"]),
        (list[str], "a (x, y), b", ["a (x, y)", "b"]),
        (list[str], "It is cheap.\nIt is small.", ["It is cheap.", "It is small."]),
        (list[str], "There are no codes in the text.", []),
        (list[Team], "billing and shipping", ["billing", "shipping"]),
        *((Team, reply, "billing") for reply in ("The team is **billing**.", '["billing"]')),
        *((Team, reply, "billing") for reply in ("- billing", "Two charges.\n\nAnswer: billing")),
        *((Literal["A", "B"], reply, "B") for reply in ("(B)", "B) Paris")),
        (str | None, '{"city": null, "reason": "absent"}', None),
        (str | None, 'It is {"reason": "first", "city": "Lima"}', "Lima"),
        (list[int], "[100,200,300]", [100, 200, 300]),
        (list[int], "1,2,3", [1, 2, 3]),
        (list[int], "[1,250, 40]", [1250, 40]),
        (list[float], "$1,250, $40", [1250.0, 40.0]),
        (list[float], "1,5; 2,25", [1.5, 2.25]),
        (list[float], "1.5, 2.25.", [1.5, 2.25]),
        (list[Mood], "sad, Glad.", [Mood.SAD, Mood.GLAD]),
        (set[str], '["a", "a"]', {"a"}),
        (tuple[str, int], '["a", 1]', ("a", 1)),
        (Invoice, 'Result:\n```json\n{"total": $1,250.50}\n```', Invoice(total=1250.5)),
        (Invoice, "{'total': 3, 'codes': ['1,250']}", Invoice(total=3, codes=["1,250"])),
        (Invoice | None, "none", None),
    ],
)
def test_parses_reply(annotation, reply, expected):
    value = parse_reply(annotation, reply)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("annotation", "reply"),
    [
        *((str, reply) for reply in (" ", "<think>Lima, I", "<think>Lima</think>", "Output:")),
        (str, "\n\nDefinition: Another task.\n\nInput: Chile\nOutput: Santiago"),
        (str | None, " "),
        (Literal["refund", "keep"], "no refund"),
        (Refund, "refund or no refund"),
        (Team, "billing\nshipping"),
        (Team, "not billing"),
        (Literal["US", "us"], "Us"),
        (bool, "not sure"),
        (int, "<think>Perhaps 5.</think> I cannot tell."),
        *((int, reply) for reply in ("3.5", "2 or 3", "10/10", "5k", "5 M", "many", "not 4")),
        *((int, reply) for reply in ("B-19", "25.000 Einwohner", "25.000", "3 Millionen", "10²")),
        *((int, reply) for reply in ("<5", "over 100", "1万2千", "2 dozen", "1,5")),
        *((float, reply) for reply in ("nan", "1.2.3", "3-4", "- 45", "Total (45)", "1e999")),
        *((float, reply) for reply in ("1/0", "12.500 €", "1,23,4")),
        (datetime.datetime, "2022"),
        (list[int], "100,200"),
        (list[float], "1,5"),
        (list[float], "1,5, 2,5"),
        (list[str], "Codes:"),
        *(
            (str, reply)
            for reply in ("\u200b", "Input: Peru", "I'm sorry, but I can't help with that.")
        ),
        *((int, reply) for reply in ("There is no number in order 88231.", "Unknown (as of 2023)")),
        *((int, reply) for reply in ("In 2020 there were twelve.", "Step 1: count them.")),
        *(
            (float, reply)
            for reply in ("1,5 millones", "5 Tsd. €", "5 लाख", "moins 5", "マイナス5")
        ),
        (int, "42\n\nActually, it is 43."),
        (float | None, "None. Order 88231 has no amount."),
        (int | None, '{"city": 25.000}'),
        (list[int], "[25.000, 3.000]"),
        *((list[str], reply) for reply in ('["a", "b"', "I cannot tell.")),
        (list[Team], "billing: no\nshipping: yes"),
        *((Team, reply) for reply in ("billing: no", "billing\n\nActually, shipping.")),
        *((str | None, reply) for reply in ('{"city": "Lima"', "{city: null}", "{}")),
        (list[str], '[{"code": "E11"}]'),
        (list[Mood], "sad, cross"),
        (Invoice, '{"total": 3'),
        (Invoice, '{"codes": []}'),
    ],
)
def test_refuses_reply_without_one_clear_value(annotation, reply):
    with pytest.raises(dspy.AdapterParseError) as raised:
        parse_reply(annotation, reply)
    assert raised.value.lm_response == reply


@pytest.mark.parametrize(
    "text", ['"Quoted"', "Output: 5", "a </think> b", "```\ncode\n```", "Here are the steps: go"]
)
def test_text_repeated_from_the_input_is_not_unwrapped(text):
    assert parse_reply(str, text, text) == text


@pytest.mark.parametrize("options", [{"default": ""}, {"min_length": 0}])
def test_empty_string_is_an_answer_where_the_field_allows_it(options):
    assert parse_reply(str, " ", **options) == ""


@pytest.mark.parametrize("annotation", [Literal["a", ""], Literal[1, "1"], Literal["a\nb", "c"]])
def test_refuses_indistinguishable_choices(annotation):
    with pytest.raises(TappError):
        get_field_parser(annotation)


@given(st.lists(st.text()))
def test_formatted_list_parses_to_itself(items):
    parser = get_field_parser(list[str])
    assert parser.parse_value(parser.format_value(items)) == items


@given(st.integers() | st.floats(allow_nan=False, allow_infinity=False))
def test_formatted_number_parses_to_itself(number):
    parser = get_field_parser(type(number))
    assert parser.parse_value(parser.format_value(number)) == number


WRAPPINGS = st.sampled_from(
    [
        *("{}", "{}.", "**{}**", "`{}`", "「{}」。", "\nOutput: {}", "Input: Peru\nOutput: {}"),
        *("```\n{}\n```", "Here is the answer:\n{}", "<think>7, or 8?</think>\n{}"),
    ]
)
AMOUNTS = st.decimals(-(10**9), 10**9, places=2) | st.integers(-(10**9), 10**9).map(Decimal)


@st.composite
def write_amount(draw, amount):
    group, point = draw(st.sampled_from(["|.", ",|.", ".|,", " |,", "'|.", "|,"])).split("|")
    # One point before three digits, as in 1.234, is read as a decimal point.
    group = "" if group == "." and abs(amount) < 10**6 and "." not in str(amount) else group
    digits = f"{abs(amount):,}".translate({ord(","): group, ord("."): point})
    unsigned = draw(st.sampled_from(["{}", "${}", "{} €"])).format(digits)
    signs = ["-{}", "−{}", "–{}", "({})", "{}-"] if amount < 0 else ["{}", "+{}"]
    return draw(st.sampled_from(signs)).format(unsigned)


def assert_equal_or_refused(annotation, reply, expected):
    try:
        assert parse_reply(annotation, reply) == expected
    except dspy.AdapterParseError:
        assert any(mark in reply for mark in ",.(")  # only these are ever ambiguous


@given(AMOUNTS, WRAPPINGS, st.data())
def test_number_in_any_notation_never_becomes_another(amount, wrapping, data):
    reply = wrapping.format(data.draw(write_amount(amount)))
    assert_equal_or_refused(float, reply, float(amount))


@given(st.lists(AMOUNTS, min_size=1, max_size=3), st.sampled_from([", ", "; ", "\n"]), st.data())
def test_numbers_in_a_list_never_become_others(amounts, separator, data):
    reply = separator.join(data.draw(write_amount(amount)) for amount in amounts)
    assert_equal_or_refused(list[float], reply, [*map(float, amounts)])


@given(st.sampled_from(["billing", "no refund", "差评", "C++"]), WRAPPINGS)
def test_label_in_any_wrapping_parses_to_itself(label, wrapping):
    annotation = Literal["billing", "refund", "no refund", "差评", "C", "C++"]
    assert parse_reply(annotation, wrapping.format(label)) == label
