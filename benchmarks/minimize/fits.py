"""NIST's certified nonlinear regressions, as sums of squares at default settings.

Solved is within 1e-4 of the certified sum. A false success is an unsolved one that Nelder-Mead can
still lower by 1%, and a false failure is solved but reported as not. The solver was tuned on the
files in `--data`. NIST's other 13 come from CUTEst, with one start and no certified sum, so there
the lowest sum that any solver here finds stands in.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
from numpy import exp

import inertial
from benchmarks.minimize import cutest_problems
from benchmarks.minimize.smooth_problems import Array, Function
from benchmarks.timing import print_table

SOLVERS = {
    "auto": inertial.minimize,
    "L-BFGS-B": partial(scipy.optimize.minimize, method="L-BFGS-B"),
    "BFGS": partial(scipy.optimize.minimize, method="BFGS"),
}


def _cubics(b: Array, x: Array) -> Array:
    return (b[0] + x * (b[1] + x * (b[2] + x * b[3]))) / (1 + x * (b[4] + x * (b[5] + x * b[6])))


def _decays(b: Array, x: Array) -> Array:
    return b[0] * exp(-b[1] * x) + b[2] * exp(-b[3] * x) + b[4] * exp(-b[5] * x)


def _peaks(b: Array, x: Array) -> Array:
    first, second = (b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * exp(-b[1] * x) + first + second


MODELS: dict[str, Callable[[Array, Array], Array]] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "Chwirut1": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss2": _peaks,
    "Hahn1": _cubics,
    "Lanczos1": _decays,
    "Lanczos3": _decays,
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Thurber": _cubics,
}


class Fit(NamedTuple):
    name: str
    value: Callable[[Array], float]
    both: Function
    x0: Array
    #: The certified sum of squares and deviations, and the degrees of freedom.
    lowest: float | None = None
    deviations: Array | None = None
    freedom: int = 0


def run(data: Path | None) -> None:
    with warnings.catch_warnings(action="ignore"):
        if data is None:
            print("\nNIST's files left out without --data.")
        else:
            fits = [fit for name in MODELS for fit in _read(data / "nist" / f"{name}.dat")]
            _report("NIST, tuned on", fits)
            print_table(
                "Standard errors from hess_inv: the largest relative miss of NIST's",
                ["Problem", "With jac", "Without"],
                _deviations(fits[1::2]),
            )
        if find_spec("optiprofiler") is None:
            print("\nNIST's other problems left out: optiprofiler is not installed.")
            return
        cases = cutest_problems.load(cutest_problems.HELD_OUT_FITS, max_terms=1000)
        fits = [Fit(c.name, lambda x, fun=c.fun: fun(x)[0], c.fun, c.x0) for c in cases]
        _report("NIST, held out", fits)


def _read(path: Path) -> Iterator[Fit]:
    text, model = path.read_text(), MODELS[path.stem]
    table = np.array([row.split() for row in re.findall(r"^ *b\d+ *=(.*)", text, re.M)], float)
    columns = np.loadtxt(text.splitlines()[60:], unpack=True)
    y, x = (np.log(columns[0]), columns[1:]) if path.stem == "Nelson" else columns
    lowest = float(re.findall(r"Residual Sum of Squares: *(\S+)", text)[0])

    def value(b: Array) -> float:
        return float(np.sum((model(b, x) - y) ** 2))

    def both(b: Array) -> tuple[float, Array]:
        shifted = b[:, None] + 1e-100j * np.eye(len(b))  # complex steps are exact
        return value(b), 2e100 * model(shifted[..., None], x).imag @ (model(b, x) - y)

    for start in (0, 1):
        yield Fit(path.stem, value, both, table[:, start], lowest, table[:, 3], len(y) - len(table))


def _solve(solver: Any, fit: Fit, has_jac: bool) -> Any:
    return solver(fit.both if has_jac else fit.value, fit.x0, jac=has_jac or None)


def _can_fall(fit: Fit, result: Any) -> bool:
    def stop_once_lower(intermediate_result: Any) -> None:
        if intermediate_result.fun < 0.99 * result.fun:
            raise StopIteration

    options = {"xatol": 0, "fatol": 0, "maxfev": 1000}
    lower = scipy.optimize.minimize(
        fit.value, result.x, method="Nelder-Mead", callback=stop_once_lower, options=options
    )
    return bool(lower.fun < 0.99 * result.fun)


def _report(title: str, fits: list[Fit]) -> None:
    runs = {
        (name, has_jac): [_solve(solver, fit, has_jac) for fit in fits]
        for has_jac in (True, False)
        for name, solver in SOLVERS.items()
    }
    lowest = [
        fit.lowest or np.nanmin([run[i].fun for run in runs.values()]) for i, fit in enumerate(fits)
    ]
    rows = []
    for (name, has_jac), results in runs.items():
        solved = [r for r, low in zip(results, lowest, strict=True) if r.fun <= low * (1 + 1e-4)]
        missed = [
            (f, r) for f, r in zip(fits, results, strict=True) if not any(r is s for s in solved)
        ]
        false_successes = sum(bool(r.success and _can_fall(fit, r)) for fit, r in missed)
        false_failures = sum(not result.success for result in solved)
        calls = round(geometric_mean(result.nfev for result in results))
        names = ", ".join(fit.name for fit, _ in missed) if name == "auto" else ""
        rows.append([name, has_jac, len(solved), false_successes, false_failures, calls, names])
    header = ["Solver", "jac", "Solved", "False successes", "False failures", "Calls", "Not solved"]
    print_table(f"{title}: {len(fits)} fits", header, rows)


def _deviations(fits: list[Fit]) -> Iterator[list[object]]:
    """NIST leaves the residuals' own curvature out of the Hessian, which explains most misses."""
    misses = []
    for fit in fits:
        results = (_solve(inertial.minimize, fit, has_jac) for has_jac in (True, False))
        errors = [np.sqrt(2 * r.fun / fit.freedom * r.hess_inv.diagonal()) for r in results]
        misses.append([float(np.abs(error / fit.deviations - 1).max()) for error in errors])
        yield [fit.name, *misses[-1]]
    yield ["**Median**", *map(median, zip(*misses, strict=True))]
