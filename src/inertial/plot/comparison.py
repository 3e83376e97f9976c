"""The figure of `inertial compare`."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from inertial import theory
from inertial.plot._style import literal, series, thinned
from inertial.plot.runs import loss, paths
from inertial.solve.compare import Record, shortfall
from inertial.solve.examples import Example

#: If the quickest run takes less than this share of over 1,000 steps, their axis is logarithmic.
SQUEEZED = 0.03


def comparison(problem: Example, runs: Sequence[Record]) -> Figure:
    """The losses of the runs and, for up to two unknowns, their paths."""
    tracks = {run.method: run.path for run in runs if run.path is not None}
    on_line = bool(tracks) and problem.x0.size == 1
    figure = Figure(figsize=(12 if tracks else 8, 4.4), layout="constrained")
    figure.suptitle(literal(problem.summary))
    panels = figure.subplots(1, 1 + bool(tracks) + on_line, squeeze=False)[0]
    # A run that never settles would squeeze the others against the axis.
    settled = max(
        (run.measured for run in runs if run.measured and run.rate is not None), default=math.inf
    )
    end = min(max(1.3 * settled, 30), max(2, *(run.losses.size for run in runs)) - 1)

    if tracks:
        paths(problem.fun, tracks, minimizer=problem.minimizer, ax=panels[0])
    if on_line:
        panels[1].set(xlabel="step", ylabel="θ", xlim=(0, end), ylim=panels[0].get_xlim())
        for track, style in zip(tracks.values(), series(list(tracks)), strict=True):
            panels[1].plot(track, markevery=thinned(int(end)), **style)
    _draw_losses(panels[-1], problem, runs, end)
    if cause := shortfall(problem, runs):
        panels[-1].set_title(textwrap.fill(cause, 64 if tracks else 90), fontsize="small")

    entries: dict[str, Artist] = {}
    for ax in panels:
        handles, labels = ax.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
        if legend := ax.get_legend():
            legend.remove()
    figure.legend(
        [*entries.values()], [*entries], loc="outside lower center", ncols=7, frameon=False
    )
    return figure


def _draw_losses(ax: Axes, problem: Example, runs: Sequence[Record], end: float) -> None:
    loss({run.method: run.losses[: math.ceil(end) + 1] for run in runs}, ax=ax)
    quickest = min(run.measured or math.inf for run in runs)
    if is_logarithmic := quickest < SQUEEZED * end and end > 1000:
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    ax.set_xlim(0 if is_logarithmic else -0.02 * end, end)
    spectrum = problem.spectrum and problem.spectrum()
    for number, (run, line) in enumerate(zip(runs, list(ax.lines), strict=True)):
        last = min(run.losses.size - 1, math.ceil(end))
        if is_logarithmic:  # staggered, so that a curve under another still shows
            marked = (end ** ((np.arange(12) + number / len(runs)) / 12)).astype(int)
            line.set_markevery(np.unique(marked[marked <= last]).tolist())
        if run.lr is None or run.momentum is None or run.rate is None:
            continue
        steps = np.union1d(np.linspace(0, last, 200), np.geomspace(1, last or 1, 200)).round()
        with np.errstate(all="ignore"):  # a diverging run's prediction overflows
            if spectrum:
                curvatures, weights = spectrum
                errors = theory.response(
                    run.lr, run.momentum, curvatures, steps[:, None], run.method
                )
                predicted = np.square(errors) @ (curvatures * weights) / 2
            else:
                predicted = run.losses[0] * run.rate ** (2 * steps)
        color = "black" if spectrum else line.get_color()  # it lies on its curve
        ax.plot(steps, predicted.clip(1e-300, 1e100), "--", color=color, linewidth=1)
    label = "predicted" if spectrum else "predicted rate"
    ax.plot([], [], "k--", linewidth=1, label=label)


def check_destination(path: Path) -> None:
    formats = sorted(FigureCanvasBase.get_supported_filetypes())
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"{path}: a figure's name must end in one of .{', .'.join(formats)}")
    if not path.parent.is_dir():
        raise ValueError(f"{path}: there is no folder {path.parent}")
