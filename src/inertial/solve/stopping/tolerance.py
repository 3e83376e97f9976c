"""How small a gain is too small to go on for.

Each tolerance is a share of the value, or of what an error in x would do to the value. So it is in
the value's own units, whatever those of x are.
"""

from math import cbrt, inf, sqrt

from inertial.solve.options import Options
from inertial.solve.problem import Problem
from inertial.solve.vectors import Vector

#: The gain may be this share of the value,
FTOL = 1e-12
#: or, where the value tends to 0, what an error of this share in x would add to it.
XTOL = 1e-8
#: x has reached 0 when all of it is down to this share of its start.
VANISHED = 1e-10
#: A value that only tends to 0 as x runs off has arrived when this share of its fall is left.
UNDERFLOW = 1e-170


class Tolerance:
    """If `is_superlinear`, the method's last digits are cheap, so x is held to its rounding."""

    def __init__(self, problem: Problem, options: Options, is_superlinear: bool) -> None:
        self._problem, self._first_value = problem, problem.best.total
        self._rounded = 16 * problem.unknowns.eps
        self._ftol = max(FTOL, problem.penalty.accuracy)
        self._xtol = 0.0 if is_superlinear else max(XTOL, problem.penalty.accuracy**0.75)
        if options.ftol is not None:
            self._ftol = min(self._ftol, options.ftol)
        if options.xtol is not None:
            self._ftol, self._xtol = min(self._ftol, options.xtol**2), min(self._xtol, options.xtol)
        # What the value would gain if each unknown were off by as much as itself, or as its size,
        # which counts its start too. Both are inf until the curvature has been measured.
        self._x_effect = self._size_effect = inf
        self._has_vanished = False

    def note_curvature(self, x: Vector, diagonal: Vector) -> None:
        dot, sizes, typical = (
            self._problem.vectors.dot,
            self._problem.sizes(x),
            self._problem.typical,
        )
        self._x_effect, self._size_effect = (
            dot(diagonal * x, x) / 2,
            dot(diagonal * sizes, sizes) / 2,
        )
        self._has_vanished = self._x_effect <= VANISHED**2 * self._size_effect and bool(
            ((abs(x) <= sqrt(VANISHED) * typical) | (typical == 0)).all()
        )

    def gain(self, value: float) -> float:
        """The gain that a minimum of this value may still leave."""
        fall = self._first_value - value
        x_effect = fall if self._x_effect == inf else self._x_effect
        return max(
            self._ftol * min(abs(value), self._size_effect),  # a large constant must not loosen it
            self._xtol**2 * min(x_effect, fall),
            self._rounded**2 * x_effect,
            UNDERFLOW * fall,
            VANISHED**2 * min(self._size_effect, fall) if self._has_vanished else 0.0,
        )

    def inexact_gain(self, value: float) -> float:
        """The gain that an inexact `prox` may withhold."""
        effect = min(self._x_effect, self._first_value - value)
        return self._problem.penalty.inexactness * max(abs(value), 1e-3 * effect)

    def noise(self, value: float) -> float:
        """The most noise that rounding can explain. More is a fault, and no excuse for stopping."""
        eps: float = self._problem.rounding.eps
        effect = max(self._x_effect, min(self._size_effect, self._first_value - value))
        return max(10 * cbrt(eps) * abs(value), 1e3 * eps * effect if effect < inf else 0)
