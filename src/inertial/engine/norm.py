"""The gradient norm over all backends, devices and ranks, and the clipping factor."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from inertial.engine.site import Layout
from inertial.engine.task import Clip

is_distributed = dist.is_initialized if dist.is_available() else lambda: False
GRADIENTS = ("replicated", "partitioned")

Shares = list[tuple[Layout, float | Tensor]]


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


class _Sum(NamedTuple):
    """One number that is added up over each of `groups` in turn."""

    groups: list[Any]
    device: torch.device
    weights: dict[Layout, float]  # one over the number of ranks that hold the same shard


class Reducer:
    """Adds up each layout's share over the ranks, counting replicas once.

    Every replica adds its fraction, so all ranks get the same bits, and a NaN on any reaches them
    all. Making one involves no other rank, so each may plan again whenever it needs to.

    Args:
        peers: The ranks among which "partitioned" gradients are split, if not all of them.
    """

    def __init__(self, layouts: Iterable[Layout], gradients: str | None, peers: Any = None) -> None:
        self._sums = _plan_sums(list(layouts), gradients, peers) if world_size() > 1 else []
        # Otherwise only some ranks may look at the total, and none may ask for a second one.
        self.all_ranks_read = all(each.device.type == "cpu" for each in self._sums)

    def total(self, shares: Shares) -> float | Tensor:
        """A tensor only where reading it would make the host wait for a GPU."""
        parts = [share for _, share in shares]
        on_gpu = all(isinstance(x, Tensor) and x.is_cuda for x in parts)  # not if offloaded
        if self._sums:
            parts = [x for at, x in shares if not any(at in each.weights for each in self._sums)]
            parts += [_all_reduce(each, shares) for each in self._sums]
        tensors = [x for x in parts if isinstance(x, Tensor) and x.is_cuda]
        if on_gpu and parts and len(tensors) == len(parts):
            return sum(x.to(tensors[0].device) for x in tensors)
        return sum(map(float, parts), 0.0)


def _plan_sums(layouts: list[Layout], gradients: str | None, peers: Any) -> list[_Sum]:
    shardings = [layout for layout in layouts if layout]
    all_sharded = bool(shardings) and None not in layouts
    meshes = list(dict.fromkeys(layout.mesh for layout in shardings))
    spans_world = any(mesh.size() == world_size() for mesh in meshes)
    if gradients is None and not (all_sharded and spans_world):
        raise ValueError(
            "with several ranks, max_grad_norm must know what this rank's gradients are. Pass "
            'gradients="replicated" if this rank, or its device mesh, has them all (DDP), or '
            'gradients="partitioned" if other ranks have other parameters '
            "(ZeroRedundancyOptimizer, pipeline stages)"
        )
    if gradients == "partitioned" and shardings and not all_sharded:
        raise ValueError(
            'with gradients="partitioned", nothing says which ranks share the plain tensors that '
            "stand beside DTensors. Make them DTensors too, with distribute_tensor"
        )

    device = torch.device(meshes[0].device_type if meshes else "cpu")
    if gradients == "partitioned":
        if not meshes and "gloo" not in dist.get_backend_config(peers):
            device = torch.accelerator.current_accelerator() or device
        weights = {at: at.shards / at.mesh.size() if at else 1.0 for at in layouts}
        return [_Sum([peers], device, weights)]
    if spans_world:
        weights = {at: (at.shards if at else 1) / world_size() for at in layouts}
        return [_Sum([dist.group.WORLD], device, weights)]
    # The ranks outside a mesh hold copies, and need not step when we do.
    sums = [
        _Sum(
            mesh.get_all_groups(),
            device,
            {at: at.shards / mesh.size() for at in shardings if at.mesh == mesh},
        )
        for mesh in meshes
        if mesh.get_coordinate() is not None
    ]
    if sums:  # plain tensors ride along, or one rank's NaN in them would part it from its mesh
        sums[0].weights[None] = 1 / math.prod(group.size() for group in sums[0].groups)
    return sums


def _all_reduce(plan: _Sum, shares: Shares) -> Tensor:
    total = torch.zeros(1, dtype=torch.float64, device=plan.device)
    for layout, share in shares:
        if layout in plan.weights:
            share = share * plan.weights[layout]
            total += share.to(plan.device) if isinstance(share, Tensor) else share
    for group in plan.groups:
        dist.all_reduce(total, group=group)
    return total[0]


def clip_factor(norm: float | Tensor, limit: float) -> Clip:
    """As `clip_grad_norm_`; NaN where the step must be skipped."""
    if isinstance(norm, float):
        return min(1.0, limit / (norm + 1e-6)) if norm < math.inf else math.nan
    return torch.where(norm < math.inf, (limit / (norm + 1e-6)).clamp(max=1.0), math.nan)
