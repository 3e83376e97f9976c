"""Finding out why a method gets nowhere."""

from math import inf

from inertial.solve.problem import Point, Problem
from inertial.solve.status import Status

MAX_PROBES = 40


def explain_stall(problem: Problem, point: Point, first_value: float) -> Status:
    """Step downhill, further and further, until the gain promised would show above rounding.

    If the slope flattens before that, there is nothing left to gain. If not, and the value does not
    change as the gradient says, the gradient is wrong.
    """
    vectors, penalty, eps = problem.vectors, problem.penalty, problem.unknowns.eps
    visible = 10 * max(problem.allowance(point), problem.rounding.eps * abs(first_value))
    metric = 1.0 if problem.metric is None else problem.metric
    step = 100 * eps * problem.first_step(point, problem.metric)
    if not problem.optimality(point, step / eps / 100, inf) > 0:
        return Status.ROUNDING_FLOOR
    for _ in range(MAX_PROBES):
        probe = problem.evaluate(penalty.prox(point.x - step * metric * point.grad, step * metric))
        if not probe.is_finite:
            return Status.UNBOUNDED if probe.total == -inf else Status.NOT_FINITE
        move = probe.x - point.x
        promised = vectors.dot(move, move / metric) / step
        if vectors.dot(probe.grad - point.grad, move) >= 0.1 * promised > 0:
            return Status.ROUNDING_FLOOR
        if promised >= visible > 0:
            expected = vectors.dot(probe.grad + point.grad, move) / 2
            is_wrong = abs(probe.fun - point.fun - expected) > 0.1 * min(promised, abs(expected))
            return Status.STALLED if is_wrong else Status.ROUNDING_FLOOR
        step *= 10
    return Status.ROUNDING_FLOOR
