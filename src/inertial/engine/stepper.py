"""One optimizer step: check that the plan still holds, measure the gradients, update."""

import math
from collections.abc import Callable
from itertools import chain, compress
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from inertial.engine.norm import Reducer, clip_factor, is_distributed
from inertial.engine.options import Group
from inertial.engine.plan import Plan, Precedent, States
from inertial.engine.site import Layout, local, local_grads, shard_of
from inertial.engine.survey import ALWAYS
from inertial.engine.task import Algorithm, Clip, Grads, Runner
from inertial.engine.watch import Watch

_flatten = chain.from_iterable
_params_of, _grad_of = itemgetter("params"), attrgetter("grad")
_SHRINK = 2.0**-600  # makes the square of any float64 finite


class Stepper:
    """Steps an optimizer's parameters, or `only` one of them, and keeps the plan in between."""

    def __init__(self, algorithm: Algorithm, only: Tensor | None = None) -> None:
        self._algorithm, self._only = algorithm, only
        self._watch: Watch | None = None
        self._precedents: dict[int, Precedent] = {}
        self._planned = 0  # tasks, since a plan last took in the resting parameters
        self._sharded: list[Tensor] = []
        self.peers: Any = None  # the ranks that share out the parameters, if not all of them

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
        params = list(_flatten(map(_params_of, groups))) if self._only is None else [self._only]
        grads: Grads = list(map(_grad_of, params))
        if is_distributed() and DTensor in map(type, params):
            grads = local_grads(params, grads)

        is_new = not self._plan_holds(self._objects(groups, params, states), grads)
        if is_new:
            self._make_plan(groups, states, grads)
            if not states and only_sets_up():
                self._adopt_plan(groups, params, states)
                return None

        norm: float | Tensor | None = None
        clip: Clip = 1.0
        if self._clips:
            norm, clip = self._measure(groups, grads, gradients)
            if isinstance(clip, float) and math.isnan(clip):
                if is_new:
                    self._drop_plan()
                return norm
        if is_new:
            self._adopt_plan(groups, params, states)

        # So that autograd notices a step before its backward. It is quickest while they are cached.
        increment_version(self._updated)
        for _, runner in self._runners:
            runner.update(grads, clip)
        return norm

    def _objects(self, groups: list[Group], params: list[Tensor], states: States) -> list[Any]:
        """What must be the very same object, beside the contents of the state."""
        state = states if self._only is None else states.get(self._only)
        return [state, *groups, *map(_params_of, groups), *params, *map(shard_of, self._sharded)]

    def _plan_holds(self, objects: list[Any], grads: Grads) -> bool:
        if (watch := self._watch) is None:
            return False
        if not (watch.unchanged(objects, grads) or self._follow_weights(watch, objects, grads)):
            return False
        for options in self._plan.options:
            if not options.refresh():
                return False
        if watch.present.tobytes() != self._present:
            self._note_present()
        return True

    def _follow_weights(self, watch: Watch, objects: list[Any], grads: Grads) -> bool:
        """Some methods assign to `param.data` at every step, which needs no new plan."""
        self._watch = None  # an interrupt must not leave half a move trusted
        plan = self._plan
        moved = [plan.tasks[at] for at in watch.accept_moves(len(plan.tasks))]
        runners = [runner for _, runner in self._runners]
        if moved and plan.follow_weights(moved, runners) and watch.unchanged(objects, grads):
            self._watch = watch
        return self._watch is not None

    def _note_present(self) -> None:
        present = self._plan.grad_addresses != 0
        self._present = present.astype(np.int64).tobytes()
        self._updated = list(compress(self._versioned, present[self._versioned_slots].tolist()))

    def _drop_plan(self) -> None:
        """It may hold the last references to state or gradients."""
        self._watch, self._sharded = None, []
        vars(self).pop("_plan", None)
        self._runners: list[tuple[Layout, Runner]] = []

    def _make_plan(self, groups: list[Group], states: States, grads: Grads) -> None:
        # What it sets up would be recorded, not done, and then done again at each replay.
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a step cannot be set up while a CUDA graph is being captured. Take a step first "
                "(two for SGD with dampening), and another after loading a checkpoint or changing "
                "the groups"
            )
        self._drop_plan()
        members = [(g, g["params"] if self._only is None else [self._only]) for g in groups]
        # Resting parameters save a plan when their gradients return, and slow down every plan
        # that a newcomer forces. So they get in once the plans without them have cost as much.
        with_resting = self._planned >= len(self._precedents)
        plan = Plan(self._algorithm, members, states, grads, self._precedents, with_resting)
        self._planned = 0 if with_resting else self._planned + len(plan.tasks)
        self._plan, self._runners = plan, plan.make_runners()
        self._clips = any(group["max_grad_norm"] is not None for group in groups)
        self._reducer: tuple[str | None, Reducer] | None = None

    def _adopt_plan(self, groups: list[Group], params: list[Tensor], states: States) -> None:
        plan = self._plan
        plan.install(states)
        self._precedents = plan.precedents
        versioned = {
            weight: task.slot
            for task in plan.tasks
            if task.choice.twin != "default"
            for weight in (task.site.param, task.site.local)
        }
        self._versioned, self._versioned_slots = [*versioned], np.array([*versioned.values()], int)
        held = [(task, task.site.param) for task in plan.tasks]  # first, for `_follow_weights`
        held += [(t, x) for t in plan.tasks for x in t.state.values() if isinstance(x, Tensor)]
        self._sharded = [x for _, x in held if isinstance(x, DTensor)]
        self._note_present()
        if not any(task.choice.provisional for task in plan.tasks):
            tensors = [local(x) for _, x in held]
            slots = [task.slot if task.rests_untouched else ALWAYS for task, _ in held]
            objects = self._objects(groups, params, states)
            dicts: list[Any] = [states] if self._only is None else []
            dicts += [task.state for task in plan.tasks]
            self._watch = Watch(
                objects, dicts, tensors, slots, plan.grad_models, plan.grad_addresses, plan.written
            )
        plan.grad_models = []  # or the gradients could never be freed

    def _measure(
        self, groups: list[Group], grads: Grads, gradients: str | None
    ) -> tuple[float | Tensor, Clip]:
        limit = groups[0]["max_grad_norm"]
        if any(group["max_grad_norm"] != limit for group in groups) or not limit > 0:
            limits = [group["max_grad_norm"] for group in groups]
            raise ValueError(f"max_grad_norm must be one positive number for all groups: {limits}")
        if self._reducer is None or self._reducer[0] != gradients:
            self._reducer = gradients, Reducer(self._plan.layouts, gradients, self.peers)
        reducer = self._reducer[1]
        norm = reducer.total([(at, run.sum_squares(grads)) for at, run in self._runners]) ** 0.5
        # It may only have been too large to square.
        if isinstance(norm, float) and not norm < math.inf and reducer.all_ranks_read:
            norm = reducer.total(self._shrunk_squares(grads)) ** 0.5 / _SHRINK
        return norm, clip_factor(norm, limit)

    def _shrunk_squares(self, grads: Grads) -> list[tuple[Layout, float | Tensor]]:
        return [
            (task.layout, (grad.detach().to_dense().abs().cpu().double() * _SHRINK).square().sum())
            for task in self._plan.tasks
            if (grad := grads[task.slot]) is not None
        ]
