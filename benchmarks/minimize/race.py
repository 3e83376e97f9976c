"""Racing solvers to the same value of a smooth function."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from math import inf
from statistics import geometric_mean
from time import perf_counter
from typing import Any

import scipy.optimize
from threadpoolctl import threadpool_limits

import inertial
from benchmarks.minimize.smooth_problems import Array, Case, Function
from benchmarks.timing import alternate

Solver = Callable[[Function, Case], object]

GAP = 1e-8
MAX_EVALUATIONS = 20_000
#: A side that takes longer than this is timed once.
LONG_SECONDS = 0.5


class Finished(Exception):
    pass


def ours(method: str = "auto", **options: Any) -> Solver:
    return lambda fun, case: inertial.minimize(
        fun, case.x0, method=method, jac=True, bounds=case.bounds, tol=0, options=options
    )


def scipy_solver(method: str) -> Solver:
    options = {"gtol": 0, "maxiter": MAX_EVALUATIONS} | (
        {"ftol": 0} if method == "L-BFGS-B" else {}
    )

    def solve(fun: Function, case: Case) -> object:
        bounds = case.bounds and scipy.optimize.Bounds(*case.bounds)
        return scipy.optimize.minimize(
            fun, case.x0, method=method, jac=True, bounds=bounds, options=options
        )

    return solve


def target_value(case: Case, gap: float = GAP) -> float:
    """The value that leaves `gap` of the way from the start to the minimum."""
    lowest = inertial.minimize(case.fun, case.x0, jac=True, bounds=case.bounds).fun
    return float(lowest + gap * (case.fun(case.x0)[0] - lowest))


def evaluations(solver: Solver, case: Case, target: float) -> float:
    """Run until a value at or under `target` is seen. inf if none is."""
    count, value = 0, inf

    def counted(x: Array) -> tuple[float, Array]:
        nonlocal count, value
        count += 1
        value, grad = case.fun(x)
        if value <= target or count == MAX_EVALUATIONS:
            raise Finished
        return value, grad

    with suppress(Finished):
        solver(counted, case)
    return count if value <= target else inf


# With more, SciPy's and NumPy's BLAS threads compete, and L-BFGS-B runs up to ten times slower.
@threadpool_limits.wrap(1)
def race(
    solvers: Mapping[str, Solver], case: Case, target: float
) -> dict[str, tuple[float, float]]:
    """Evaluations and seconds for each solver; inf for one that does not get there."""
    sides = {name: partial(evaluations, solver, case, target) for name, solver in solvers.items()}
    counts, seconds = {}, {}
    for name, side in sides.items():
        start = perf_counter()
        counts[name] = side()
        seconds[name] = perf_counter() - start if counts[name] < inf else inf
    seconds |= time_quick({name: (side, seconds[name]) for name, side in sides.items()})
    return {name: (counts[name], seconds[name]) for name in sides}


def time_quick(sides: Mapping[str, tuple[Callable[[], object], float]]) -> dict[str, float]:
    """Time again, in turns, those sides whose first run was too short to trust."""
    quick = {name: side for name, (side, first) in sides.items() if first < LONG_SECONDS}
    return alternate(quick, seconds=0.3, min_rounds=3) if quick else {}


def mean_ratio(ratios: Iterable[float]) -> float | str:
    """The geometric mean. A case that no peer finished is no win, and one that we lost voids it."""
    finite = [ratio for ratio in ratios if ratio < inf]
    return geometric_mean(finite) if finite and all(finite) else ""


def cell(count: float, seconds: float) -> str:
    if count == inf:
        return "not reached"
    milliseconds = seconds * 1e3
    return f"{count:,.0f} / {milliseconds:{',.0f' if milliseconds >= 100 else '.3g'}}"
