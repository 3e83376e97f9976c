"""The figure of `inertial compare`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from matplotlib.artist import Artist
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from inertial.plot._style import literal, series, thinned
from inertial.plot.runs import loss, paths

if TYPE_CHECKING:
    from inertial.solve.compare import Record
    from inertial.solve.examples import Example


def comparison(problem: "Example", runs: Sequence["Record"]) -> Figure:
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
    rates = {run.method: run.rate for run in runs if run.rate is not None}
    losses = {run.method: run.losses[: math.ceil(end) + 1] for run in runs}
    loss(losses, rates, ax=panels[-1]).set_xlim(0, end)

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


def check_destination(path: Path) -> None:
    formats = sorted(FigureCanvasBase.get_supported_filetypes())
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"{path}: a figure's name must end in one of .{', .'.join(formats)}")
    if not path.parent.is_dir():
        raise ValueError(f"{path}: there is no folder {path.parent}")
