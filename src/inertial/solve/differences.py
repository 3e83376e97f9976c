"""Gradients by finite differences, with a step fitted to each unknown.

A step suits an unknown if the curvature over it changes the value by well more than rounding does,
and by no more than that needs. Neither condition has units.
"""

from collections.abc import Callable
from math import inf, isfinite, nan, sqrt
from typing import Any

import numpy as np

from inertial.solve.bounds import Box, limits
from inertial.solve.options import Options
from inertial.solve.rounding import Rounding
from inertial.solve.unknowns import Unknowns
from inertial.solve.vectors import Array

SCHEMES = ("2-point", "3-point", "cs")
#: Forward differences show no curvature, so after this many a central one refits their steps.
REFIT_EVERY = 10
MAX_TRIES = 12
#: The most by which one try changes a step.
LEAP = 1e3


class Differences:
    """`value` is the function, of a float64 array whose numbers the unknowns' dtype can hold."""

    def __init__(
        self,
        value: Callable[[Array], Any],
        scheme: str | None,
        unknowns: Unknowns,
        box: Box | None,
        options: Options,
        rounding: Rounding,
    ) -> None:
        self._value, self._rounding, self._unknowns = value, rounding, unknowns
        self._lower, self._upper = limits(box, unknowns.length)
        self.scheme = scheme or "2-point"
        #: Whether these are the forward differences that a run starts with by default.
        self.is_rough = scheme is None
        self._absolute, self._relative = options.eps, options.finite_diff_rel_step
        self._scale = options.x_scale
        self._is_fixed = self._absolute is not None or self._relative is not None
        #: The steps of central differences, and the curvatures that those last showed.
        self._steps, self._curvatures = np.zeros(unknowns.length), np.zeros(unknowns.length)
        self._longest = np.full(unknowns.length, inf)
        self._since_fit, self._error = inf, 0.0

    def refit(self) -> None:
        """Search for good steps at the next gradient. From then on, do without rough ones."""
        self._since_fit = inf
        if self.is_rough:
            self.scheme, self.is_rough = "3-point", False

    def resolution(self, x: Array, value: float) -> Array:
        """The smallest derivatives that the differences in use can tell from zero."""
        if self.scheme == "cs":
            return np.zeros_like(x)
        span = self._forward_steps(x) if self.scheme == "2-point" else 2 * self._central_steps(x)
        return self._rounding.error(value) / span

    def gradient(self, x: Array, value: float) -> Array:
        if not isfinite(value):
            return np.full_like(x, nan)
        if self.scheme == "cs":
            return self._complex_steps(x)
        must_fit = self._since_fit >= REFIT_EVERY and not self._is_fixed
        if self.scheme == "3-point" or must_fit:
            grad = self._central(x, value, is_thorough=self._since_fit == inf)
            self._since_fit = 0
            return grad
        self._since_fit += 1
        return self._forward(x, value)

    def _central_steps(self, x: Array) -> Array:
        if self._absolute is not None:
            steps = self._absolute
        elif self._relative is not None:
            steps = self._relative * self._sizes(x)
        elif self._steps.any():
            steps = self._steps
        else:
            steps = self._rounding.eps ** (1 / 3) * self._sizes(x)
        least: Array = (1 if self._is_fixed else 64) * self._unknowns.eps * np.abs(x)
        return np.maximum(steps, least)

    def _forward_steps(self, x: Array) -> Array:
        if self._is_fixed:
            return self._central_steps(x)
        balanced = 2 * np.sqrt(self._error / self._curvatures)
        steps: Array = np.fmin(balanced, 0.1 * self._steps)
        return np.maximum(steps, 16 * self._unknowns.eps * np.abs(x))

    def _sizes(self, x: Array) -> Array:
        if self._scale is not None:
            return np.maximum(np.abs(x), self._scale)
        return np.where(x == 0, 1.0, np.abs(x))

    def _forward(self, x: Array, value: float) -> Array:
        steps, grad = self._forward_steps(x), np.zeros_like(x)
        steps = np.where(self._upper - x >= np.minimum(steps, x - self._lower), steps, -steps)
        for i, step in enumerate(steps.tolist()):
            for signed in (step, -step):  # the function may end within a step
                taken, rise = self._rise(x, value, i, signed)
                if taken:
                    grad[i] = rise / taken
                if isfinite(rise):
                    break
        return grad

    def _central(self, x: Array, value: float, is_thorough: bool) -> Array:
        """The gradient. Each step is adjusted for the next call or, if `is_thorough`, for this."""
        steps, grad = self._central_steps(x), np.zeros_like(x)
        if self._is_fixed:
            return np.array([self._parabola(x, value, i, step)[0] for i, step in enumerate(steps)])
        # A sum of squares is as uncertain as its residuals, which round as the model does.
        eps, effect = self._unknowns.eps, float(self._curvatures @ (x * x))
        model = eps * sqrt(abs(value) * effect) + eps * eps * effect
        self._error = max(self._rounding.error(value), model if isfinite(model) else 0.0)
        must_check = is_thorough and self._steps.any()
        for i, step in enumerate(steps.tolist()):
            grad[i], steps[i], step = self._fit(x, value, i, step, MAX_TRIES if is_thorough else 1)
            if must_check:
                grad[i] = self._without_bias(x, value, i, step, float(grad[i]))
        self._steps = np.minimum(steps, self._longest)
        return grad

    def _without_bias(self, x: Array, value: float, i: int, step: float, slope: float) -> float:
        """Shorten the step in unknown `i` until that no longer changes the slope by much.

        It is too long where the curvature changes well within the unknown's size.
        """
        self._longest[i] = inf
        negligible = sqrt(self._curvatures[i] * self._rounding.error(value))
        while negligible and step > 256 * self._unknowns.eps * abs(x[i]):
            shorter, curvature = self._parabola(x, value, i, step / 4)
            if not abs(shorter - slope) > max(negligible, 40 * self._rounding.error(value) / step):
                break
            slope, step = shorter, step / 4
            self._longest[i], self._curvatures[i] = step, abs(curvature)
        return slope

    def _fit(
        self, x: Array, value: float, i: int, step: float, tries: int
    ) -> tuple[float, float, float]:
        """The slope in unknown `i`, the step to take next time, and the one that was taken."""
        eps, size, error = self._rounding.eps, abs(float(x[i])), self._error
        visible, aim, most = (error * eps**-power for power in (0.2, 1 / 3, 0.6))
        first, least = step, 64 * self._unknowns.eps * size
        short, long = 0.0, inf  # steps known to be too short, and too long
        for left in reversed(range(tries)):
            slope, curvature = self._parabola(x, value, i, step)
            self._curvatures[i] = curvature = abs(curvature) if isfinite(curvature) else 0.0
            bend = curvature * step * step
            change = abs(slope) * step + bend
            if not change < inf or (bend > most > 0 and step > least):
                long, wanted = step, sqrt(aim / curvature) if curvature else 0.0
            elif change < visible or not change:
                short, wanted = step, min(step * LEAP, max(size / 2, 1.0))
            else:
                wanted = inf
                if curvature:  # it seldom changes much within an unknown's own size
                    balanced = min(
                        (error * size / curvature) ** (1 / 3), sqrt(most / curvature) / 2
                    )
                    wanted = max(sqrt(aim / curvature), balanced, step / LEAP)
                return slope, min(wanted, max(step, 1e-3 * size)), step
            wanted = max(wanted, step / LEAP, least)
            if not short < wanted < long:
                wanted = sqrt(short * long)
            if not (left and 0 < wanted < inf):
                break
            step = wanted
        if long == inf:  # fun hardly depends on this unknown here
            return slope, first if tries > 1 or not change else min(wanted, 30 * step), step
        return slope, wanted or step, step

    def _parabola(self, x: Array, value: float, i: int, step: float) -> tuple[float, float]:
        """The slope and curvature in unknown `i`, from two more values."""
        here = float(x[i])
        below, above = here - float(self._lower[i]), float(self._upper[i]) - here
        side = 1.0 if above >= below else -1.0
        # Many functions end at 0, so a step that is long beside x leads away from it.
        crosses_zero = step > abs(here) / 2 > 0 and not self._is_fixed
        if min(below, above) >= step and not crosses_zero:
            first, second = self._rise(x, value, i, step), self._rise(x, value, i, -step)
            if isfinite(first[1]) != isfinite(second[1]):
                first = first if isfinite(first[1]) else second
                second = self._rise(x, value, i, first[0] / 2)
        else:
            if min(below, above) >= 2 * step:
                side = 1.0 if here > 0 else -1.0
            step = side * min(step, max(below, above) / 2)
            first, second = self._rise(x, value, i, step), self._rise(x, value, i, 2 * step)
        (a, rise_a), (b, rise_b) = first, second
        if not a or not b or a == b:  # the bounds leave no room for three points
            return rise_b / b if b else 0.0, 0.0
        half_curvature = (rise_b / b - rise_a / a) / (b - a)
        return rise_a / a - half_curvature * a, 2 * half_curvature

    def _rise(self, x: Array, value: float, i: int, step: float) -> tuple[float, float]:
        """The step in unknown `i` as bounds and rounding leave it, and the change of value."""
        near = x.copy()
        wanted = min(max(x[i] + step, self._lower[i]), self._upper[i])
        near[i] = self._unknowns.real_dtype.type(wanted)
        taken = float(near[i] - x[i])
        return taken, self._value(near) - value if taken else 0.0

    def _complex_steps(self, x: Array) -> Array:
        steps = self._central_steps(x) if self._is_fixed else self._unknowns.eps * self._sizes(x)
        grad = np.empty_like(x)
        for i, step in enumerate(steps):
            near = x.astype(complex)
            near[i] += 1j * step
            grad[i] = self._value(near).imag / step
        return grad
