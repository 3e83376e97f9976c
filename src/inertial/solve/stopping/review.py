"""The default stopping test: measure the curvature, and see what a Newton step could still gain.

That gain is a value, and it is compared with other values, so the test has no units.
"""

from enum import Enum, auto
from math import inf, sqrt

import numpy as np

from inertial.solve.measure import FineHessian, Hessian, measure_diagonal, measure_noise
from inertial.solve.problem import Curvature, Point, Problem
from inertial.solve.stopping.tolerance import FTOL, Tolerance
from inertial.solve.units import FEW
from inertial.solve.vectors import Array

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
    #: The point last reviewed, with the best gradient available.
    point: Point

    def __init__(self, problem: Problem, tolerance: Tolerance) -> None:
        self._problem, self._tolerance = problem, tolerance
        self._last_value = self._last_gain = inf

    def judge(self, point: Point, step: float, has_stalled: bool) -> Verdict:
        problem, differences = self._problem, self._problem.objective.differences
        has_fallen = point.total < self._last_value - problem.allowance(point)
        error = problem.rounding.error(point.total)
        if differences or problem.rounding.is_noisy or not has_fallen:
            self._measure_noise(point, is_thorough=not has_fallen)
        self.point = point = problem.refine(point)
        gain, hessian = self._measure_gain(point, step, has_stalled)
        if point.total <= problem.lowest + problem.allowance(point):
            problem.best = point  # a fresh start should have its gradient

        # A method that now allows for more noise may get further too.
        is_closer = gain < self._last_gain / 4 or problem.rounding.error(point.total) > 4 * error
        self._last_value = min(point.total, self._last_value)
        self._last_gain = gain if has_fallen else min(gain, self._last_gain)
        is_small = gain <= self._tolerance.gain(point.total)
        if not is_small:
            is_lost = gain <= self._floor(point, hessian) < inf
            # An exact gradient can lead on where values no longer can.
            if not (is_lost and differences) and (has_fallen or (is_closer and gain < inf)):
                return Verdict.ADVANCING
            if not is_lost:
                return Verdict.HALTED
        if hessian and not problem.has_prox:
            self._look_around(point, hessian)
        if self._is_undercut(point):
            return Verdict.LOWER_NEARBY
        return Verdict.MINIMUM if is_small else Verdict.FLOOR

    def _is_undercut(self, point: Point) -> bool:
        """Whether a value has been seen that is lower than this one by more than noise."""
        problem, tolerance, value = self._problem, self._tolerance, point.total
        drop = value - problem.lowest
        if drop <= max(tolerance.gain(value), 100 * tolerance.inexact_gain(value)):
            return False
        if drop > problem.allowance(point):
            self._measure_noise(point, is_thorough=False)
        return drop > problem.allowance(point)

    def _floor(self, point: Point, hessian: Hessian | None) -> float:
        """The gain that noise could hide, or that differences or an inexact `prox` could fake."""
        problem, differences = self._problem, self._problem.objective.differences
        size = abs(point.total)
        error, inexact = problem.rounding.error(size), self._tolerance.inexact_gain(point.total)
        floor = max(4 * error, 100 * min(error, FTOL * size), inexact)
        if hessian is None or differences is None:
            return floor
        errors = differences.resolution(problem.vectors.to_numpy(point.x), point.fun)
        return max(floor, min(4 * hessian.gain_from(errors), sqrt(problem.rounding.eps) * size))

    def _measure_noise(self, point: Point, is_thorough: bool) -> None:
        """A wider spacing sees parts of `fun` that work in float32, but may mistake a bend."""
        problem, eps = self._problem, self._problem.rounding.eps
        credible = self._tolerance.noise(point.total)
        spacings = (eps**0.75, min(eps**0.4, 1e-4))[: 1 + is_thorough]
        noises = [measure_noise(problem, point, spacing) for spacing in spacings]
        problem.rounding.note(max((n for n in noises if n <= credible), default=0.0), point.fun)

    def _measure_gain(
        self, point: Point, step: float, has_stalled: bool
    ) -> tuple[float, Hessian | None]:
        problem, x = self._problem, point.x
        affordable = FEW + problem.objective.njev / (1 if has_stalled else 10)
        problem.curvature = hessian = None
        curvature: Curvature | None
        if len(x) <= min(affordable, MOST_FOR_HESSIAN) and problem.penalty.is_elementwise:
            hessian = FineHessian(problem, point)
            curvature = hessian.curvature()
            effect = problem.vectors.dot(curvature.diagonal * x, x)
            is_vanishing = abs(point.fun) < problem.unknowns.eps * effect
            if (
                problem.objective.differences
                and is_vanishing
                and hessian.has_weak_direction
                and not problem.has_prox
            ):
                hessian.do_without_differences()
                curvature = hessian.curvature()
        else:
            curvature = measure_diagonal(problem, point, step, self._tolerance.gain(point.total))
        if curvature is None or not curvature.gain < inf:
            return inf, None
        problem.curvature = curvature
        self._tolerance.note_curvature(x, curvature.diagonal)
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
