"""Runs the stages around `whole`, for a few parameters at a time.

One sweep writes a batch of parameters' values end to end in scratch memory, a torch function maps
each run of equal shapes as a stack, and the next sweep reads the results from the same place.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from inertial.engine.backends import Job, Sweep, refuse_capture
from inertial.engine.params import Grads, States, Task
from inertial.engine.step.dealing import Dealer, dealer_for
from inertial.engine.step.schedule import Schedule, WorkspaceOf
from inertial.engine.tracing import FINAL, Cut, stack_name

SCRATCH_SHARE = 0.1  # of the weights, for the stacks and the function's temporaries together
TEMPORARIES = 3  # times its stack, which a function may use
# Elements. A smaller batch would save too little to matter, and a larger leaves a CPU's cache.
SMALLEST_BATCH, LARGEST_CPU_BATCH = 2**18, 2**20

Member = tuple[type[Sweep], Task]


class Stacks:
    """The tasks whose rule calls `whole`, and their batches."""

    def __init__(self, workspace_of: WorkspaceOf, replicas: Any, weight_count: int) -> None:
        """`replicas` is the process group, if any, whose ranks all have these same tasks."""
        self._workspace_of, self._replicas = workspace_of, replicas
        self._weight_count = weight_count
        self._members: dict[int, Member] = {}
        self._batches: list[_Batch] = []
        self._batched: list[int] = []  # the slots that are in them
        self._rooms: dict[Hashable, Tensor] = {}  # scratch memory, which all batches share

    def add(self, kind: type[Sweep], task: Task) -> None:
        self._members[task.slot] = kind, task

    def arrange(self, grads: Grads) -> None:
        """Make batches of the parameters that have a gradient. Every rank makes the same."""
        slots = [slot for slot in sorted(self._members) if grads[slot] is not None]
        if slots == self._batched:
            return
        refuse_capture()
        alike: dict[tuple[Dealer, Hashable], list[Member]] = defaultdict(list)
        for kind, task in map(self._members.__getitem__, slots):
            functions = tuple((x.turn, x.functions) for x in task.program.stages if x.functions)
            dealer = dealer_for(task.geometry.param, self._replicas)
            alike[dealer, (functions, _rooms_for(task))].append((kind, task))
        portions = [
            (portion, dealer)
            for (dealer, _), members in alike.items()
            for portion in self._portions(members, dealer)
        ]
        self._batches, self._batched = [], slots
        for members, _ in portions:
            size = sum(task.geometry.local.numel() for _, task in members)
            for key in _rooms_for(members[0][1]):
                if key not in self._rooms or len(self._rooms[key]) < size:
                    with torch.inference_mode(False):
                        self._rooms[key] = torch.empty(size, dtype=key[1], device=key[2])
        for members, dealer in portions:
            rooms = [self._rooms[key] for key in _rooms_for(members[0][1])]
            self._batches.append(_Batch(members, dealer, rooms, self._workspace_of))

    def run(self, grads: Grads, states: States) -> None:
        for batch in self._batches:
            batch.run(grads, states)

    def _portions(self, members: list[Member], dealer: Dealer) -> Iterator[list[Member]]:
        """Split them into batches that fit the scratch memory, with equal shapes side by side."""
        most = self._weight_count * SCRATCH_SHARE / dealer.memory_factor(TEMPORARIES)
        if members[0][1].geometry.local.is_cpu:
            most = min(most, LARGEST_CPU_BATCH * dealer.ranks)
        runs = defaultdict(list)
        for member in members:
            runs[_stack_key(member[1])].append(member)
        portion: list[Member] = []
        size = 0
        for member in (member for run in runs.values() for member in run):
            size += member[1].geometry.param.numel()
            if len(portion) >= dealer.fewest and size > max(most, SMALLEST_BATCH):
                yield portion
                portion, size = [], member[1].geometry.param.numel()
            portion.append(member)
        yield portion


def _rooms_for(task: Task) -> tuple[tuple[int, torch.dtype, torch.device], ...]:
    """The key of the scratch memory for each of its rule's calls of `whole`."""
    geometry, count = task.geometry, task.program.cells_for(Cut.WHOLE)
    return tuple((slot, geometry.compute_dtype, geometry.local.device) for slot in range(count))


def _stack_key(task: Task) -> Hashable:
    return task.options, task.geometry.param.shape, task.geometry.order


class _Batch:
    """Parameters that fill the scratch memory together, and the sweeps around `whole`."""

    def __init__(
        self,
        members: list[Member],
        dealer: Dealer,
        room: list[Tensor],
        workspace_of: WorkspaceOf,
    ) -> None:
        self._tasks, self._dealer = [task for _, task in members], dealer
        bounds = [0, *accumulate(task.geometry.local.numel() for task in self._tasks)]
        self._room = [x[: bounds[-1]] for x in room]
        workspace_of(self._tasks[0].geometry.local).keeper.add(*self._room)
        self._stages = {x.turn: x for x in self._tasks[0].program.stages if x.functions}
        jobs = []
        for (kind, task), start, stop in zip(members, bounds, bounds[1:], strict=False):
            scratch = {
                stack_name(at): task.geometry.within(x[start:stop]) for at, x in enumerate(room)
            }
            stages = (x for x in task.program.stages if x.turn.round == FINAL.round)
            jobs += [(kind, Job(task, stage, scratch)) for stage in stages]
        self._schedule = Schedule(workspace_of)
        self._schedule.add(jobs)

    def run(self, grads: Grads, states: States) -> None:
        for turn, sweeps in self._schedule.turns.items():
            sweeps.run(grads, states)
            if stage := self._stages.get(turn):
                for slot, function in zip(stage.slots, stage.functions, strict=True):
                    with (
                        torch.no_grad(),
                        self._dealer.dealt(self._tasks, self._room[slot]) as (tasks, values),
                        torch.autocast(values.device.type, enabled=False),
                    ):
                        _apply(function, tasks, values)


def _apply(function: Any, tasks: list[Task], values: Tensor) -> None:
    """Map, in place, these tasks' whole tensors, which lie end to end in `values`."""
    start = 0
    for _, run in groupby(tasks, _stack_key):
        first, *others = run
        shape, order = first.geometry.param.shape, first.geometry.order
        size = (1 + len(others)) * math.prod(shape)
        if size:
            stack = values[start : start + size].view(-1, *(shape[dim] for dim in order))
            stack = stack.permute(0, *(1 + order.index(dim) for dim in range(len(order))))
            if (result := function(stack, first.options.by_name())) is not stack:
                if result.shape != stack.shape:
                    raise ValueError(
                        f"the function given to `whole` returned shape {tuple(result.shape)} "
                        f"for a stack of shape {tuple(stack.shape)}"
                    )
                stack.copy_(result.clone() if _overlap(result, stack) else result)
        start += size


def _overlap(result: Tensor, stack: Tensor) -> bool:
    """Whether the result is a rearranged view of the stack, which could not be copied onto it."""
    same_storage = result.untyped_storage().data_ptr() == stack.untyped_storage().data_ptr()
    return same_storage and result.stride() != stack.stride()
