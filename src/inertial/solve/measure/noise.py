"""How much the function's values scatter about a smooth curve."""

from math import sqrt

import numpy as np

from inertial.solve.problem import Point, Problem
from inertial.solve.vectors import Array, Vector

#: Where the line is sampled. Even spacing could keep step with the rounding, and hide it.
PLACES = np.array([1.0, 1.83, 3.14, 3.87, 5.21, 5.93, 7.0])
WIDEST = 1e-4


def measure_noise(problem: Problem, point: Point, spacing: float) -> float:
    """The scatter along a short line from `point`, or 0 if it cannot be seen.

    The points lie about `spacing` times x apart, or further if the value would not change at all.
    The line leaves out `point` itself, where a kink would pass for noise.
    """
    x, vectors, penalty = point.x, problem.vectors, problem.penalty

    def rise(share: float, sizes: Vector) -> float:
        near = penalty.clip(vectors.moved(x, float(share), sizes))
        return problem.objective.value(near) - point.fun

    # If x has fallen to about 0, the value may not respond to any share of it.
    for sizes in (x, vectors.xp.where(x < 0, -1, 1) * problem.sizes(x)):
        sizes = sizes * (0.5 + vectors.uniform(len(x), 0))
        if penalty.box:  # a bound reached on the way would be a kink too
            sizes *= penalty.box.clip_move(x, 20 * WIDEST * sizes) == 20 * WIDEST * sizes
        share = spacing
        while share <= WIDEST and not (last := rise(PLACES[-1] * share, sizes)):
            share *= 30
        if share <= WIDEST:
            rises = np.array([*(rise(at * share, sizes) for at in PLACES[:-1]), last])
            noise, size = _scatter(rises), float(np.abs(point.fun + rises).max())
            if share > spacing or not noise:  # the value moves in jumps, whatever its size
                return noise
            # Where the values on the line dwarf the one here, so does their noise.
            return noise * min(sqrt(abs(point.fun) / size) + noise / size, 1)
    return 0.0


def _scatter(values: Array) -> float:
    """By how much the values miss the cubic that fits them best."""
    if not np.isfinite(values).all():
        return 0.0
    powers = np.vander(PLACES, 4)
    return 2 * float(np.abs(values - powers @ np.linalg.lstsq(powers, values)[0]).max())
