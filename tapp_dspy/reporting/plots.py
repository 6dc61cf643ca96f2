"""Matplotlib figures for reports."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from itertools import cycle
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tapp_dspy.utils.statistics import Interval

GENERATOR = "Made by tapp-dspy"

BLUE, LIGHT_BLUE, GREY, RED, BLACK = "#2563c9", "#9dbbea", "#a3abb8", "#c8472f", "#2b3340"
_SERIES_COLOURS = (BLUE, RED, "#2f9a68", "#d99a1b", "#8455b8", GREY)
_GRID_COLOUR, _WIDTH = "#eef0f4", 9.0
_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.color": BLACK,
    "text.parse_math": False,
    "axes.edgecolor": "#cfd4dc",
    "axes.labelcolor": BLACK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "xtick.color": "#66707f",
    "ytick.color": BLACK,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "tapp",
}

Scores = Mapping[str, float]
BaselineLine = tuple[str, float | None]  # the baseline's name, and its score if known
Points = Sequence[tuple[float, float]]


def render_image(plot: Callable[[], Figure], format: str = "svg") -> bytes:
    """Call `plot` under the report style, and return the figure as "svg" or "png" bytes."""
    metadata = {"Creator": GENERATOR, "Date": None} if format == "svg" else {"Software": GENERATOR}
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the viewer renders SVG text in its own fonts
        plot().savefig(file := BytesIO(), format=format, dpi=160, metadata=metadata)
    return file.getvalue()


def plot_bars(
    panels: Mapping[str, Scores], baseline: BaselineLine, colours: Mapping[str, str]
) -> Figure:
    """Draw a bar chart per panel, and `baseline` in the first. `colours` highlights some bars."""
    names = list(next(iter(panels.values())))
    figure = _create_figure(0.95 + 0.32 * len(names))
    all_axes = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, scores) in zip(all_axes, panels.items(), strict=True):
        bar_colours = [colours.get(name, LIGHT_BLUE) for name in scores]
        bars = axes.barh([*map(names.index, scores)], [*scores.values()], 0.66, color=bar_colours)
        axes.bar_label(bars, fmt="%.1f", padding=4, bbox={"fc": "white", "ec": "none", "pad": 1})
        axes.set(title=title, xlabel="Score")
        axes.margins(x=0.12)
    name, score = baseline
    if score is not None:
        all_axes[0].axvline(score, color=BLACK, lw=1, ls=":", label=f"{name}, {score:.1f}")
        figure.legend(loc="outside lower left")
    _label_rows(all_axes[0], names)
    return figure


def plot_intervals(intervals: Mapping[str, Interval], x_label: str) -> Figure:
    """Draw a forest plot of `intervals`."""
    figure = _create_figure(0.7 + 0.28 * len(intervals))
    axes = figure.subplots()
    axes.axvline(0, color=BLACK, lw=0.8)
    for index, interval in enumerate(intervals.values()):
        colour = {1: BLUE, -1: RED, 0: GREY}[interval.sign]
        if interval.low is not None and interval.high is not None:
            axes.plot([interval.low, interval.high], [index, index], color=colour, lw=2)
        axes.plot(interval.mean, index, "o", color=colour)
    # An interval from two tasks can be hundreds of points wide, and would compress the others.
    limit = 15 + 2 * max(abs(interval.mean) for interval in intervals.values())
    left, right = axes.get_xlim()
    axes.set(xlabel=x_label, xlim=(max(left, -limit), min(right, limit)))
    axes.grid(axis="y", color=_GRID_COLOUR)
    _label_rows(axes, list(intervals))
    return figure


def plot_lines(
    lines: Mapping[str, Points],
    x_label: str,
    y_label: str,
    baseline: BaselineLine = ("", None),
    style: str = "-",
) -> Figure:
    """Draw each of `lines` in the Matplotlib format `style`, and a dotted line at `baseline`."""
    figure = _create_figure(3.3)
    _draw_series(figure.subplots(), lines, style, baseline)
    figure.axes[0].set(xlabel=x_label, ylabel=y_label)
    figure.legend(loc="outside right upper")
    return figure


def plot_sweep(
    lines: Mapping[str, Mapping[int, float]],
    x_label: str,
    baseline: BaselineLine,
    evenly_spaced: bool = False,
) -> Figure:
    """Draw scores against counts. `evenly_spaced` suits counts that grow geometrically."""
    counts = sorted({count for scores in lines.values() for count in scores})
    ticks = {count: index if evenly_spaced else count for index, count in enumerate(counts)}
    points = {name: [(ticks[x], lines[name][x]) for x in sorted(lines[name])] for name in lines}
    figure = plot_lines(points, x_label, "Score", baseline, "o-")
    figure.axes[0].set_xticks([*ticks.values()], map(str, ticks))
    return figure


def plot_scatter(panels: Mapping[str, Mapping[str, Points]], baseline: BaselineLine) -> Figure:
    """Draw a panel per cost in `panels`, with the (cost, score) points of each named group."""
    figure = _create_figure(3.3)
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (x_label, groups) in zip(all_axes, panels.items(), strict=True):
        _draw_series(axes, groups, "o", baseline, alpha=0.8)
        max_cost = max(1, *(cost for points in groups.values() for cost, _ in points))
        axes.set(xlabel=x_label, ylabel="Score", xlim=(0, 1.05 * max_cost))
        axes.locator_params("x", integer=True)
        for line in axes.lines:
            line.set_clip_on(False)  # points with no cost lie on the axis
        axes.label_outer()
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def plot_seed_scores(scores: Mapping[str, Sequence[float]]) -> Figure:
    """Draw a dot per value in each row of `scores`, and a bar at their mean."""
    figure = _create_figure(0.9 + 0.55 * len(scores))
    axes = figure.subplots()
    for index, values in enumerate(scores.values()):
        axes.plot(values, [index] * len(values), "o", color=BLUE, alpha=0.5, ms=8)
        axes.plot(sum(values) / len(values), index, "|", color=BLACK, ms=24, mew=2)
    axes.set(xlabel="Score for each seed; the bar is their mean")
    _label_rows(axes, list(scores))
    return figure


def plot_gains(
    panels: Mapping[str, Mapping[str, Sequence[float]]], legend: Sequence[str]
) -> Figure:
    """Draw each model's scores before and after, and an optional baseline, named by `legend`."""
    heights = [len(models) + 0.6 for models in panels.values()]
    figure = _create_figure(1.3 + 0.29 * sum(heights))
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, models) in zip(all_axes, panels.items(), strict=True):
        for y, (before, after, *baseline) in enumerate(models.values()):
            axes.plot([before, after], [y, y], color=LIGHT_BLUE if after > before else RED, lw=2.5)
            axes.plot(before, y, "o", color=GREY, ms=7)
            axes.plot(after, y, "o", color=BLUE, ms=7)
            axes.plot(baseline, [y] * len(baseline), "|", color=BLACK, ms=11)
        axes.set(title=title)
        axes.grid(axis="y", color=_GRID_COLOUR)
        _label_rows(axes, list(models))
    all_axes[-1].set(xlabel="Score")
    figure.legend(all_axes[0].lines[1:4], legend, loc="outside upper right", ncols=3)
    return figure


def _draw_series(
    axes: Axes, series: Mapping[str, Points], style: str, baseline: BaselineLine, alpha: float = 1
) -> None:
    for (name, points), colour in zip(series.items(), cycle(_SERIES_COLOURS)):
        axes.plot(*zip(*points, strict=True), style, color=colour, alpha=alpha, label=name)
    name, score = baseline
    if score is not None:
        axes.axhline(score, color=BLACK, lw=1, ls=":", label=name)


def _create_figure(height: float) -> Figure:
    return Figure((_WIDTH, height), layout="constrained")


def _label_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), ["".join(filter(str.isprintable, name)) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
