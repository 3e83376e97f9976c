"""The curvature in each unknown, from a few random probes that move all of them at once.

If every unknown moves by about its own unit, the gradient changes alike in all, in those units.
Where it changes more or less, the unit is corrected and the probes are repeated. That is Ruiz's
equilibration, without the matrix.
"""

from math import inf, sqrt

from inertial.solve.problem import Curvature, Point, Problem
from inertial.solve.units import usual
from inertial.solve.vectors import Vector

MAX_ROUNDS = 10
#: A metric is in doubt if it makes an unknown this many times as stiff as the usual one,
STIFF = 300.0
#: or √n times this much softer: two probes make one of n look about √n times softer by chance.
SOFT = 30.0
#: So many probes fix a metric well enough to step by.
CAREFUL_PROBES = 8


def measure_diagonal(
    problem: Problem, point: Point, step: float, tolerance: float, is_careful: bool = False
) -> Curvature | None:
    """None if the function is not finite around `point`.

    `step` is the step length to assume if nothing can move, and `tolerance` is what the gain will
    be compared with. If `is_careful`, or if the method's metric proves wrong, it takes more probes.
    """
    vectors, x, xp = problem.vectors, point.x, problem.vectors.xp
    share = problem.rounding.eps ** (1 / 3)
    lengths = xp.ones_like(x) if problem.metric is None else xp.sqrt(problem.metric)
    lengths *= share * (usual(problem.sizes(x) / lengths, vectors) or 1 / usual(lengths, vectors))
    for done in range(MAX_ROUNDS):
        lengths = xp.maximum(lengths, share * share * abs(x))
        diagonal = _probe(problem, point, lengths, range(2 * done, 2 * done + 2))
        if diagonal is None:  # stay on the same side of 0, where many functions end
            lengths = xp.where(x == 0, lengths, xp.minimum(lengths, abs(x))) / 10
            continue
        if not (level := usual(diagonal * lengths * lengths, vectors)):
            return _with_gain(problem, point, diagonal, step * xp.ones_like(x), tolerance, 0.0)
        bends = xp.where(diagonal > 0, diagonal * lengths * lengths / level, 1.0)
        is_even = 1 / (SOFT * sqrt(len(x))) < bends.min() <= bends.max() < STIFF
        if is_even or done == MAX_ROUNDS - 1:
            break
        is_careful = True
        effect = max(usual(diagonal * problem.sizes(x) ** 2, vectors), abs(point.fun) / len(x))
        lengths *= (share * sqrt(effect / level) or 1) / xp.sqrt(bends)
    if diagonal is None:
        return None
    if is_careful:
        again = _probe(problem, point, lengths, range(100, 100 + CAREFUL_PROBES))
        diagonal = diagonal if again is None else again
    metric = xp.where(diagonal > 0, 1 / diagonal, lengths * lengths / level)
    curvature = _with_gain(problem, point, diagonal, metric, tolerance, level)
    return curvature._replace(is_rough=not is_careful)


def _probe(problem: Problem, point: Point, lengths: Vector, seeds: range) -> Vector | None:
    """How much each derivative changes for its unknown's move: 0 if it could not move."""
    vectors, penalty, x, xp = problem.vectors, problem.penalty, point.x, problem.vectors.xp
    # A change smaller than the gradient's rounding would not show.
    changes, moves = problem.unknowns.eps * abs(point.grad), xp.zeros_like(x)
    for seed in seeds:
        move = vectors.uniform(len(x), seed)
        move += xp.floor(2 * move) - 1  # from −1 to −½, or from ½ to 1
        move *= lengths
        if penalty.box:
            move = xp.where(penalty.box.clip_move(x, move) == move, move, -move)
        move += x
        near = problem.probe(penalty.enter(move))
        if not near.is_finite:
            return None
        changes += abs(near.grad - point.grad)
        moves += abs(near.x - x)
        del near, move
    changes /= moves
    diagonal: Vector = xp.where(moves > 0.1 * lengths, changes, 0.0)
    return diagonal


def _with_gain(
    problem: Problem, point: Point, diagonal: Vector, metric: Vector, tolerance: float, level: float
) -> Curvature:
    """`level` is the usual diagonal·move² of a probe, or 0 if none could move."""
    penalty, vectors, step = problem.penalty, problem.vectors, float(metric.min())
    enough = sqrt(2 * tolerance / step) if step > 0 else inf
    residual = penalty.residual(point.x, point.grad, step, enough)
    move = -metric * residual
    if penalty.box and not penalty.needs_step:
        move = penalty.box.clip_move(point.x, move)
    gain = -0.5 * vectors.dot(residual, move)
    del residual
    if 0 < gain <= tolerance < inf and level and not penalty.needs_step:
        # What is left of the gradient may point along a valley, which the diagonal does not show.
        near = problem.probe(penalty.clip(vectors.moved(point.x, sqrt(level / gain), move)))
        move = near.x - point.x
        expected = vectors.dot(move, move / metric)
        bend = abs(vectors.dot(move, near.grad - point.grad))
        if bend < expected:
            gain *= expected / max(bend, problem.rounding.eps * expected)
    return Curvature(diagonal, metric, gain)
