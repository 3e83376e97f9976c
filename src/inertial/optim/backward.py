"""Stepping during the backward pass, so that only one gradient exists at a time."""

from contextlib import ExitStack
from functools import partial

from torch import Tensor
from torch.nn.parameter import is_lazy

from inertial.engine import Algorithm, Group, State, Stepper, sharing_memory, world_size

_INSTEAD = "Call loss.backward() and then optimizer.step() instead"


def check_possible(groups: list[Group], is_watched: bool) -> None:
    """Raise unless parameters may be stepped one at a time.

    Args:
        is_watched: Whether a user's code runs between the backward pass and the step.
    """
    for group in groups:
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
    if is_watched:
        raise RuntimeError(
            "a step pre-hook, or a subclass's own step, would expect to see all the gradients, "
            f"and backward_step never has them together. {_INSTEAD}"
        )


class BackwardStepper:
    """Steps each parameter as its gradient arrives, and keeps a plan for each."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self._steppers: dict[int, Stepper] = {}

    def step(self, groups: list[Group], states: dict[Tensor, State], loss: Tensor) -> None:
        members = {id(param): (group, param) for group in groups for param in group["params"]}
        self._steppers = steppers = {
            key: self._steppers.get(key) or Stepper(self._algorithm, param)
            for key, (_, param) in members.items()
        }

        def update(group: Group, param: Tensor) -> None:
            if members.pop(id(param), None) is None:
                raise RuntimeError(
                    f"the gradient of a parameter of shape {tuple(param.shape)} arrived twice, "
                    "as it does for a weight shared between reentrant checkpoints, and the first "
                    f"part has been applied. Use use_reentrant=False. Or: {_INSTEAD}"
                )
            steppers[id(param)].step([group], states, None)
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
