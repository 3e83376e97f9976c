"""The proximal gradient step whose length follows the curvature, down and up."""

from math import inf

from inertial.solve.problem import Iterate, Point, Problem
from inertial.solve.status import Status, Stop
from inertial.solve.vectors import Vector

GROWTH = 1.1
#: The first length is a blind guess. Until one is too long, low curvature may raise it this much.
EARLY_GROWTH = 1e3
MAX_CUTS = 100
#: So many steps in a row that pass only by the allowance for rounding mean a wrong gradient.
MAX_DOUBTS = 30


class Backtracking:
    """A step may be `leeway` times the inverse curvature. Below 2, it is sure to descend."""

    def __init__(self, problem: Problem, start: Point, leeway: float = 1.0) -> None:
        self._problem, self._leeway, self._metric = problem, leeway, problem.metric
        self._growth, self._doubts = EARLY_GROWTH, 0
        self.step = problem.first_step(start, problem.metric)
        #: The last step tried, divided by the metric: it points against the gradient mapping.
        self.move: Vector = start.x

    def descend(self, base: Point) -> Iterate:
        """Step from `base`, shortening until the function lies under its quadratic model."""
        for _ in range(MAX_CUTS):
            if iterate := self.attempt(base):
                return iterate
        raise Stop(Status.STALLED)

    def attempt(self, base: Point) -> Iterate | None:
        """Try one step from `base`, and adjust the length for the next."""
        problem, vectors, step = self._problem, self._problem.vectors, self.step
        if self._metric is None:
            x = problem.penalty.prox(vectors.moved(base.x, -step, base.grad), step)
        else:
            lengths = step * self._metric
            x = problem.penalty.prox(base.x - lengths * base.grad, lengths)
        point = problem.evaluate(x)
        if point.total == -inf:
            raise Stop(Status.UNBOUNDED)
        self.move = move = x - base.x
        distance, slope, new_slope = vectors.dots(move, base.grad, point.grad)
        if self._metric is not None:
            self.move = move / self._metric
            distance = vectors.dot(move, self.move)
        bend = new_slope - slope
        if base.is_evaluated:
            bend = self._weigh(bend, 2 * (point.fun - base.fun - slope), distance / step, base)
        room = 0.0 if not point.is_finite else distance / bend if bend > 0 else inf
        if room >= step:
            self.step = min(self._growth * step, max(step, 0.9 * room))
        else:
            self._growth, self.step = GROWTH, max(0.9 * room, 0.1 * step)
            if not self.step > 0:
                raise Stop(Status.STALLED)
            if self._leeway * room < step:
                return None
        return Iterate(point, step, problem.note_step(self.move, step))

    def _weigh(self, by_slopes: float, by_values: float, allowed: float, base: Point) -> float:
        """The curvature by values, the classical test, or by slopes where rounding drowns those."""
        noise = 2 * self._problem.allowance(base)
        if abs(by_values - by_slopes) > noise:
            return by_values
        is_doubtful = by_values > max(allowed, by_slopes + noise / 10)
        self._doubts = self._doubts + 1 if is_doubtful else 0
        if self._doubts > MAX_DOUBTS:
            raise Stop(Status.STALLED)
        return by_slopes
