"""The dual of total-variation denoising, solved by accelerated projected gradient.

TV(x) is the largest ⟨p, ∇x⟩ over fields p of length at most 1. For a given p the best x is
clip(noisy + strength·div p), and TV(x) − ⟨p, ∇x⟩ bounds how far that x is from the minimum.

Arrays are flat. Along each axis the neighbour lies a fixed stride ahead, and `inside` is False
where there is none; p stays 0 there, so the divergence needs no care at the edges. Nor do the
differences, since `sweep` and `measure` are given an x with a stride of zeros after its end.
"""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from inertial.solve.bounds import Box
from inertial.solve.prox.tv_kernels import add_divergence, measure, sweep
from inertial.solve.unknowns import Unknowns
from inertial.solve.vectors import Array, Vector


class Dual:
    """Keeps its field from call to call, so that each starts where the last one ended."""

    def __init__(
        self, unknowns: Unknowns, box: Box | None, axes: Sequence[int], isotropic: bool
    ) -> None:
        self._dtype, self._real, self._box = unknowns.dtype, unknowns.real_dtype.type, box
        self._strides = tuple(prod(unknowns.shape[axis + 1 :]) for axis in axes)
        inside = np.ones((len(axes), *unknowns.shape), dtype=np.uint8)
        for row, axis in zip(inside, axes, strict=True):
            np.moveaxis(row, axis, 0)[-1] = 0
        inside = inside.reshape(len(axes), unknowns.size)
        self._field = np.zeros(inside.shape, unknowns.dtype)
        self._ahead = self._field.copy()
        self._padded = np.zeros(unknowns.size + max(self._strides, default=0), unknowns.dtype)
        self._x = self._padded[: unknowns.size]
        self._taken = 0  # since momentum was last dropped
        self.sweeps = 0
        # The axes of a group share one Euclidean norm.
        width = len(axes) if isotropic and axes else 1
        self._groups = [
            (self._field[group], self._ahead[group], self._strides[group], inside[group])
            for group in (slice(first, first + width) for first in range(0, len(axes), width))
        ]

    def ascend(self, noisy: Vector, strength: float) -> Iterator[tuple[int, Vector]]:
        """Yield the sweeps done and the denoised x, each time that the sweeps have doubled."""
        noisy, x = noisy.view(self._dtype), self._x
        rate = self._real(1 / (4 * len(self._strides) * strength))
        sweeps, due = 0, 4
        while True:
            self._denoised(noisy, strength, self._ahead, x)
            momentum = self._real(self._taken / (self._taken + 3))
            climb = 0.0
            for group in self._groups:
                climb += sweep(self._padded, *group, rate, momentum)
            self._taken = self._taken + 1 if climb >= 0 else 0
            sweeps += 1
            self.sweeps += 1
            if sweeps == due:
                due *= 2
                result = self._denoised(noisy, strength, self._field, np.empty_like(x))
                yield sweeps, result.view(self._real)

    def variation(self, x: Vector) -> tuple[float, float]:
        """TV(x), and its duality gap against the present field."""
        self._x[:], total, gap = x.view(self._dtype), 0.0, 0.0
        for field, _, strides, inside in self._groups:
            sums = measure(self._padded, field, strides, inside)
            total, gap = total + sums[0], gap + sums[1]
        return total, gap

    def _denoised(self, noisy: Array, strength: float, field: Array, x: Array) -> Array:
        add_divergence(noisy, self._real(strength), field, self._strides, x)
        return self._box.clip(x) if self._box else x
