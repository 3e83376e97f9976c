"""What a method sees: points to evaluate, a penalty, vector arithmetic, and the unknowns' units."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, isfinite, sqrt
from typing import NamedTuple

from inertial.solve.objective import Objective
from inertial.solve.options import Options
from inertial.solve.penalty import Penalty
from inertial.solve.vectors import Vector

#: The first step moves x by this share of its length, or by the second if it has over 100 unknowns.
FIRST_MOVE, SHORT_FIRST_MOVE = 0.5, 0.1
#: A metric is worth replacing if it is off by this factor between two unknowns.
MISLEADING = 1e3


@dataclass(slots=True)
class Point:
    """`fun` and `grad` are those of the smooth part, and `total` adds the penalty."""

    x: Vector
    fun: float
    grad: Vector
    total: float
    grad_squared: float
    #: False if the value and gradient were inferred from other points.
    is_evaluated: bool = True

    @property
    def is_finite(self) -> bool:
        return isfinite(self.total) and isfinite(self.grad_squared)


class Iterate(NamedTuple):
    """The outcome of one step."""

    point: Point
    #: The step length at which to take the gradient mapping.
    step: float = 0.0
    #: The size of the gradient mapping near the iterate, if the step revealed it.
    hint: float | None = None
    #: The iterate, if it has not been evaluated and `point` only lies near it.
    x: Vector | None = None
    #: Whether the method expects its next step to gain less than `Problem.negligible`.
    is_spent: bool = False


class Curvature(NamedTuple):
    """What a measurement found out about the Hessian H."""

    #: About |H|'s diagonal, with 0 where it is unknown.
    diagonal: Vector
    #: A step length for each unknown: the inverse of the diagonal, with the gaps filled in.
    metric: Vector
    #: By how much a Newton step would lower the value.
    gain: float
    #: Conjugate moves s, each with the change H·s of the gradient, scaled so that s·H·s = 1.
    pairs: Sequence[tuple[Vector, Vector]] = ()
    #: Whether the metric is too uncertain to step by.
    is_rough: bool = False


class Problem:
    #: The evaluated point of lowest value, or one that rounding cannot tell from it.
    best: Point

    def __init__(
        self, objective: Objective, penalty: Penalty, start: Vector, options: Options
    ) -> None:
        self.objective, self.penalty, self.rounding = objective, penalty, objective.rounding
        self.unknowns, self.vectors = penalty.unknowns, penalty.unknowns.vectors
        self.has_prox = type(penalty) is not Penalty
        self.is_smooth = not self.has_prox and penalty.box is None
        self.gtol = -inf if options.gtol is None else options.gtol
        self.lowest = inf
        #: How large each unknown is thought to be, or 0.
        self.typical: Vector = (
            abs(start) if options.x_scale is None else self.vectors.from_numpy(options.x_scale)
        )
        #: The step lengths that the method gives the unknowns, up to a factor. None if all equal.
        self.metric: Vector | None = None
        #: The last measurement, from which "auto" makes a fresh start.
        self.curvature: Curvature | None = None
        #: A step that gains less than this may have reached the minimum.
        self.negligible = -inf

    def evaluate(self, x: Vector, *, is_iterate: bool = True) -> Point:
        """A point that is no iterate gets no penalty, and is never returned to the user."""
        fun, grad = self.objective(x)
        grad = self.vectors.copy(grad)
        point = Point(x, fun, grad, fun, self.vectors.dot(grad, grad))
        return self._admit(point) if is_iterate else point

    def evaluate_with_dots(
        self, x: Vector, first: Vector, second: Vector, spare: Vector | None, ceiling: float
    ) -> tuple[Point, float, float]:
        """`evaluate`, and in the same pass the gradient's products with `first` and `second`."""
        fun, grad = self.objective(x, spare, ceiling)
        grad, squared, with_first, with_second = self.vectors.copy_and_dots(grad, first, second)
        return self._admit(Point(x, fun, grad, fun, squared)), with_first, with_second

    def probe(self, x: Vector) -> Point:
        """Evaluate for a measurement. With `prox`, only its own results may be returned."""
        return self.evaluate(x, is_iterate=not self.has_prox)

    def refine(self, point: Point) -> Point:
        """`point` with the best gradient that finite differences can give, from now on."""
        if self.objective.differences is None:
            return point
        self.objective.differences.refit()
        refined = self.evaluate(point.x)
        return refined if refined.is_finite else point

    def _admit(self, point: Point) -> Point:
        if self.has_prox:
            point.total += self.penalty.value(point.x)
        if point.total < self.lowest and isfinite(point.total + point.grad_squared):
            self.best, self.lowest = point, point.total
        return point

    def sizes(self, x: Vector) -> Vector:
        """How large each unknown is, or has been."""
        sizes: Vector = self.vectors.xp.maximum(abs(x), self.typical)
        return sizes

    def is_news(self, curvature: Curvature) -> bool:
        """Whether a measurement tells "auto" enough that it does not know to start afresh."""
        if curvature.pairs and not self.has_prox:
            return True
        measured = self.penalty.fit_metric(curvature.metric)
        if measured is None or curvature.is_rough:
            return False
        ratios = measured if self.metric is None else measured / self.metric
        return bool(ratios.max() > MISLEADING * ratios.min())

    def optimality(self, point: Point, step: float, tolerance: float) -> float:
        """‖g‖∞, where g is the gradient or the gradient mapping."""
        return float(abs(self.penalty.residual(point.x, point.grad, step, tolerance)).max())

    def meets_gtol(self, point: Point, step: float = 0.0) -> bool:
        gtol, differences = self.gtol, self.objective.differences
        # ‖g‖∞ ≥ ‖g‖₂/√n, which settles most steps without a pass over the gradient.
        if gtol < 0 or (self.is_smooth and point.grad_squared > 1.01 * len(point.x) * gtol * gtol):
            return False
        if not (point.is_finite and self.optimality(point, step, gtol) <= gtol):
            return False
        if differences is None or differences.is_rough:
            return True
        # Differences lost in rounding prove nothing, unless bounds or L1 hold x whatever they hide.
        doubt = differences.resolution(self.vectors.to_numpy(point.x), point.fun)
        return doubt.max() <= gtol or all(
            self.optimality(replace(point, grad=point.grad + error), step, gtol) <= gtol
            for error in map(self.vectors.from_numpy, (doubt, -doubt))
        )

    def note_step(self, move: Vector, step: float) -> float:
        """Take note of a proximal gradient step, and return its `Iterate.hint`."""
        if self.penalty.needs_step:
            self.penalty.slack = 0.5 * self.vectors.dot(move, move) / step  # the gain it promised
        return self.vectors.largest(move) / step

    def allowance(self, point: Point) -> float:
        """Changes of value smaller than this may be rounding error."""
        return self.rounding.allowance(abs(point.fun) + abs(point.total - point.fun))

    def first_step(self, point: Point, metric: Vector | None = None) -> float:
        """A multiple of metric·gradient that is a modest move, in any units."""
        dot, x, grad = self.vectors.dot, point.x, point.grad
        if metric is None:
            length, slope = sqrt(dot(x, x)), sqrt(point.grad_squared)
        else:
            length, slope = sqrt(dot(x, x / metric)), sqrt(dot(grad, grad * metric))
        slope = slope or self.vectors.largest(grad) or 1.0
        length *= FIRST_MOVE if len(x) <= 100 else SHORT_FIRST_MOVE
        # From x = 0, stop where a straight line would have used up the value.
        return (length or min(abs(point.fun) / slope, 1.0) or 1.0) / slope
