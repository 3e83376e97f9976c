"""Sets that x must stay in. Their proximal step is an exact projection, found by sorting."""

from math import inf
from typing import Any

import numpy as np

from inertial.solve.bounds import Box
from inertial.solve.forms import read_unknowns
from inertial.solve.penalty import Penalty
from inertial.solve.prox.operator import Operator, checked_size
from inertial.solve.unknowns import Unknowns
from inertial.solve.vectors import Vector


class _Set(Operator):
    def __init__(self, radius: float = 1.0) -> None:
        self.radius = checked_size(radius, "radius")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.radius})"

    def __call__(self, x: Any) -> float:
        """0 if x is in the set, to within rounding, and inf if not."""
        unknowns, vector = read_unknowns(x, "x")
        nearest = self.bind(unknowns, None).prox(unknowns.vectors.copy(vector), 1.0)
        return 0.0 if abs(nearest - vector).max() <= 16 * unknowns.eps * self.radius else inf


class Simplex(_Set):
    """x ≥ 0 and Σx = radius, over all of x."""

    def bind(self, unknowns: Unknowns, box: Box | None) -> Penalty:
        self._refuse_bounds(box)
        if unknowns.is_complex:
            raise ValueError("Simplex needs a real x: complex numbers have no order")
        return _OntoSimplex(self.radius, unknowns)


class L1Ball(_Set):
    """Σ|x| ≤ radius, over all of x."""

    def bind(self, unknowns: Unknowns, box: Box | None) -> Penalty:
        self._refuse_bounds(box)
        return _OntoBall(self.radius, unknowns)


class _OntoSimplex(Penalty):
    needs_step, is_elementwise = True, False

    def __init__(self, radius: float, unknowns: Unknowns) -> None:
        super().__init__(unknowns, None)
        self._radius, self._vectors = radius, unknowns.vectors
        self._counts = self._vectors.from_numpy(np.arange(1, unknowns.size + 1))

    def enter(self, x: Vector) -> Vector:
        return self.prox(x, 1.0)

    def prox(self, x: Vector, step: Any) -> Vector:
        """Lower all entries by one threshold, and cut them off at 0.

        Keeping only the k highest would need a threshold of (their sum − radius)/k, and the right k
        is the one for which that is highest.
        """
        x = x - x.max()  # or large entries would swallow the radius
        sums = self._vectors.descending(x).cumsum(0)
        x -= ((sums - self._radius) / self._counts).max()
        inside: Vector = x.clip(0, None)
        return inside


class _OntoBall(_OntoSimplex):
    def prox(self, x: Vector, step: Any) -> Vector:
        xp, entries = self._vectors.xp, self.unknowns.entries(x)
        sizes = abs(entries)
        if sizes.sum() > self._radius:
            entries *= super().prox(sizes, step) / xp.where(sizes > 0, sizes, 1.0)
        return x
