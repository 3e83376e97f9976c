"""The group lasso's penalty."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from inertial.solve.bounds import Box
from inertial.solve.penalty import Penalty
from inertial.solve.prox.operator import Operator
from inertial.solve.unknowns import Unknowns
from inertial.solve.vectors import Array, Vector


class GroupL1(Operator):
    """Σ weight·‖x in a group‖₂, which sets whole groups to zero.

    `groups` gives each unknown a whole number as its label, and broadcasts to x. `weight` is a
    number, or one for each label, in rising order of the labels.
    """

    def __init__(self, weight: ArrayLike, groups: ArrayLike) -> None:
        self.weight = checked_weights(weight)
        try:
            self.groups = np.array(groups)
        except ValueError:  # a ragged list
            self.groups = np.array(None)
        if self.groups.dtype.kind not in "iu":
            raise TypeError(f"groups must give each unknown a whole number, got {groups!r:.80}")
        count = np.unique(self.groups).size
        if self.weight.shape not in ((), (count,)):
            raise ValueError(f"weight has shape {self.weight.shape}, but there are {count} groups")

    def __repr__(self) -> str:
        return f"GroupL1({self.weight}, {self.groups})"

    def bind(self, unknowns: Unknowns, box: Box | None) -> Penalty:
        self._refuse_bounds(box)
        labels = np.full(unknowns.size, unknowns.spread(self.groups, "GroupL1's groups"))
        names, groups = np.unique(labels, return_inverse=True)
        return GroupNorms(groups, np.full(len(names), self.weight), unknowns)


def checked_weights(weight: ArrayLike) -> Array:
    weights = np.asarray(weight).astype(float)
    if not ((weights >= 0) & (weights < np.inf)).all():
        raise ValueError(f"weight must be finite and at least 0, got {weight!r}")
    return weights


class GroupNorms(Penalty):
    """`groups` numbers the group of each entry of x from 0. `weights` has one for each group."""

    is_elementwise = False

    def __init__(self, groups: Array, weights: Array, unknowns: Unknowns) -> None:
        super().__init__(unknowns, None)
        self._vectors, self._xp = unknowns.vectors, unknowns.vectors.xp
        self._weights = self._vectors.from_numpy(weights)
        groups = np.repeat(groups, 2) if unknowns.is_complex else groups
        self._groups = self._xp.asarray(groups, device=self._weights.device)
        self._own_weights = self._weights[self._groups]

    def value(self, x: Vector) -> float:
        return float(self._weights @ self._norms(x))

    def prox(self, x: Vector, step: Any) -> Vector:
        threshold, norms = step * self._own_weights, self._norms(x)[self._groups]
        x *= self._xp.where(norms > threshold, 1 - threshold / self._nonzero(norms), 0.0)
        return x

    def fit_metric(self, metric: Vector) -> Vector:
        """A group shares one step length, which its stiffest unknown dominates."""
        shared: Vector = (1 / self._sums(1 / metric))[self._groups]
        return shared

    def residual(self, x: Vector, grad: Vector, step: float, tolerance: float) -> Vector:
        norms, at_zero = self._norms(x)[self._groups], self.prox(self._vectors.copy(grad), 1.0)
        elsewhere = grad + self._own_weights * (x / self._nonzero(norms))
        shortest: Vector = self._xp.where(norms > 0, elsewhere, at_zero)
        return shortest

    def _nonzero(self, norms: Vector) -> Any:
        return self._xp.where(norms > 0, norms, 1.0)

    def _norms(self, x: Vector) -> Any:
        return self._xp.sqrt(self._sums(x * x))

    def _sums(self, x: Vector) -> Any:
        return self._vectors.sums_by_label(x, self._groups, len(self._weights))
