"""The trial runs behind a piece of advice."""

import math
from collections import defaultdict
from collections.abc import Iterable

from matplotlib.axes import Axes

from inertial.plot._style import LEGEND, axes, series


def trial_losses(
    trials: Iterable[tuple[float, float | None, int, float]],
    advised_lr: float,
    lr_range: tuple[float, float],
    start_loss: float,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Loss against rate, from (lr, momentum, steps, loss): a line for each length and momentum.

    Trials that ended far above `start_loss` are marked at the top edge.
    """
    ladders = defaultdict(list)
    for lr, momentum, steps, loss in sorted(trials):
        ladders[steps, momentum or 0].append((lr, loss))
    lowest = min(loss for ladder in ladders.values() for _, loss in ladder)
    ceiling = max(start_loss, lowest) + 2 * max(abs(start_loss - lowest), abs(lowest) / 10)

    ax = axes(ax)
    keys = sorted(ladders)
    labels = [f"{steps:,} steps, momentum {momentum:.3g}" for steps, momentum in keys]
    for key, style in zip(keys, series(labels), strict=True):
        rates = [lr for lr, _ in ladders[key]]
        losses = [loss if loss <= ceiling else math.nan for _, loss in ladders[key]]
        style["markersize"] = 6
        ax.plot(rates, losses, **style)
    if lost := [lr for ladder in ladders.values() for lr, loss in ladder if not loss <= ceiling]:
        top = ax.get_xaxis_transform()
        ax.plot(lost, [1] * len(lost), "kx", transform=top, clip_on=False, label="diverged")
    ax.axhline(start_loss, color="0.5", linestyle=":", label="loss at the start")
    ax.axvspan(*lr_range, color="0.9", zorder=0, label="about as good")
    ax.axvline(advised_lr, color="black", linestyle="--", label=f"advice: {advised_lr:.3g}")
    ax.set(xscale="log", xlabel="peak learning rate", ylabel="loss at the trial's end")
    ax.legend(**LEGEND)
    return ax
