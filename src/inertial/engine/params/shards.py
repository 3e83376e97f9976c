"""Tensors that are spread over ranks, and this rank's part of them."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import compress
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from inertial.engine import private

if TYPE_CHECKING or dist.is_available():
    from torch.distributed.tensor import DTensor as DTensor
    from torch.distributed.tensor import distribute_tensor

    is_distributed = dist.is_initialized
else:
    is_distributed = bool

    class DTensor(Tensor):
        """This build of torch has no torch.distributed, so no tensor is one."""


_FEATURE = "optimizing DTensors"
_placements_of = attrgetter("placements")


class Sharding(NamedTuple):
    """How a DTensor is spread. For a plain tensor, None stands in its place."""

    mesh: Any
    sharded: tuple[bool, ...]  # along each dimension of the mesh; replicated otherwise

    @property
    def shards(self) -> int:
        return math.prod(compress(self.mesh.shape, self.sharded))

    @property
    def groups(self) -> list[Any]:
        """The process groups that hold the other shards. A rank outside the mesh has none."""
        if self.mesh.get_coordinate() is None:
            return []
        return list(compress(self.mesh.get_all_groups(), self.sharded))


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def sharding_of(param: Tensor) -> Sharding | None:
    if not isinstance(param, DTensor):
        return None
    return Sharding(param.device_mesh, tuple(not p.is_replicate() for p in param.placements))


@cache
def shard_getter() -> Callable[[Tensor], Tensor]:
    """Gives a DTensor's shard itself, where `to_local` gives a new view of it."""
    getter: Callable[[Tensor], Tensor] = private.need("shard", _FEATURE).__get__
    return getter


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return shard_getter()(tensor) if isinstance(tensor, DTensor) else tensor


def local_grad(param: Tensor, grad: Tensor | None) -> Tensor | None:
    """This rank's part of the gradient, once any pending reduction is done."""
    if not (isinstance(grad, DTensor) and isinstance(param, DTensor)):
        return grad
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return local(grad)


def local_grads(params: list[Tensor], grads: list[Any]) -> list[Tensor | None]:
    """`local_grad` of each, with no Python loop in the usual case: all are sharded alike."""
    spec_of = private.need("shard_spec", _FEATURE).__get__
    with suppress(TypeError):  # something is not a DTensor
        ours, theirs = (list(map(_placements_of, map(spec_of, x))) for x in (params, grads))
        if ours == theirs:
            return list(map(shard_getter(), grads))
    return list(map(local_grad, params, grads))


def first_element(param: DTensor) -> int:
    """The place of this rank's first element in the whole tensor."""
    locate = private.need("shard_offsets", _FEATURE)
    _, offsets = locate(param.shape, param.device_mesh, param.placements)
    return int(sum(at * math.prod(param.shape[dim + 1 :]) for dim, at in enumerate(offsets)))


def on_shard(tensor: Tensor, shape: Sequence[int], change: Callable[[Tensor], Tensor]) -> Tensor:
    """`change` of this rank's part, as part of a tensor of `shape` that is sharded alike."""
    shard = change(local(tensor))
    if not isinstance(tensor, DTensor):
        return shard
    whole = torch.empty(shape, device="meta")
    meta = private.need("ShardMeta", _FEATURE)(whole.shape, whole.stride(), shard.dtype)
    # `from_local` would move it to the mesh's device, away from weights offloaded to the CPU.
    spec = private.need("ShardSpec", _FEATURE)(tensor.device_mesh, tensor.placements, meta)
    return DTensor(shard, spec, requires_grad=False)


def share_like(param: Tensor, tensor: Tensor) -> Tensor:
    """The part of `tensor` that matches this rank's part of `param`, however it is sharded now."""
    if not isinstance(param, DTensor):
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    mesh, placements = param.device_mesh, param.placements
    if not isinstance(tensor, DTensor):
        tensor = distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    elif tensor.placements != placements:
        tensor = tensor.redistribute(mesh, placements)
    return local(tensor)
