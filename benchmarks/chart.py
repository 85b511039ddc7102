"""Draws the results in `--json` files as one chart: python -m benchmarks.chart OUT.svg FILE...

A bar is unpad's speed over that of the best other engine in the row, and its line is the range of
the pairs. Where files repeat a row and peer, the last counts.
"""

import json
import sys
from pathlib import Path
from statistics import median

from benchmarks.engines import PEER_NAMES

_SPEEDS = ("tok/s", "texts/s", "audio s/s")
_AHEAD, _BEHIND, _INK = "#2a6fbb", "#d1600f", "#333333"


def against_best_peer(files: list[Path]) -> dict[str, tuple[str, list[float]]]:
    """By workload: the best peer, and the pairs' ratios to it."""
    rows: dict[str, dict[str, list[float]]] = {}
    for file in files:
        for row in json.loads(file.read_text())["workloads"]:
            ratios = {peer: each for peer, each in row["ratios"].items() if peer in PEER_NAMES}
            if ratios and row["unit"] in _SPEEDS:
                rows.setdefault(row["name"], {}).update(ratios)
    return {name: min(row.items(), key=lambda it: median(it[1])) for name, row in rows.items()}


def draw(rows: dict[str, tuple[str, list[float]]], target: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.8 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (peer, ratios) in enumerate(rows.values()):
        ratio = median(ratios)
        axes.barh(place, ratio, color=_AHEAD if ratio >= 1 else _BEHIND)
        axes.plot([min(ratios), max(ratios)], [place, place], color=_INK, linewidth=1)
        axes.text(max(ratios) + 0.06, place, f"{ratio:.1f}× {peer}", va="center", fontsize=9)
    axes.axvline(1, color=_INK, linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(rows)), list(rows), fontsize=9)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlim(0, 1.3 * max(max(ratios) for _, ratios in rows.values()))
    axes.set_xlabel("unpad's speed over the best peer's")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "unpad"}):
        figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    draw(against_best_peer([*map(Path, sys.argv[2:])]), Path(sys.argv[1]))
