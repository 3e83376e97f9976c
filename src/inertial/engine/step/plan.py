"""Everything about a step that can be worked out once, and trusted while nothing changes."""

import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain, repeat
from operator import call
from typing import Any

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
from inertial.engine.params import DTensor, Grads, States, local
from inertial.engine.programs import Program, build
from inertial.engine.step.guard import ARRIVED, CHANGED, MOVED, Guard, sharers
from inertial.engine.step.schedule import Schedule
from inertial.engine.step.stacks import Stacks
from inertial.engine.step.tasks import Proposal, Proposer, is_averaged, naming
from inertial.engine.tracing import FINAL, Algorithm, Cut, Group, GroupOptions, Turn


class Workspaces(dict[torch.device, Workspace]):
    """A workspace for each device. Calling it with a weight gives the one on that device."""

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
        outlines: Each group's program for plain float32. Any other format has the same cuts.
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
        self._propose, self._sizes = propose, list(map(len, members))
        self._options_at = list(chain.from_iterable(map(repeat, self.options, self._sizes)))
        self._repeated = _repeated_slots(self.params)
        self._guard = Guard(self.params, self._repeated)
        self.workspaces = Workspaces(self.options, self._guard.addresses, self.outlines)
        self.schedule = Schedule(self.workspaces, self.global_slots)
        self.stacks = None
        if any(outline.uses_stacks for outline in self.outlines):
            count = sum(x.numel() for x in self.params if not torch.nn.parameter.is_lazy(x))
            self.stacks = Stacks(self.workspaces, replicas, count)
        self._kinds: dict[int, type[Sweep]] = {}
        self.updated: list[Tensor] = []
        self._pending: list[Proposal] = []
        self._has_overlaps = False

    def check(
        self,
        groups: list[Group],
        members: list[list[Tensor]],
        params: list[Tensor],
        grads: Grads,
        states: States,
        pins: list[Any],
    ) -> int:
        """What has changed since the last step, as the guard's bits. 0 if nothing has."""
        if len(groups) != len(self.options):
            return CHANGED
        for options, group, listed, size in zip(
            self.options, groups, members, self._sizes, strict=False
        ):
            if options.group is not group or len(listed) != size or not options.refresh():
                return CHANGED
        return self._guard.check(params, grads, states, pins)

    def start(self, grads: Grads, states: States) -> None:
        """Take on the parameters that a first step touches."""
        slots = {slot for slot, grad in enumerate(grads) if grad is not None}
        if any(outline.idle for outline in self.outlines):
            listed = enumerate(zip(self.params, self._options_at, strict=True))
            slots.update(slot for slot, (x, options) in listed if is_averaged(x, options.group))
        proposals = self._proposals(sorted(slots.difference(self._repeated)), grads, states)
        self._has_overlaps = self._guard.enrol([task for task, _, _ in proposals])
        self._add_jobs(keep_sharers_in_order(proposals) if self._has_overlaps else proposals)

    def adapt(self, findings: int, grads: Grads, states: States) -> bool:
        """Follow moved weights and take on parameters that have arrived. False if it cannot."""
        if findings & CHANGED or (self._has_overlaps and findings & (MOVED | ARRIVED)):
            return False
        if findings & MOVED and not self._guard.follow_weights():
            return False
        if findings & ARRIVED:
            proposals = self._proposals(self._guard.arrivals(), grads, states)
            # One that has an average has a job already, which only its own sweep can replace.
            if any(
                self._kinds.get(x.slot, choice.sweep) is not choice.sweep
                for x, choice, _ in proposals
            ):
                return False
            if self._guard.enrol([task for task, _, _ in proposals]):
                return False
            self._add_jobs(proposals)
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

    def settle(self, grads: Grads, states: States, pins: list[Any]) -> None:
        """Note how everything is now, once the new state is installed."""
        self._guard.settle(grads, states, pins)
        self.updated = [self.params[slot] for slot in self.present()]
        self.updated += [local(x) for x in self.updated if isinstance(x, DTensor)]
        if self.stacks:
            self.stacks.arrange(grads)
            self.workspaces.start_step()  # for any sweeps that this has made

    def present(self) -> list[int]:
        """The slots that have a gradient in this step."""
        return self._guard.present()

    def _proposals(self, slots: list[int], grads: Grads, states: States) -> list[Proposal]:
        return [
            self._propose(
                slot, x := self.params[slot], grads[slot], self._options_at[slot], states.get(x, {})
            )
            for slot in slots
        ]

    def _add_jobs(self, proposals: list[Proposal]) -> None:
        jobs = []
        for task, choice, _ in proposals:
            self._kinds[task.slot] = choice.sweep
            stages = task.stages
            if self.stacks and task.trains and task.program.uses_stacks:
                self.stacks.add(choice.sweep, task)
                stages = tuple(x for x in stages if x.idle or x.turn.round != FINAL.round)
            jobs += [(choice.sweep, Job(task, stage)) for stage in stages]
        self.schedule.add(jobs)
        self._pending = proposals


def keep_sharers_in_order(proposals: list[Proposal]) -> list[Proposal]:
    """Give the tasks whose tensors overlap to a backend that takes them one by one."""
    shared = sharers([task for task, _, _ in proposals])
    proposals, reason = list(proposals), "it shares memory with another tensor of the step"
    for at, (task, choice, state) in enumerate(proposals):
        task.shares_memory = task in shared
        if task.shares_memory and choice.sweep is not TwinSweep:
            with naming(task.options.group, task.geometry.param):
                refuse_if_asked(task.options.group, reason)
            proposals[at] = Proposal(task, Choice("torch", reason), state)
    return proposals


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
