"""Between the user's arrays, of any shape and dtype, and the solver's flat real vectors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from inertial.solve.vectors import Array, Vector, Vectors

#: From this length on, a run lasts long enough to repay loading Numba.
COMPILED_FROM = 50_000


def as_inexact(values: ArrayLike, name: str) -> Array:
    """`values` in single or double precision, real or complex. Integers become float64."""
    array = np.asarray(values)
    if array.dtype.kind in "biu":
        return array.astype(float)
    if array.dtype.char not in "fdFD":
        raise TypeError(
            f"{name} must hold integers, float32, float64, complex64 or complex128, "
            f"got {array.dtype}"
        )
    return array.astype(array.dtype.char, copy=False)  # the machine's byte order


class Unknowns:
    """The shape and dtype of `x0`. In a vector, a complex number is two real unknowns."""

    #: Whether `with_autograd` can supply a gradient.
    has_autograd = False

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype, self.size = shape, dtype, prod(shape)
        self.is_complex = dtype.kind == "c"
        self.real_dtype = np.finfo(dtype).dtype
        self.eps = float(np.finfo(dtype).eps)
        #: The length of a vector.
        self.length = self.size * (2 if self.is_complex else 1)
        self._is_flat = len(shape) == 1 and not self.is_complex

    @cached_property
    def vectors(self) -> Vectors:
        if self.length < COMPILED_FROM:
            return Vectors(self.real_dtype, self.length)
        from inertial.solve.compiled import CompiledVectors

        return CompiledVectors(self.real_dtype)

    def shaped(self, vector: Vector) -> Any:
        """A view of `vector` in the form of x0."""
        return vector if self._is_flat else vector.view(self.dtype).reshape(self.shape)

    def argument(self, vector: Vector) -> Any:
        """`vector` as `fun` takes it. That differs from `shaped` only for a torch module."""
        return vector if self._is_flat else self.shaped(vector)

    def stacked(self, vectors: Sequence[Vector]) -> Any:
        """Several vectors in the form of x0, along a new first axis."""
        return np.stack([self.shaped(vector) for vector in vectors])

    def entries(self, vector: Vector) -> Array:
        """A flat view of `vector` in the dtype of x0."""
        return vector.view(self.dtype)

    def flat(self, values: Any, name: str) -> Vector:
        """A copy of `values` that the solver owns."""
        return self.borrow(values, name).copy()

    def borrow(self, values: Any, name: str) -> Vector:
        """`values` as a vector, which may share their memory."""
        array = np.asarray(values, order="C")
        if self._is_flat and array.dtype is self.dtype and array.shape == self.shape:
            return array
        is_flattened = array.size == self.size and array.squeeze().ndim <= 1
        if array.shape != self.shape and not is_flattened:
            raise ValueError(f"{name} has shape {array.shape}, but x0 has shape {self.shape}")
        if not np.can_cast(array.dtype, self.dtype, "same_kind"):
            raise TypeError(f"{name} has dtype {array.dtype}, but x0 has dtype {self.dtype}")
        vector = array.astype(self.dtype, copy=False).ravel()
        return vector.view(self.real_dtype) if self.is_complex else vector

    def spread(self, given: Any, name: str, missing: float | None = None) -> Array:
        """A setting as one number for each entry of x0, flat, or as one number if all are equal.

        Where x0 has named parts, `given` may be keyed by them, and those left out get `missing`.
        """
        if isinstance(given, Mapping):
            raise TypeError(f"{name} can be given by name only if x0 is a dict or a torch module")
        array = np.asarray(given, dtype=float)
        if array.size != 1 and array.shape != (self.size,):
            try:
                array = np.broadcast_to(array, self.shape)
            except ValueError:
                raise ValueError(
                    f"the shape of {name}, {array.shape}, does not fit that of x0, {self.shape}"
                ) from None
        array = array.ravel()
        return array[:1].reshape(()) if array.size and (array == array[0]).all() else array

    def number(self, value: Any) -> Any:
        """What `fun` returned, in a form that NumPy can read."""
        return value

    def left_as_found(self) -> AbstractContextManager[None]:
        """A context that undoes what `argument` does to a torch module."""
        return nullcontext()

    def with_autograd(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        """`fun`, returning its gradient too."""
        raise NotImplementedError
