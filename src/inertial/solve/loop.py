"""The one loop: it draws steps from a method, and alone decides that a run has converged."""

from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple

from inertial.solve.options import Options
from inertial.solve.problem import Iterate, Point, Problem
from inertial.solve.status import Status, Stop
from inertial.solve.stopping import Progress, Review, Tolerance, Verdict, explain_stall
from inertial.solve.units import FEW
from inertial.solve.vectors import Vector
from inertial.solve.watchers import Watchers

#: A method that stalls is started afresh while that helps. After the first few times, the gradient
#: is checked each time.
TRUSTED_STALLS, MAX_STALLS = 2, 30
#: With more unknowns than this, memory counts.
LONG = 10_000


class Method(NamedTuple):
    #: Yields iterates from the given point on, and raises `Stop` if it can find no more.
    steps: Callable[[Problem, Point, Options], Iterator[Iterate]]
    #: The options that it takes beside the common ones.
    options: frozenset[str]
    #: Whether a fresh start lets it use `Problem.curvature`.
    uses_curvature: bool = False


class Run:
    def __init__(
        self, problem: Problem, method: Method, start: Vector, options: Options, watchers: Watchers
    ) -> None:
        self.problem, self.method, self.options, self.watchers = problem, method, options, watchers
        self.nit = 0
        #: The method as it runs. None asks for a fresh start from the best point.
        self._steps: Iterator[Iterate] | None = None
        self._is_fixed = options.lr is not None
        if self._is_fixed and problem.objective.differences:
            problem.objective.differences.refit()  # this run cannot be resumed with better ones
        first = problem.best = problem.evaluate(start)
        watchers.record(first)
        self._first_value = first.total
        self._step = options.lr or problem.first_step(first)
        #: How large values are, in their own units: the first, or its change over a step.
        self._first_size = max(abs(first.total), self._step * first.grad_squared) or 1.0
        #: The iterate to return. If None, it is the best point seen.
        self._last: Iterate | None = None
        is_superlinear = method.uses_curvature and not problem.has_prox and len(start) <= FEW
        self._tolerance = Tolerance(problem, options, is_superlinear)
        self._review = Review(problem, self._tolerance)
        self._next_review = self._stalls = 0
        self._has_step_tests = options.ftol is not None or options.xtol is not None
        self._previous = first if self._has_step_tests else None

    def solve(self) -> tuple[Status, Point]:
        problem, objective = self.problem, self.problem.objective
        if not problem.best.is_finite:
            return Status.NOT_FINITE, problem.best
        objective.maxfun = self.options.maxfun
        try:
            self._check_start()
            while True:
                self._descend()
        except Stop as stop:
            status = stop.status
        objective.maxfun = inf
        point = self._outcome()
        if status in (Status.MAXITER, Status.MAXFUN, Status.STALLED, Status.ROUNDING_FLOOR):
            if not objective.is_rough and problem.meets_gtol(point, self._step):
                status = Status.CONVERGED
            elif not point.is_finite:
                status = Status.DIVERGED
        return status, point

    def _check_start(self) -> None:
        problem, start = self.problem, self.problem.best
        if problem.penalty.needs_step:  # so far there is only a guess at one
            return
        if problem.meets_gtol(start):
            self._confirm_gtol(start)
        elif self.options.gtol is None and not problem.optimality(start, 0.0, inf):
            self._judge(start, has_stalled=True)

    def _descend(self) -> None:
        """Follow the method from the best point. Returning asks for a fresh start."""
        problem, progress = self.problem, Progress(self.problem, self.nit, self._first_size)
        self._steps = self.method.steps(problem, problem.best, self.options)
        try:
            while self._steps is not None:
                if self.nit >= self.options.maxiter:
                    raise Stop(Status.MAXITER)
                self._take(next(self._steps), progress)
            return
        except Stop as stop:
            if stop.status is not Status.STALLED:
                raise
        self._steps, self._stalls = None, self._stalls + 1
        verdict = self._judge(problem.best, has_stalled=True)
        is_hopeless = (verdict is Verdict.HALTED and self._stalls > 1) or self._stalls > MAX_STALLS
        if is_hopeless or self._stalls > TRUSTED_STALLS:
            status = explain_stall(problem, problem.best, self._first_value)
            if is_hopeless or status is not Status.ROUNDING_FLOOR:
                raise Stop(status)

    def _take(self, iterate: Iterate, progress: Progress) -> None:
        """Count, show and test an iterate."""
        problem = self.problem
        point, self._step, hint, x, is_spent = iterate
        self.nit += 1
        has_settled = progress.has_settled(self.nit, point.total) or is_spent
        is_candidate = problem.gtol >= 0 and (hint is None or hint <= problem.gtol)
        needs_value = has_settled or is_candidate or self._has_step_tests
        if x is not None and (needs_value or self.watchers.need_values):
            point, x = problem.evaluate(x), None
            iterate = Iterate(point)
        if self._is_fixed:
            if not point.is_finite:
                self.nit -= 1
                raise Stop(Status.DIVERGED)
            self._last = iterate
        if self.watchers.are_present:
            self.watchers.step(self.nit, point.x if x is None else x, point)

        if self._has_step_tests and self._is_small_step(point):
            self._finish(point)
        is_stuck = progress.is_stuck(self.nit, point, hint)
        if is_candidate and problem.meets_gtol(point, self._step):
            self._confirm_gtol(point)
        elif has_settled:
            verdict = self._judge(point, has_stalled=False)
            if verdict is Verdict.HALTED and self._steps is None:
                self._stalls += 1
                if self._stalls > TRUSTED_STALLS:  # not even fresh starts help
                    raise Stop(explain_stall(problem, problem.best, self._first_value))
        elif is_stuck and not self._is_fixed:
            raise Stop(Status.STALLED)
        elif is_stuck:
            # Fixed coefficients may ring or cycle as long as they like. Only rounding ends that.
            if problem.gtol > 0 and progress.is_level(point):
                status = explain_stall(problem, point, self._first_value)
                if status is Status.ROUNDING_FLOOR:
                    raise Stop(status)
        elif self.options.gtol is None and self.nit >= self._next_review:
            problem.negligible = self._tolerance.gain(point.total)

    def _confirm_gtol(self, point: Point) -> None:
        """Finish at `point`, unless it passed only by forward differences, which are too rough."""
        problem = self.problem
        if problem.objective.is_rough:
            point = problem.best = problem.refine(point)
            if not problem.meets_gtol(point, self._step):
                self._steps = None
                return
        self._finish(point)

    def _is_small_step(self, point: Point) -> bool:
        """The tests of a given `ftol` or `xtol`. An iterate that stayed in place passes neither."""
        previous, self._previous = self._previous, point
        assert previous is not None
        ftol, xtol, move = self.options.ftol, self.options.xtol, abs(point.x - previous.x)
        size = max(abs(point.total), abs(previous.total), min(1.0, abs(self._first_value)))
        is_small = (ftol and abs(previous.total - point.total) <= ftol * size) or (
            xtol and (move <= xtol * self.problem.sizes(point.x)).all()
        )
        return bool(is_small and move.any())

    def _judge(self, point: Point, has_stalled: bool) -> Verdict:
        """Review `point`, and end the run there if nothing is left to gain."""
        problem = self.problem
        if self._is_fixed:  # a lower well that momentum has carried it through does not count
            problem.lowest = point.total
        elif self.method.uses_curvature and len(point.x) > LONG:
            self._steps = None  # its vectors make room for the review's
        verdict = self._review.judge(point, self._step, has_stalled)
        point, curvature = self._review.point, problem.curvature
        if verdict in (Verdict.MINIMUM, Verdict.FLOOR):
            if self.options.gtol is None or problem.meets_gtol(point, self._step):
                self._finish(point)
            if verdict is Verdict.FLOOR or self._stalls > 1:
                raise Stop(Status.ROUNDING_FLOOR)
        if verdict is Verdict.LOWER_NEARBY and self._is_fixed:
            raise Stop(Status.SADDLE)
        can_learn = self.method.uses_curvature and curvature and problem.is_news(curvature)
        if can_learn or verdict is Verdict.LOWER_NEARBY:
            self._steps = None
        problem.negligible, self._next_review = -inf, self.nit + 1
        if verdict is Verdict.HALTED or not can_learn:
            self._next_review += 5 + self.nit // 5
        return verdict

    def _finish(self, point: Point) -> None:
        self._last = Iterate(point)
        raise Stop(Status.CONVERGED)

    def _outcome(self) -> Point:
        if self._last is None:
            return self.problem.best
        return self._last.point if self._last.x is None else self.problem.evaluate(self._last.x)
