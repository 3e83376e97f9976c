"""The array work of `tv_dual`, compiled, each one pass over memory.

`strides` is a tuple, so the loops over axes unroll. Indices are unsigned, which spares the test for
negative ones. Together those let the loops over points vectorise.
"""

from typing import TypeAlias

import numpy as np

from inertial.solve.compiled import kernel
from inertial.solve.vectors import Array

Strides: TypeAlias = tuple[int, ...]


@kernel
def add_divergence(noisy: Array, strength: float, field: Array, strides: Strides, x: Array) -> None:
    """x = noisy + strength·div field."""
    zero, head = x.dtype.type(0), max(strides)
    for i in range(head):  # these wrap round to the end of the field, where it is 0
        total = zero
        for axis in range(len(strides)):
            total += field[axis, i] - field[axis, i - strides[axis]]
        x[i] = noisy[i] + strength * total
    for i in range(np.uintp(head), np.uintp(len(x))):
        total = zero
        for axis in range(len(strides)):
            total += field[axis, i] - field[axis, i - np.uintp(strides[axis])]
        x[i] = noisy[i] + strength * total


@kernel
def sweep(
    x: Array,
    field: Array,
    ahead: Array,
    strides: Strides,
    inside: Array,
    rate: float,
    momentum: float,
) -> float:
    """One step from `ahead`, in place. The result is negative if momentum carried it downhill."""
    zero, one, climb = x.real.dtype.type(0), x.real.dtype.type(1), 0.0
    for i in range(np.uintp(field.shape[1])):
        squared = gain = zero
        for axis in range(len(strides)):
            new = ahead[axis, i] + rate * _difference(x, i, strides[axis], inside[axis, i])
            squared += _inner(new, new)
        scale = one / np.sqrt(squared if squared > one else one)
        for axis in range(len(strides)):
            lead = ahead[axis, i]
            new = scale * (lead + rate * _difference(x, i, strides[axis], inside[axis, i]))
            velocity = new - field[axis, i]
            gain += _inner(new - lead, velocity)
            field[axis, i], ahead[axis, i] = new, new + momentum * velocity
        climb += gain
    return climb


@kernel
def measure(x: Array, field: Array, strides: Strides, inside: Array) -> tuple[float, float]:
    """Σ‖∇x‖, and Σ‖∇x‖ − ⟨field, ∇x⟩."""
    zero, total, paired = x.real.dtype.type(0), 0.0, 0.0
    for i in range(np.uintp(field.shape[1])):
        squared = zero
        for axis in range(len(strides)):
            difference = _difference(x, i, strides[axis], inside[axis, i])
            squared += _inner(difference, difference)
            paired += _inner(field[axis, i], difference)
        total += np.sqrt(squared)
    return total, total - paired


@kernel
def _difference(x: Array, i: int, stride: int, has_next: int) -> complex:
    difference: complex = (x[i + np.uintp(stride)] - x[i]) * has_next
    return difference


@kernel
def _inner(first: complex, second: complex) -> float:
    return first.real * second.real + first.imag * second.imag
