"""The preview and the summary that `tapp run` prints."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tapp_dspy.cli.common.console import escape_control_characters
from tapp_dspy.utils.formatting import format_count

if TYPE_CHECKING:
    from tapp_dspy.batch.summary import RunSummary


def print_preview(summary: RunSummary, input_name: str, answer_name: str) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console()

    def build_cell(text: str, width: int) -> Text:
        """Return `Text`, which is not parsed as markup."""
        line = Text(escape_control_characters(" ".join(text[:1000].split())), no_wrap=True)
        line.truncate(width, overflow="ellipsis")
        return line

    answers = [build_cell(answer, console.width // 2) for _, answer in summary.preview]
    heading = build_cell(answer_name, console.width // 2)
    input_width = console.width - max(text.cell_len for text in [heading, *answers]) - 3
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(build_cell(input_name, input_width))
    table.add_column(heading)
    for (text, _), answer in zip(summary.preview, answers, strict=True):
        table.add_row(build_cell(text, input_width), answer)
    console.print(table, "")


def format_summary(summary: RunSummary, output_name: str) -> Iterator[str]:
    counts = {
        "from an earlier run": summary.resumed_count,
        "empty": summary.empty_count,
        "failed": summary.failed_count,
        "truncated by the token limit": summary.truncated_count,
        "with demonstrations dropped to fit the context window": summary.dropped_demos_count,
    }
    details = ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)
    rows = format_count(summary.row_count, "row")
    yield f"Wrote {rows} to {output_name}{': ' * bool(details)}{details}."
    if usage := "; ".join(_format_usage(summary)):
        yield f"{usage}."
    if summary.needs_model_column:
        models = ", ".join(f"{model} ({count:,})" for model, count in summary.models.most_common())
        yield f"The model column names the model that answered each row: {models}."
    if summary.first_error:
        yield summary.first_error[:300]


def _format_usage(summary: RunSummary) -> Iterator[str]:
    if new_count := summary.input_count - summary.resumed_count:
        yield f"{summary.seconds:,.1f} s, {new_count / summary.seconds:,.1f} rows/s"
    if summary.input_tokens:
        cached = f" ({summary.cached_tokens:,} cached)" if summary.cached_tokens else ""
        generated = f", {summary.output_tokens:,} out" if summary.output_tokens else ""
        yield f"{summary.input_tokens:,} tokens in{cached}{generated}"
    if summary.cost:
        yield f"${summary.cost:,.4f}"
