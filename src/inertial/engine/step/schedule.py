"""Puts the tasks' stages in order, with the sums between them."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from inertial.engine.backends import Job, Share, Sweep, Workspace
from inertial.engine.params import Grads, Sharding, States, sharding_of
from inertial.engine.tracing import Cut, Turn

WorkspaceOf = Callable[[Tensor], Workspace]  # given a weight


class Sweeps:
    """All that runs in one turn: a sweep for each backend, device and sharding."""

    def __init__(self, turn: Turn, workspace_of: WorkspaceOf) -> None:
        self._turn, self._workspace_of = turn, workspace_of
        self._by_kind: dict[tuple[type[Sweep], Workspace, Sharding | None], Sweep] = {}
        self.members: list[tuple[Sharding | None, Sweep]] = []
        self._sharded: dict[int, Job] = {}  # whose tensor sums other ranks have a share in

    def add(self, jobs: Iterable[tuple[type[Sweep], Job]]) -> None:
        new = defaultdict(list)
        for kind, job in jobs:
            geometry = job.task.geometry
            sharding = sharding_of(geometry.param) if job.stage.sum_count else None
            new[kind, self._workspace_of(geometry.local), sharding].append(job)
            if sharding and self._turn.cut is Cut.TENSOR_SUM:
                self._sharded[job.task.slot] = job
        for key, alike in new.items():
            if key not in self._by_kind:
                self._by_kind[key] = key[0](key[1])
                # The order in which parameters got their first gradients must not show in a sum.
                kinds = sorted(self._by_kind, key=lambda x: (x[0].__name__, repr(x[2])))
                self.members = [(kind[2], self._by_kind[kind]) for kind in kinds]
            self._by_kind[key].add(alike)

    def run(self, grads: Grads, states: States) -> None:
        """Run them all, and complete any tensor sums."""
        for _, sweep in self.members:
            sweep.run(grads, states)
        if self._sharded:
            self._add_up_shards(grads)

    def shares(self, grads: Grads, states: States) -> list[tuple[Sharding | None, Share]]:
        """Run them all, and return each one's share of the turn's global sums."""
        return [(sharding, sweep.run(grads, states)) for sharding, sweep in self.members]

    def _add_up_shards(self, grads: Grads) -> None:
        """One all-reduce serves all the tensors that are sharded alike."""
        alike = defaultdict(list)
        for slot, (task, stage, _) in sorted(self._sharded.items()):
            if grads[slot] is not None:
                sums = self._workspace_of(task.geometry.local).sums
                alike[sharding_of(task.geometry.param)].append(
                    sums[slot, stage.slots.start : stage.slots.stop]
                )
        for sharding, cells in alike.items():
            assert sharding
            sums = torch.cat(cells).to(sharding.mesh.device_type)
            for group in sharding.groups:
                dist.all_reduce(sums, group=group)
            for cell, total in zip(
                cells, sums.to(cells[0].device).split([*map(len, cells)]), strict=True
            ):
                cell.copy_(total)


class Schedule:
    """The sweeps of each turn, in the order of the turns.

    Args:
        turns: Those that there are even with no job for them, since other ranks may have some.
    """

    def __init__(self, workspace_of: WorkspaceOf, turns: Iterable[Turn] = ()) -> None:
        self._workspace_of = workspace_of
        self.turns = {turn: Sweeps(turn, workspace_of) for turn in sorted(turns)}

    def add(self, jobs: Iterable[tuple[type[Sweep], Job]]) -> None:
        by_turn = defaultdict(list)
        for kind, job in jobs:
            by_turn[job.stage.turn].append((kind, job))
        if new := by_turn.keys() - self.turns.keys():
            added = {turn: Sweeps(turn, self._workspace_of) for turn in new}
            self.turns = dict(sorted((self.turns | added).items()))
        for turn, alike in by_turn.items():
            self.turns[turn].add(alike)
