"""The progress bar. It draws on stderr, and only on a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tapp_dspy.execution.journal import JobResult
    from tapp_dspy.execution.runner import ProgressCallback


@contextmanager
def show_progress(total: int | None, unit: str = "rows") -> Iterator[ProgressCallback]:
    """Show a bar for `total` jobs, and yield the `on_result` callback for `run_jobs`."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn(unit + "{task.description}", markup=False),
        progress.TimeElapsedColumn(),
        progress.TextColumn("elapsed,"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=300,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=total)
    failed_count = 0

    def update_progress(outcome: JobResult, is_resumed: bool) -> None:
        nonlocal failed_count
        if is_resumed:
            bar.tasks[0].completed += 1  # `advance` would count this in the speed estimate
            return
        if outcome.error:
            failed_count += 1
            bar.update(task, description=f", {failed_count:,} failed")
        bar.advance(task)

    with bar:
        yield update_progress
