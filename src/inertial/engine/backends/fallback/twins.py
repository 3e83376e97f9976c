"""Sweeps that hand the work to torch's own optimizer, where that gives the same result."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from inertial.engine import private
from inertial.engine.backends.fallback.sweep import InterpretedSweep, in_portions
from inertial.engine.backends.sweep import Job, Share, Sweep, Workspace
from inertial.engine.params import Grads, States
from inertial.engine.tracing import CLIP_SLOT, FINAL, Group, GroupOptions

# Elements of clipped gradient that exist at once, unless one tensor has more.
CLIPPED_AT_ONCE = 2**26


class FusedSweep(Sweep):
    """torch's fused SGD or Adam kernel. The interpreter does the norm and the average."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._others = InterpretedSweep(workspace)
        self._updates: dict[tuple[GroupOptions, torch.dtype], list[Job]] = defaultdict(list)

    @staticmethod
    def counts_on_device(weight: Tensor) -> bool:
        return True

    def add(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job.stage.turn != FINAL or job.stage.idle:
                self._others.add([job])
            else:
                self._updates[job.task.options, job.task.geometry.local.dtype].append(job)

    def run(self, grads: Grads, states: States) -> Share:
        if not self._updates:
            return self._others.run(grads, states)
        with torch.no_grad():
            for jobs in self._updates.values():
                present = [job for job in jobs if grads[job.task.slot] is not None]
                clips = jobs[0].task.program.clips
                for portion in in_portions(present, CLIPPED_AT_ONCE) if clips else [present]:
                    self._step(portion, grads, states)
        return self._others.run([None] * len(grads), states) if self._others.jobs else []

    def _step(self, jobs: list[Job], all_grads: list[Any], states: States) -> None:
        if not jobs:
            return
        task, skip = jobs[0].task, None
        members, grads = (
            [job.tensors(states) for job in jobs],
            [all_grads[x.task.slot] for x in jobs],
        )
        for at in [at for at, grad in enumerate(grads) if not grad.numel()]:
            # The kernel wants equal strides, and an empty tensor's can be anything.
            grads[at] = grads[at].new_empty(0)
            members[at] |= {name: grads[at] for name in members[at] if name != "step"}
        if task.program.clips:  # the kernel's own `grad_scale` would write the gradients back
            factor = self.workspace.totals[CLIP_SLOT]
            skip = factor.isnan().float() if self.workspace.is_remote else None
            multiply = private.need("foreach_mul", "clipping without Triton")
            grads = [*multiply(grads, factor.item() if skip is None else factor.to(grads[0].dtype))]
        step = _step_sgd if task.options.algorithm.twin is torch.optim.SGD else _step_adam
        step(task.options.group, members, grads, skip)


def _step_sgd(
    group: Group, members: list[dict[str, Tensor]], grads: list[Tensor], skip: Tensor | None
) -> None:
    names = "lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize"
    buffers: list[Tensor | None] = [x["momentum_buffer"] for x in members if group["momentum"]]
    options = {name: group[name] for name in names}
    sgd([x["weight"] for x in members], grads, buffers, fused=True, found_inf=skip, **options)


def _step_adam(
    group: Group, members: list[dict[str, Tensor]], grads: list[Tensor], skip: Tensor | None
) -> None:
    names = "lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize"
    adam(
        params=[x["weight"] for x in members],
        grads=grads,
        exp_avgs=[x["exp_avg"] for x in members],
        exp_avg_sqs=[x["exp_avg_sq"] for x in members],
        max_exp_avg_sqs=[x["max_exp_avg_sq"] for x in members] if group["amsgrad"] else [],
        state_steps=[x["step"] for x in members],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        fused=True,
        found_inf=skip,
        **{name: group[name] for name in names},
    )


class TwinSweep(Sweep):
    """The step of torch's own class, for what it does well and we cannot speed up."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._params: dict[GroupOptions, list[Tensor]] = defaultdict(list)

    @staticmethod
    def counts_on_device(weight: Tensor) -> bool:
        return False

    def add(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._params[job.task.options].append(job.task.geometry.param)

    def run(self, grads: Grads, states: States) -> Share:
        for options, params in self._params.items():
            kind: Any = options.algorithm.twin
            twin = object.__new__(kind)
            twin.state = states
            twin.param_groups = [
                {**options.group, "params": params, "fused": None, "foreach": None}
            ]
            with torch.set_grad_enabled(bool(options.group.get("differentiable"))):
                inspect.unwrap(kind.step)(twin)  # without hooks: ours have run
        return []
