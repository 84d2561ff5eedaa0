"""The README's chart: cost against ib_ipoib's, and the sweep of tx_signal_rate."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .ipoib import SWEEP, WORKLOADS
from .results import IN_TREE, OURS, Result, Run

COLOURS = {IN_TREE: "#999999", OURS: "#c4501b"}
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fixed, so that the same figures give the same file",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _draw_workloads(axes: Axes, results: Sequence[Result]) -> None:
    ratios = {result.name: ratio for result in results if (ratio := result.ratio())}
    bars = axes.barh(list(ratios), list(ratios.values()), color=COLOURS[OURS], height=0.6)
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color=COLOURS[IN_TREE], linestyle="--")
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set(title=f"{OURS} against {IN_TREE}", xlabel="times fewer instructions")


def _draw_sweep(axes: Axes, results: Sequence[Result], peers: dict[str, float]) -> None:
    curves: dict[str, dict[str, float]] = {}
    for result in results:
        workload, _, rate = result.name.removeprefix("sweep-").rpartition("-rate-")
        if workload in peers and OURS in result.readings:
            curves.setdefault(workload, {})[rate] = peers[workload] / result.readings[OURS].value
    for (workload, curve), marker in zip(curves.items(), "os^v", strict=False):
        axes.plot(list(curve), list(curve.values()), marker=marker, color=COLOURS[OURS])
        last = (len(curve) - 1, list(curve.values())[-1])
        axes.annotate(workload, last, xytext=(0, 7), textcoords="offset points", ha="right")
    axes.axhline(1, color=COLOURS[IN_TREE], linestyle="--")
    axes.margins(y=0.2)
    axes.set(title="By signal rate", xlabel="tx_signal_rate", ylabel="times fewer instructions")
    axes.set_ylim(bottom=0)


def draw(run: Run, path: Path) -> None:
    workloads = [result for result in run.results if result.section == WORKLOADS]
    peers = {r.name: r.readings[IN_TREE].value for r in workloads if IN_TREE in r.readings}
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        _draw_workloads(figure.add_subplot(1, 2, 1), workloads)
        sweep = [result for result in run.results if result.section == SWEEP]
        _draw_sweep(figure.add_subplot(1, 2, 2), sweep, peers)
        figure.supxlabel(
            f"Instruction counts on a simulated adapter. The dashed line is {IN_TREE}.", fontsize=8
        )
        figure.savefig(path, metadata={"Date": None, "Creator": None})
