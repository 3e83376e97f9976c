"""The L1 penalty."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.linalg.blas import dasum

from inertial.solve.bounds import Box
from inertial.solve.penalty import Penalty
from inertial.solve.prox.group_l1 import GroupNorms, checked_weights
from inertial.solve.prox.operator import Operator
from inertial.solve.unknowns import Unknowns
from inertial.solve.vectors import BLAS_BLOCK, Array, Vector


class L1(Operator):
    """Σ weight·|x|. `weight` is a number, or an array that broadcasts to x.

    If x is a dict of tensors or a module, it may be a dict of those. Parts left out are free.
    """

    def __init__(self, weight: Any) -> None:
        self.weight: Any
        if isinstance(weight, Mapping):
            self.weight = {name: checked_weights(part) for name, part in weight.items()}
        else:
            self.weight = checked_weights(weight)

    def __repr__(self) -> str:
        return f"L1({self.weight})"

    def bind(self, unknowns: Unknowns, box: Box | None) -> Penalty:
        weight = unknowns.spread(self.weight, "L1's weight", missing=0.0)
        if unknowns.is_complex:  # a modulus is the norm of a group of two
            return GroupNorms(np.arange(unknowns.size), np.full(unknowns.size, weight), unknowns)
        return _BoundL1(weight, unknowns, box)


class _BoundL1(Penalty):
    def __init__(self, weight: Array, unknowns: Unknowns, box: Box | None) -> None:
        super().__init__(unknowns, box)
        self._xp, self._weight = unknowns.vectors.xp, unknowns.vectors.from_numpy(weight)
        self._negated = -self._weight
        is_short = self._xp is np and unknowns.dtype == float and 0 < unknowns.size <= BLAS_BLOCK
        self._shared = float(weight) if is_short and not weight.ndim else None

    def value(self, x: Vector) -> float:
        if self._shared is not None:
            return float(self._shared * dasum(x))
        return float((self._weight * abs(x)).sum())

    def prox(self, x: Vector, step: Any) -> Vector:
        # Each unknown is a convex problem of its own, so clipping afterwards is exact.
        x -= self._xp.minimum(self._xp.maximum(x, step * self._negated), step * self._weight)
        return self.clip(x)

    def residual(self, x: Vector, grad: Vector, step: float, tolerance: float) -> Vector:
        xp = self._xp
        at_zero = grad - xp.minimum(xp.maximum(grad, self._negated), self._weight)
        shortest = xp.where(x == 0, at_zero, grad + self._weight * xp.sign(x))
        return super().residual(x, shortest, step, tolerance)
