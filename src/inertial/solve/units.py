"""A first guess at the unknowns' units, from the start and the gradient there.

An unknown in small units has a small value and a large derivative. The guess is a metric: a step
length for each unknown, up to a common factor, which is the square of its unit.
"""

from math import sqrt

import numpy as np

from inertial.solve.vectors import Vector, Vectors

#: Up to this many unknowns are taken for the parameters of a model, each in a unit of its own.
FEW = 12
#: More are taken to share a unit, unless both value and derivative are this far from the usual.
UNUSUAL = 30.0
SAMPLE = 1000


def usual(vector: Vector, vectors: Vectors) -> float:
    """The median size of the entries that are not 0, from a sample of them. 0 if there are none."""
    for part in (vector[:: len(vector) // SAMPLE | 1], vector):
        sizes = abs(part[part != 0])
        if len(sizes):
            return float(np.sort(vectors.to_numpy(sizes))[len(sizes) // 2])
    return 0.0


def own_units(x: Vector, grad: Vector, vectors: Vectors) -> Vector:
    """Each unknown's size is its unit. One that is 0 gets a unit that makes its effect usual."""
    sizes, slopes = np.abs(vectors.to_numpy(x)), np.abs(vectors.to_numpy(grad))
    on_cpu = Vectors(sizes.dtype, len(sizes))
    effect = usual(sizes * slopes, on_cpu) or usual(slopes, on_cpu)
    units = np.where(sizes > 0, sizes, np.where(slopes > 0, effect / slopes, 0))
    units = np.where(units > 0, units, usual(units, on_cpu) or 1)
    return as_metric(vectors.from_numpy((units / usual(units, on_cpu)).clip(1e-37, 1e37)))


def unusual_units(x: Vector, grad: Vector, vectors: Vectors) -> Vector | None:
    """A shared unit, but for unknowns whose value and derivative both deny it. None if none do."""
    size, slope = usual(x, vectors), usual(grad, vectors)
    if not (size and slope):
        return None
    sizes, slopes = abs(x), abs(grad)
    is_small = (slopes > UNUSUAL * slope) & (sizes < size / UNUSUAL) & (sizes > 0)
    is_large = (sizes > UNUSUAL * size) & (slopes < slope / UNUSUAL)
    if not (is_small | is_large).any():
        return None
    xp = vectors.xp
    by_value, by_slope = xp.where(sizes > 0, sizes / size, 1.0), slope / slopes
    nearest = xp.minimum(by_value, by_slope).clip(1, None)  # the one nearer 1, if they agree
    return as_metric(xp.minimum(nearest, xp.maximum(by_value, by_slope)))


def as_metric(units: Vector) -> Vector:
    """The squares of `units`, brought into a range that their precision can hold."""
    limit = 1e16 if units.itemsize == 4 else 1e100
    middle = sqrt(float(units.min())) * sqrt(float(units.max()))
    metric: Vector = (units / middle).clip(1 / limit, limit) ** 2
    return metric
