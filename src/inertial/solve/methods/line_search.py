"""A line search that usually ends at its first trial.

Two values and two slopes say whether the line is a parabola. If it is, its minimum and the gradient
there follow without another evaluation. If not, the search goes on to Wolfe's conditions.
"""

from collections.abc import Callable
from math import copysign, inf, isfinite, nan, sqrt
from typing import NamedTuple, TypeAlias

from inertial.solve.problem import Point, Problem
from inertial.solve.status import Status, Stop
from inertial.solve.vectors import Vector

DECREASE, FLATTENING = 1e-4, 0.9  # Wolfe's two constants
#: A parabola may miss the value by this share of the gain, and be followed this far past the trial.
ROUGH_FIT, ROUGH_REACH = 0.03, 2.0
EXACT_FIT, EXACT_REACH = 1e-3, 1e3
MAX_TRIALS = 60
#: After this many trials that were all too long, the search shrinks fast, until x stops moving.
HOPEFUL_TRIALS = 6
#: With an interpolated or roughly differenced gradient, its error is the likely cause of trouble.
MAX_TRIALS_IN_DOUBT = 5

Sample: TypeAlias = tuple[float, float, float]  # step, value, slope


class Line(NamedTuple):
    """Where a search ended: at `trial`, or if `ratio` is not 1, that many times as far."""

    trial: Point
    step: float
    slope: float
    ratio: float = 1.0
    #: By what share of the gain a parabola missed the value.
    misfit: float = inf
    #: The product of the gradients at the trial and at the start.
    overlap: float = nan
    #: Whether the value fell, but no flat stretch was found.
    has_failed: bool = False

    @property
    def value(self) -> float:
        """The value at the end, reckoned from the trial so that errors do not add up."""
        return self.trial.fun - self.slope * self.step * (1 - self.ratio) / 2


def search(
    problem: Problem,
    start: Point,
    direction: Vector,
    slope: float,
    step: float,
    longest: Callable[[], float] | None = None,
    ready: tuple[Vector, Vector] | None = None,
) -> Line | None:
    """Search from `step`, which must respect the bounds, up to `longest()`. None if that fails.

    `ready` holds two copies of the first trial point, if the caller has made them already.
    """
    if not slope < 0:
        return None
    vectors, value, noise = problem.vectors, start.fun, problem.allowance(start)
    low = behind = (0.0, value, slope)
    high: Sample | None = None
    is_sure = start.is_evaluated and not problem.objective.is_rough
    for done in range(MAX_TRIALS if is_sure else MAX_TRIALS_IN_DOUBT):
        x, spare = ready or (problem.penalty.clip(vectors.moved(start.x, step, direction)), None)
        if done >= HOPEFUL_TRIALS and high and not (x != start.x).any():
            break
        trial, trial_slope, overlap = problem.evaluate_with_dots(
            x, direction, start.grad, spare, value + noise
        )
        rise = trial.fun - value
        if not isfinite(rise + trial_slope + trial.grad_squared):
            if rise == -inf:
                raise Stop(Status.UNBOUNDED)
            high = (step, trial.fun if rise > noise else inf, nan)
        else:
            misfit = inf
            if trial_slope > slope:
                ratio = slope / (slope - trial_slope)
                gain = step * min(-slope * ratio, trial_slope - slope) / 2
                error = abs(rise - step * (slope + trial_slope) / 2)
                misfit = max(error - noise, 0.0) / gain if gain else inf
                reach = EXACT_REACH if misfit <= EXACT_FIT else ROUGH_REACH
                if (
                    misfit <= ROUGH_FIT
                    and 1 / EXACT_REACH < ratio < reach
                    and (longest is None or ratio * step <= 1 or ratio * step <= longest())
                ):
                    # Where the gradient all but vanishes, what is left of it is the fit's error.
                    squared = interpolated_square(start, trial, overlap, ratio)
                    terms = max(start.grad_squared, ratio * ratio * trial.grad_squared)
                    if squared > misfit * start.grad_squared + 16 * problem.unknowns.eps * terms:
                        return Line(trial, step, trial_slope, ratio, misfit, overlap)
            if rise > DECREASE * step * slope + noise or trial.fun > low[1] + noise:
                high = (step, trial.fun, trial_slope)
            elif abs(trial_slope) <= -FLATTENING * slope:
                return Line(trial, step, trial_slope, misfit=misfit)
            elif trial_slope > 0:
                high = (step, trial.fun, trial_slope)
            elif high is None and longest is not None and step >= longest():
                return Line(trial, step, trial_slope, misfit=misfit)
            else:
                behind, low = low, (step, trial.fun, trial_slope)
        ready = None
        del trial, x  # two vectors that the next evaluation can use
        if high is None:
            step = min(_extend(behind, low), longest() if longest else inf)
        elif done >= HOPEFUL_TRIALS and not low[0]:
            step *= 0.01
        elif high[0] - low[0] > 1e-9 * high[0]:
            step = _narrow(low, high)
        else:
            break
    if not (is_sure and low[1] < value - noise):
        return None
    # This is a kink, the edge of the domain, or a slope without end.
    end = problem.evaluate(problem.penalty.clip(vectors.moved(start.x, low[0], direction)))
    return Line(end, low[0], low[2], has_failed=True)


def interpolated_square(start: Point, trial: Point, overlap: float, ratio: float) -> float:
    """‖g‖² at `ratio` of the way from `start` to `trial`, if g is linear in between."""
    rest = 1 - ratio
    return rest * rest * start.grad_squared + ratio * (
        2 * rest * overlap + ratio * trial.grad_squared
    )


def _extend(behind: Sample, low: Sample) -> float:
    guess, step = _cubic_minimum(behind, low), low[0]
    return min(max(guess, 2 * step), 10 * step) if guess > step else 10 * step


def _narrow(low: Sample, high: Sample) -> float:
    (start, value, slope), width = low, high[0] - low[0]
    if high[1] == inf:
        return start + (0.5 if start else 0.1) * width
    guess = _cubic_minimum(low, high)
    if high[1] > value:  # a cubic overshoots on a steep wall, so lean towards the parabola
        parabola = start - slope * width * width / (2 * (high[1] - value - slope * width))
        guess = (
            guess if guess < parabola else (guess + parabola) / 2 if isfinite(guess) else parabola
        )
    if not isfinite(guess):
        return start + (0.5 if start else 0.1) * width
    return min(max(guess, start + (0.1 if start else 0.01) * width), start + 0.9 * width)


def _cubic_minimum(first: Sample, second: Sample) -> float:
    (a, value_a, slope_a), (b, value_b, slope_b) = first, second
    if a == b:
        return nan
    bend = slope_a + slope_b - 3 * (value_a - value_b) / (a - b)
    discriminant = bend * bend - slope_a * slope_b
    if not discriminant >= 0:
        return nan
    root = copysign(sqrt(discriminant), b - a)
    divisor = slope_b - slope_a + 2 * root
    return b - (b - a) * (slope_b + root - bend) / divisor if divisor else nan
