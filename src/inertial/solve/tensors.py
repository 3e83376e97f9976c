"""Torch tensors and modules as unknowns. It is imported only when `x0` holds some."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf
from typing import Any

import numpy as np
import torch

from inertial.solve.unknowns import Unknowns
from inertial.solve.vectors import Array, Vectors

_DTYPES: dict[torch.dtype, Any] = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.complex64: np.complex64,
    torch.complex128: np.complex128,
}


class TensorVectors(Vectors):
    """The vectors stay on their device. Each method that returns numbers waits for it once."""

    xp = torch
    copy: Any = staticmethod(torch.clone)

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device, self.dot = dtype, device, _dot

    def from_numpy(self, array: Array) -> Any:
        return torch.tensor(np.asarray(array, order="C"), dtype=self.dtype, device=self.device)

    def to_numpy(self, vector: Any) -> Array:
        return np.array(vector.numpy(force=True), dtype=float)

    def empty(self, *shape: int) -> Any:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def uniform(self, length: int, seed: int) -> Any:
        return self.empty(length).uniform_(generator=torch.Generator(self.device).manual_seed(seed))

    def dots(self, vector: Any, first: Any, second: Any) -> Any:
        totals = torch.stack([vector @ vector, vector @ first, vector @ second]).tolist()
        if _is_safe(totals[0], vector) and _is_safe(sum(map(abs, totals)), vector):
            return totals
        return self.dots(vector.double(), first.double(), second.double())

    def add(self, target: Any, scale: float, vector: Any) -> None:
        target += scale * vector  # `alpha=` would raise on a scale beyond the range of float32

    def moved(self, start: Any, scale: float, vector: Any) -> Any:
        return (scale * vector).add_(start)

    def largest(self, vector: Any) -> float:
        return float(vector.abs().max())

    def highest(self, vector: Any) -> float:
        return max(float(vector.nan_to_num(0, inf).max()), 0.0)

    def descending(self, vector: Any) -> Any:
        return vector.sort(descending=True).values

    def sums_by_label(self, vector: Any, labels: Any, count: int) -> Any:
        return vector.new_zeros(count).index_add_(0, labels, vector)


def _dot(first: Any, second: Any) -> float:
    total = float(first @ second)
    return total if _is_safe(total, first) else float(first.double() @ second.double())


def _is_safe(total: float, factor: torch.Tensor) -> bool:
    """In float32, products overflow or vanish long before their factors do."""
    return factor.dtype == torch.float64 or 1e-30 < abs(total) < 1e38


class TensorUnknowns(Unknowns):
    """One tensor, a list, tuple or dict of them, or a module's trainable parameters."""

    has_autograd = True

    def __init__(self, x0: Any) -> None:
        self._module = x0 if isinstance(x0, torch.nn.Module) else None
        if self._module is not None:
            x0 = {name: part for name, part in x0.named_parameters() if part.requires_grad}
            if not x0:
                raise ValueError("x0 is a module with no parameter that requires a gradient")
        self._names = list(x0) if isinstance(x0, Mapping) else None
        self._is_single, self._is_tuple = isinstance(x0, torch.Tensor), isinstance(x0, tuple)
        parts = self._parts(x0, "x0")
        self._parameters = parts if self._module is not None else []
        self._dtype, self._device = _common_kind(parts)
        self._shapes, self._sizes = [p.shape for p in parts], [p.numel() for p in parts]
        shape = tuple(x0.shape) if self._is_single else (sum(self._sizes),)
        super().__init__(shape, np.dtype(_DTYPES[self._dtype]))
        self.vectors = TensorVectors(self._dtype.to_real(), self._device)

    def shaped(self, vector: Any) -> Any:
        return self._whole(self._split(vector))

    def argument(self, vector: Any) -> Any:
        if self._module is None:
            return self.shaped(vector)
        with torch.no_grad():
            for parameter, part in zip(self._parameters, self._split(vector), strict=True):
                parameter.copy_(part)
        return self._module

    def stacked(self, vectors: Sequence[Any]) -> Any:
        series = zip(*map(self._split, vectors), strict=True)
        return self._whole([torch.stack(parts) for parts in series])

    def entries(self, vector: Any) -> Any:
        return vector.view(self._dtype)

    def flat(self, values: Any, name: str) -> Any:
        return self.borrow(values, name).clone()

    def borrow(self, values: Any, name: str) -> Any:
        if values is self._module:
            parts = self._parameters
        elif isinstance(values, torch.Tensor) and values.shape == (self.size,):
            parts = [values]
        else:
            parts = [torch.as_tensor(part) for part in self._parts(values, name)]
            if (shapes := [part.shape for part in parts]) != self._shapes:
                found, wanted = ([tuple(shape) for shape in s] for s in (shapes, self._shapes))
                raise ValueError(f"{name} has shapes {found}, but x0 has shapes {wanted}")
        whole = torch.cat([part.reshape(-1) for part in parts]).detach()
        if whole.is_complex() and not self.is_complex:
            raise TypeError(f"{name} has dtype {whole.dtype}, but x0 has dtype {self._dtype}")
        return whole.to(self._device, self._dtype).view(self.vectors.dtype)

    def spread(self, given: Any, name: str, missing: float | None = None) -> Array:
        if not isinstance(given, Mapping) or self._names is None:
            return super().spread(self.number(given), name)
        if strays := set(given) - set(self._names):
            raise ValueError(f"{name} names {sorted(strays)}, but x0 has {self._names}")
        if missing is None and (absent := set(self._names) - set(given)):
            raise ValueError(f"{name} leaves out {sorted(absent)}")
        parts = []
        for key, shape, size in zip(self._names, self._shapes, self._sizes, strict=True):
            part, value = Unknowns(tuple(shape), self.dtype), given.get(key, missing)
            parts.append(np.full(size, part.spread(self.number(value), f"{name}[{key!r}]")))
        return super().spread(np.concatenate(parts), name)

    def number(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.dtype in (torch.float16, torch.bfloat16):
            raise TypeError(f"got {value.dtype}, which is too coarse: use float32 or float64")
        return value.numpy(force=True)

    @contextmanager
    def left_as_found(self) -> Iterator[None]:
        found = None if self._module is None else self.borrow(self._module, "x0")
        try:
            yield
        finally:
            if found is not None:
                self.argument(found)

    def with_autograd(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        def value_and_grad(x: Any, *args: Any) -> tuple[Any, Any]:
            leaves = self._parameters or [part.requires_grad_() for part in self._parts(x, "x")]
            with torch.enable_grad():
                value = fun(x, *args)
            if not (isinstance(value, torch.Tensor) and value.numel() == 1 and value.requires_grad):
                raise TypeError(
                    "without jac, fun must return one number that torch computed from x, for "
                    f"autograd; got {value!r:.80}. Otherwise give jac, or jac='3-point'"
                )
            grads = torch.autograd.grad(value, leaves, materialize_grads=True)
            return value, self._whole([grad.to_dense() for grad in grads])

        return value_and_grad

    def _split(self, vector: Any) -> list[torch.Tensor]:
        if self._is_single:
            return [self.entries(vector).view(self.shape)]
        parts = self.entries(vector).split(self._sizes)
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _whole(self, parts: list[torch.Tensor]) -> Any:
        if self._names is not None:
            return dict(zip(self._names, parts, strict=True))
        return parts[0] if self._is_single else tuple(parts) if self._is_tuple else parts

    def _parts(self, whole: Any, name: str) -> list[Any]:
        if not isinstance(whole, Mapping):
            return [whole] if self._is_single else list(whole)
        if self._names is None or set(whole) != set(self._names):
            raise ValueError(f"{name} has the keys {list(whole)}, but x0 has {self._names}")
        return [whole[key] for key in self._names]


def _common_kind(parts: list[Any]) -> tuple[torch.dtype, torch.device]:
    """The dtype and device that the parts share. Integers become float64."""
    if strays := [part for part in parts if not isinstance(part, torch.Tensor)]:
        raise TypeError(f"x0 mixes tensors with a {type(strays[0]).__name__}")
    if len({id(part) for part in parts}) < len(parts):
        raise ValueError("x0 holds the same tensor twice")
    kinds = {(part.dtype, part.device) for part in parts}
    if len(kinds) > 1:
        found = sorted(f"{dtype} on {device}" for dtype, device in kinds)
        raise TypeError(f"the tensors of x0 must share a dtype and a device, got {found}")
    dtype, device = kinds.pop()
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.float64
    if dtype not in _DTYPES:
        raise TypeError(f"x0 must hold float32, float64, complex64 or complex128, got {dtype}")
    return dtype, device
