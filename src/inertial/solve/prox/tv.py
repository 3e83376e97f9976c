"""Total variation in any number of dimensions."""

from collections.abc import Sequence
from math import inf
from typing import Any
from warnings import warn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from inertial.solve.bounds import Box
from inertial.solve.penalty import Penalty
from inertial.solve.prox.operator import Operator, check_tau, checked_size
from inertial.solve.unknowns import Unknowns, as_inexact
from inertial.solve.vectors import Array, Vector

#: Inside `minimize`, a step does this much at most. The next one carries on from there.
SWEEPS_A_STEP = 256
#: Enough to tell that a point is far from stationary.
ROUGH_SWEEPS = 16
MAX_SWEEPS = 100_000


class TV(Operator):
    """weight·Σ‖∇x‖, with forward differences along `axes` (by default all of them).

    The norm at each point is Euclidean, or with `isotropic=False` the sum over the axes.
    """

    def __init__(
        self, weight: float, *, axes: int | Sequence[int] | None = None, isotropic: bool = True
    ) -> None:
        self.weight = checked_size(weight, "weight")
        self.axes: int | Sequence[int] | None = axes
        self.isotropic: bool = isotropic

    def __repr__(self) -> str:
        return f"TV({self.weight}, axes={self.axes}, isotropic={self.isotropic})"

    def prox(self, x: ArrayLike, tau: float, *, rtol: float = 1e-6) -> Array:
        """argmin self(z) + ‖z − x‖²/(2·tau), its value certified to a relative error of `rtol`."""
        check_tau(tau)
        if not rtol > 0:
            raise ValueError(f"rtol must be positive, got {rtol!r}")
        x = as_inexact(x, "x")
        if not np.isfinite(x).all():
            raise ValueError("x holds NaN or inf")
        unknowns = Unknowns(x.shape, np.result_type(x, float))
        result = self.bind(unknowns, None).denoise(unknowns.flat(x, "x"), tau, rtol)
        return np.asarray(unknowns.shaped(result), x.dtype)

    def bind(self, unknowns: Unknowns, box: Box | None) -> "_BoundTV":
        if unknowns.has_autograd:
            raise TypeError("TV takes NumPy arrays, not tensors")
        return _BoundTV(self, unknowns, box)


class _BoundTV(Penalty):
    needs_step, is_elementwise = True, False
    #: Its last digits come slowly.
    accuracy, inexactness = 1e-8, 1e-6

    def __init__(self, tv: TV, unknowns: Unknowns, box: Box | None) -> None:
        from inertial.solve.prox.tv_dual import Dual  # loads Numba

        super().__init__(unknowns, box)
        ndim = len(unknowns.shape)
        chosen = range(ndim) if tv.axes is None else normalize_axis_tuple(tv.axes, ndim)
        axes = [axis for axis in chosen if unknowns.shape[axis] > 1]
        self._weight = tv.weight if axes else 0.0
        self._dual = Dual(unknowns, box, axes, tv.isotropic)

    def value(self, x: Vector) -> float:
        return self._weight * self._dual.variation(x)[0]

    def prox(self, x: Vector, step: Any) -> Vector:
        if not self._weight:
            return self.clip(x)
        for sweeps, result in self._dual.ascend(x, step * self._weight):
            if (
                sweeps >= SWEEPS_A_STEP
                or self._weight * self._dual.variation(result)[1] <= self.slack
            ):
                break
        return result

    def residual(self, x: Vector, grad: Vector, step: float, tolerance: float) -> Vector:
        if not self._weight:
            return super().residual(x, grad, step, tolerance)
        # The duality gap is far too coarse a bound on single points. Instead the answer must hold
        # still through a good share of the sweeps that it took to get here.
        earlier, needed = x, max(SWEEPS_A_STEP, self._dual.sweeps / 4)
        for sweeps, result in self._dual.ascend(x - step * grad, step * self._weight):
            mapping = self._mapping(x, result, step)
            if sweeps >= ROUGH_SWEEPS and not mapping.max() <= tolerance < inf:
                break
            if sweeps >= needed:
                mapping += np.abs(result - earlier) / step
                break
            earlier = result
        return mapping

    def denoise(self, x: Vector, step: float, rtol: float) -> Vector:
        if not self._weight:
            return x
        for sweeps, result in self._dual.ascend(x, step * self._weight):
            variation, gap = self._dual.variation(result)
            value = variation + np.sum((result - x) ** 2) / (2 * step * self._weight)
            if gap <= rtol * value:
                break
            if sweeps >= MAX_SWEEPS:
                message = f"TV.prox stopped at a relative error of {gap / value:.1e}, above rtol"
                warn(message, RuntimeWarning, stacklevel=3)
                break
        return result
