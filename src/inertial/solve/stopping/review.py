"""The default stopping test: measure the curvature, and see what a Newton step could still gain.

That gain is a value, and it is compared with other values, so the test has no units.
"""

from enum import Enum, auto
from math import inf, sqrt

import numpy as np

from inertial.solve.measure import Hessian, measure_diagonal, measure_noise
from inertial.solve.options import Options
from inertial.solve.problem import Curvature, Point, Problem
from inertial.solve.units import FEW
from inertial.solve.vectors import Array

#: The gain may be this share of the value,
FTOL = 1e-12
#: or, where the value tends to 0, what moving x by this share of itself would change.
XTOL = 1e-8
#: x has reached 0 when all of it is down to this share of its start.
VANISHED = 1e-10
#: A value that only tends to 0 as x runs off has arrived when this share of its fall is left.
UNDERFLOW = 1e-170
#: The whole Hessian is measured for up to this many unknowns, if that adds little to the run.
MOST_FOR_HESSIAN = 100


class Verdict(Enum):
    #: Less than the tolerance is left to gain.
    MINIMUM = auto()
    #: What is left to gain is lost in the function's noise.
    FLOOR = auto()
    #: The slope has vanished, but a probe found a lower point, which is now the problem's best.
    LOWER_NEARBY = auto()
    #: More is to be had, and the run has got closer to it since the last review.
    ADVANCING = auto()
    #: More is to be had, but the run has got no closer.
    HALTED = auto()


class Review:
    """If `is_superlinear`, the method's last digits are cheap, so x is held to its rounding."""

    #: The point last reviewed, with the best gradient available.
    point: Point

    def __init__(self, problem: Problem, options: Options, is_superlinear: bool) -> None:
        self._problem, self._first_value = problem, problem.best.total
        self._rounded = 16 * problem.unknowns.eps
        self._ftol = max(FTOL, problem.penalty.accuracy)
        self._xtol = 0.0 if is_superlinear else max(XTOL, problem.penalty.accuracy**0.75)
        if options.ftol is not None:
            self._ftol = min(self._ftol, options.ftol)
        if options.xtol is not None:
            self._ftol, self._xtol = min(self._ftol, options.xtol**2), min(self._xtol, options.xtol)
        # By how much the value would change if each unknown were off by its size, and by itself.
        self._size_effect = self._x_effect = inf
        self._has_vanished = False
        self._last_value = self._last_gain = inf

    def tolerance(self, value: float) -> float:
        """The gain that is too small to go on for."""
        fall = self._first_value - value
        x_effect = fall if self._x_effect == inf else self._x_effect
        return max(
            self._ftol * min(abs(value), self._size_effect),
            self._xtol**2 * min(x_effect, fall),
            self._rounded**2 * x_effect,
            UNDERFLOW * fall,
            VANISHED**2 * min(self._size_effect, fall) if self._has_vanished else 0.0,
        )

    def judge(self, point: Point, step: float, has_stalled: bool) -> Verdict:
        problem = self._problem
        has_fallen = point.total < self._last_value - problem.allowance(point)
        error = problem.rounding.error(point.total)
        if problem.objective.differences or not has_fallen:
            self._measure_noise(point, is_thorough=not has_fallen)
        self.point = point = problem.refine(point)
        gain, hessian = self._measure_gain(point, step, has_stalled)
        # A method that has been told of more noise may get further too.
        is_closer = gain < self._last_gain / 4 or problem.rounding.error(point.total) > 4 * error
        self._last_value = min(point.total, self._last_value)
        self._last_gain = gain if has_fallen else min(gain, self._last_gain)

        tolerance, fall = self.tolerance(point.total), self._first_value - point.total
        inexact = problem.penalty.inexactness * max(
            abs(point.total), 1e-3 * min(self._x_effect, fall)
        )
        is_lost = gain <= max(self._floor(point, hessian), inexact) < inf
        if point.total <= problem.lowest + problem.allowance(point):
            problem.best = point  # a fresh start should have its gradient
        if not gain <= tolerance:
            # An exact gradient can lead on where values no longer can.
            can_go_on = not (is_lost and problem.objective.differences)
            if can_go_on and (has_fallen or (is_closer and gain < inf)):
                return Verdict.ADVANCING
            if not is_lost:
                return Verdict.HALTED
        if hessian and not problem.has_prox:
            self._look_around(point, hessian)
        drop = point.total - problem.lowest
        if drop > max(tolerance, problem.allowance(point), 100 * inexact):
            self._measure_noise(point, is_thorough=False)
            if drop > problem.allowance(point):
                return Verdict.LOWER_NEARBY
        return Verdict.MINIMUM if gain <= tolerance else Verdict.FLOOR

    def _floor(self, point: Point, hessian: Hessian | None) -> float:
        """The gain that noise could hide in the values, or fake in finite differences."""
        problem, differences = self._problem, self._problem.objective.differences
        size = abs(point.total)
        error = problem.rounding.error(size)
        floor = max(4 * error, 100 * min(error, FTOL * size))
        if hessian is None or differences is None:
            return floor
        errors = differences.resolution(problem.vectors.to_numpy(point.x), point.fun)
        return max(floor, min(4 * hessian.gain_from(errors), sqrt(problem.rounding.eps) * size))

    def _measure_noise(self, point: Point, is_thorough: bool) -> None:
        """A wider spacing sees parts of `fun` that work in float32, but may mistake a bend."""
        problem, eps = self._problem, self._problem.rounding.eps
        effect = max(self._x_effect, min(self._size_effect, self._first_value - point.total))
        credible = max(
            10 * eps ** (1 / 3) * abs(point.fun), 1e3 * eps * effect if effect < inf else 0
        )
        spacings = (eps**0.75, min(eps**0.4, 1e-4))[: 1 + is_thorough]
        noises = [measure_noise(problem, point, spacing) for spacing in spacings]
        problem.rounding.note(max((n for n in noises if n <= credible), default=0.0), point.fun)

    def _measure_gain(
        self, point: Point, step: float, has_stalled: bool
    ) -> tuple[float, Hessian | None]:
        problem, dot, x = self._problem, self._problem.vectors.dot, point.x
        affordable = FEW + problem.objective.njev / (1 if has_stalled else 10)
        problem.curvature = hessian = None
        curvature: Curvature | None
        if len(x) <= min(affordable, MOST_FOR_HESSIAN) and problem.penalty.is_elementwise:
            hessian = Hessian(problem, point)
            curvature = hessian.curvature()
        else:
            curvature = measure_diagonal(problem, point, step, self.tolerance(point.total))
        if curvature is None or not curvature.gain < inf:
            return inf, None
        problem.curvature, sizes, typical = curvature, problem.sizes(x), problem.typical
        self._size_effect = dot(curvature.diagonal * sizes, sizes) / 2
        self._x_effect = dot(curvature.diagonal * x, x) / 2
        self._has_vanished = self._x_effect <= VANISHED**2 * self._size_effect and bool(
            ((abs(x) <= sqrt(VANISHED) * typical) | (typical == 0)).all()
        )
        return curvature.gain, hessian

    def _look_around(self, point: Point, hessian: Hessian) -> None:
        """Try what a Newton step cannot foresee: the way off a saddle, or off a plateau."""
        problem, x = self._problem, self._problem.vectors.to_numpy(point.x)
        level = point.total + problem.allowance(point)

        def is_level(near: Array) -> bool:
            vector = problem.penalty.clip(problem.vectors.from_numpy(near))
            value = problem.objective.value(problem.vectors.copy(vector))
            if value < min(problem.lowest, point.total - problem.allowance(point)):
                problem.evaluate(vector)
            return value <= level

        for near in hessian.downward:
            is_level(near)
        starts = np.copysign(problem.vectors.to_numpy(problem.typical), x)
        for i in hessian.flat:  # an unknown that has run off may matter where it began, or nearer 0
            is_moved = np.arange(len(x)) == i
            if starts[i] not in (0, x[i]):
                is_level(np.where(is_moved, starts, x))
            for share in (0.5, 0.2, 0.05, 0.01, 1e-3):
                if not (x[i] and is_level(np.where(is_moved, share * x, x))):
                    break
        if (hessian.landed != x).any():
            landed = problem.evaluate(problem.vectors.from_numpy(hessian.landed))
            self.point = landed if landed.is_finite and landed.total <= level else point
