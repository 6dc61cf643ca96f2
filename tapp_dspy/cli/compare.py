"""`tapp compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from tapp_dspy.cli.common import options, reading, tasks
from tapp_dspy.cli.common.console import EXIT_FAILURE, print_stderr
from tapp_dspy.cli.common.progress import show_progress
from tapp_dspy.cli.common.workers import load_command_lm
from tapp_dspy.errors import TappError

if TYPE_CHECKING:
    from tapp_dspy.comparison import Method, Problem

DEFAULT_LABEL_COUNTS = (4, 16, 64)


def compare(
    out: Annotated[Path, Option(metavar="DIR", help="The output directory.")],
    data: tasks.Data = None,
    patterns: tasks.Patterns = None,
    instruction: tasks.Instruction = None,
    column: tasks.Column = None,
    label_column: tasks.LabelColumn = None,
    choices: options.Choices = None,
    signature: options.SignatureFile = None,
    instances: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Test examples per task.  [default: half, up to 100]"),
    ] = None,
    model: options.Model = None,
    chat_model: Annotated[
        str | None, Option(metavar="NAME", help="Also run the stock methods on this model.")
    ] = None,
    proposer: Annotated[
        str | None, Option(metavar="NAME", help="The chat model that writes instructions.")
    ] = None,
    starts: Annotated[
        str | None,
        Option(metavar="A,B", help="Any of predict, cot, tapp, no-prefix, chat-predict, chat-cot."),
    ] = None,
    optimizers: Annotated[
        str | None,
        Option(
            metavar="A,B|none",
            help="Any of labeled, bootstrap, random-search, reanchor and, with --proposer, copro, "
            "mipro, gepa and simba.  [default: all]",
        ),
    ] = None,
    labels: Annotated[
        str | None,
        Option(metavar="4,16", help="Labels per optimizer.  [default: 4,16,64, if available]"),
    ] = None,
    candidates: Annotated[
        int, Option(metavar="N", min=2, help="Approximate number of prompts per search.")
    ] = 6,
    max_tokens: Annotated[int, Option(metavar="N", min=1, help="Tokens per completion.")] = 256,
    proposer_tokens: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Maximum tokens per completion of the proposer."),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Seed of the splits and the searches.")] = 1,
    markdown: Annotated[
        Path | None, Option(metavar="DIR", help="Also write Markdown tables and SVG plots here.")
    ] = None,
    format: reading.Format = None,
    encoding: reading.Encoding = None,
    delimiter: reading.Delimiter = None,
    header_row: reading.HeaderRow = None,
    literal_quotes: reading.LiteralQuotes = None,
    sheet: reading.Sheet = None,
    split: reading.Split = None,
) -> None:
    """Compare TAPP with DSPy's optimizers on your task. Repeat the command to resume.

    \b
    tapp compare --data examples/labelled-tickets.csv --column ticket --label-column team \\
      --instruction "Which team should handle the ticket?" --choices billing,shipping,technical \\
      --optimizers labeled --labels 4 --out runs/tickets
    """
    from tapp_dspy.adapters.field_request import mute_truncation_warnings
    from tapp_dspy.cli.common.tables import print_report
    from tapp_dspy.comparison import Comparison, Problem
    from tapp_dspy.comparison.report import build_report
    from tapp_dspy.comparison.runner import WINNER_DIRECTORY, list_stored_methods
    from tapp_dspy.data.tables.table import ReadOptions
    from tapp_dspy.evaluation.experiment import Experiment
    from tapp_dspy.reporting.writers import write_markdown

    file_options = format, encoding, delimiter, header_row, literal_quotes, sheet, split
    table = tasks.TableSource.from_options(
        data, signature, instruction, choices, column, label_column, ReadOptions((), *file_options)
    )
    if not (patterns or table):
        raise TappError("Pass --tasks for SuperNI, or --data and --instruction for a table.")
    if table and table.has_signature_file:
        name, rows = Path(table.path).stem, table.read_rows()
        problems = [Problem.from_signature(name, table.config, rows, instances, seed)]
    else:
        experiment = Experiment().with_overrides(tasks=options.split_list(patterns))
        dataset = table.read_dataset() if table else tasks.read_superni(data, experiment)
        selected = experiment.select_tasks(dataset.tasks)
        problems = [Problem.from_task(task, instances, seed) for task in selected]
    methods = _select_methods(problems, starts, optimizers, labels, chat_model, proposer)
    ranked = [*methods, *list_stored_methods(out.expanduser())]
    if chat_model and not any(method.uses_chat_model for method in ranked):
        raise TappError("No method uses --chat-model: add chat-predict to --starts, or remove it.")
    if proposer and not any(method.uses_proposer for method in ranked):
        raise TappError("No method uses --proposer: add mipro to --optimizers, or remove it.")
    if proposer_tokens and not proposer:
        raise TappError("--proposer-tokens needs --proposer.")
    mute_truncation_warnings()
    comparison = Comparison(
        problems,
        methods,
        out,
        load_command_lm(model, max_tokens=max_tokens, fallbacks=[]),
        load_command_lm(chat_model, max_tokens=max_tokens, fallbacks=[]) if chat_model else None,
        load_command_lm(proposer, max_tokens=proposer_tokens) if proposer else None,
        candidates,
        seed,
        show_progress,
        print_stderr,
    )
    try:
        standings = comparison.run()
    except KeyboardInterrupt:
        print_stderr("Stopped. The results so far are kept, and the same command resumes.")
        raise
    print_report(report := build_report(standings))
    if markdown:
        write_markdown([report], markdown, "svg")
    saved = f", and the winning program to {out / WINNER_DIRECTORY}" if standings.winner else ""
    print_stderr(f"Wrote {out / 'report.html'}{saved}.")
    if report.warnings:
        raise Exit(EXIT_FAILURE)


def _select_methods(
    problems: Sequence[Problem],
    starts: str | None,
    optimizers: str | None,
    labels: str | None,
    chat_model: str | None,
    proposer: str | None,
) -> list[Method]:
    """Return the methods that the flags name. The defaults are those that can run."""
    from tapp_dspy.comparison.methods import STARTS, methods_of
    from tapp_dspy.comparison.optimizers import HAS_GEPA, OPTIMIZERS

    default_starts = [start for start in STARTS if chat_model or not start.startswith("chat-")]
    start_names = options.split_list(starts) or default_starts
    # The smallest count is always kept, so that too few labels is reported as an error.
    limit = max(min(problem.max_labels for problem in problems), DEFAULT_LABEL_COUNTS[0])
    counts = [count for count in DEFAULT_LABEL_COUNTS if count <= limit]
    counts = _parse_label_counts(labels) if labels else counts
    if (names := options.split_list(optimizers) or ["all"]) != ["all"]:
        return methods_of(start_names, [] if names == ["none"] else names, counts)

    def can_run(method: Method) -> bool:
        if method.optimizer == "reanchor":  # a stock module has the model write probabilities
            return not method.is_stock and any(problem.has_decision_output for problem in problems)
        return (bool(proposer) or not method.uses_proposer) and (
            HAS_GEPA or method.optimizer != "gepa"
        )

    return list(filter(can_run, methods_of(start_names, list(OPTIMIZERS), counts)))


def _parse_label_counts(option: str | None) -> list[int]:
    """Drop 0 from `option`, as every starting program also runs without labels."""
    parts = options.split_list(option) or []
    if not all(part.isdecimal() for part in parts):
        raise TappError(f"--labels must be comma-separated integers, got {option!r}.")
    return [int(part) for part in parts if int(part)]
