"""Start-up of the package and its commands, the figures, and the matrix analysis."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy import sparse
from scipy.io import mmread, mmwrite
from scipy.sparse.linalg import eigsh

from benchmarks.timing import alternate, print_table
from inertial import plot, theory

Call = Callable[[], object]
Case = tuple[str, Call, str, Call]


def run(data: Path | None) -> None:
    pyplot.switch_backend("agg")
    with TemporaryDirectory() as folder:
        report("Start-up, in a new process", commands(Path(folder)))
        report("Figures, built and drawn", figures())
        report("Matrices", matrices(Path(folder), data))
    if data is None:
        print("\nLeft out without --data: bcsstk13.")


def report(title: str, cases: Iterator[Case]) -> None:
    def row(name: str, ours: Call, baseline: str, theirs: Call) -> list[object]:
        times = alternate({"ours": ours, "theirs": theirs}, seconds=0.3, min_rounds=3)
        ratio = times["ours"] / times["theirs"]
        return [name, 1e3 * times["ours"], baseline, 1e3 * times["theirs"], ratio]

    print_table(
        title, ["Case", "ms", "Baseline", "ms", "Time ratio"], (row(*case) for case in cases)
    )


def python(*words: str) -> Call:
    return lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True)


def commands(folder: Path) -> Iterator[Case]:
    matrix, picture = str(folder / "small.mtx"), str(folder / "runs.png")
    mmwrite(matrix, poisson(20))
    bare = ("an empty script", python("-c", "pass"))
    numpy = ("`import numpy`", python("-c", "import numpy"))
    solver = ("`import scipy.optimize`", python("-c", "import scipy.optimize"))
    eigenvalues = (
        f"import scipy.io, scipy.linalg as la; la.eigvalsh(scipy.io.mmread({matrix!r}).toarray())"
    )
    reader = ("`mmread`, `eigvalsh`", python("-c", eigenvalues))
    lines = "import matplotlib.pyplot as p; [a.plot([1, 2]) for a in p.subplots(1, 3)[1]]"
    saved = ("pyplot, three lines", python("-c", f"{lines}; p.savefig({picture!r})"))

    def inertial(*words: str) -> Call:
        return python("-m", "inertial", *words)

    yield "`import inertial`", python("-c", "import inertial"), *bare
    yield "`inertial --help`", inertial("--help"), *bare
    yield "`inertial analyze --kappa 100`", inertial("analyze", "--kappa", "100"), *numpy
    yield "`inertial analyze`, 400 rows", inertial("analyze", matrix), *reader
    yield "`inertial compare`", inertial("compare"), *solver
    yield "`inertial compare --plot`", inertial("compare", "--plot", picture), *saved
    first_frame = "from inertial import plot; plot.explore().figure.canvas.draw()"
    yield "the explorer's first frame", python("-c", first_frame), *saved


def drawn(draw: Callable[[Axes], object]) -> Call:
    def call() -> None:
        canvas = FigureCanvasAgg(Figure())
        draw(canvas.figure.subplots())
        canvas.draw()

    return call


def figures() -> Iterator[Case]:
    def bowl(x: Any) -> float:
        return float(x @ x) / 2

    def lines(values: Any, scale: str = "linear") -> tuple[str, Call]:
        return "the bare lines", drawn(lambda ax: (ax.plot(values), ax.set_yscale(scale)))

    def of_runs(steps: int) -> Iterator[Case]:
        path = theory.response(1 / steps, 0.9, [1, 30], np.arange(steps)[:, None])
        losses = (path**2).sum(axis=1)
        ours = drawn(lambda ax: plot.paths(bowl, {"run": path}, ax=ax))
        yield f"`paths`, {steps:,} steps", ours, *lines(path)
        ours = drawn(lambda ax: plot.loss({"run": losses}, {"run": 0.9}, ax=ax))
        yield f"`loss`, {steps:,} steps", ours, *lines(losses, "log")

    yield from of_runs(100)
    yield from of_runs(100_000)
    wave = theory.response(0.1, 0.9, [1, 3, 9], np.arange(100)[:, None])
    yield "`modes`", drawn(lambda ax: plot.modes(0.1, 0.9, [1, 3, 9], ax=ax)), *lines(wave)
    rolled = drawn(lambda ax: plot.ball(bowl, lambda x: x, 1, 0.1, 0.9, ax=ax))
    yield "`ball`", rolled, *lines(wave)
    cells = np.geomspace(1, 1e3, 160**2).reshape(160, 160)
    mesh = drawn(lambda ax: ax.figure.colorbar(ax.pcolormesh(cells, norm="log")))
    yield (
        "`stability_map`",
        drawn(lambda ax: plot.stability_map(1, 100, ax=ax)),
        "a bare mesh",
        mesh,
    )

    explorer, nudges = plot.explore(), cycle([1.0, 1.01])
    full = ("a full redraw", explorer.figure.canvas.draw)
    yield "explorer, dragging α or β", lambda: explorer.set(lr=1.7 * next(nudges)), *full
    yield "explorer, dragging κ", lambda: explorer.set(kappa=25 * next(nudges)), *full


def poisson(side: int) -> Any:
    line = sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side))
    return sparse.kronsum(line, line, format="csc")


def matrices(folder: Path, data: Path | None) -> Iterator[Case]:
    def extremes(name: str, matrix: Any) -> Case:
        return (
            f"`curvature_range`, {name}",
            lambda: theory.curvature_range(matrix),
            "`eigsh` to 1e-4, and shift-invert",
            lambda: (eigsh(matrix, 1, which="LA", tol=1e-4), eigsh(matrix, 1, sigma=0, tol=1e-4)),
        )

    yield extremes("Poisson 200²", poisson(200))
    if data:
        yield extremes("bcsstk13", mmread(data / "bcsstk13.mtx").tocsc())
    path = folder / "large.mtx"
    mmwrite(path, poisson(450) * np.pi)
    ours, theirs = lambda: theory.read_matrix(path), lambda: mmread(path).tocsr()
    yield "`read_matrix`, a million entries", ours, "`mmread`, unchecked", theirs
