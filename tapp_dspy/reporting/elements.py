"""The format-independent parts of a report, and number formatting."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tapp_dspy.utils.formatting import join_names
from tapp_dspy.utils.statistics import Interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUMMARY_FILE, REPORT_FILE = "summary.json", "report.html"
NO_DATA, MINUS = "\u2013", "\u2212"


@dataclass(frozen=True)
class Cell:
    """`detail` is rendered smaller. `sign` is 1 or -1 for a significant gain or loss."""

    text: str
    detail: str = ""
    sign: int = 0

    def __str__(self) -> str:
        return f"{self.text} {self.detail}".strip()


@dataclass(frozen=True)
class ReportTable:
    """The first column names the rows. With a `collapsed_title`, the table starts collapsed.

    The first `text_columns` columns hold text, and the others numbers.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    collapsed_title: str = ""
    text_columns: int = 1

    def drop_empty_columns(self) -> ReportTable:
        columns = range(len(self.header))
        kept = [i for i in columns if any(row[i].text not in ("", NO_DATA) for row in self.rows)]
        rows = [[row[i] for i in kept] for row in self.rows]
        return replace(self, header=[self.header[i] for i in kept], rows=rows)


@dataclass(frozen=True)
class Section:
    """`name` is used in anchors and file names. `plot` is called only by a file writer."""

    name: str
    title: str
    note: str
    tables: Sequence[ReportTable]
    plot: Callable[[], Figure] | None = None


@dataclass(frozen=True)
class RunReport:
    """The report on one run, or on a comparison of several.

    Attributes:
        name: Unique among the reports that are written together.
        scope: The model and the data.
        verdict, context: The main result, and the facts needed to interpret it.
        glossary: An explanation of each condition or method that the report names.
        browser_data: The JSON for the HTML page's instance browser.
    """

    name: str
    title: str
    scope: str
    verdict: str
    context: str
    warnings: Sequence[str]
    sections: Sequence[Section]
    glossary: Mapping[str, str]
    browser_data: Mapping[str, Any] | None = None


def group_by_sign(
    signs: Mapping[str, int],
    claims: Sequence[str] = ("Above", "Below", "Not clearly different from"),
) -> list[tuple[str, str]]:
    """Pair the `claims` for signs 1, -1 and 0 with the joined keys of `signs` that have each."""
    groups = ([name for name in signs if signs[name] == sign] for sign in (1, -1, 0))
    return [
        (claim, join_names(names)) for claim, names in zip(claims, groups, strict=True) if names
    ]


def format_number(value: float | None, spec: str = ".1f", deviation: float | None = None) -> Cell:
    if value is None:
        return Cell(NO_DATA)
    return Cell(format(value, spec), "" if deviation is None else f"± {deviation:.1f}")


def format_excerpt(text: str, max_length: int = 200) -> Cell:
    text = " ".join(text.split())
    return Cell(text if len(text) <= max_length else text[: max_length - 1] + "…")


def format_signed(value: float) -> str:
    return f"{value:+z.1f}".replace("-", MINUS)


def format_difference(interval: Interval | None) -> Cell:
    if interval is None:
        return Cell(NO_DATA)
    if interval.low is None or interval.high is None:
        return Cell(format_signed(interval.mean))
    bounds = f"[{format_signed(interval.low)}, {format_signed(interval.high)}]"
    return Cell(format_signed(interval.mean), bounds, interval.sign)


def format_dollars(amount: float | None) -> str:
    return NO_DATA if amount is None else f"${amount:,.{4 if 0 < amount < 0.1 else 2}f}"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return NO_DATA
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_model_name(identity: str | None) -> str:
    """Return SmolLM2-135M for the `identity` local/HuggingFaceTB/SmolLM2-135M@revision:dtype."""
    return re.sub(r".*/", "", (identity or "no model").partition("@")[0].rstrip("/"))
