"""Deals whole tensors out to the ranks, so that the work on each is done by one rank."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from inertial.engine.params import DTensor, Task, on_shard, sharding_of, share_like

Dealt = Iterator[tuple[list[Task], Tensor]]


@dataclass(frozen=True)
class Dealer:
    """For tensors that no other rank has a part in."""

    group: Any = None

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    @property
    def fewest(self) -> int:
        """The fewest tensors that a batch should have."""
        return 1

    def memory_factor(self, temporaries: int) -> float:
        """The memory for a batch, as a multiple of this rank's part of it."""
        return 1 + temporaries / self.ranks

    @contextmanager
    def dealt(self, tasks: list[Task], values: Tensor) -> Dealt:
        """Gives the tasks that are ours, and their whole tensors end to end, to change in place.

        Args:
            values: This rank's part of each task's tensor, end to end. It gets the results.
        """
        yield tasks, values

    def hands(self, tasks: list[Task]) -> list[list[Task]]:
        """A stretch of the tasks for each rank, of about equal cost in matrix products."""
        shapes = [task.geometry.param.shape or (1,) for task in tasks]
        costs = [1 + math.prod(x) * min(x[0], math.prod(x[1:])) for x in shapes]
        hands: list[list[Task]] = [[] for _ in range(self.ranks)]
        for task, cost, end in zip(tasks, costs, accumulate(costs), strict=True):
            hands[(2 * end - cost) * self.ranks // (2 * sum(costs))].append(task)
        return hands


class _Replicated(Dealer):
    """Every rank has every tensor, as under DDP. One all-reduce spreads the results."""

    @contextmanager
    def dealt(self, tasks: list[Task], values: Tensor) -> Dealt:
        hands, rank = self.hands(tasks), dist.get_rank(self.group)
        parts = values.split([_size(hand) for hand in hands])
        yield hands[rank], parts[rank]
        for part in parts[:rank] + parts[rank + 1 :]:
            part.zero_()
        dist.all_reduce(values, group=self.group)


class _ByRows(Dealer):
    """Each rank has some rows, as under FSDP2. One exchange gathers them; one sends them back."""

    @property
    def fewest(self) -> int:
        return self.ranks

    def memory_factor(self, temporaries: int) -> float:
        return 3 + temporaries

    @contextmanager
    def dealt(self, tasks: list[Task], values: Tensor) -> Dealt:
        hands, ranks = self.hands(tasks), range(self.ranks)
        ours = hands[dist.get_rank(self.group)]
        sent = [_size(hand) for hand in hands]
        sizes = [[self._shard_size(task, rank) for task in ours] for rank in ranks]
        received = [sum(from_rank) for from_rank in sizes]
        mesh_device = tasks[0].geometry.param.device_mesh.device_type  # type: ignore[attr-defined]
        outgoing = values.to(mesh_device)  # the weights may be offloaded to the CPU
        incoming = outgoing.new_empty(sum(received))
        dist.all_to_all_single(incoming, outgoing, received, sent, self.group)

        # They arrive rank by rank, and are needed tensor by tensor.
        by_rank = [part.split(x) for part, x in zip(incoming.split(received), sizes, strict=True)]
        shards = [shard for shards in zip(*by_rank, strict=True) for shard in shards]
        whole = torch.cat(shards) if shards else incoming
        yield ours, whole
        for shard, result in zip(shards, whole.split([*map(len, shards)]), strict=True):
            shard.copy_(result)
        dist.all_to_all_single(outgoing, incoming, sent, received, self.group)
        values.copy_(outgoing)

    def _shard_size(self, task: Task, rank: int) -> int:
        """As `torch.chunk` cuts it."""
        rows, *rest = task.geometry.param.shape
        most = -(-rows // self.ranks)
        return max(0, min(most, rows - rank * most)) * math.prod(rest)


class _Gathered(Dealer):
    """Any other sharding, as with tensor parallelism. Every rank gathers and maps every tensor."""

    @contextmanager
    def dealt(self, tasks: list[Task], values: Tensor) -> Dealt:
        parts = values.split([task.geometry.local.numel() for task in tasks])
        params = [task.geometry.param for task in tasks]
        shards = [task.geometry.within(part) for task, part in zip(tasks, parts, strict=True)]
        whole = torch.cat([*map(_gathered, params, shards)])
        yield tasks, whole
        for param, shard, result in zip(
            params, shards, whole.split([x.numel() for x in params]), strict=True
        ):
            shard.copy_(share_like(param, result.view(param.shape)))


def _gathered(param: Tensor, shard: Tensor) -> Tensor:
    spread: Any = on_shard(param, param.shape, lambda _: shard)
    whole: Tensor = spread.full_tensor()
    return whole.reshape(-1)


def _size(tasks: list[Task]) -> int:
    return sum(task.geometry.local.numel() for task in tasks)


def dealer_for(param: Tensor, replicas: Any) -> Dealer:
    """`replicas` is the process group, if any, on whose ranks plain tensors are the same."""
    if not (isinstance(param, DTensor) and (sharding := sharding_of(param))):
        return Dealer() if replicas is None else _Replicated(replicas)
    cuts = [x for x in param.placements if not x.is_replicate()]
    if not sharding.groups:
        return Dealer()
    by_rows = len(cuts) == 1 and type(cuts[0]).__name__ == "Shard" and cuts[0].is_shard(0)
    return _ByRows(sharding.groups[0]) if by_rows else _Gathered()
