"""The base class: torch's optimizer protocol on one side, the engine on the other."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from threading import RLock
from typing import Any, ClassVar, Literal, TypedDict, Unpack, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from inertial.engine import (
    GRADIENTS,
    Algorithm,
    Choice,
    Group,
    State,
    Stepper,
    choose_backends,
    decoded_state,
    group_of,
    program_of,
)
from inertial.optim import backward, checkpoint, hosts, rows
from inertial.optim.average import Average
from inertial.optim.clipping import ClipRecord
from inertial.optim.interrupts import finish
from inertial.optim.ranges import COMMON, NOT_IN_GROUPS, Range, check_group, is_sequence, numbers_of
from inertial.optim.wrappers import (
    Hooks,
    Method,
    may_be_profiling,
    not_compiled,
    sees_gradients_first,
    wrap_step,
)
from inertial.rules import Rule

# torch's ways to choose an implementation. Every class takes them, and they change nothing.
HINTS = ("foreach", "fused")


class Extras(TypedDict, total=False):
    """The keywords that every optimizer here takes. All but `ema_warmup` default to None."""

    max_grad_norm: float | None
    ema_decay: float | None
    ema_warmup: bool
    state_bits: int | None
    weight_bits: int | None
    backend: Literal["numba", "triton", "torch"] | None
    gradients: Literal["replicated", "partitioned"] | None


def in_turn(method: Method) -> Method:
    """The method waits until no other thread is using the optimizer."""

    @wraps(method)
    def locked(self: "FusedOptimizer", *args: Any, **kwargs: Any) -> Any:
        with self._turn:
            self._complete_groups()
            return method(self, *args, **kwargs)

    return cast(Method, locked)


def _group_option(name: str) -> property:
    def get(self: "FusedOptimizer") -> Any:
        return self.param_groups[0].get(name, self.defaults[name])

    @in_turn
    def set_everywhere(self: "FusedOptimizer", value: Any) -> None:
        check_group({**self.param_groups[0], name: value}, {})
        finish(lambda: [x.update({name: value}) for x in (self.defaults, *self.param_groups)])
        if self._zero:
            self._zero.set_option(name, value)

    doc = f"The first group's `{name}`. Setting it sets every group's."
    return property(get, set_everywhere, doc=doc)


def _checked_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _complete_state_dict(optimizer: Any, packed: dict[str, Any]) -> None:
    checkpoint.complete(optimizer._contents(), packed)


class FusedOptimizer(Optimizer):
    """Applies `rule` to all parameters in one pass. Subclass it to make an optimizer.

    Args:
        params: Parameters or groups, as for any torch optimizer.
        defaults: The options that the rule reads.
        max_grad_norm: Clip the gradients' joint norm to this; skip steps where it is not finite.
        ema_decay: Keep a moving average of the weights; see `ema_weights`.
        ema_warmup: Start the average with a lower decay, at most (1+n)/(10+n) in its n-th update,
            so that the first weights soon leave it. False gives `AveragedModel`'s numbers.
        state_bits: 32, 16 or 8 bits for each number of state. By default, the weight's own width.
        weight_bits: For 16-bit weights, how many bits to keep in all: 32 (the default), 24 or 16.
        backend: "numba", "triton" or "torch". By default each parameter gets the best for it.
        gradients: For clipping plain tensors on several ranks: "replicated" or "partitioned".

    Attributes:
        rule: The update. See also `rule_of`.
        ranges: The values that each option may take.
        fixed: Options of the same method in other packages that are taken at one value only.
        group_options: What rules read in some groups only, beside the keys of `defaults`.
        has_twin: Whether the `torch.optim` class that this one subclasses, if any, makes the same
            update. Its constructor then checks the arguments, and its step serves the tensors that
            our kernels cannot. If False, neither is ever called.
    """

    rule: ClassVar[Rule]
    ranges: ClassVar[Mapping[str, Range]] = {}
    fixed: ClassVar[Mapping[str, Any]] = {}
    group_options: ClassVar[tuple[str, ...]] = ()
    has_twin: ClassVar[bool] = True

    _zero: hosts.Zero | None = None  # the ZeroRedundancyOptimizer that holds this one

    max_grad_norm = _group_option("max_grad_norm")
    ema_decay = _group_option("ema_decay")

    def __init__(self, params: ParamsT, defaults: dict[str, Any], **extras: Unpack[Extras]) -> None:
        if unknown := sorted(extras.keys() - Extras.__optional_keys__ - {*HINTS, *self.fixed}):
            raise TypeError(
                f"{type(self).__name__}() got an unexpected keyword argument {unknown[0]!r}"
            )
        # How the job is launched is no property of a group, and no checkpoint may change it.
        self.gradients = extras.pop("gradients", None)
        if self.gradients not in (None, *GRADIENTS):
            raise ValueError(
                f"Invalid gradients: {self.gradients!r}; it must be None or one of {GRADIENTS}"
            )
        self._ema_warmup = _checked_flag("ema_warmup", extras.pop("ema_warmup", True))
        self._extras = {x: extras.get(x) for x in Extras.__annotations__ if x not in NOT_IN_GROUPS}
        self._turn, self._notes = RLock(), checkpoint.Notes()
        self._options = (*defaults, *self._extras)
        self._check({**extras, **defaults, **self._extras})
        if twin := self._twin():
            twin.__init__(self, params, **defaults)
        else:
            Optimizer.__init__(self, params, dict(defaults))
        del self._extras
        self._options = tuple(self.defaults)  # without the keys that wrappers add later
        # With it, Lightning refuses to clip and accelerate misses skipped steps.
        vars(self).pop("_step_supports_amp_scaling", None)
        self._zero = hosts.enclosing_zero(self.gradients)
        self._clipping, self._average = ClipRecord(), Average()
        self._hooks = Hooks(self)
        self._start_afresh()

    @classmethod
    def rule_of(cls, group: dict[str, Any]) -> Rule:
        """The rule for one group. Override it to let a flag in the group choose among rules."""
        return cls.rule

    @staticmethod
    def translate(group: Group, states: dict[Tensor, State]) -> None:
        """Override it to read another package's checkpoints.

        It gets copies of one saved group and of its parameters' states, to rewrite in our terms.
        """

    @in_turn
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
            for name in NOT_IN_GROUPS:
                if param_group.get(name, getattr(self, name)) != getattr(self, name):
                    raise ValueError(f"{name}= belongs to the optimizer, not to a group")
            self._check(self.defaults | param_group)
        super().add_param_group(param_group)
        for name in self._options:  # such as Hydra's lists, which `torch.load` would refuse
            if is_sequence(value := param_group[name]) and not isinstance(value, (tuple, list)):
                param_group[name] = tuple(value)
        self._may_be_flattened = True

    @wrap_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` does, if given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        only_sets_up = hosts.checkpoint_is_calling
        with self._turn:
            self._complete_groups()
            self._get_ready_for("step", only_sets_up)
            had_state = bool(self.state)  # then this is no checkpoint's dummy step
            norm = self._stepper.step(self.param_groups, self.state, self.gradients, only_sets_up)
            if norm is not None:
                self._clipping.note(norm, self._stepper.tally)
            if self._average.tracks_buffers and (had_state or not only_sets_up()):
                self._average.update_buffers(self, norm, self._ema_warmup)
        return loss

    @not_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        with self._turn:
            if not set_to_none or may_be_profiling():
                return super().zero_grad(set_to_none)
            for group in self.param_groups:  # without the profiler's label, which takes longer
                for param in group["params"]:
                    param.grad = None

    @not_compiled
    @in_turn
    def backward_step(self, loss: Tensor) -> None:
        """`loss.backward()`, `step()` and `zero_grad()`, holding one gradient at a time."""
        self._get_ready_for("backward_step")
        self._notes.refuse_thawed(lambda param: param.requires_grad)
        backward.check_possible(self.param_groups, sees_gradients_first(self, self._hooks))

        def run(self: FusedOptimizer) -> None:
            self._backward_stepper.step(self.param_groups, self.state, loss)
            self._average.update_buffers(self, None, self._ema_warmup)

        Optimizer.profile_hook_step(run)(self)
        self._opt_called = True  # as schedulers note of `step`

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradients' norm at the last step, before clipping. It needs `max_grad_norm`."""
        return self._clipping.norm

    @property
    def skipped_steps(self) -> int:
        """How many steps `max_grad_norm` has skipped for a gradient that was not finite."""
        return self._clipping.skipped

    @property
    def ema_warmup(self) -> bool:
        """Whether an average that starts from now on warms up."""
        return self._ema_warmup

    @ema_warmup.setter
    def ema_warmup(self, value: bool) -> None:
        with self._turn:
            self._ema_warmup = _checked_flag("ema_warmup", value)
            self._start_afresh()

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Within `with optimizer.ema_weights():`, the model holds its averaged weights."""
        swap_out = None

        def restore() -> None:
            if swap_out:
                with self._turn:
                    swap_out()
                    self._announce_weights()

        try:
            with self._turn:
                self._complete_groups()
                self._check_host()
                swap_in, swap_out = self._average.prepare_swap(self)
                swap_in()
                self._announce_weights()
            yield
            restore()
        except BaseException:
            finish(restore)
            raise

    @in_turn
    def ema_track_buffers(self, model: nn.Module) -> None:
        """Average the model's floating-point buffers too, such as batch norm's statistics."""
        self._average.track(self, model)

    @in_turn
    def ema_reset(self) -> None:
        """Start the average again: the next step sets it to the weights."""
        self._average.reset(self)

    @in_turn
    def ema_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()` with the averages in it, at their own precision."""
        if self._zero:
            raise RuntimeError(
                "under ZeroRedundancyOptimizer a rank has only its own averages. On every rank, "
                "copy model.state_dict() inside `with zero.optim.ema_weights():`"
            )
        return self._average.export(self, model)

    @in_turn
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
        self._average.refuse_while_swapped("edit_rows")
        group, live = group_of(self.param_groups, param), self.state.get(param, {})
        rows.edit(self._algorithm, group, param, live, keep, append, reset)
        self._start_afresh()

    @in_turn
    def full_state(self, param: Tensor) -> dict[str, Tensor]:
        """A copy of a parameter's state under torch's keys, in float32 or wider."""
        return decoded_state(
            self.rule_of(group_of(self.param_groups, param)), param, self.state.get(param, {})
        )

    @in_turn
    def backends(self) -> dict[Tensor, Choice]:
        """For each parameter, the `.backend` that a step would use now, and the `.reason`."""
        return choose_backends(self._algorithm, self.param_groups, self.state)

    @in_turn
    def kernel(self, param: Tensor) -> str:
        """The operations that a step applies to this parameter, as text."""
        group = group_of(self.param_groups, param)
        return str(program_of(self._algorithm, group, param, self.state.get(param, {})))

    @in_turn
    def state_dict(self) -> dict[str, Any]:
        hooks = self._hooks.after_saving  # ours runs first, so that users' hooks see everything
        hooks[__name__] = _complete_state_dict
        hooks.move_to_end(__name__, last=False)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of ours, in any format, or of torch's. A wrong one changes nothing."""
        # If the caller does not keep it either, each tensor is freed as soon as it is copied.
        handed_over = [state_dict]
        del state_dict
        self._load(handed_over.pop)

    @not_compiled
    @in_turn
    def _load(self, take: Callable[[], dict[str, Any]]) -> None:
        self._average.refuse_while_swapped("load_state_dict")
        saved = take().copy()
        for hook in self._hooks.before_loading.values():
            saved = hook(self, saved) or saved
        contents = self._contents()
        saved = checkpoint.translated(contents, saved)
        loaded = checkpoint.read(contents, saved)
        averages = self._average.fitted(loaded.buffer_averages)

        def commit() -> None:
            self._average.buffers, self._notes.left_out = averages, loaded.left_out
            self.__setstate__({"state": loaded.state, "param_groups": loaded.groups})

        finish(commit)
        for hook in self._hooks.after_loading.values():
            hook(self)

    @in_turn
    def _load_share(self, all_groups: list[Group], state_dict: dict[str, Any]) -> None:
        """For ZeroRedundancyOptimizer: load this rank's part of a checkpoint of `all_groups`."""
        share, averages = checkpoint.read_share(self._contents(), all_groups, state_dict)
        averages = self._average.fitted(averages)
        self.load_state_dict(share)
        self._average.buffers = averages

    @in_turn
    def __getstate__(self) -> dict[str, Any]:
        self._average.refuse_while_swapped("copying the optimizer")
        kept = ("gradients", "_ema_warmup", "_options", "_clipping", "_average")
        return super().__getstate__() | {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_copy = "defaults" in state  # and not a loaded state dict
        if is_copy:  # a pickle in format 1 has neither
            state = {"_options": tuple(state["defaults"]), "_ema_warmup": False} | state
        # torch's classes would recast the counts, and expect one in every state.
        super().__setstate__({**state, "state": defaultdict(dict)})
        if "differentiable" not in self._options:  # torch adds it, but to no group
            del self.defaults["differentiable"]
        self.state = state["state"]
        if is_copy:
            self._turn, self._hooks, self._notes = RLock(), Hooks(self), checkpoint.Notes()
        self._start_afresh()

    def _complete_groups(self) -> None:
        """Give our options to groups that were put straight into `param_groups`."""
        for group in self.param_groups:
            if "state_bits" not in group:
                defaults = self.defaults | {"max_grad_norm": self.max_grad_norm}
                group.update({name: defaults[name] for name in self._options if name not in group})

    def _get_ready_for(self, action: str, only_sets_up: Callable[[], bool] = bool) -> None:
        """Raise unless the weights may be stepped now. A step that `only_sets_up` moves none."""
        self._average.check_ready_for(action, only_sets_up)
        if self._may_be_flattened:
            self._check_host()
        if self._notes.left_out and not only_sets_up():
            self._notes.refuse_thawed(lambda param: param.grad is not None)

    def _check_host(self) -> None:
        """Refuse what FSDP1 would make wrong."""
        self._may_be_flattened = hosts.is_flattened(self.param_groups)
        for group in self.param_groups if self._may_be_flattened else ():
            hosts.check_flattened(self._algorithm, group, self.gradients)

    def _start_afresh(self) -> None:
        """Make anew all that is worked out from the groups and the state, and so never copied."""
        names = (*self._options, *self.group_options)
        self._algorithm = Algorithm(self.rule_of, names, self._stand_in(), self._ema_warmup)
        self._stepper = Stepper(self._algorithm)
        self._stepper.peers = self._zero and self._zero.process_group
        self._backward_stepper = backward.BackwardStepper(self._algorithm)
        self._may_be_flattened = True  # by FSDP1; the next step finds out

    def _contents(self) -> checkpoint.Contents:
        return checkpoint.Contents(
            name=type(self).__name__,
            algorithm=self._algorithm,
            options=self._options,
            check_group=partial(self._check, unchecked="lr"),  # schedules take it anywhere
            translate=self.translate,
            groups=self.param_groups,
            state=self.state,
            buffer_averages=self._average.buffers,
            notes=self._notes,
            is_flattened=hosts.is_flattened(self.param_groups),
            is_template=hosts.checkpoint_is_calling(),
        )

    def _announce_weights(self) -> None:
        """Tell all that keeps copies of the weights that they have changed outside a step."""
        torch.clear_autocast_cache()
        hosts.drop_gathered_weights()
        if self._zero:
            self._zero.send_weights()

    @classmethod
    def _twin(cls) -> type[Optimizer] | None:
        """The `torch.optim` class that this one subclasses, unless `has_twin` is False."""
        torchs = (x for x in cls.__mro__ if x.__module__.startswith("torch.optim."))
        twin = next(torchs)
        return twin if cls.has_twin and twin is not Optimizer else None

    @classmethod
    def _stand_in(cls) -> type[Optimizer] | None:
        """The twin, unless a subclass has brought a rule that the twin's step does not follow."""
        rules = {
            vars(x)[name] for x in cls.__mro__ for name in vars(x).keys() & {"rule", "rule_of"}
        }
        return cls._twin() if len(rules) == 2 else None  # one `rule`, and our own `rule_of`

    def _check(self, group: Group, unchecked: str = "") -> None:
        names = {*self._options, *self.group_options} & group.keys() - {unchecked}
        ranges = {name: x for name, x in {**COMMON, **self.ranges}.items() if name in names}
        check_group(group, ranges, names.intersection(numbers_of(type(self).__init__)))
        for name, value in self.fixed.items():
            if group.get(name, value) != value:
                raise ValueError(f"{type(self).__name__} does not support {name}={group[name]!r}")
        for flag, possible in (("maximize", True), ("differentiable", self._stand_in())):
            if group.get(flag) and not (flag in names and possible):
                raise ValueError(f"{type(self).__name__} does not support {flag}=True")
