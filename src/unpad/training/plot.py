"""The loss curve, as a PNG."""

import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_TRAINING, _HELD_OUT = "#2a6fbb", "#d1600f"


def loss_plot(history: Iterable[Mapping[str, Any]]) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    curves: dict[str, list[tuple[int, float]]] = {"loss": [], "held_out_loss": []}
    unit = "token"
    for entry in history:
        if "reward_accuracy" in entry:
            unit = "pair"
        for name in curves.keys() & entry.keys():
            curves[name].append((entry["step"], entry[name]))

    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    steps, losses = np.array(curves["loss"]).reshape(-1, 2).T
    window = len(steps) // 40
    if window > 1:
        axes.plot(steps, losses, color=_TRAINING, alpha=0.25, linewidth=1)
        steps, losses = (np.convolve(x, np.ones(window) / window, "valid") for x in (steps, losses))
    label = f"training, mean of {window} steps" if window > 1 else "training"
    axes.plot(steps, losses, ".-" if len(steps) < 20 else "-", color=_TRAINING, label=label)
    if held_out := curves["held_out_loss"]:
        label = f"held out, last {held_out[-1][1]:.3f}"
        axes.plot(*zip(*held_out, strict=True), "o-", color=_HELD_OUT, markersize=4, label=label)
    axes.set(xlabel="step", ylabel=f"loss (nats per {unit})")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="upper right")
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
