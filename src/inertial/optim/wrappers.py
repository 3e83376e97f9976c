"""torch's wrappers around a step, without their cost where they have nothing to do."""

from collections import OrderedDict
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from inertial.engine import private

Method = TypeVar("Method", bound=Callable[..., Any])
HookTable = OrderedDict[object, Callable[..., Any]]


def _table_of(register: Callable[[Any], RemovableHandle]) -> HookTable:
    """The live table to which one of torch's `register_..._hook` functions adds."""
    with register(lambda *_: None) as handle:
        return cast(HookTable, handle.hooks_dict_ref())


_BEFORE_ANY_STEP = _table_of(register_optimizer_step_pre_hook)
_AFTER_ANY_STEP = _table_of(register_optimizer_step_post_hook)


class Hooks:
    """What may be watching one optimizer: the live tables of its hooks, and the profiler."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.before_step = _BEFORE_ANY_STEP, _table_of(optimizer.register_step_pre_hook)
        after_step = _AFTER_ANY_STEP, _table_of(optimizer.register_step_post_hook)
        self.around_step = *self.before_step, *after_step
        self.may_be_profiling = private.find("profiler_enabled") or (lambda: True)
        self.after_saving = _table_of(optimizer.register_state_dict_post_hook)
        self.before_loading = _table_of(optimizer.register_load_state_dict_pre_hook)
        self.after_loading = _table_of(optimizer.register_load_state_dict_post_hook)


def not_compiled(method: Method) -> Method:
    """torch.compile calls it as it is: a step works through addresses, which cannot be traced."""
    return cast(Method, torch.compiler.disable(method))


def wrap_step(step: Method) -> Method:
    """Go through torch's wrapper only while a hook or the profiler needs it.

    That wrapper takes as long as a small model's update.
    """
    with_hooks = Optimizer.profile_hook_step(step)

    @not_compiled
    @wraps(step)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        hooks = self._hooks
        watched = any(hooks.around_step) or hooks.may_be_profiling()
        # A subclass's own `step` has been through torch's wrapper already.
        run = with_hooks if watched and type(self).step is wrapper else step
        return run(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it again
    return cast(Method, wrapper)


def sees_gradients_first(optimizer: Optimizer, hooks: Hooks) -> bool:
    """Whether a user's code runs between the backward pass and our step."""
    overriders = [kind for kind in type(optimizer).__mro__ if "step" in vars(kind)]
    is_ours = overriders[0].__module__.startswith("inertial.")
    return any(hooks.before_step) or not is_ours
