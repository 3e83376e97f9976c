"""Adds global sums up over all backends, devices and ranks."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from inertial.engine.backends import Share, Workspace
from inertial.engine.params import Sharding, sharding_of, world_size

GRADIENTS = ("replicated", "partitioned")

Shares = list[tuple[Sharding | None, Share]]  # an empty share counts as zeros


class _Sum(NamedTuple):
    """Numbers that are added up over each of `groups` in turn."""

    groups: list[Any]
    device: torch.device
    weights: dict[Sharding | None, float]  # one over the number of ranks that hold the same shard


class Reducer:
    """Adds up each sharding's share over the ranks, counting replicas once.

    Every replica adds its fraction, so all ranks get the same bits, and a NaN on any reaches them
    all. Making one involves no other rank, so each may plan again whenever it needs to.

    Args:
        peers: The ranks among which "partitioned" gradients are split, if not all of them.
    """

    def __init__(self, params: list[Tensor], gradients: str | None, peers: Any = None) -> None:
        self._sums = _plan_sums(params, gradients, peers) if world_size() > 1 else []
        self.is_local = not self._sums
        # A total that is summed on GPUs may stay there on some ranks. Then the ranks cannot all
        # see that it overflowed, so none may start a second all-reduce because of that.
        self.all_ranks_read = all(each.device.type == "cpu" for each in self._sums)

    def remote_device(self, workspaces: Collection[Workspace]) -> torch.device | None:
        """The GPU on which the totals can stay, so that the CPU need not wait for them."""
        device = None
        for workspace in workspaces:
            if not workspace.is_remote:
                return None
            device = device or workspace.totals.device
        return device if self.is_local or not self.all_ranks_read else None

    def on_cpu(self, shares: Shares, count: int) -> list[float]:
        totals = [0.0] * count
        for part in self._over_ranks(shares, count):
            for at, value in enumerate(part.tolist() if isinstance(part, Tensor) else part):
                totals[at] += value
        return totals

    def on_device(self, shares: Shares, count: int, device: torch.device) -> Tensor:
        parts = [x.to(device) for x in self._over_ranks(shares, count) if isinstance(x, Tensor)]
        return (
            sum(parts[1:], parts[0])
            if parts
            else torch.zeros(count, dtype=torch.float64, device=device)
        )

    def _over_ranks(self, shares: Shares, count: int) -> list[Share]:
        if self.is_local:
            return [share for _, share in shares]
        own = [x for at, x in shares if not any(at in each.weights for each in self._sums)]
        return own + [_all_reduce(each, shares, count) for each in self._sums]


def _plan_sums(params: list[Tensor], gradients: str | None, peers: Any) -> list[_Sum]:
    shardings = list(dict.fromkeys(map(sharding_of, params)))
    sharded = [sharding for sharding in shardings if sharding]
    all_sharded = bool(sharded) and None not in shardings
    meshes = list(dict.fromkeys(sharding.mesh for sharding in sharded))
    spans_world = any(mesh.size() == world_size() for mesh in meshes)
    if gradients is None and not (all_sharded and spans_world):
        raise ValueError(
            "with several ranks, max_grad_norm (like any sum over all parameters) must know what "
            "this rank's gradients are. Pass "
            'gradients="replicated" if this rank, or its device mesh, has them all (DDP), or '
            'gradients="partitioned" if other ranks have other parameters '
            "(ZeroRedundancyOptimizer, pipeline stages)"
        )
    if gradients == "partitioned" and sharded and not all_sharded:
        raise ValueError(
            'with gradients="partitioned", nothing says which ranks share the plain tensors that '
            "stand beside DTensors. Make them DTensors too, with distribute_tensor"
        )

    device = torch.device(meshes[0].device_type if meshes else "cpu")
    if gradients == "partitioned":
        if not meshes and "gloo" not in dist.get_backend_config(peers):
            # The weights' card comes first: a script may leave card 0 current on every rank.
            cards = (param.device for param in params if not param.is_cpu)
            device = next(cards, None) or torch.accelerator.current_accelerator() or device
        weights = {at: at.shards / at.mesh.size() if at else 1.0 for at in shardings}
        return [_Sum([peers], device, weights)]
    if spans_world:
        weights = {at: (at.shards if at else 1) / world_size() for at in shardings}
        return [_Sum([dist.group.WORLD], device, weights)]
    # The ranks outside a mesh hold copies, and need not step when we do.
    sums = [
        _Sum(
            mesh.get_all_groups(),
            device,
            {at: at.shards / mesh.size() for at in sharded if at.mesh == mesh},
        )
        for mesh in meshes
        if mesh.get_coordinate() is not None
    ]
    if sums:  # plain tensors ride along, or one rank's NaN in them would part it from its mesh
        sums[0].weights[None] = 1 / math.prod(group.size() for group in sums[0].groups)
    return sums


def _all_reduce(plan: _Sum, shares: Shares, count: int) -> Tensor:
    total = torch.zeros(count, dtype=torch.float64, device=plan.device)
    for sharding, share in shares:
        if sharding in plan.weights and len(share):
            total += (
                torch.as_tensor(share, dtype=total.dtype, device=plan.device)
                * plan.weights[sharding]
            )
    for group in plan.groups:
        dist.all_reduce(total, group=group)
    return total
