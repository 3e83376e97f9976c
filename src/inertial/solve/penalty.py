"""The part of a problem that has no gradient: bounds, a proximal operator, or both."""

from typing import Any

import numpy as np

from inertial.solve.bounds import Box
from inertial.solve.unknowns import Unknowns
from inertial.solve.vectors import Vector


class Penalty:
    """Bounds alone, or nothing. Subclasses add a term. An instance serves one run."""

    #: Whether `residual` needs a step length. If not, it is also cheap enough for every step.
    needs_step = False
    #: Whether it treats each real unknown by itself, and is flat wherever it is smooth.
    is_elementwise = True
    #: The least share of the value to which a minimum is worth finding.
    accuracy = 0.0
    #: The share of the value by which an inexact `prox` may keep a run from the minimum.
    inexactness = 0.0
    #: How far from exact, in value, an iterative `prox` may stop. Methods set it as they go.
    slack = np.inf

    def __init__(self, unknowns: Unknowns, box: Box | None) -> None:
        self.unknowns, self.box = unknowns, box

    def value(self, x: Vector) -> float:
        return 0.0

    def clip(self, x: Vector) -> Vector:
        """Move `x` inside the bounds, in place."""
        return self.box.clip(x) if self.box else x

    def enter(self, x: Vector) -> Vector:
        """A point near `x` at which the penalty is finite. May overwrite `x`."""
        return self.clip(x)

    def prox(self, x: Vector, step: Any) -> Vector:
        """argmin value(z) + ‖z − x‖²/(2·step), give or take `self.slack`. May overwrite `x`.

        `step` is a number, or a multiple of a vector that `fit_metric` returned.
        """
        return self.clip(x)

    def fit_metric(self, metric: Vector) -> Vector | None:
        """Step lengths near `metric` that `prox` can take. None if all must be equal."""
        return None if self.needs_step else metric

    def residual(self, x: Vector, grad: Vector, step: float, tolerance: float) -> Vector:
        """The gradient mapping (x − prox(x − step·grad))/step, to well within `tolerance`.

        Unless `needs_step`, it is the limit of short steps, which no other step exceeds.
        """
        if self.needs_step:
            return self._mapping(x, self.prox(x - step * grad, step), step)
        return grad * self.box.free(x, grad) if self.box else grad

    def _mapping(self, x: Vector, mapped: Vector, step: float) -> Vector:
        # A step too short to change x must not pass for a zero gradient.
        mapping: Vector = (abs(x - mapped) + self.unknowns.eps / 2 * abs(x)) / step
        return mapping


class ForeignPenalty(Penalty):
    """An operator in PyProximal's style: `op(x)` and `op.prox(x, tau)`, on flat arrays."""

    needs_step, is_elementwise = True, False
    inexactness = 1e-6

    def __init__(self, operator: Any, unknowns: Unknowns, box: Box | None) -> None:
        has_both = callable(operator) and callable(getattr(operator, "prox", None))
        if not has_both or isinstance(operator, type):
            raise TypeError(
                "prox must be an operator with op(x) for its value and op.prox(x, tau), "
                f"such as inertial.prox.L1(0.1); got {operator!r}"
            )
        if box:
            raise ValueError(
                f"bounds cannot be combined with {type(operator).__name__}, only with inertial's "
                "L1 and TV: clipping another operator's result can give a wrong minimum"
            )
        super().__init__(unknowns, box)
        self._operator = operator

    def value(self, x: Vector) -> float:
        value = self._call(x)
        # A set answers whether it holds x. Iterates are projections onto it, so they cost nothing.
        return 0.0 if np.asarray(value).dtype == bool else float(np.real(value))

    def enter(self, x: Vector) -> Vector:
        value = self._call(x)
        is_inside = value if np.asarray(value).dtype == bool else np.isfinite(value)
        return x if is_inside else self.prox(x, 1.0)

    def prox(self, x: Vector, step: Any) -> Vector:
        return self.unknowns.flat(self._operator.prox(self.unknowns.entries(x), step), "prox(x)")

    def _call(self, x: Vector) -> Any:
        unknowns = self.unknowns
        return unknowns.number(self._operator(unknowns.entries(unknowns.vectors.copy(x))))
