"""Bounds on the unknowns: reading SciPy's forms of them, and staying inside."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from scipy.optimize import Bounds

from inertial.solve.unknowns import Unknowns
from inertial.solve.vectors import Array, Vector, Vectors


class Box:
    """lower ≤ x ≤ upper. Each side is an array, or one number for all unknowns."""

    def __init__(self, lower: Array, upper: Array, vectors: Vectors) -> None:
        self.lower, self.upper, self._vectors = lower, upper, vectors
        self._lower, self._upper = vectors.from_numpy(lower), vectors.from_numpy(upper)
        self._maximum, self._minimum = vectors.xp.maximum, vectors.xp.minimum
        self._has_lower, self._has_upper = bool(lower.max() > -np.inf), bool(upper.min() < np.inf)
        self.is_open = not (self._has_lower or self._has_upper)

    def clip(self, x: Vector) -> Vector:
        """Move `x` inside, in place."""
        if self._has_lower:
            self._maximum(x, self._lower, out=x)
        if self._has_upper:
            self._minimum(x, self._upper, out=x)
        return x

    def clip_move(self, x: Vector, move: Vector) -> Vector:
        """`move`, cut short in each unknown that it would take outside."""
        if self._has_lower:
            move = self._maximum(move, self._lower - x)
        return self._minimum(move, self._upper - x) if self._has_upper else move

    def free(self, x: Vector, grad: Vector) -> Array:
        """Which unknowns the bounds allow to move against `grad`."""
        if not self._has_upper:
            return (x > self._lower) | (grad < 0)
        return ((x > self._lower) | (grad < 0)) & ((x < self._upper) | (grad > 0))

    def reach(self, x: Vector, direction: Vector) -> float:
        """The longest step along `direction` that stays inside."""
        rate = 0.0  # the largest share of its room that any unknown uses in a unit step
        if self._has_lower:
            rate = self._vectors.highest(-direction / (x - self._lower))
        if self._has_upper:
            rate = max(rate, self._vectors.highest(direction / (self._upper - x)))
        return 1 / rate if rate else np.inf


def limits(box: Box | None, length: int) -> tuple[Array, Array]:
    """The lower and upper bound of each unknown, as NumPy arrays."""
    lower, upper = (box.lower, box.upper) if box else (-np.inf, np.inf)
    return np.full(length, lower, float), np.full(length, upper, float)


def read_bounds(bounds: Any, unknowns: Unknowns) -> Box | None:
    """From a `Bounds`, a (low, high) pair for each unknown or for all, or pairs by name."""
    if bounds is None:
        return None
    if unknowns.is_complex:
        raise ValueError("bounds need a real x0: complex numbers have no order")
    lower, upper = _sides(bounds)
    lower, upper = _side(lower, -np.inf, unknowns), _side(upper, np.inf, unknowns)
    if ((lower > upper) | (lower == np.inf) | (upper == -np.inf)).any():
        raise ValueError(
            f"bounds leave no {unknowns.dtype} value to take: "
            "a lower bound is above its upper bound"
        )
    box = Box(lower, upper, unknowns.vectors)
    return None if box.is_open else box


def _sides(bounds: Any) -> tuple[Any, Any]:
    if isinstance(bounds, Bounds):
        return _numbers(bounds.lb, -np.inf), _numbers(bounds.ub, np.inf)
    if not isinstance(bounds, Mapping):
        return _unzip(bounds)
    named = {name: _sides(part) for name, part in bounds.items()}
    return {name: named[name][0] for name in named}, {name: named[name][1] for name in named}


def _unzip(bounds: Any) -> tuple[Array, Array]:
    with suppress(TypeError, ValueError):
        pairs = bounds if isinstance(bounds, np.ndarray) else np.array(list(bounds), dtype=object)
        if pairs.shape[1:] == (2, 1):  # SciPy takes arrays of one number for numbers
            pairs = pairs[..., 0]
        if pairs.shape[-1:] == (2,):
            return _numbers(pairs[..., 0], -np.inf), _numbers(pairs[..., 1], np.inf)
    raise ValueError(
        "bounds must be (low, high) pairs of numbers or None; "
        "for an array of lows and one of highs, use scipy.optimize.Bounds(lower, upper)"
    )


def _numbers(given: Any, unbounded: float) -> Array:
    side = np.asarray(given)
    if side.dtype == object:
        side = np.where(np.equal(side, np.array(None)), unbounded, side)
    return side.astype(float)


def _side(given: Any, unbounded: float, unknowns: Unknowns) -> Array:
    side = unknowns.spread(given, "bounds", missing=unbounded)
    if np.isnan(side).any():
        raise ValueError("bounds hold NaN; for no bound, use None or inf")
    if unknowns.dtype == float:
        return side
    # Round inwards, so that a float32 point on its bound is inside the bound as it was given.
    rounded = side.astype(unknowns.dtype)
    outside = rounded < side if unbounded < 0 else rounded > side
    return np.where(outside, np.nextafter(rounded, -unbounded), rounded)
