"""Evaluations on small unconstrained CUTEst problems, beside SciPy's L-BFGS-B and BFGS.

Solved means a gradient down by 1e-6 within 1,000 evaluations. Counts are compared where both sides
solve a problem. Names from A to K were used in tuning "auto", and those from L to Z were not, but
for the few that are NIST's.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from math import inf
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.minimize.cutest_problems import load, names
from benchmarks.minimize.race import Finished, Solver, ours, scipy_solver
from benchmarks.minimize.smooth_problems import Array, Case
from benchmarks.timing import print_table

SOLVERS = {"auto": ours(), "L-BFGS-B": scipy_solver("L-BFGS-B"), "BFGS": scipy_solver("BFGS")}
BUDGET, REDUCTION = 1000, 1e-6


def run(data: Path | None) -> None:
    if find_spec("optiprofiler") is None:
        print("\nCUTEst left out: optiprofiler is not installed.")
        return
    with warnings.catch_warnings(action="ignore"):
        for first, last in ("AK", "LZ"):
            _report(f"CUTEst, {first} to {last}", list(load(names(first, last))))


def _evaluations(solver: Solver, case: Case) -> float:
    count, is_solved, tolerance = 0, False, REDUCTION * np.abs(case.fun(case.x0)[1]).max()

    def counted(x: Array) -> tuple[float, Array]:
        nonlocal count, is_solved
        value, grad = case.fun(x)
        count, is_solved = count + 1, np.abs(grad).max() <= tolerance
        if is_solved or count == BUDGET:
            raise Finished
        return value, grad

    with suppress(Finished):
        solver(counted, case)
    return count if is_solved else inf


def _report(title: str, cases: Sequence[Case]) -> None:
    counts = {
        name: [_evaluations(solver, case) for case in cases] for name, solver in SOLVERS.items()
    }
    counts["The better of the two, for each problem"] = list(
        map(min, counts["L-BFGS-B"], counts["BFGS"])
    )
    rows = []
    for name, column in counts.items():
        missed = [case.name for case, count in zip(cases, column, strict=True) if count == inf]
        pairs = zip(counts["auto"], column, strict=True)
        share = geometric_mean(own / peer for own, peer in pairs if own + peer < inf)
        rows.append([name, len(cases) - len(missed), share, ", ".join(missed)])
    header = ["Solver", "Solved", "auto's evaluations ÷ its", "Not solved"]
    print_table(f"{title}: {len(cases)} problems", header, rows)
