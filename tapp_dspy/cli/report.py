"""`tapp report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tapp_dspy.cli.common import reading, tasks
from tapp_dspy.cli.common.console import print_stderr, print_stdout
from tapp_dspy.errors import TappError

if TYPE_CHECKING:
    from tapp_dspy.evaluation.summary import EvalResults
    from tapp_dspy.reporting.elements import RunReport

MERGED_DIRECTORY = Path("merged-report")


def report(
    runs: Annotated[
        list[Path],
        Argument(
            help="Run directories; an output of `tapp run`, with --label-column; or a JSONL file "
            "with `prediction` and `references`."
        ),
    ],
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help=f"Where to write report.html.  [default: the run's, {MERGED_DIRECTORY} or "
            "FILE-report]",
        ),
    ] = None,
    markdown: Annotated[
        Path | None, Option(metavar="DIR", help="Also write Markdown tables and image files here.")
    ] = None,
    png: Annotated[bool, Option("--png", help="Write those images as PNG, not SVG.")] = False,
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="The true labels in an output of `tapp run`.")
    ] = None,
    answer_column: Annotated[str, Option(metavar="NAME", help="Its answers.")] = "answer",
    column: tasks.Column = None,
    target_accuracy: tasks.TargetAccuracy = 90,
    format: reading.Format = None,
    encoding: reading.Encoding = None,
    delimiter: reading.Delimiter = None,
    header_row: reading.HeaderRow = None,
    literal_quotes: reading.LiteralQuotes = None,
    sheet: reading.Sheet = None,
) -> None:
    """Score an output of `tapp run`, or rescore or merge evaluations. No model is needed.

    \b
    tapp report teams.csv --label-column team
    tapp report runs/135M runs/360M --out runs/both
    """
    from tapp_dspy.data.tables.readers import open_table
    from tapp_dspy.data.tables.table import ReadOptions
    from tapp_dspy.evaluation.record import LOG_FILE, Run
    from tapp_dspy.evaluation.run_output import load_run_output
    from tapp_dspy.evaluation.runner import JOURNAL_FILE
    from tapp_dspy.evaluation.summary import EvalResults
    from tapp_dspy.reporting.writers import write_markdown

    paths = list({path.resolve(): path for path in runs}.values())
    first, is_file = paths[0], len(paths) == 1 and paths[0].is_file()
    if label_column is None and is_file:
        _print_file_scores(first)
        return
    if label_column is not None and not is_file:
        raise TappError("--label-column needs one existing file, an output of `tapp run`.")
    default_out = first.with_name(f"{first.stem}-report") if is_file else first
    out = out or (default_out if len(paths) == 1 else MERGED_DIRECTORY)
    is_taken = (out / LOG_FILE).exists() or (out / JOURNAL_FILE).exists()
    if is_taken and [*map(Path.resolve, paths)] != [out.resolve()]:
        raise TappError(f"{out} holds another run and its report: choose another --out.")
    if label_column is None:
        loaded = [(path, Run.load(path)) for path in paths]
    else:
        file_options = format, encoding, delimiter, header_row, literal_quotes, sheet
        table = open_table(first, ReadOptions((label_column, answer_column), *file_options))
        if table.note:
            print_stderr(f"{table.name}: {table.note}")
        loaded = [(first, load_run_output(table, label_column, answer_column, column or ()))]
    reports = publish_reports(
        [(path, EvalResults(run, target_accuracy)) for path, run in loaded], out
    )
    if markdown:
        write_markdown(reports, markdown, "png" if png else "svg")


def publish_reports(runs: Sequence[tuple[Path, EvalResults]], out: Path) -> list[RunReport]:
    """Print the report on `runs` and write it to `out`, with the summary if `out` is the run."""
    from tapp_dspy.cli.common.tables import print_report
    from tapp_dspy.evaluation.report.builder import build_run_reports
    from tapp_dspy.reporting.writers import write_html, write_summary

    reports = build_run_reports([(path.resolve().name, results) for path, results in runs])
    if len(runs) == 1 and runs[0][0].resolve() == out.resolve():
        write_summary(runs[0][1].summary, out)
    page = write_html(reports, out)
    print_report(reports[0])
    print_stderr(f"Wrote {page}.")
    return reports


def _print_file_scores(path: Path) -> None:
    from tapp_dspy.evaluation.predictions import score_predictions

    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise TappError(f"Name the column of {path} that has the true labels, with --label-column.")
    count, scores = score_predictions(path)
    print_stdout(f"{'Predictions':<20}{count:>9,}")
    for name, score in scores.items():
        print_stdout(f"{name:<20}{score:>9.4f}")
