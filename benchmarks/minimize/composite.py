"""`minimize` with a penalty or bounds against PyProximal, copt and scikit-learn.

An untimed run finds how many iterations each solver needs to reach the common value. The timed runs
then do just that many, with no callback. The peers are given the Lipschitz constant for free, and
each is shown at the best of its settings.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from math import inf
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from sklearn.linear_model import Lasso
from threadpoolctl import threadpool_limits

import inertial
from benchmarks.minimize import composite_problems as problems
from benchmarks.minimize.composite_problems import GROUP, Composite
from benchmarks.minimize.race import Finished, cell, mean_ratio, time_quick
from benchmarks.minimize.smooth_problems import Array
from benchmarks.timing import print_table

#: Given the problem, a number of iterations, and a callback for each iterate or None.
Solver = Callable[[Composite, int, Any], object]

MAX_ITERATIONS = 10_000
MAX_SECONDS = 4.0
COLUMNS = ("auto", "PyProximal", "copt", "scikit-learn")


def run(data: Path | None) -> None:
    compare("Held out, with a penalty", held_out_cases())
    compare("Tuned on, with a penalty", tuning_cases())


def held_out_cases() -> Iterator[Callable[[], Composite]]:
    yield lambda: problems.lasso(*problems.gaussian_design(300, 900, 0.5), 0.03)
    for design in (
        partial(problems.gaussian_design, 80, 120, 0.3),
        partial(problems.sparse_design, 15_000, 60_000, 3e-4),
    ):
        yield lambda design=design: problems.group_lasso(*design(), 0.1)
        yield lambda design=design: problems.within(*design(), "simplex")
        yield lambda design=design: problems.within(*design(), "l1 ball")
    yield lambda: problems.deblurring(48, "tv", 0.005, "flower.jpg")


def tuning_cases() -> Iterator[Callable[[], Composite]]:
    yield lambda: problems.lasso(*problems.diabetes(), 0.01)
    yield lambda: problems.lasso(*problems.sparse_design(20_000, 100_000, 2e-4), 0.05)
    yield lambda: problems.nonnegative(*problems.digits())
    yield lambda: problems.nonnegative(*problems.gaussian_design(1000, 800, 0.9))
    yield lambda: problems.deblurring(128, "tv")
    yield lambda: problems.deblurring(128, "anisotropic tv")


def compare(title: str, cases: Iterable[Callable[[], Composite]]) -> None:
    if missing := [name for name in ("pyproximal", "copt") if find_spec(name) is None]:
        print(f"\n{title} left out: {' and '.join(missing)} not installed.")
        return
    with warnings.catch_warnings(action="ignore"):  # the peers warn at their iteration limit
        print_table(
            f"{title}: iterations / ms to close the gap",
            ["Problem", "Gap left", *COLUMNS, "Speed-up", "Over scikit-learn"],
            _rows(cases),
        )


def _rows(cases: Iterable[Callable[[], Composite]]) -> Iterator[list[object]]:
    speedups = []
    for build in cases:
        case = build()
        results = _race(case)
        seconds = {name: result[1] for name, result in results.items()}
        peer = min(seconds.get("PyProximal", inf), seconds.get("copt", inf))
        speedups.append(peer / seconds["auto"])
        descent = seconds["scikit-learn"] / seconds["auto"] if "scikit-learn" in seconds else ""
        cells = [cell(*results[name]) if name in results else "" for name in COLUMNS]
        yield [case.name, f"{case.gap:g}", *cells, speedups[-1] if peer < inf else "", descent]
    yield ["**Geometric mean**", "", *[""] * len(COLUMNS), mean_ratio(speedups), ""]


@threadpool_limits.wrap(1)  # as for smooth problems
def _race(case: Composite) -> dict[str, tuple[float, float]]:
    is_set = case.penalty in ("nonnegative", "simplex", "l1 ball")
    penalty = (lambda x: 0.0) if is_set else _penalty(case)

    def value(x: Array) -> float:
        return case.fun(x.ravel())[0] + penalty(x.reshape(case.x0.shape))

    lowest = ours(case, 200 if "tv" in case.penalty else 1000, None).fun
    target = lowest + case.gap * (value(case.x0) - lowest)
    assert case.lipschitz > 0  # found here, so that no peer is charged for it
    results: dict[str, tuple[float, float]] = {}
    sides = {}
    for column, solver in _solvers(case):
        solver(case, 1, None)  # whatever it compiles, it compiles now
        count = _iterations(solver, case, lambda x: value(x) <= target)
        results.setdefault(column, (inf, inf))
        if count is not None:
            side, start = partial(solver, case, count, None), perf_counter()
            side()
            if (seconds := perf_counter() - start) < results[column][1]:
                results[column], sides[column] = (count, seconds), (side, seconds)
    return results | {name: (results[name][0], t) for name, t in time_quick(sides).items()}


def _iterations(solver: Solver, case: Composite, is_there: Callable[[Array], bool]) -> int | None:
    count, has_arrived, deadline = 0, False, perf_counter() + MAX_SECONDS

    def watch(x: Array) -> None:
        nonlocal count, has_arrived
        count, has_arrived = count + 1, is_there(x)
        if has_arrived or perf_counter() > deadline:
            raise Finished

    with suppress(Finished):
        solver(case, MAX_ITERATIONS, watch)
    return count if has_arrived else None


def _solvers(case: Composite) -> Iterator[tuple[str, Solver]]:
    yield "auto", ours
    if case.penalty == "tv":  # PyProximal has only this kind, and copt only the other
        yield from (("PyProximal", partial(_pyproximal, sweeps=n)) for n in (20, 50))
    elif case.penalty == "anisotropic tv":
        yield from (("copt", partial(_copt, sweeps=n)) for n in (5, 20))
    elif case.penalty in ("simplex", "l1 ball"):  # PyProximal's projections are slow and inexact
        yield from (("copt", partial(_copt, backtrack=choice)) for choice in (False, True))
    elif case.penalty == "group l1":  # copt loops over the groups in Python
        yield "PyProximal", _pyproximal
    else:
        yield "PyProximal", _pyproximal
        yield "copt", _copt
        yield "copt", partial(_copt, backtrack=True)
    if case.penalty in ("l1", "nonnegative"):
        yield "scikit-learn", _coordinate_descent


def _penalty(case: Composite) -> Any:
    if "tv" in case.penalty:
        return inertial.prox.TV(case.weight, isotropic=case.penalty == "tv")
    if case.penalty == "group l1":
        return inertial.prox.GroupL1(case.weight, np.arange(case.x0.size) % (case.x0.size // GROUP))
    kinds = {
        "l1": inertial.prox.L1,
        "simplex": inertial.prox.Simplex,
        "l1 ball": inertial.prox.L1Ball,
    }
    return kinds[case.penalty](case.weight) if case.penalty in kinds else None


def ours(case: Composite, iterations: int, callback: Any) -> Any:
    return inertial.minimize(
        case.fun if case.x0.ndim == 1 else lambda x: case.fun(x.ravel()),
        case.x0,
        jac=True,
        bounds=(0, None) if case.penalty == "nonnegative" else None,
        prox=_penalty(case),
        callback=callback,
        options={"maxiter": iterations, "gtol": 0},
    )


def _pyproximal(case: Composite, iterations: int, callback: Any, sweeps: int = 0) -> object:
    import pyproximal

    class Smooth(pyproximal.ProxOperator):  # faster than its L2 over a PyLops matrix
        def __call__(self, x: Array) -> float:
            return case.fun(x)[0]

        def grad(self, x: Array) -> Array:
            return case.fun(x)[1]

    if case.penalty == "tv":
        penalty = pyproximal.TV(case.x0.shape, case.weight, niter=sweeps, rtol=0)
    elif case.penalty == "group l1":
        penalty = pyproximal.L21(GROUP, case.weight)
    else:
        penalty = pyproximal.L1(case.weight) if case.penalty == "l1" else pyproximal.Box(lower=0)
    return pyproximal.optimization.primal.ProximalGradient(
        Smooth(hasgrad=True),
        penalty,
        case.x0.flatten(),
        tau=1 / case.lipschitz,
        niter=iterations,
        acceleration="fista",
        callback=callback,
    )


def _copt(
    case: Composite, iterations: int, callback: Any, backtrack: bool = False, sweeps: int = 0
) -> object:
    import copt
    import copt.constraint
    import copt.penalty

    prox = {
        "l1": lambda: copt.penalty.L1Norm(case.weight).prox,
        "simplex": lambda: copt.constraint.SimplexConstraint(case.weight).prox,
        "l1 ball": lambda: copt.constraint.L1Ball(case.weight).prox,
        "nonnegative": lambda: lambda x, step: np.maximum(x, 0),
        "anisotropic tv": lambda: (
            copt.penalty.TotalVariation2D(case.weight, case.x0.shape, sweeps).prox
        ),
    }[case.penalty]()
    return copt.minimize_proximal_gradient(
        case.fun,
        case.x0.flatten(),
        prox,
        jac=True,
        tol=0,
        max_iter=max(iterations - 2, 0),  # it reports x0 too, and does one more than it is told
        step="backtracking" if backtrack else lambda _: 1 / case.lipschitz,
        accelerated=True,
        callback=callback and (lambda state: callback(state["x"])),
    )


def _coordinate_descent(case: Composite, iterations: int, callback: Any) -> object:
    is_positive = case.penalty == "nonnegative"
    model = Lasso(case.weight / len(case.target), fit_intercept=False, tol=0, positive=is_positive)
    if callback is None:
        return model.set_params(max_iter=iterations).fit(case.matrix, case.target)
    model.set_params(max_iter=1, warm_start=True)
    for _ in range(iterations):
        callback(model.fit(case.matrix, case.target).coef_)
    return model
