"""One optimizer step: check that the plan still holds, clip, and run the stages in turn."""

import math
from collections.abc import Callable
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version

from inertial.engine.backends import Share, clip_factor, is_capturing, refuse_capture
from inertial.engine.formats import FLOAT32
from inertial.engine.params import (
    DTensor,
    Grads,
    States,
    is_distributed,
    local_grads,
    sharding_of,
    world_size,
)
from inertial.engine.programs import advance_group, build
from inertial.engine.step.guard import ARRIVED, CHANGED
from inertial.engine.step.plan import Plan
from inertial.engine.step.ranks import Reducer, Shares
from inertial.engine.step.tasks import Proposer
from inertial.engine.tracing import CLIP_SLOT, CLIPPING, Algorithm, Group, GroupOptions

_flatten = chain.from_iterable
_params_of, _grad_of = itemgetter("params"), attrgetter("grad")
_SHRINK = 2.0**-600  # makes the square of any float64 finite


class Stepper:
    """Steps an optimizer's parameters, or `only` one of them, and keeps the plan in between.

    Attributes:
        peers: The ranks that share out the parameters, if not all of them.
        tally: Where a GPU decides whether to skip a step, its last norm and its count of skips.
    """

    def __init__(self, algorithm: Algorithm, only: Tensor | None = None) -> None:
        self._algorithm, self._only, self._propose = algorithm, only, Proposer()
        self._plan: Plan | None = None
        self._gradients: str | None = None
        self.peers: Any = None
        self.tally: Tensor | None = None

    def step(
        self,
        groups: list[Group],
        states: States,
        gradients: str | None,
        only_sets_up: Callable[[], bool] = bool,
    ) -> float | Tensor | None:
        """Returns the gradient norm, if the groups ask for clipping.

        `only_sets_up` is asked where there is no state yet. If it says so, the step only makes it.
        """
        lists = list(map(_params_of, groups)) if self._only is None else [[self._only]]
        params = lists[0] if len(lists) == 1 and type(lists[0]) is list else list(_flatten(lists))
        grads: Grads = list(map(_grad_of, params))
        if is_distributed() and DTensor in map(type, params):
            grads = local_grads(params, grads)

        pins: list[Any] = []
        plan, findings = self._plan, CHANGED
        if plan and gradients == self._gradients:
            findings = plan.check(groups, lists, params, grads, states, pins)
        if findings or not plan:
            self._plan = None  # an interrupt must not leave half a change trusted
            if findings & (CHANGED | ARRIVED):
                refuse_capture()
            if not (plan and plan.adapt(findings, grads, states)):
                plan = None  # its tables go before the next one's are made
                plan, findings = self._make_plan(groups, lists, grads, states, gradients), CHANGED
            if not states and findings & (CHANGED | ARRIVED) and only_sets_up():
                plan.install(states)
                return None

        if self._advances and is_capturing():
            raise RuntimeError(
                "this optimizer's step cannot be captured in a CUDA graph, because it updates "
                "numbers in param_groups, and a replay would not"
            )
        plan.workspaces.start_step()
        norm = self._clip(plan, grads, states) if self._clips else None
        if isinstance(norm, float) and not norm < math.inf:
            return norm
        if findings:
            plan.install(states)
            plan.settle(grads, states, pins)
            self._plan = plan

        # So that autograd notices a step before its backward. It is quickest while they are cached.
        increment_version(plan.updated)
        self._run_stages(plan, grads, states)
        return norm

    def _make_plan(
        self,
        groups: list[Group],
        members: list[list[Tensor]],
        grads: Grads,
        states: States,
        gradients: str | None,
    ) -> Plan:
        refuse_capture()
        is_plain = world_size() > 1 and DTensor not in map(type, _flatten(members))
        replicas = dist.group.WORLD if is_plain and gradients == "replicated" else None
        plan = Plan(self._algorithm, groups, members, self._propose, replicas)
        if self._only is not None and plan.global_slots:
            raise RuntimeError(
                "this optimizer sums over all the gradients before it updates any parameter. "
                "Call loss.backward() and then optimizer.step() instead"
            )
        plan.start(grads, states)
        if plan.global_slots:
            self._reducer = Reducer(plan.params, gradients, self.peers)
        self._gradients, self._clips = gradients, CLIPPING in plan.global_slots
        self._advances = self._only is None and any(x.advance for x in plan.outlines)
        return plan

    def _clip(self, plan: Plan, grads: Grads, states: States) -> float | Tensor:
        """Find the norm, and give every sweep the factor. A tensor means that the GPU decides."""
        limits = [options.group["max_grad_norm"] for options in plan.options]
        if limits.count(limit := limits[0]) < len(limits) or not limit > 0:
            raise ValueError(f"max_grad_norm must be one positive number for all groups: {limits}")
        sweeps, workspaces = plan.schedule.turns[CLIPPING], plan.workspaces.values()
        # Group values are advanced on the CPU, which must then know whether the step is taken.
        device = None if self._advances else self._reducer.remote_device(workspaces)
        if device is None:
            (total,) = self._reducer.on_cpu(sweeps.shares(grads, states), 1)
            norm = total**0.5
            if not norm < math.inf and self._reducer.all_ranks_read:  # too large to square?
                norm = self._reducer.on_cpu(_shrunk_squares(plan, grads), 1)[0] ** 0.5 / _SHRINK
            for workspace in workspaces:
                workspace.set_totals(CLIP_SLOT, [clip_factor(norm, limit)])
            return float(norm)

        if self.tally is None or self.tally.device != device:
            with torch.inference_mode(False):
                self.tally = torch.zeros(2, dtype=torch.float64, device=device)
                self._norm = self.tally[0]
        is_alone = len(sweeps.members) == len(workspaces) == 1 and self._reducer.is_local
        if is_alone and sweeps.members[0][1].clips_by_itself:
            sweeps.members[0][1].clip(self.tally)
        else:
            squares = self._reducer.on_device(sweeps.shares(grads, states), 1, device)
            factor = clip_factor(torch.sqrt(squares, out=self.tally[:1]), limit)
            self.tally[1:].add_(factor.isnan())
            for workspace in workspaces:
                workspace.set_totals(CLIP_SLOT, factor)
        return self._norm

    def _run_stages(self, plan: Plan, grads: Grads, states: States) -> None:
        totals = [math.nan]  # by slot; group values cannot read the clipping factor
        for turn, sweeps in plan.schedule.turns.items():
            if turn not in plan.global_slots:
                sweeps.run(grads, states)
            elif turn != CLIPPING:
                slots, workspaces = plan.global_slots[turn], plan.workspaces.values()
                shares = sweeps.shares(grads, states)
                if not self._advances and (device := self._reducer.remote_device(workspaces)):
                    sums: Share = self._reducer.on_device(shares, len(slots), device)
                else:
                    totals += self._reducer.on_cpu(shares, len(slots))
                    sums = totals[slots.start :]
                for workspace in workspaces:
                    workspace.set_totals(slots.start, sums)
        if plan.stacks:
            plan.stacks.run(grads, states)
        if self._advances:
            for options, outline in zip(plan.options, plan.outlines, strict=True):
                if outline.advance:
                    advance_group(outline.advance, options, totals)


def advance_groups(algorithm: Algorithm, groups: list[Group]) -> None:
    """Update the options that rules keep in their groups, which a step for `only` one does not."""
    for group in (x for x in groups if algorithm.rule_of(x).group_values):
        options = GroupOptions(group, algorithm)
        if advance := build(options.rule, options.signature, FLOAT32).advance:
            advance_group(advance, options, [])


def _shrunk_squares(plan: Plan, grads: Grads) -> Shares:
    """Each gradient's sum of squares, after scaling it by `_SHRINK`."""
    return [
        (
            sharding_of(plan.params[slot]),
            [(grad.detach().to_dense().abs().cpu().double() * _SHRINK).square().sum().item()],
        )
        for slot in plan.present()
        if (grad := grads[slot]) is not None
    ]
