"""What "auto" does with a penalty: accelerated proximal gradient at one evaluation a step.

The gradient at the look-ahead point is extrapolated from those at the last two iterates, which is
exact on a quadratic. So only proximal iterates are evaluated. Momentum is 1 until the iterates turn
uphill, and a step that fails to lower the value is taken again without it.
"""

from collections.abc import Iterator
from math import nan

from inertial.solve.methods.backtracking import Backtracking
from inertial.solve.methods.scaling import MetricCheck, first_metric
from inertial.solve.options import Options
from inertial.solve.problem import Iterate, Point, Problem

#: Steps up to nearly twice the inverse curvature are kept, since the value is checked anyway.
LEEWAY = 1.9


def steps(problem: Problem, point: Point, options: Options) -> Iterator[Iterate]:
    check = None
    while True:
        problem.metric = first_metric(problem, point, options)
        problem.curvature = None
        check = check or MetricCheck(problem)
        yield from _accelerated(problem, point, check)
        point = problem.best


def _accelerated(problem: Problem, point: Point, check: MetricCheck) -> Iterator[Iterate]:
    vectors, search = problem.vectors, Backtracking(problem, point, LEEWAY)
    ahead = None
    while not (check.is_due() and check.finds_better()):
        iterate = None
        if ahead is not None:
            step = search.step
            iterate = search.attempt(ahead) or search.attempt(ahead)
            if iterate is None:  # blame the extrapolation: no shorter step would mend its error
                search.step = step
            elif (rise := iterate.point.total - point.total) > 0 and rise > problem.allowance(
                point
            ):
                iterate = None
        ahead = None
        iterate = iterate or search.descend(point)
        x = iterate.point.x - point.x
        if vectors.dot(search.move, x) >= 0:
            grad = iterate.point.grad - point.grad
            vectors.add(x, 1.0, iterate.point.x)
            vectors.add(grad, 1.0, iterate.point.grad)
            ahead = Point(x, nan, grad, nan, nan, is_evaluated=False)
        point = iterate.point
        yield iterate
