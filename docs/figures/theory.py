"""Draw the figures of docs/theory.md and docs/cli.md: `python docs/figures/theory.py`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from inertial import plot, theory
from inertial.plot.comparison import comparison
from inertial.solve import examples
from inertial.solve.compare import compare


def save(figure: Figure, name: str) -> None:
    path = Path(__file__).with_name(f"{name}.png")
    figure.savefig(path, dpi=85)
    # A palette keeps the files small.
    Image.open(path).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(
        path, optimize=True
    )


def pair() -> Figure:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    figure.subplots(1, 2)
    return figure


def modes() -> Figure:
    figure = pair()
    for ax, momentum in zip(figure.axes, (0, 0.7), strict=True):
        plot.modes(0.018, momentum, [1, 10, 100], steps=60, ax=ax)
        ax.set(title=f"α = 0.018, β = {momentum}", ylim=(-1.2, 1.1))
    return figure


def maps() -> Figure:
    figure = pair()
    for ax, method in zip(tuple(figure.axes), ("heavy-ball", "nesterov"), strict=True):
        plot.stability_map(1, 100, method, variance=100**2, ax=ax).set_title(method)
    return figure


def balls() -> Figure:
    figure, bowl = pair(), examples.worked_example()
    for ax, momentum in zip(figure.axes, (0.9, theory.critical_momentum(0.1, 1)), strict=True):
        plot.ball(bowl.fun, bowl.grad, np.ones(1), 0.1, momentum, ax=ax)
        ax.set(title=f"α = 0.1, β = {momentum:.2f}", ylim=(-0.7, 1.1))
    return figure


if __name__ == "__main__":
    short_cycle = replace(examples.cycle(), max_steps=30)
    for name, problem in {"valley": examples.valley(), "cycle": short_cycle}.items():
        save(comparison(problem, compare(problem)), name)
    save(modes(), "modes")
    save(maps(), "maps")
    save(balls(), "ball")
    save(plot.explore().figure, "explorer")
