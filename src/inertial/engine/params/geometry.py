"""Where this process's part of a parameter lies: in memory, and in the whole tensor."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from inertial.engine import private
from inertial.engine.formats import Part
from inertial.engine.params.shards import DTensor, first_element, local, on_shard
from inertial.engine.tracing import BLOCK, Scope

Span = tuple[int, int]


@cache
def has_float64(device: torch.device) -> bool:
    """Apple's GPUs, for one, do not."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its values are simply the numbers at its address."""
    is_zero = private.find("is_zero_tensor")  # without it, `fits_storage` refuses such a tensor
    return (
        tensor.layout == torch.strided
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (tensor.is_neg() or tensor.is_conj() or (is_zero and is_zero(tensor)))
    )


def extent(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    span = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (span + 1) * tensor.itemsize


def span_of(tensor: Tensor) -> Span | None:
    """Its first address and the one just past its end, or None if it has no plain memory."""
    start = is_ordinary(tensor) and tensor.numel() and not tensor.is_meta and tensor.data_ptr()
    return (start, start + extent(tensor)) if start else None


def fits_storage(tensor: Tensor) -> bool:
    """False once its storage has been freed or shrunk under it, as offloading code does."""
    needed = int(tensor.storage_offset()) * tensor.itemsize + extent(tensor)
    return needed <= tensor.untyped_storage().nbytes() or tensor.numel() == 0


@dataclass(eq=False, slots=True)
class Geometry:
    """Kernels see a tensor as rows, with its dimensions taken in `order`.

    Attributes:
        local: This rank's shard, or the parameter itself.
        order: The dimensions from outermost to innermost. State is laid out so.
        first: The place of the shard's first element in the whole tensor.
        whole_rows: False if it is sharded along a dimension other than the first.
    """

    param: Tensor
    local: Tensor
    order: tuple[int, ...]
    first: int = 0
    whole_rows: bool = True

    @staticmethod
    def of(param: Tensor) -> "Geometry":
        shard = local(param)
        order = tuple(range(shard.dim()))
        if not isinstance(param, DTensor):  # a shard's strides may differ from rank to rank
            if shard.layout == torch.strided and not shard.is_contiguous():
                by_stride = tuple(sorted(order, key=shard.stride().__getitem__, reverse=True))
                if shard.permute(by_stride).is_contiguous():
                    order = by_stride
            return Geometry(param, shard, order)
        if any(placement.is_partial() for placement in param.placements):
            raise ValueError("it is a Partial sum over the ranks; redistribute it first")
        whole_rows = all(getattr(placement, "dim", 0) == 0 for placement in param.placements)
        return Geometry(param, shard, order, first_element(param), whole_rows)

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.promote_types(self.param.dtype.to_real(), torch.float32)

    @property
    def is_row_major(self) -> bool:
        return self.order == tuple(range(len(self.order)))

    @property
    def row_length(self) -> int:
        shape = self.local.shape
        return math.prod([shape[dim] for dim in self.order[1:]])

    @property
    def fields(self) -> dict[str, int]:
        """The integers that seed the rounding noise, alike on any number of ranks."""
        return {"key": self.param.numel() % 2**31, "first": self.first}

    def in_order(self, tensor: Tensor) -> bool:
        """Whether a tensor of the shard's shape fills its memory in this order."""
        if self.is_row_major:
            return tensor.is_contiguous()
        return tensor.permute(self.order).is_contiguous()

    def within(self, memory: Tensor) -> Tensor:
        """Contiguous memory for as many elements as the shard has, seen in its shape and order."""
        shape, order = self.local.shape, self.order
        return memory.view([shape[dim] for dim in order]).permute(
            [*map(order.index, range(len(order)))]
        )

    def shape_of(self, part: Part, whole: bool = False) -> tuple[int, ...]:
        shape = (self.param if whole else self.local).shape
        if part.scope == Scope.BLOCK:
            return shape[0], -(-math.prod(shape[1:]) // BLOCK)
        return tuple(shape)

    def dtype_of(self, part: Part) -> torch.dtype:
        return part.dtype.to_complex() if self.param.is_complex() else part.dtype

    def empty(self, part: Part) -> Tensor:
        """Room for this rank's share of a piece of state."""
        order = (0, 1) if part.scope == Scope.BLOCK else self.order
        with torch.inference_mode(False):
            if part.scope == Scope.ELEMENT and not is_ordinary(self.local):  # a subclass stays one
                return torch.empty_like(self.local, dtype=self.dtype_of(part))
            return torch.empty_permuted(
                self.shape_of(part), order, dtype=self.dtype_of(part), device=self.local.device
            )

    def spread(self, shard: Tensor, part: Part) -> Tensor:
        """The state tensor of which this is our share. Checkpoints need to see the sharding."""
        return on_shard(self.param, self.shape_of(part, whole=True), lambda _: shard)
