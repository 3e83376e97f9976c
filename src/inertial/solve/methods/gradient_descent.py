"""Gradient descent, proximal if there is a penalty."""

from collections.abc import Iterator

from inertial.rules.momentum import gradient_descent
from inertial.solve.methods.backtracking import Backtracking
from inertial.solve.options import Options
from inertial.solve.problem import Iterate, Point, Problem


def steps(problem: Problem, point: Point, options: Options) -> Iterator[Iterate]:
    if options.lr is None:
        return _backtracking(problem, point)
    return _fixed(problem, point, options.lr)


def _fixed(problem: Problem, point: Point, lr: float) -> Iterator[Iterate]:
    while True:
        x = problem.penalty.prox(gradient_descent(point.x, point.grad, lr), lr)
        hint = None if problem.is_smooth else problem.note_step(x - point.x, lr)
        point = problem.evaluate(x)
        yield Iterate(point, lr, hint)


def _backtracking(problem: Problem, point: Point) -> Iterator[Iterate]:
    search = Backtracking(problem, point)
    while True:
        iterate = search.descend(point)
        point = iterate.point
        yield iterate
