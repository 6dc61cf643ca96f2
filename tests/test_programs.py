"""Each program in programs/ runs on a real model."""

import re

import pytest

from programs import cascade, convert, extract, gated_answers, optimize, reanchor, triage
from tapp_dspy import load_lm
from tests.support import SMALL_MODEL


@pytest.fixture(scope="module", autouse=True)
def loaded():
    """Held, so that the programs share one copy."""
    return load_lm(SMALL_MODEL)


@pytest.mark.parametrize(
    ("program", "printed"),
    [
        (triage, r"((billing|shipping|technical) +(LOW|HIGH) +\S.*\n){3}"),
        (gated_answers, r"(.*\? -> \S.*\n){3}"),
        (convert, r"positive +\S.*\nnegative +\S.*\n"),
        (extract, r'(\{"items":.*"delivery_date":"20\d\d-.*\n  voucher: .*, extras: \[.*\n){2}'),
        (reanchor, r"(?s).*Held-out accuracy: \d+% before, \d+% after\..*\nshipping \{.*"),
        (optimize, r"(?s).*No labels: \d+% right\. With 6: \d+%\.\n"),
    ],
)
def test_program_prints_typed_answers(program, printed, capsys):
    program.main(SMALL_MODEL)
    assert re.fullmatch(printed, capsys.readouterr().out)


def test_cascade_escalates_more_rows_at_a_higher_threshold(capsys):
    cascade.main(SMALL_MODEL, SMALL_MODEL)
    sent = [*map(int, re.findall(r"(\d+) of 42", capsys.readouterr().out))]
    assert (sent[0], sent[-1], sorted(sent)) == (0, 42, sent)
