"""`minimize` against SciPy's L-BFGS-B, BFGS and CG on smooth problems, to the same value.

No setting was chosen on the held-out problems. The first with bounds did show that a long memory
misleads there, which was then mended on others.
"""

from collections.abc import Callable, Iterable, Iterator
from math import inf
from pathlib import Path

import numpy as np

from benchmarks.minimize import held_out_problems
from benchmarks.minimize.race import GAP, cell, mean_ratio, ours, race, scipy_solver, target_value
from benchmarks.minimize.smooth_problems import Case, large_tuning_cases, small_tuning_cases
from benchmarks.timing import print_table

PEERS = ("L-BFGS-B", "BFGS", "CG")
#: SciPy's BFGS multiplies dense matrices.
MOST_FOR_BFGS = 300


def run(data: Path | None) -> None:
    with np.errstate(all="ignore"):
        compare("Held out, large", held_out_problems.large())
        compare("Held out, small", held_out_problems.small())
        compare("Held out, with bounds", held_out_problems.bounded())
        compare("Tuned on, large", large_tuning_cases())
        compare("Tuned on, small", small_tuning_cases(data))


def compare(title: str, cases: Iterable[Callable[[], Case]]) -> None:
    print_table(
        f"{title}: evaluations / ms to close all but {GAP:g} of the gap",
        ["Problem", "Unknowns", "auto", *PEERS, "Speed-up", "Evaluations ÷ the fewest"],
        _rows(cases),
    )


def _rows(cases: Iterable[Callable[[], Case]]) -> Iterator[list[object]]:
    speedups, shares = [], []
    for build in cases:
        case = build()
        names = ["L-BFGS-B"] if case.bounds else list(PEERS)
        names = [name for name in names if name != "BFGS" or case.x0.size <= MOST_FOR_BFGS]
        solvers = {"auto": ours()} | {name: scipy_solver(name) for name in names}
        results = race(solvers, case, target_value(case))
        count, seconds = results["auto"]
        speedups.append(min(results[name][1] for name in names) / seconds)
        fewest = min(results[name][0] for name in names)
        shares.append(count / fewest if fewest < inf else inf)
        cells = [cell(*results[name]) if name in results else "" for name in ("auto", *PEERS)]
        yield [case.name, f"{case.x0.size:,}", *cells, speedups[-1], shares[-1]]
    blanks = [""] * (len(PEERS) + 2)
    yield ["**Geometric mean**", *blanks, mean_ratio(speedups), mean_ratio(shares)]
