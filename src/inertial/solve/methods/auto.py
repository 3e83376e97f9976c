"""The default method: conjugate gradients and quasi-Newton steps, seen as momentum.

While lines are parabolas, a step ends at the parabola's minimum and the momentum is Hestenes and
Stiefel's: on a quadratic that is conjugate gradients, at one evaluation a step. Elsewhere, and with
bounds, the momentum is drawn from several past steps as in L-BFGS, and each unknown gets a step
length of its own.
"""

from collections.abc import Iterator

from inertial.solve.methods import proximal
from inertial.solve.methods.line_search import EXACT_FIT, Line, interpolated_square, search
from inertial.solve.methods.past_steps import PastSteps
from inertial.solve.methods.scaling import MetricCheck, first_metric
from inertial.solve.options import Options
from inertial.solve.problem import Iterate, Point, Problem
from inertial.solve.status import Status, Stop
from inertial.solve.units import FEW
from inertial.solve.vectors import Vector

#: As many past steps are kept as hold this many numbers, within the limits below. Gradients by
#: autograd cost far more than a pass over x, so with torch a longer memory pays.
NUMBERS_KEPT, TENSOR_NUMBERS_KEPT = 100_000, 5_000_000
FEWEST_STEPS, MOST_STEPS = 3, 100
#: Older steps mislead, since they moved unknowns that have come to rest on a bound.
MOST_STEPS_IN_BOUNDS = 20
#: An ill-conditioned quadratic with up to this many unknowns gets a step of memory for each.
MOST_FOR_FULL_MEMORY = 1000
#: Vectors are long if fewer steps than this fit. Work on them costs as much as a cheap gradient, so
#: they get the fewest steps, the metric does not adapt, and a rougher parabola will do.
AMPLE_STEPS, LONG_FIT = 10, 0.03
#: Parabolas in a row at which the function is taken for a quadratic.
STREAK = 2
#: The least share of its length that a trial step keeps from one step to the next.
DECAY = 0.8
#: Searches in a row that may end without finding a flat stretch.
MAX_FAILURES = 5
MAX_SHORTENINGS = 20
#: After a step this short, unknowns within this share of a gradient step of a bound land on it.
SHORT_STEP, HAIR = 0.2, 1e-3


def steps(problem: Problem, point: Point, options: Options) -> Iterator[Iterate]:
    return (proximal.steps if problem.has_prox else _Smooth)(problem, point, options)


class _Smooth(Iterator[Iterate]):
    point: Point
    past: PastSteps
    #: Steps since the last restart, and how many of the latest ended at a parabola's minimum.
    taken: int
    streak: int

    # The next line to search.
    direction: Vector
    slope: float
    step: float
    is_conjugate: bool
    #: Two copies of its first trial point, if the last step made them in passing.
    ready: tuple[Vector, Vector] | None
    # With bounds: the longest step inside them, once known, and the largest free derivative.
    reach: float | None = None
    steepest: float | None = None

    def __init__(self, problem: Problem, start: Point, options: Options) -> None:
        self.problem, self.vectors, self.box = problem, problem.vectors, problem.penalty.box
        numbers = TENSOR_NUMBERS_KEPT if problem.unknowns.has_autograd else NUMBERS_KEPT
        fitting = min(numbers // len(start.x), MOST_STEPS)
        if self.box:
            fitting = min(fitting, MOST_STEPS_IN_BOUNDS)
        self.capacity = int(options.maxcor or (FEWEST_STEPS if fitting < AMPLE_STEPS else fitting))
        self.is_long = max(fitting, self.capacity) < AMPLE_STEPS
        self.options, self.failures = options, 0
        # Few unknowns converge faster than linearly, so four more digits cost about one step.
        self.margin = 1e5 if len(start.x) <= FEW and not problem.objective.differences else 10
        self._start(start)
        self.check = MetricCheck(problem)

    def __next__(self) -> Iterate:
        """Step, and report a point that was evaluated: never one that was only inferred."""
        problem = self.problem
        is_learning = not self.is_long and self.streak < self.taken
        if not is_learning and self.check.is_due():
            if self.is_long:  # make room for the probes
                self._forget()
            if self.check.finds_better():
                self._start(problem.best)
        if self._needs_full_memory():
            self.capacity = len(self.direction)
            self._restart(problem.best)
        reached = self._advance()
        # The longer a run has taken, the more steps like the next one it has left.
        is_spent = 0 <= -self.slope * self.step * (self.margin + self.taken) <= problem.negligible
        is_near = self.steepest is None or self.steepest <= problem.gtol
        if not self.point.is_evaluated and (
            is_spent or (is_near and problem.meets_gtol(self.point))
        ):
            del reached
            reached = self._confirm()
        reached = reached if self._is_lowest(reached) else problem.best
        return Iterate(reached, 0.0, self.steepest, None, is_spent)

    def _needs_full_memory(self) -> bool:
        """But for rounding, conjugate gradients would have finished in a step for each unknown."""
        length = len(self.direction)
        if self.options.maxcor or self.box or not self.capacity < length <= MOST_FOR_FULL_MEMORY:
            return False
        return self.taken >= length and 2 * self.streak > length

    def _advance(self) -> Point:
        while not (line := self._search()):
            self._recover()
        self.taken += 1
        self.failures = self.failures + 1 if line.has_failed else 0
        if self.failures > MAX_FAILURES:
            raise Stop(Status.STALLED)
        is_parabola = line.misfit <= (LONG_FIT if self.is_long else EXACT_FIT)
        self.streak = self.streak + 1 if is_parabola and line.ratio != 1 else 0
        # A memory with room for every direction beats conjugate gradients, which rounding delays.
        is_plain = (
            self.box is None and self.past.metric is None and len(self.direction) > self.capacity
        )
        if is_plain and self.streak >= STREAK and (self.is_long or self.streak == self.taken):
            self._conjugate(line)
        else:
            self._learn(line)
            if line.step * line.ratio < SHORT_STEP:
                self._land()
            self._aim()
        return line.trial

    def _search(self) -> Line | None:
        longest = None if self.box is None else self._longest
        ready, self.ready = self.ready, None
        return search(
            self.problem, self.point, self.direction, self.slope, self.step, longest, ready
        )

    def _conjugate(self, line: Line) -> None:
        """Move to the parabola's minimum and turn, with one step of memory, in place."""
        point, ratio = self.point, line.ratio
        squared = interpolated_square(point, line.trial, line.overlap, ratio)
        across = (1 - ratio) * point.grad_squared + ratio * line.overlap  # new gradient · old
        momentum = max((squared - across) / -self.slope, 0.0)
        # Interpolating shrinks the errors in the gradient and extrapolating grows them: aim long.
        self.step = line.step * max(ratio, DECAY)
        if not self.is_conjugate:  # from here on the direction is −g + βd, with no scale of its own
            self.step *= -self.slope / point.grad_squared if point.grad_squared else 1.0
            self.is_conjugate = True
            self._forget()
        if point.is_evaluated:  # others may hold it, and it is about to be overwritten
            point = Point(self.vectors.copy(point.x), 0, self.vectors.copy(point.grad), 0, 0)
        arrays = point.x, point.grad, self.direction, line.trial.grad
        x, grad, self.direction, ahead, spare, squared, self.slope = self.vectors.conjugate_step(
            *arrays, ratio * line.step, ratio, momentum, self.step
        )
        self.point, self.ready = (
            Point(x, line.value, grad, line.value, squared, False),
            (ahead, spare),
        )

    def _learn(self, line: Line) -> None:
        """Move to the end of the line, and remember how the gradient changed along it."""
        vectors, point, ratio = self.vectors, self.point, line.ratio
        change = line.trial.grad - point.grad
        if ratio == 1:
            self.point = line.trial
        else:
            x = self.problem.penalty.clip(vectors.moved(point.x, ratio * line.step, self.direction))
            grad, value = vectors.moved(point.grad, ratio, change), line.value
            self.point = Point(x, value, grad, value, vectors.dot(grad, grad), False)
        del point
        if self.box:
            change *= self.direction != 0  # only the curvature among the free unknowns matters
        if self.past.remember(self.direction, line.step, change, line.slope - self.slope):
            # On a quadratic the steps are conjugate only while the metric stays as it is.
            if not self.is_long and self.streak < self.taken:
                self.past.adapt_metric()
                self.problem.metric = self.past.metric
            self.past.rescale(is_bold=not self.is_long and self.box is None)

    def _aim(self) -> None:
        x, grad, dot = self.point.x, self.point.grad, self.vectors.dot
        self.step, self.is_conjugate, self.ready = 1.0, False, None
        if self.box is None:
            self.direction = self.past.direction(grad)
            self.slope = dot(grad, self.direction)
            return
        free = self.box.free(x, grad)
        wanted = grad * free
        self.steepest = self.vectors.largest(wanted)
        wanted = self.past.direction(wanted)
        wanted *= free
        # Cut off at the bounds, a long step can point uphill. A short one cannot.
        for _ in range(MAX_SHORTENINGS):
            self.direction = self.box.clip_move(x, wanted)
            self.slope = dot(grad, self.direction)
            if self.slope < 0:
                break
            wanted *= 0.25
        self.reach = None if self.slope == dot(grad, wanted) else 1.0

    def _land(self) -> None:
        """An unknown a hair from its bound counts as free but cannot move, which spoils the aim."""
        if self.box is None:
            return
        x, grad = self.point.x, self.point.grad
        push = grad if self.past.metric is None else grad * self.past.metric
        nudged = self.box.clip(self.vectors.moved(x, -HAIR * self.past.scale, push))
        nudged = self.vectors.xp.where(self.box.free(nudged, grad), x, nudged)
        if (nudged != x).any():
            landed = self.problem.evaluate(nudged)
            if landed.is_finite and landed.fun <= self.point.fun + self.problem.allowance(landed):
                self.point = landed

    def _longest(self) -> float:
        if self.reach is None:
            assert self.box is not None
            self.reach = max(self.box.reach(self.point.x, self.direction), 1.0)
        return self.reach

    def _is_lowest(self, point: Point) -> bool:
        return point.is_finite and point.fun <= self.problem.lowest + self.problem.allowance(point)

    def _confirm(self) -> Point:
        """Evaluate the current point, which was interpolated, and go on from it if it is good."""
        point = self.problem.evaluate(self.point.x)
        if self._is_lowest(point):
            self.point, self.slope = point, self.vectors.dot(point.grad, self.direction)
        else:
            self.point, self.streak = self.problem.best, 0
            self._aim()
        return point

    def _recover(self) -> None:
        """After a failed search, doubt the interpolation, then rough differences, then the past."""
        if not self.point.is_evaluated:
            self._confirm()
            self._aim()
        elif self.problem.objective.is_rough:
            self.point = self.problem.refine(self.point)
            self._aim()
        elif not self.taken or len(self.direction) <= FEW:  # measuring beats starting blind
            raise Stop(Status.STALLED)
        else:
            self._land()
            self._restart(self.point)

    def _start(self, point: Point) -> None:
        """Start from what has been measured, if anything has."""
        problem, curvature = self.problem, self.problem.curvature
        problem.metric = first_metric(problem, point, self.options)
        self._restart(point)
        if curvature and problem.metric is curvature.metric:
            self.past.scale = 1.0
            for move, change in curvature.pairs[::-1]:  # the weakest last, where they stay longest
                self.past.remember(move, 1.0, change, 1.0)
            self._aim()
        problem.curvature = None

    def _forget(self) -> None:
        past = self.past
        self.past = PastSteps(
            self.vectors, len(self.point.x), self.capacity, past.metric, past.scale
        )

    def _restart(self, point: Point) -> None:
        metric = self.problem.metric
        self.point, self.taken, self.streak = point, 0, 0
        scale = self.problem.first_step(point, metric)
        self.past = PastSteps(self.vectors, len(point.x), self.capacity, metric, scale)
        self._aim()
