"""Stepping during the backward pass, so that only one gradient exists at a time."""

import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from inertial.engine import (
    Algorithm,
    Group,
    State,
    Stepper,
    advance_groups,
    local,
    private,
    world_size,
)
from inertial.optim.interrupts import finish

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
    """Steps each parameter as its gradient arrives, and keeps a plan for each.

    The rest of the backward pass may still need a weight that autograd is done with. Where that
    is through another tensor on its memory, the weight waits until the end. Where it is through
    the parameter itself, nothing shows it in advance, so the late read raises.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self._steppers: dict[int, Stepper] = {}

    def step(self, groups: list[Group], states: dict[Tensor, State], loss: Tensor) -> None:
        members = {id(param): (group, param) for group in groups for param in group["params"]}
        self._steppers = {
            key: self._steppers.get(key) or Stepper(self._algorithm, param)
            for key, (_, param) in members.items()
        }

        def update(param: Tensor) -> None:
            group, _ = members.pop(id(param))
            self._steppers[id(param)].step([group], states, None)
            param.grad = None

        _Backward([param for _, param in members.values()], update).run(loss)
        for _, param in list(members.values()):  # those that waited or got no gradient
            update(param)
        advance_groups(self._algorithm, groups)


class _Backward:
    """One backward pass, which calls `update` on each parameter that is safe to change."""

    def __init__(self, params: list[Tensor], update: Callable[[Tensor], None]) -> None:
        self._params = [param for param in params if param.requires_grad and not is_lazy(param)]
        self._update: Callable[[Tensor], None] | None = update
        self._count_users = private.need("storage_users", "backward_step")
        self._hooks: list[RemovableHandle] = []
        self._updated: dict[int, tuple[Tensor, type]] = {}  # each with its own class
        # Elements of gradient that may wait before the user is told.
        self._patience = 2.0 * max(map(Tensor.numel, self._params), default=0)

    def run(self, loss: Tensor) -> None:
        try:
            for param in self._params:
                self._hooks.append(param.register_post_accumulate_grad_hook(self._on_gradient))
            # On autograd's own threads, a user's hook would wait forever for the optimizer's lock.
            with torch.autograd.set_multithreading_enabled(False):
                loss.backward()
            self._clean_up()
        except BaseException:
            finish(self._clean_up)
            raise

    def _clean_up(self) -> None:
        self._update = None
        for param, kind in self._updated.values():
            param.__class__ = kind
        for hook in self._hooks:
            hook.remove()

    def _on_gradient(self, param: Tensor) -> None:
        if self._update is None:  # an interrupt has left this hook behind
            return
        if id(param) in self._updated:
            raise RuntimeError(
                f"the gradient of a parameter of shape {tuple(param.shape)} arrived twice, and "
                f"the first part has been applied. {_INSTEAD}"
            )
        storage = local(param).untyped_storage()
        if self._count_users(storage._cdata) > 2:  # the parameter, and `storage`
            self._note_waiting(param)
            return
        self._update(param)
        self._updated[id(param)] = param, type(param)
        param.__class__ = _guarded(type(param), threading.get_ident())

    def _note_waiting(self, param: Tensor) -> None:
        self._patience -= param.numel()
        if self._patience < 0:
            self._patience = float("inf")
            warnings.warn(
                "backward_step is holding several gradients, because other tensors share their "
                "weights' memory and the backward pass might read those. If you keep a "
                "model.state_dict(), delete it or keep a copy",
                stacklevel=1,
            )


# What may be asked of a tensor without reading its numbers, beside attributes.
_BLIND = ("size", "dim", "numel", "stride", "element_size", "__len__", "__set__", "is_", "new_")


@cache
def _guarded(kind: type[Tensor], thread: int) -> type:
    """A subclass for a parameter that has been updated. It raises if that thread reads it."""

    def intercept(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A checkpoint's recomputation may end inside this call, and then nothing has been read.
        result = Tensor.__torch_function__.__func__(Tensor, func, (), args, kwargs)  # type: ignore[attr-defined]
        name = getattr(func, "__name__", "")
        is_blind = (
            name.startswith(_BLIND)
            or name.endswith("_like")
            or (name == "__get__" and not isinstance(result, Tensor))
            or (name in ("to", "type_as") and not isinstance(args[0], cls))
        )
        if is_blind or threading.get_ident() != thread:
            return result
        raise RuntimeError(
            "the backward pass has read a weight that backward_step had already updated. That "
            "happens where a checkpoint reads it with detach() or under no_grad, and where "
            f"checkpoints with use_reentrant=True share it. {_INSTEAD}"
        )

    members = {"__slots__": (), "__torch_function__": classmethod(intercept)}
    return type(kind.__name__, (kind,), members)
