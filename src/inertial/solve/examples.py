"""Small problems that each show one thing about momentum."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.linalg import eigh_tridiagonal

from inertial import theory
from inertial.solve.vectors import Array

Settings = Mapping[str, tuple[float, float]]
MOST_CURVATURES = 2000


@dataclass(frozen=True)
class Example:
    """A function whose minimum is 0, and the (lr, momentum) with which each method runs on it.

    `curvatures` are those of the quadratic that predictions are made for: the function itself, or
    a stand-in that `caveat` describes. `noise` is the standard deviation added to each gradient.
    `spectrum`, for a matrix, finds many curvatures and the start's squared error along each.
    """

    summary: str
    fun: Callable[[Array], float]
    grad: Callable[[Array], Array]
    x0: Array
    settings: Settings
    curvatures: tuple[float, ...]
    minimizer: Array = field(default_factory=lambda: np.zeros(1))
    caveat: str = ""
    tol: float = 1e-6
    max_steps: int = 5_000
    noise: float = 0.0
    spectrum: Callable[[], tuple[Array, Array]] | None = None


def _shared(lr: float, momentum: float) -> Settings:
    return dict.fromkeys(theory.CLASSICAL, (lr, momentum)) | {"gradient-descent": (lr, 0.0)}


def _best(mu: float, L: float) -> Settings:
    tunings = {method: theory.optimal(mu, L, method) for method in theory.CLASSICAL}
    return {method: (best.lr, best.momentum) for method, best in tunings.items()}


def _diagonal(summary: str, curvatures: tuple[float, ...], settings: Settings) -> Example:
    scale = np.array(curvatures)
    return Example(
        summary,
        lambda x: float(x @ (scale * x)) / 2,
        lambda x: scale * x,
        np.ones_like(scale),
        settings,
        curvatures,
    )


_AT_MINIMUM = "Predictions are for the quadratic that fits the minimum; this function is not one."


def worked_example() -> Example:
    return replace(_diagonal("f = θ²/2 from θ = 1", (1.0,), _shared(0.1, 0.9)), tol=0.01)


def valley(kappa: float = 100.0) -> Example:
    summary = f"A narrow valley with curvatures 1 and {kappa:g}, each method at its best"
    return replace(_diagonal(summary, (1.0, kappa), _best(1, kappa)), max_steps=100_000)


def noisy_valley() -> Example:
    return replace(
        _diagonal("The narrow valley with noisy gradients", (1.0, 100.0), _shared(0.005, 0.8)),
        caveat="Predictions leave out the noise, which sets a floor under the error.",
        tol=0.05,
        noise=0.15,
    )


def plateau() -> Example:
    return Example(
        "A well, f = 1 − exp(−θ²/2), from the plateau beside it",
        lambda x: float(-np.expm1(-(x[0] ** 2) / 2)),
        lambda x: x * np.exp(-(x**2) / 2),
        np.array([4.0]),
        _shared(0.1, 0.9),
        curvatures=(1.0,),
        caveat=_AT_MINIMUM,
        tol=1e-3,
    )


def bumpy_slope() -> Example:
    return Example(
        "A slope with local minima, f = θ²/2 + 1 − cos 4θ",
        lambda x: float(x[0] ** 2 / 2 + 2 * np.sin(2 * x[0]) ** 2),
        lambda x: x + 4 * np.sin(4 * x),
        np.array([6.0]),
        _shared(0.01, 0.9),
        curvatures=(17.0,),
        caveat=_AT_MINIMUM,
        tol=1e-3,
        max_steps=1_000,
    )


def rosenbrock() -> Example:
    def grad(x: Array) -> Array:
        height = x[1] - x[0] ** 2
        return np.array([2 * (x[0] - 1) - 400 * x[0] * height, 200 * height])

    return Example(
        "Rosenbrock's curved valley from (−1.2, 1)",
        lambda x: float((1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2),
        grad,
        np.array([-1.2, 1.0]),
        _shared(1e-3, 0.9),
        curvatures=tuple(np.linalg.eigvalsh([[802, -400], [-400, 200]]).tolist()),
        minimizer=np.ones(2),
        caveat=_AT_MINIMUM,
        tol=1e-3,
        max_steps=20_000,
    )


def cycle() -> Example:
    """From Lessard, Recht and Packard: strongly convex, yet heavy ball never converges."""

    def fun(x: Array) -> float:
        return float(12.5 * x[0] ** 2 - 12 * max(x[0] - 1, 0) ** 2 + 12 * max(x[0] - 2, 0) ** 2)

    safe = theory.strongly_convex(1, 25)
    return Example(
        "Curvatures between 1 and 25, where the best quadratic tuning of heavy ball cycles",
        fun,
        lambda x: 25 * x - 24 * np.clip(x - 1, 0, 1),
        np.array([3.3]),
        {**_best(1, 25), "nesterov": (safe.lr, safe.momentum)},
        curvatures=(1.0, 25.0),
        caveat="Predictions are for a quadratic with those curvatures; this function is not one.",
        max_steps=1_000,
    )


def from_matrix(matrix: Any) -> Example:
    """f = x·Ax/2 from a seeded random start, each method at its best."""
    mu, L = theory.curvature_range(matrix)
    rows = matrix.shape[0]
    dtype = np.result_type(matrix.dtype, float)
    if hasattr(matrix, "astype"):
        matrix = matrix.astype(dtype, copy=False)  # or every product would convert it
    start = np.random.default_rng(0).standard_normal(rows).astype(dtype)
    return Example(
        f"A quadratic in {rows:,} unknowns with curvatures from {mu:.6g} to {L:.6g}",
        lambda x: float(np.vdot(x, matrix @ x).real) / 2,
        lambda x: matrix @ x,
        start,
        _best(mu, L),
        curvatures=(mu, L),
        caveat="Predicted steps put all the error at those two curvatures; runs start at random.",
        # A few seconds for each method.
        max_steps=int(np.clip(10**9 // getattr(matrix, "size", rows), 1_000, 50_000)),
        spectrum=lambda: _spectrum(matrix, start, mu, L),
    )


def _spectrum(matrix: Any, start: Array, mu: float, L: float) -> tuple[Array, Array]:
    """Curvatures and weights that stand in for the matrix's, by Lanczos's quadrature."""
    size = np.linalg.norm(start)
    vector, previous, coupling = start / size, np.zeros_like(start), 0.0
    diagonal, couplings = [], []
    # Rounding repeats the large curvatures, so the small ones need more steps than there are rows.
    for _ in range(min(4 * len(start), MOST_CURVATURES)):
        product = matrix @ vector - coupling * previous
        diagonal.append(np.vdot(vector, product).real)
        product -= diagonal[-1] * vector
        couplings.append(coupling := float(np.linalg.norm(product)))
        if coupling <= 1e-14 * L:
            break
        vector, previous = product / coupling, vector
    curvatures, modes = eigh_tridiagonal(diagonal, couplings[:-1])
    return curvatures.clip(mu, L), (size * modes[0]) ** 2


EXAMPLES: dict[str, Callable[[], Example]] = {
    "worked-example": worked_example,
    "valley": valley,
    "noisy-valley": noisy_valley,
    "plateau": plateau,
    "bumpy-slope": bumpy_slope,
    "rosenbrock": rosenbrock,
    "cycle": cycle,
}
