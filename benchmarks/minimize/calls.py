"""Whole calls through each interface at default settings, and the methods other than "auto"."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import scipy.optimize
from threadpoolctl import threadpool_limits

import inertial
from benchmarks.minimize import held_out_problems
from benchmarks.minimize.race import cell, ours, race, target_value
from benchmarks.minimize.smooth_problems import Array, Case, Function, poisson
from benchmarks.timing import alternate, print_table

FIXED_STEPS = 100


@threadpool_limits.wrap(1)
def run(data: Path | None) -> None:
    small = [build() for build in held_out_problems.small()]
    with np.errstate(all="ignore"):
        print_table(
            "Whole calls at default settings: ms, and the share of the gap left",
            ["Problem", "Call", "auto", "Gap", "L-BFGS-B", "Gap", "Speed-up"],
            _calls([small[0], small[2], small[5]]),
        )
        header = ["Problem", "hess_inv", "statsmodels' approx_hess, inverted", "Speed-up"]
        print_table("Standard errors: ms", header, _standard_errors(small[:3]))
    membranes = [poisson(side, side, screening=0.2) for side in (10, 350)]
    header = ["Problem", "Method", "inertial", "NumPy loop with a stopping test", "Speed-up"]
    print_table("Fixed coefficients: µs a step", header, _fixed(membranes))
    if find_spec("copt") is None:
        print("\nBacktracking methods left out: copt is not installed.")
        return
    header = ["Problem", "Method", "inertial", "copt", "Speed-up"]
    print_table("Backtracking methods: evaluations / ms", header, _backtracking(membranes))


def _value_of(case: Case) -> Any:
    return lambda x: case.fun(x)[0]


def _calls(cases: list[Case]) -> Iterator[list[object]]:
    through_scipy = partial(scipy.optimize.minimize, method=inertial.scipy_method)
    peer = partial(scipy.optimize.minimize, method="L-BFGS-B")
    for case in cases:
        first, lowest = case.fun(case.x0)[0], target_value(case, gap=0)
        exact = {"fun": case.fun, "x0": case.x0, "jac": True}
        for name, solver, arguments in [
            ("jac", inertial.minimize, exact),
            ("through SciPy", through_scipy, exact),
            ("bounds", inertial.minimize, exact | {"bounds": [(-50, None)] * case.x0.size}),
            ("no jac", inertial.minimize, {"fun": _value_of(case), "x0": case.x0}),
        ]:
            sides = {"ours": partial(solver, **arguments), "peer": partial(peer, **arguments)}
            gaps = [max(side().fun - lowest, 0) / (first - lowest) for side in sides.values()]
            mine, theirs = alternate(sides, 0.2, min_rounds=3).values()
            yield [case.name, name, mine * 1e3, gaps[0], theirs * 1e3, gaps[1], theirs / mine]


def _standard_errors(cases: list[Case]) -> Iterator[list[object]]:
    from statsmodels.tools.numdiff import approx_hess

    for case in cases:
        x = inertial.minimize(case.fun, case.x0, jac=True).x
        at_minimum = partial(inertial.minimize, case.fun, x, jac=True, tol=np.inf)
        sides = {
            "ours": lambda start=at_minimum: start().hess_inv.todense(),
            "peer": lambda x=x, case=case: np.linalg.inv(approx_hess(x, _value_of(case))),
        }
        mine, theirs = alternate(sides, 0.2).values()
        yield [case.name, mine * 1e3, theirs * 1e3, theirs / mine]


def _fixed(cases: list[Case]) -> Iterator[list[object]]:
    for case in cases:
        for method in ("gradient-descent", "heavy-ball", "nesterov"):
            momentum = None if method == "gradient-descent" else 0.9
            solver = ours(method, lr=0.1, momentum=momentum, maxiter=FIXED_STEPS)
            sides = {"ours": partial(solver, case.fun, case), "loop": partial(_loop, case, method)}
            mine, bare = (t / FIXED_STEPS * 1e6 for t in alternate(sides, 0.3, 3).values())
            yield [case.name, method, mine, bare, bare / mine]


def _backtracking(cases: list[Case]) -> Iterator[list[object]]:
    for case in cases:
        for method in ("nesterov", "gradient-descent"):
            solvers = {
                "ours": ours(method),
                "copt": partial(_copt, accelerated=method == "nesterov"),
            }
            mine, theirs = race(solvers, case, target_value(case)).values()
            yield [case.name, method, cell(*mine), cell(*theirs), theirs[1] / mine[1]]


def _copt(fun: Function, case: Case, accelerated: bool) -> object:
    import copt

    return copt.minimize_proximal_gradient(
        fun, case.x0.copy(), jac=True, tol=0, max_iter=10_000, accelerated=accelerated
    )


def _loop(case: Case, method: str, lr: float = 0.1, momentum: float = 0.9) -> Array:
    x, velocity = case.x0, np.zeros_like(case.x0)
    for _ in range(FIXED_STEPS):
        step = grad = case.fun(x)[1]
        if np.abs(grad).max() == 0:
            break
        if method != "gradient-descent":
            step = velocity = momentum * velocity + grad
        x = x - lr * (grad + momentum * velocity if method == "nesterov" else step)
    return x
