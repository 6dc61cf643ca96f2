"""Benchmark results as Markdown tables and as a plot.

python -m evals.benchmark.tables PLOT.svg RESULTS.json...
"""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from evals.benchmark.timing import BULK_WORKLOADS, OURS

Results = dict[str, Any]
# The results of one entry, by workload name.
Timings = dict[str, dict[str, float]]


def format_tables(results: Results) -> str:
    names, limit = list(results["rows"]), results["limit"]
    peers, interfaces = _get_timings(results, is_peer=True), _get_timings(results, is_peer=False)
    ours = interfaces.pop(OURS)
    best = {name: max((_get_rate(p, name) for p in peers.values()), default=0) for name in names}
    rows = [_format_row(name, timings, names) for name, timings in {OURS: ours, **peers}.items()]
    ratios = (f"**{_get_rate(ours, n) / best[n]:.1f}x**" if best[n] else "" for n in names)
    rows.append(["**Against the fastest peer**", *ratios, "", ""])
    utilization = _get_rate(ours, names[0]) / limit["rows_per_second"]
    parts = [
        f"{results['model']} in {results['dtype']} on {results['machine']}, in rows/s:",
        _format_table(["Engine", *map(str.capitalize, names), "Peak MB", "Same answer"], rows),
        f"On {names[0]} that is {utilization:.0%} of the matrix-multiply limit "
        f"({limit['rows_per_second']:.1f} rows/s at {limit['gflops']:,} GFLOPS).",
    ]
    if int8 := interfaces.get("int8"):
        parts.append(f"With int8, {_format_agreement(int8)} answers stay the same.")
    if interfaces:
        header = ["Relative to the back end", *map(str.capitalize, BULK_WORKLOADS), "Peak MB"]
        rows = [[name, *_format_ratios(t, ours), _format_peak(t)] for name, t in interfaces.items()]
        parts.append(_format_table(header, rows))
    return "\n\n".join(parts)


def save_plot(runs: Sequence[Results], path: Path) -> None:
    figure = Figure(figsize=(9, 2.3 * len(runs)), layout="constrained")
    for results, axes in zip(runs, figure.subplots(len(runs), 2, squeeze=False), strict=True):
        ours = results["contestants"][OURS]["workloads"]
        engines = {OURS: ours, **_get_timings(results, is_peer=True)}.items()
        for workload, axis in zip(BULK_WORKLOADS, axes, strict=True):
            rates = sorted((_get_rate(t, workload), name) for name, t in engines if workload in t)
            colors = ["#1f6feb" if name == OURS else "#afb8c1" for _, name in rates]
            bars = axis.barh([name for _, name in rates], [rate for rate, _ in rates], color=colors)
            axis.bar_label(bars, fmt="%.1f", padding=3)
            model = results["model"].rpartition("/")[2]
            axis.set_title(f"{model}, {workload}: rows/s", loc="left", fontsize=10)
            axis.set_xticks([])
            axis.margins(x=0.15)
            axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)


def _get_timings(results: Results, *, is_peer: bool) -> dict[str, Timings]:
    entries = results["contestants"].items()
    return {n: e["workloads"] for n, e in entries if e["is_peer"] == is_peer and e["workloads"]}


def _get_rate(timings: Timings, workload: str) -> float:
    return timings[workload]["rows_per_second"] if workload in timings else 0


def _format_row(name: str, timings: Timings, workloads: Iterable[str]) -> list[str]:
    rates = (f"{_get_rate(timings, w):.2f}" if w in timings else "" for w in workloads)
    return [name, *rates, _format_peak(timings), "" if name == OURS else _format_agreement(timings)]


def _format_agreement(timings: Timings) -> str:
    return " of ".join(str(sum(t[key] for t in timings.values())) for key in ("same", "compared"))


def _format_ratios(timings: Timings, ours: Timings) -> list[str]:
    ratios = {w: _get_rate(timings, w) / _get_rate(ours, w) for w in timings}
    return [f"{ratios[w]:.0%}" if w in ratios else "" for w in BULK_WORKLOADS]


def _format_peak(timings: Timings) -> str:
    return f"{max(timing['peak_megabytes'] for timing in timings.values()):,}"


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    runs = [json.loads(Path(name).read_text()) for name in sys.argv[2:]]
    save_plot(runs, Path(sys.argv[1]))
    print("\n\n".join(map(format_tables, runs)))
