"""Stepping during the backward pass, so that only one gradient exists at a time."""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from inertial.engine import (
    Group,
    Stepper,
    sharing_memory,
    world_size,
)
from inertial.optim.wrappers import sees_gradients_first

if TYPE_CHECKING:
    from inertial.optim.base import FusedOptimizer

_INSTEAD = "Call loss.backward() and then optimizer.step() instead"


def backward_step(optimizer: "FusedOptimizer", loss: Tensor) -> None:
    optimizer._average.check_ready_for("backward_step")
    for group in optimizer.param_groups:
        if group["max_grad_norm"] is not None:
            raise RuntimeError(
                f"max_grad_norm needs every gradient before the first update. {_INSTEAD}"
            )
        if group.get("differentiable"):
            raise RuntimeError(f"backward_step cannot be differentiated. {_INSTEAD}")
    if world_size() > 1:
        raise RuntimeError(
            f"backward_step would use gradients before the ranks have reduced them. {_INSTEAD}"
        )
    if sees_gradients_first(optimizer):
        raise RuntimeError(
            "a step pre-hook, or a subclass's own step, would expect to see all the gradients, "
            f"and backward_step never has them together. {_INSTEAD}"
        )
    Optimizer.profile_hook_step(partial(_run, loss=loss))(optimizer)
    optimizer._opt_called = True  # type: ignore[attr-defined]  # as schedulers note of `step`


def _run(optimizer: "FusedOptimizer", loss: Tensor) -> None:
    members = {id(p): (group, p) for group in optimizer.param_groups for p in group["params"]}
    known = optimizer._single_steppers
    steppers = {
        key: known.get(key) or Stepper(optimizer._algorithm, p) for key, (_, p) in members.items()
    }
    optimizer._single_steppers = steppers

    def update(group: Group, param: Tensor) -> None:
        if members.pop(id(param), None) is None:
            raise RuntimeError(
                f"the gradient of a parameter of shape {tuple(param.shape)} arrived twice, as it "
                "does for a weight shared between reentrant checkpoints, and the first part has "
                f"been applied. Use use_reentrant=False. Or: {_INSTEAD}"
            )
        steppers[id(param)].step([group], optimizer.state, optimizer.gradients)
        param.grad = None

    # An early update of these would reach another's backward unseen.
    waiting = sharing_memory([param for _, param in members.values()])
    with ExitStack() as hooks:
        for group, param in members.values():
            if param.requires_grad and id(param) not in waiting and not is_lazy(param):
                hooks.enter_context(
                    param.register_post_accumulate_grad_hook(partial(update, group))
                )
        loss.backward()
    for group, param in list(members.values()):  # gradients from earlier passes, and averages
        update(group, param)
    optimizer._average.update_buffers(optimizer, None)
