"""The base class: torch's optimizer protocol on one side, the engine on the other."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal, TypedDict, Unpack

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from inertial.engine import (
    GRADIENTS,
    Algorithm,
    Choice,
    ClipRecord,
    Stepper,
    choose_backends,
    decoded_state,
    group_of,
    program_of,
)
from inertial.optim import backward, checkpoint, rows, zero
from inertial.optim.average import Average
from inertial.optim.hosts import checkpoint_is_calling
from inertial.optim.ranges import COMMON, Range, check_group
from inertial.optim.wrappers import is_profiling, not_compiled, wrap_step
from inertial.rules import Rule

TWINS = (torch.optim.AdamW, torch.optim.Adam, torch.optim.NAdam, torch.optim.SGD)


class Extras(TypedDict, total=False):
    """The keywords that every optimizer here takes. Each is None by default."""

    max_grad_norm: float | None
    ema_decay: float | None
    state_bits: int | None
    weight_bits: int | None
    backend: Literal["numba", "triton", "torch"] | None
    gradients: Literal["replicated", "partitioned"] | None


def _group_option(name: str) -> property:
    def set_everywhere(self: "FusedOptimizer", value: Any) -> None:
        check_group({**self.param_groups[0], name: value}, {})
        for holder in filter(None, (self, self._zero)):  # ZeRO copies its groups over ours
            for group in (holder.defaults, *holder.param_groups):
                group[name] = value

    doc = f"The first group's `{name}`. Setting it sets every group's."
    return property(lambda self: self.param_groups[0][name], set_everywhere, doc=doc)


class FusedOptimizer(Optimizer):
    """Applies `rule` to all parameters in one pass. Subclass it to make an optimizer.

    Args:
        params: Parameters or groups, as for any torch optimizer.
        defaults: The options that the rule reads.
        max_grad_norm: Clip the gradients' joint norm to this; skip steps where it is not finite.
        ema_decay: Keep a moving average of the weights; see `ema_weights`.
        state_bits: 32, 16 or 8 bits for each number of state. By default, the weight's own width.
        weight_bits: For 16-bit weights, how many bits to keep in all: 32 (the default), 24 or 16.
        backend: "numba", "triton" or "torch". By default each parameter gets the best for it.
        gradients: For clipping plain tensors on several ranks: "replicated" or "partitioned".
    """

    rule: ClassVar[Rule]
    ranges: ClassVar[Mapping[str, Range]] = {}
    group_options: ClassVar[tuple[str, ...]] = ()  # what rules read in some groups, beside defaults

    _zero: Any = None  # the ZeroRedundancyOptimizer that holds this one

    max_grad_norm = _group_option("max_grad_norm")
    ema_decay = _group_option("ema_decay")

    def __init__(self, params: ParamsT, defaults: dict[str, Any], **extras: Unpack[Extras]) -> None:
        if unknown := sorted(extras.keys() - Extras.__optional_keys__):
            raise TypeError(
                f"{type(self).__name__}() got an unexpected keyword argument {unknown[0]!r}"
            )
        # How the job is launched is no property of a group, and no checkpoint may change it.
        self.gradients = extras.pop("gradients", None)
        if self.gradients not in (None, *GRADIENTS):
            raise ValueError(
                f"Invalid gradients: {self.gradients!r}; it must be None or one of {GRADIENTS}"
            )
        self._extras = {
            name: extras.get(name) for name in Extras.__annotations__ if name != "gradients"
        }
        self._check(defaults | self._extras, defaults)
        if twin := self._twin():
            twin.__init__(self, params, **defaults)
        else:
            Optimizer.__init__(self, params, dict(defaults))
        del self._extras
        # With it, Lightning refuses to clip and accelerate misses skipped steps.
        vars(self).pop("_step_supports_amp_scaling", None)
        self._zero = zero.attach(self)
        self._clipping, self._average = ClipRecord(), Average()
        self._forget_plans()

    @classmethod
    def rule_of(cls, group: dict[str, Any]) -> Rule:
        """The rule for one group. Override it to let a flag in the group choose among rules."""
        return cls.rule

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.defaults.update(getattr(self, "_extras", {}))  # torch's constructors do not know them
        if isinstance(param_group, dict):
            if self.param_groups:
                limit = param_group.setdefault("max_grad_norm", self.max_grad_norm)
                if limit != self.max_grad_norm:
                    raise ValueError(
                        "max_grad_norm clips all groups together, so it cannot be "
                        f"{self.max_grad_norm} in one and {limit} in another"
                    )
            if "gradients" in param_group and param_group["gradients"] != self.gradients:
                raise ValueError("gradients= belongs to the optimizer, not to a group")
            self._check(self.defaults | param_group, self.defaults)
        super().add_param_group(param_group)

    @wrap_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` does, if given."""
        self._average.check_ready_for("step")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        had_state = bool(self.state)  # then this is no checkpoint's dummy step
        norm = self._stepper.step(
            self.param_groups, self.state, self.gradients, checkpoint_is_calling
        )
        if norm is not None:
            self._clipping.note(norm)
        if self._average.model is not None and (had_state or not checkpoint_is_calling()):
            self._average.update_buffers(self, norm)
        return loss

    @not_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or is_profiling():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:  # without the profiler's label, which takes longer
            for param in group["params"]:
                param.grad = None

    @not_compiled
    def backward_step(self, loss: Tensor) -> None:
        """`loss.backward()`, `step()` and `zero_grad()`, holding one gradient at a time."""
        backward.backward_step(self, loss)

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradients' norm at the last step, before clipping. It needs `max_grad_norm`."""
        return self._clipping.norm

    @property
    def skipped_steps(self) -> int:
        """How many steps `max_grad_norm` has skipped for a gradient that was not finite."""
        return self._clipping.skipped

    def ema_weights(self) -> AbstractContextManager[None]:
        """Within `with optimizer.ema_weights():`, the model holds its averaged weights."""
        return self._average.swapped_in(self)

    def ema_track_buffers(self, model: nn.Module) -> None:
        """Average the model's floating-point buffers too, such as batch norm's statistics."""
        self._average.track(self, model)

    def ema_reset(self) -> None:
        """Start the average again: the next step sets it to the weights."""
        self._average.reset(self)

    def ema_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()` with the averages in it, at their own precision."""
        return self._average.export(self, model)

    def edit_rows(
        self,
        param: Tensor,
        *,
        keep: Any = None,
        append: Tensor | None = None,
        reset: Any = None,
    ) -> None:
        """Prune or grow a parameter along its first dimension, in place, with all its state.

        Args:
            keep: A mask, indices or a slice: the rows that stay, in their new order.
            append: Weights to add as new rows, which start with no momentum.
            reset: The rows, numbered as before this call, whose momentum is cleared.
        """
        rows.edit(self, param, keep, append, reset)
        self._forget_plans()  # they hold the old state

    def full_state(self, param: Tensor) -> dict[str, Tensor]:
        """A copy of a parameter's state under torch's keys, in float32 or wider."""
        return decoded_state(
            self.rule_of(group_of(self.param_groups, param)), param, self.state.get(param, {})
        )

    def backends(self) -> dict[Tensor, Choice]:
        """For each parameter, the `.backend` that a step would use now, and the `.reason`."""
        return choose_backends(self._algorithm, self.param_groups, self.state)

    def kernel(self, param: Tensor) -> str:
        """The operations that a step applies to this parameter, as text."""
        group = group_of(self.param_groups, param)
        return str(program_of(self._algorithm, group, param, self.state.get(param, {})))

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(checkpoint.complete, prepend=True):
            return super().state_dict()

    @not_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of ours, in any format, or of torch's. A wrong one changes nothing."""
        self._average.refuse_while_swapped("load_state_dict")
        state_dict = state_dict.copy()
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        groups, state, buffers = checkpoint.read(self, state_dict)
        self._average.load(buffers)
        self.__setstate__({"state": state, "param_groups": groups})
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        self._average.refuse_while_swapped("copying the optimizer")
        kept = {name: getattr(self, name) for name in ("gradients", "_clipping", "_average")}
        return super().__getstate__() | kept

    def __setstate__(self, state: dict[str, Any]) -> None:
        # torch's classes would recast the counts, and expect one in every state.
        names = set((vars(self) | state)["defaults"])
        super().__setstate__({**state, "state": defaultdict(dict)})
        if "differentiable" not in names:  # torch adds it, but to no group
            del self.defaults["differentiable"]
        self.state = state["state"]
        self._forget_plans()

    def _forget_plans(self) -> None:
        # torch's step cannot stand in for a subclass that has brought its own rule.
        rules = {vars(kind)["rule"] for kind in type(self).__mro__ if "rule" in vars(kind)}
        twin = self._twin() if len(rules) == 1 else None
        self._algorithm = Algorithm(self.rule_of, (*self.defaults, *self.group_options), twin)
        self._stepper = Stepper(self._algorithm)
        self._stepper.peers = self._zero and self._zero.process_group
        self._single_steppers: dict[int, Stepper] = {}

    def _twin(self) -> type[Optimizer] | None:
        return next((twin for twin in TWINS if isinstance(self, twin)), None)

    def _check(self, group: dict[str, Any], names: Mapping[str, Any], unchecked: str = "") -> None:
        ranges = {**COMMON, **self.ranges}
        check_group(group, {x: ranges[x] for x in ranges if x in names and x != unchecked})
        for flag in ("maximize", "differentiable"):
            if group.get(flag) and (flag not in names or (flag != "maximize" and not self._twin())):
                raise ValueError(f"{type(self).__name__} does not support {flag}=True")
