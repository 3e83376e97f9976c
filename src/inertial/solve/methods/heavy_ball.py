"""Polyak's heavy ball with fixed coefficients."""

from collections.abc import Iterator

from inertial.rules.momentum import heavy_ball
from inertial.solve.options import Options
from inertial.solve.problem import Iterate, Point, Problem

DEFAULT_MOMENTUM = 0.9


def steps(problem: Problem, point: Point, options: Options) -> Iterator[Iterate]:
    lr, vectors = options.lr, problem.vectors
    assert lr is not None
    momentum = DEFAULT_MOMENTUM if options.momentum is None else options.momentum
    velocity = vectors.xp.zeros_like(point.x)
    while True:
        x, new_velocity = heavy_ball(point.x, point.grad, velocity, lr, momentum)
        force = point.grad
        if not problem.is_smooth:
            x = problem.penalty.prox(x, lr)
            new_velocity = (point.x - x) / lr
            force = vectors.moved(new_velocity, -momentum, velocity)
        if options.restart and vectors.dot(force, velocity) < 0:  # uphill: step again from rest
            velocity[:] = 0
            continue
        point, velocity = problem.evaluate(x), new_velocity
        yield Iterate(point, lr, None if problem.is_smooth else problem.note_step(lr * force, lr))
