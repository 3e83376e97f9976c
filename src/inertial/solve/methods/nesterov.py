"""Nesterov's method: the heavy ball with its gradient taken ahead. With a penalty it is FISTA."""

from collections.abc import Iterator

from inertial.rules.momentum import gradient_descent, heavy_ball
from inertial.solve.methods.backtracking import Backtracking
from inertial.solve.options import Options
from inertial.solve.problem import Iterate, Point, Problem
from inertial.solve.vectors import Vector


def steps(problem: Problem, point: Point, options: Options) -> Iterator[Iterate]:
    if options.lr is None:
        return _backtracking(problem, point, options)
    return _fixed(problem, point, options, options.lr)


def _momentum(taken: int, constant: float | None) -> float:
    """The momentum after `taken` steps: the constant, or 0, 0, 1/4, 2/5, ... for O(1/T²)."""
    if taken == 0:
        return 0.0
    return (taken - 1) / (taken + 2) if constant is None else constant


def _fixed(problem: Problem, ahead: Point, options: Options, lr: float) -> Iterator[Iterate]:
    penalty, vectors = problem.penalty, problem.vectors
    x, velocity, taken, momentum = ahead.x, vectors.xp.zeros_like(ahead.x), 0, 0.0
    while True:
        if problem.is_smooth:
            force = ahead.grad
            x, velocity = heavy_ball(x, force, velocity, lr, momentum)
            hint = vectors.largest(force)
        else:
            previous, x = x, penalty.prox(gradient_descent(ahead.x, ahead.grad, lr), lr)
            force, velocity = ahead.x - x, (previous - x) / lr
            hint = problem.note_step(force, lr)
        yield Iterate(ahead, lr, hint, x)
        is_uphill = options.restart and vectors.dot(force, velocity) < 0
        taken = 0 if is_uphill else taken + 1
        momentum = _momentum(taken, options.momentum)
        ahead = _look_ahead(problem, x, -lr * momentum, velocity)


def _backtracking(problem: Problem, point: Point, options: Options) -> Iterator[Iterate]:
    vectors, search = problem.vectors, Backtracking(problem, point)
    ahead, taken = point, 0
    while True:
        iterate = search.descend(ahead)
        yield iterate
        velocity, point = iterate.point.x - point.x, iterate.point
        is_uphill = options.restart is not False and vectors.dot(search.move, velocity) < 0
        taken = 0 if is_uphill else taken + 1
        momentum, ahead = _momentum(taken, options.momentum), point
        if momentum:
            ahead = _look_ahead(problem, point.x, momentum, velocity)
            if not ahead.is_finite:  # momentum left the function's domain
                ahead, taken = point, 0


def _look_ahead(problem: Problem, x: Vector, scale: float, velocity: Vector) -> Point:
    ahead = problem.penalty.clip(problem.vectors.moved(x, scale, velocity))
    return problem.evaluate(ahead, is_iterate=False)
