"""CUTEst's problems as optiprofiler ships them (S2MPJ), with their linear algebra done by NumPy.

A problem is a sum of groups. Each group is a function of a linear term plus weighted elements, and
each element is a function of a few unknowns. The package adds these up one number at a time, which
is ten times slower; the sum here is checked against the package's at the starting point.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks.minimize.smooth_problems import Array, Case, Function

#: Elements and groups are interpreted one by one. A problem with more is too slow to include.
MAX_TERMS = 100
HELD_OUT_FITS = [
    *("BOXBODLS", "CHWIRUT2LS", "ENSOLS", "GAUSS1LS", "GAUSS3LS", "KIRBY2LS", "LANCZOS2LS"),
    *("MGH09LS", "MGH17LS", "MISRA1BLS", "MISRA1DLS", "RAT42LS", "ROSZMAN1LS"),
]


def names(first: str, last: str) -> list[str]:
    from optiprofiler.problem_libs.s2mpj import s2mpj_select

    found = s2mpj_select({"ptype": "u", "maxdim": 50, "oracle": 1})
    # These two families have thousands of terms, and are slow even to set up.
    usable = [name for name in found if not name.startswith(("DIAMON", "DMN"))]
    return [name for name in usable if first <= name[0].upper() <= last]


def load(names: Iterable[str], max_terms: int = MAX_TERMS) -> Iterator[Case]:
    from optiprofiler.problem_libs.s2mpj.s2mpj_tools import _import_native_problem

    for name in names:
        problem = getattr(_import_native_problem(name), name)()
        if max(len(getattr(problem, part, ())) for part in ("objgrps", "elftype")) > max_terms:
            continue
        case = Case(name, _function(problem), problem.x0.ravel().astype(float))
        for ours, theirs in zip(case.fun(case.x0), problem.fgx(case.x0), strict=True):
            assert np.abs(ours - np.ravel(theirs)).max() <= 1e-9 * (1 + np.abs(theirs).max()), name
        yield case


def _function(problem: Any) -> Function:
    problem.getglobs()
    size, groups = problem.n, [int(group) for group in getattr(problem, "objgrps", ())]

    def entry(table: str, group: int, default: Any) -> Any:
        values = getattr(problem, table, ())
        return values[group] if group < len(values) and values[group] is not None else default

    given = problem.A.toarray() if hasattr(problem, "A") else np.zeros((0, 0))
    linear = np.zeros((len(groups), size))
    weights = np.zeros((len(groups), len(getattr(problem, "elftype", ()))))
    for row, group in enumerate(groups):
        if group < len(given):
            linear[row, : given.shape[1]] = given[group]
        members = np.array(entry("grelt", group, []), dtype=int)
        np.add.at(weights[row], members, np.array(entry("grelw", group, 1.0), dtype=float))
    constants = np.array([np.ravel(entry("gconst", group, 0.0))[0] for group in groups], float)
    scales = np.array([entry("gscale", group, 1) or 1 for group in groups], dtype=float)
    kinds = [(row, group, entry("grftype", group, "TRIVIAL")) for row, group in enumerate(groups)]
    outers = [
        (row, group, getattr(problem, kind)) for row, group, kind in kinds if kind != "TRIVIAL"
    ]
    elements = [
        (i, getattr(problem, problem.elftype[i]), np.array(problem.elvar[i], dtype=int))
        for i in np.flatnonzero(weights.any(axis=0))
    ]
    hessian = problem.H.toarray() if hasattr(problem, "H") else np.zeros((size, size))

    def fun(x: Array) -> tuple[float, Array]:
        values, grads = np.zeros(weights.shape[1]), np.zeros((weights.shape[1], size))
        slopes = np.ones(len(groups))
        try:
            for i, element, unknowns in elements:
                values[i], grad = element(problem, 2, x[unknowns, None], i)
                np.add.at(grads[i], unknowns, np.ravel(grad)[: len(unknowns)])
            sums = linear @ x - constants + weights @ values
            for row, group, outer in outers:
                sums[row], slopes[row] = outer(problem, 2, sums[row], group)
        except (OverflowError, ZeroDivisionError):
            return np.nan, np.full(size, np.nan)
        value = np.sum(sums / scales) + 0.5 * x @ hessian @ x
        return value, (slopes / scales) @ (linear + weights @ grads) + hessian @ x

    return fun
