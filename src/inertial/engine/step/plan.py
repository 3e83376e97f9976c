"""Everything about a step that can be worked out once, and trusted while nothing changes."""

import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain, repeat
from operator import call, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inertial.engine.backends import (
    Addresses,
    Choice,
    Job,
    Sweep,
    TwinSweep,
    Workspace,
    refuse_if_asked,
)
from inertial.engine.formats import FLOAT32
from inertial.engine.params import Grads, States, Task, fits_storage, is_ordinary, local
from inertial.engine.programs import Program, build
from inertial.engine.step.guard import ARRIVED, CHANGED, MOVED, Guard, overlapping, spans_of
from inertial.engine.step.schedule import Schedule
from inertial.engine.step.stacks import Stacks
from inertial.engine.step.tasks import Proposal, Proposer, is_averaged, naming
from inertial.engine.tracing import FINAL, Algorithm, Cut, Group, GroupOptions, Turn

params_of = itemgetter("params")


class Workspaces(dict[torch.device, Workspace]):
    """One for each device. Call it with a weight for that weight's."""

    def __init__(
        self, options: list[GroupOptions], addresses: Addresses, outlines: list[Program]
    ) -> None:
        cells = (
            max(x.cells_for(cut) for x in outlines) for cut in (Cut.GLOBAL_SUM, Cut.TENSOR_SUM)
        )
        self._arguments: Any = options, addresses, *cells

    def __call__(self, weight: Tensor) -> Workspace:
        if (device := weight.device) not in self:
            self[device] = Workspace(weight, *self._arguments)
        return self[device]

    def start_step(self) -> None:
        for workspace in self.values():
            for start in workspace.on_start.values():
                start()


class Plan:
    """A task for each parameter that has had a gradient or has an average, and the sweeps for them.

    It grows as parameters get their first gradients. Growing checks everything and changes nothing
    of the optimizer's until `install`, so a step that raises leaves no trace.

    Args:
        members: The parameters that take part, for each group.
        replicas: The process group whose ranks all have the same gradients, if there is one.

    Attributes:
        outlines: Each group's program for plain float32, which has the sums that all of its have.
        global_slots: The cells for each turn's global sums.
        updated: The tensors that have a gradient in this step.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        groups: list[Group],
        members: list[list[Tensor]],
        propose: Proposer,
        replicas: Any,
    ) -> None:
        self.params = list(chain.from_iterable(members))
        self.options = [GroupOptions(group, algorithm) for group in groups]
        self.outlines = [build(x.rule, x.signature, FLOAT32) for x in self.options]
        self.global_slots = _global_slots(self.options, self.outlines)
        self._propose, self._shape = propose, _shape_of(groups)
        self._options_at = list(chain.from_iterable(map(repeat, self.options, map(len, members))))
        self._repeated = _repeated_slots(self.params)
        self._guard = Guard(self.params, self._repeated)
        self.workspaces = Workspaces(self.options, self._guard.addresses, self.outlines)
        self.schedule = Schedule(self.workspaces, self.global_slots)
        self.stacks = None
        if any(outline.uses_stacks for outline in self.outlines):
            count = sum(x.numel() for x in self.params if not torch.nn.parameter.is_lazy(x))
            self.stacks = Stacks(self.workspaces, replicas, count)
        self.tasks: dict[int, tuple[type[Sweep], Task]] = {}
        self.updated: list[Tensor] = []
        self._pending: list[Proposal] = []
        self._weight_spans = np.zeros((2, len(self.params)), np.int64)
        self._has_overlaps = False

    def check(
        self,
        groups: list[Group],
        params: list[Tensor],
        grads: Grads,
        states: States,
        pins: list[Any],
    ) -> int:
        """What has changed since the last step, as the guard's bits. 0 if nothing has."""
        if _shape_of(groups) != self._shape:
            return CHANGED
        for options in self.options:
            if not options.refresh():
                return CHANGED
        return self._guard.check(params, grads, states, pins)

    def start(self, grads: Grads, states: States) -> None:
        """Take on the parameters that a first step touches."""
        slots = {slot for slot, grad in enumerate(grads) if grad is not None}
        if any(outline.idle for outline in self.outlines):
            listed = enumerate(zip(self.params, self._options_at, strict=True))
            slots.update(slot for slot, (x, options) in listed if is_averaged(x, options.group))
        self._grow(self._proposals(sorted(slots.difference(self._repeated)), grads, states), grads)

    def adapt(self, findings: int, grads: Grads, states: States) -> bool:
        """Follow moved weights and take on parameters that have arrived. False if it cannot."""
        if findings & CHANGED or (self._has_overlaps and findings & (MOVED | ARRIVED)):
            return False
        if findings & MOVED and not self._follow_weights():
            return False
        if findings & ARRIVED:
            proposals = self._proposals(self._guard.arrivals(), grads, states)
            known = ((x, self.tasks.get(x.task.slot)) for x in proposals)
            if any(old and old[0] is not new.choice.sweep for new, old in known):
                return False
            return self._grow(proposals, grads, states)
        return True

    def install(self, states: States) -> None:
        """Hand the optimizer its new state, inside the dicts that users may already hold."""
        changes: list[Callable[[], object]] = []
        for task, _, state in self._pending:
            live = states.get(param := task.geometry.param)
            if live is not None:
                changes += live.clear, partial(live.update, state)
            elif state:
                states[param] = state
        deque(map(call, changes), maxlen=0)  # runs no Python code, so no signal can come between
        self._pending = []

    def settle(self, findings: int, grads: Grads, states: States, pins: list[Any]) -> None:
        """Note how everything is now, once the new state is installed."""
        if findings & (CHANGED | ARRIVED):
            self._guard.settle()
            self._guard.check(self.params, grads, states, pins)
        present = np.flatnonzero(self._guard.addresses.grads).tolist()
        self.updated = [self.params[slot] for slot in present]
        self.updated += [shard for x in self.updated if (shard := local(x)) is not x]
        if self.stacks:
            self.stacks.arrange(grads, states)
            self.workspaces.start_step()  # for any sweeps that this has made
        self._guard.settle()

    def _proposals(self, slots: list[int], grads: Grads, states: States) -> list[Proposal]:
        return [
            self._propose(
                slot, x := self.params[slot], grads[slot], self._options_at[slot], states.get(x, {})
            )
            for slot in slots
        ]

    def _grow(
        self, proposals: list[Proposal], grads: Grads, old_states: States | None = None
    ) -> bool:
        """With `old_states` it is joining a plan in use, which it cannot where memory is shared."""
        tensors = [task.tensors(state) for task, _, state in proposals]
        slots = [task.slot for task, _, _ in proposals]
        weights = spans_of(x.pop("weight") for x in tensors)
        is_new = [slot not in self.tasks for slot in slots]
        for own, (task, _, _), new in zip(tensors, proposals, is_new, strict=True):
            if not new and old_states:  # the guard knows of what its average has used so far
                known = self.tasks[task.slot][1].tensors(old_states.get(task.geometry.param, {}))
                for name in [name for name, x in own.items() if known.get(name) is x]:
                    del own[name]
        written = np.concatenate(
            [weights[:, is_new], spans_of(x for own in tensors for x in own.values())], axis=1
        )
        read = spans_of(_NOTHING if (x := grads[slot]) is None else x for slot in slots)
        guard = self._guard
        guard.add_written(written)
        self._weight_spans[:, slots], guard.addresses.weights[slots] = weights, weights[0]
        for (task, _, _), span in zip(proposals, read.T.tolist(), strict=True):
            guard.enrol(task, grads[task.slot], span)
        if guard.finds_overlaps():
            if old_states is not None:
                return False
            self._has_overlaps, proposals = True, keep_sharers_in_order(proposals, grads)
        self._add_jobs(proposals)
        return True

    def _add_jobs(self, proposals: list[Proposal]) -> None:
        jobs = []
        for task, choice, _ in proposals:
            self.tasks[task.slot] = choice.sweep, task
            stages = task.stages
            if self.stacks and task.trains and task.program.uses_stacks:
                self.stacks.add(choice.sweep, task)
                stages = tuple(x for x in stages if x.idle or x.turn.round != FINAL.round)
            jobs += [(choice.sweep, Job(task, stage)) for stage in stages]
        self.schedule.add(jobs, {task.geometry.param: state for task, _, state in proposals})
        self._pending = proposals

    def _follow_weights(self) -> bool:
        """Some methods assign to `param.data` at every step, which needs no new plan."""
        guard, old = self._guard, self._weight_spans
        slots = np.flatnonzero((guard.addresses.weights != old[0]) & (old[0] != 0))
        moved = [local(self.params[slot]) for slot in slots.tolist()]
        if not all(is_ordinary(x) and fits_storage(x) for x in moved):
            return False
        new = spans_of(moved)
        guard.written.move(old[:, slots], new)
        old[:, slots] = new
        return not (guard.finds_overlaps())


def keep_sharers_in_order(proposals: list[Proposal], grads: Grads) -> list[Proposal]:
    """Give the tasks whose tensors overlap to a backend that takes them one by one."""
    tensors = [task.tensors(state).values() for task, _, state in proposals]
    owners = np.repeat(np.arange(len(proposals)), [*map(len, tensors)])
    read = spans_of(_NOTHING if (x := grads[task.slot]) is None else x for task, _, _ in proposals)
    writes, reads = overlapping(spans_of(chain.from_iterable(tensors)), read)
    proposals, reason = list(proposals), "it shares memory with another tensor of the step"
    for at in sorted({*owners[writes].tolist(), *np.flatnonzero(reads).tolist()}):
        task, choice, state = proposals[at]
        task.shares_memory = True
        if choice.sweep is not TwinSweep:
            with naming(task.options.group, task.geometry.param):
                refuse_if_asked(task.options.group, reason)
            proposals[at] = Proposal(task, Choice("torch", reason), state)
    return proposals


_NOTHING = torch.empty(0, device="cpu")


def _shape_of(groups: list[Group]) -> list[int]:
    return [*map(id, groups), *map(len, map(params_of, groups))]


def _repeated_slots(params: list[Tensor]) -> list[int]:
    if len(set(map(id, params))) == len(params):
        return []
    warnings.warn("a parameter is listed twice; it is updated once", stacklevel=2)
    firsts: dict[int, int] = {}
    return [slot for slot, x in enumerate(params) if firsts.setdefault(id(x), slot) != slot]


def _global_slots(options: list[GroupOptions], outlines: list[Program]) -> dict[Turn, range]:
    """Every group that takes global sums must take the same ones."""
    slots: dict[Turn, range] = {}
    kinds = set()
    for group, outline in zip(options, outlines, strict=True):
        own = {x.turn: x.slots for x in outline.stages if x.turn.cut is Cut.GLOBAL_SUM}
        slots |= own
        if rules_own := tuple(own.items())[outline.clips :]:
            kinds.add((group.rule, rules_own))
    if len(kinds) > 1:
        raise ValueError("the groups' rules must all make the same calls of global_sum")
    return slots
