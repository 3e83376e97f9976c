"""Noticing that the values have settled, or that a method gets nowhere."""

from math import inf

from inertial.solve.problem import Point, Problem
from inertial.solve.status import Status, Stop

#: A value this many times the size of the first, and negative, is taken for −∞.
BOTTOMLESS = 1e30
#: Steps allowed without a new low of value or gradient, beside a quarter of those taken.
PATIENCE = 40
#: The values have settled if they hardly changed in the last twentieth of the run.
SPAN = 20


class Progress:
    """Follows the iterates of one start of a method, which begins after step `nit`."""

    def __init__(self, problem: Problem, nit: int, first_size: float) -> None:
        self._problem = problem
        self._bottom = -BOTTOMLESS * first_size
        self._rounding = 4 * problem.rounding.eps
        self._value = self._gradient = inf
        self._last_gain = self._first = nit
        self._span_end, self._high, self._low = nit + 3, -inf, inf

    def has_settled(self, nit: int, value: float) -> bool:
        """Take note of a value, and say whether it ends a span of steps with negligible change."""
        if value > self._high:
            self._high = value
        if value < self._low:
            self._low = value
        if nit < self._span_end:
            return False
        change = self._high - self._low
        self._span_end, self._high, self._low = nit + 3 + nit // SPAN, value, value
        return change <= self._problem.negligible

    def is_stuck(self, nit: int, point: Point, hint: float | None) -> bool:
        """Take note of an iterate. After answering True, it waits as long again."""
        value, gradient = point.total, point.grad_squared if hint is None else hint * hint
        if value < self._bottom:
            raise Stop(Status.UNBOUNDED)
        if value < self._value - self._rounding * abs(value):
            self._value, self._gradient = value, gradient
        elif gradient < 0.9 * self._gradient:
            self._gradient = gradient
            if value <= self._problem.lowest + self._problem.allowance(point):
                self._problem.best = point  # the gradient can tell what the value no longer can
        elif nit <= self._last_gain + PATIENCE + (self._last_gain - self._first) / 4:
            return False
        else:
            self._last_gain = nit
            return True
        self._last_gain = nit
        return False

    def is_level(self, point: Point) -> bool:
        """Whether rounding could explain by how much `point` misses the lowest value."""
        return point.total <= self._value + self._problem.allowance(point)
