"""The vector work on long vectors, each operation one pass over memory.

The kernels are serial, so they are safe beside any other thread pool and across `fork`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from inertial.solve.vectors import Vector, Vectors, conjugate_step


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use. Sums may be reordered, which vectorises them; NaN and inf hold."""
    settings = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "nogil": True}
    try:
        return njit(function, cache=True, **settings)
    except RuntimeError:  # there is no writable folder to cache in
        return njit(function, **settings)


@kernel
def _dot(first: Vector, second: Vector) -> float:
    total = 0.0
    for i in range(len(first)):
        total += np.float64(first[i]) * second[i]
    return total


@kernel
def _dots(
    vector: Vector, first: Vector, second: Vector, copy: Vector | None
) -> tuple[float, float, float]:
    squared = with_first = with_second = 0.0
    for i in range(len(vector)):
        if copy is not None:
            copy[i] = vector[i]
        entry = np.float64(vector[i])
        squared += entry * entry
        with_first += entry * first[i]
        with_second += entry * second[i]
    return squared, with_first, with_second


@kernel
def _add(target: Vector, scale: float, vector: Vector) -> None:
    for i in range(len(target)):
        target[i] += scale * vector[i]


@kernel
def _move(start: Vector, scale: float, vector: Vector, result: Vector) -> None:
    for i in range(len(start)):
        result[i] = start[i] + scale * vector[i]


_step_element = kernel(conjugate_step)


@kernel
def _conjugate_step(
    x: Vector,
    grad: Vector,
    direction: Vector,
    trial_grad: Vector,
    step: float,
    ratio: float,
    momentum: float,
    next_step: float,
    ahead: Vector,
    spare: Vector,
) -> tuple[float, float]:
    squared = slope = 0.0
    for i in range(len(x)):
        new_x, new_grad, new_direction, next_x = _step_element(
            x[i], grad[i], direction[i], trial_grad[i], step, ratio, momentum, next_step
        )
        x[i], grad[i], direction[i] = new_x, new_grad, new_direction
        ahead[i] = spare[i] = next_x
        squared += new_grad * new_grad
        slope += new_grad * new_direction
    return squared, slope


class CompiledVectors(Vectors):
    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype, self.dot = dtype, _dot

    add = staticmethod(_add)

    def dots(self, vector: Vector, first: Vector, second: Vector) -> Any:
        return _dots(vector, first, second, None)

    def copy_and_dots(self, vector: Vector, first: Vector, second: Vector) -> Any:
        copy = np.empty_like(vector)
        return copy, *_dots(vector, first, second, copy)

    def conjugate_step(self, *arguments: Any) -> Any:
        ahead, spare = np.empty_like(arguments[0]), np.empty_like(arguments[0])
        return *arguments[:3], ahead, spare, *_conjugate_step(*arguments, ahead, spare)

    def moved(self, start: Vector, scale: float, vector: Vector) -> Vector:
        result = np.empty_like(start)
        _move(start, scale, vector, result)
        return result

    def largest(self, vector: Vector) -> float:
        return float(np.maximum(vector.max(), -vector.min()))
