"""The solver's arithmetic on flat vectors, for NumPy. Subclasses compile it, or run it in torch."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas

Array: TypeAlias = NDArray[Any]
#: Contiguous, one-dimensional, float32 or float64. With `TensorVectors` it is a tensor, so code
#: that holds one keeps to operators, the methods of `Vectors` and the functions in `Vectors.xp`.
Vector: TypeAlias = NDArray[Any]

#: OpenBLAS starts threads above 10,000 elements, and SciPy's would then compete with NumPy's.
BLAS_BLOCK = 10_000


def conjugate_step(
    x: Any,
    grad: Any,
    direction: Any,
    trial_grad: Any,
    step: float,
    ratio: float,
    momentum: float,
    next_step: float,
) -> tuple[Any, Any, Any, Any]:
    """One heavy-ball step, for whole vectors or for one element of each.

    The new gradient is interpolated, `ratio` of the way to `trial_grad`. Returns the new x,
    gradient and direction, and the point that lies `next_step` further on.
    """
    x = x + step * direction
    grad = grad + ratio * (trial_grad - grad)
    direction = momentum * direction - grad
    return x, grad, direction, x + next_step * direction


def _float32_dot(first: Vector, second: Vector) -> float:
    """The products overflow or vanish long before the factors do. Then take them in float64."""
    total = float(blas.sdot(first, second))
    return total if 1e-30 < abs(total) < 1e38 else float(blas.ddot(first, second))


_ROUTINES: dict[str, Any] = {
    "f": (_float32_dot, blas.saxpy, blas.isamax),
    "d": (blas.ddot, blas.daxpy, blas.idamax),
}


class Vectors:
    """BLAS, called directly: on short vectors that costs a fraction of a NumPy expression."""

    #: The module whose `where`, `maximum`, `sqrt` and so on take these vectors.
    xp: Any = np
    copy: Callable[[Vector], Vector] = staticmethod(np.ndarray.copy)
    dot: Callable[[Vector, Vector], float]
    _axpy: Callable[[Vector, Vector, int, float], Vector]

    def __init__(self, dtype: np.dtype[Any], length: int) -> None:
        self.dtype: Any = dtype
        self.dot, self._axpy, self._argmax = _ROUTINES[dtype.char]
        if length > BLAS_BLOCK:
            self.dot, self._axpy = _in_blocks(self.dot, self._axpy, length)

    def from_numpy(self, array: Array) -> Vector:
        """A copy of `array` in the vectors' precision, where they are stored."""
        return np.array(array, self.dtype, order="C")

    def to_numpy(self, vector: Vector) -> Array:
        """A copy of `vector` in float64."""
        return vector.astype(float)

    def empty(self, *shape: int) -> Array:
        return np.empty(shape, self.dtype)

    def uniform(self, length: int, seed: int) -> Vector:
        """Random numbers from 0 to 1."""
        return np.random.default_rng(seed).random(length, self.dtype)

    def dots(self, vector: Vector, first: Vector, second: Vector) -> tuple[float, float, float]:
        """The products of `vector` with itself, `first` and `second`."""
        dot = self.dot
        return dot(vector, vector), dot(vector, first), dot(vector, second)

    def copy_and_dots(
        self, vector: Vector, first: Vector, second: Vector
    ) -> tuple[Vector, float, float, float]:
        return self.copy(vector), *self.dots(vector, first, second)

    def add(self, target: Vector, scale: float, vector: Vector) -> None:
        """target += scale·vector."""
        self._axpy(vector, target, len(vector), scale)

    def moved(self, start: Vector, scale: float, vector: Vector) -> Vector:
        """start + scale·vector."""
        return self._axpy(vector, start.copy(), len(vector), scale)

    def largest(self, vector: Vector) -> float:
        """‖vector‖∞. It may overlook NaN."""
        return abs(float(vector.item(self._argmax(vector))))

    def highest(self, vector: Vector) -> float:
        """The highest entry that is not NaN, or 0 if that is higher."""
        return float(np.fmax.reduce(vector, initial=0))

    def descending(self, vector: Vector) -> Vector:
        return np.sort(vector)[::-1]

    def sums_by_label(self, vector: Vector, labels: Array, count: int) -> Vector:
        """For each label from 0 to count − 1, the sum of the entries that carry it."""
        return np.bincount(labels, vector, count).astype(self.dtype, copy=False)

    def conjugate_step(
        self, *arguments: Any
    ) -> tuple[Vector, Vector, Vector, Vector, Vector, float, float]:
        """The results of `conjugate_step`, a copy of the last, and g·g and g·d.

        It may overwrite x, the gradient and the direction.
        """
        x, grad, direction, ahead = conjugate_step(*arguments)
        squared, slope = self.dot(grad, grad), self.dot(grad, direction)
        return x, grad, direction, ahead, self.copy(ahead), squared, slope


def _in_blocks(dot: Any, axpy: Any, length: int) -> tuple[Any, Any]:
    blocks = [slice(start, start + BLAS_BLOCK) for start in range(0, length, BLAS_BLOCK)]

    def blocked_dot(first: Vector, second: Vector) -> float:
        return float(sum(dot(first[block], second[block]) for block in blocks))

    def blocked_axpy(vector: Vector, target: Vector, _: int, scale: float) -> Vector:
        for block in blocks:
            axpy(vector[block], target[block], a=scale)
        return target

    return blocked_dot, blocked_axpy
