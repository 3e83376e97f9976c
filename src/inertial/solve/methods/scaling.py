"""How "auto" chooses a step length for each unknown, and checks its choice as a run goes on."""

from math import inf

from inertial.solve.measure import measure_diagonal
from inertial.solve.options import Options
from inertial.solve.problem import Point, Problem
from inertial.solve.units import FEW, as_metric, own_units, unusual_units, usual
from inertial.solve.vectors import Vector

#: The metric is checked after this many steps, and then each time the run is four times as long.
FIRST_CHECK = 50
#: It is checked at once if a derivative is this many times the usual one.
UNEVEN = 1e4


def first_metric(problem: Problem, start: Point, options: Options) -> Vector | None:
    """From the last measurement, or else from `x_scale`, or else guessed."""
    vectors, curvature = problem.vectors, problem.curvature
    if curvature and problem.is_news(curvature):
        metric: Vector | None = curvature.metric
    elif problem.metric is not None:
        metric = problem.metric
    elif options.x_scale is not None:
        metric = as_metric(problem.typical)
    elif len(start.x) <= FEW and not problem.has_prox:
        metric = own_units(start.x, start.grad, vectors)
    else:
        metric = unusual_units(start.x, start.grad, vectors)
    return None if metric is None else problem.penalty.fit_metric(metric)


class MetricCheck:
    """For methods that do not learn a metric from their steps."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._steps = problem, 0
        self._due = inf if problem.penalty.needs_step else FIRST_CHECK
        grad, vectors = problem.best.grad, problem.vectors
        # With x at 0, the gradient alone shows that units differ, and cannot say by how much.
        is_blind = problem.metric is None and self._due < inf and not problem.best.x.any()
        self._is_urgent = is_blind and vectors.largest(grad) > UNEVEN * usual(grad, vectors)

    def is_due(self) -> bool:
        """Count a step."""
        self._steps += 1
        return self._is_urgent or self._steps >= self._due

    def finds_better(self) -> bool:
        """Measure. If True, `Problem.curvature` holds a metric worth a fresh start."""
        self._due, self._is_urgent = self._due * (1 if self._is_urgent else 4), False
        problem = self._problem
        curvature = measure_diagonal(problem, problem.best, 1.0, inf)
        if curvature is None or not problem.is_news(curvature):
            return False
        problem.curvature = curvature
        return True
