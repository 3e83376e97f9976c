"""The part of an optimizer that takes its options, checks them and keeps them in its groups."""

from collections.abc import Mapping
from functools import wraps
from threading import RLock
from typing import Any, ClassVar, Literal, TypedDict, Unpack, cast

from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from inertial.engine import GRADIENTS, Algorithm, Group
from inertial.optim import hosts
from inertial.optim.interrupts import finish
from inertial.optim.ranges import COMMON, NOT_IN_GROUPS, Range, check_group, is_sequence, numbers_of
from inertial.optim.wrappers import Method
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
    def locked(self: "Configured", *args: Any, **kwargs: Any) -> Any:
        with self._turn:
            self._complete_groups()
            return method(self, *args, **kwargs)

    return cast(Method, locked)


def _group_option(name: str) -> property:
    def get(self: "Configured") -> Any:
        return self.param_groups[0].get(name, self.defaults[name])

    @in_turn
    def set_everywhere(self: "Configured", value: Any) -> None:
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


class Configured(Optimizer):
    """An optimizer's rule and options, without its step. `FusedOptimizer` adds the rest.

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
        self._turn = RLock()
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

    @classmethod
    def rule_of(cls, group: dict[str, Any]) -> Rule:
        """The rule for one group. Override it to let a flag in the group choose among rules."""
        return cls.rule

    @property
    def ema_warmup(self) -> bool:
        """Whether an average that starts from now on warms up."""
        return self._ema_warmup

    @ema_warmup.setter
    def ema_warmup(self, value: bool) -> None:
        with self._turn:
            self._ema_warmup = _checked_flag("ema_warmup", value)
            self._start_afresh()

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

    def _complete_groups(self) -> None:
        """Give our options to groups that were put straight into `param_groups`."""
        for group in self.param_groups:
            if "state_bits" not in group:
                defaults = self.defaults | {"max_grad_norm": self.max_grad_norm}
                group.update({name: defaults[name] for name in self._options if name not in group})

    def _start_afresh(self) -> None:
        """Make anew all that is worked out from the options, and so never copied."""
        names = (*self._options, *self.group_options)
        self._algorithm = Algorithm(self.rule_of, names, self._stand_in(), self._ema_warmup)
        self._may_be_flattened = True  # by FSDP1; the next step finds out

    def _check_host(self) -> None:
        """Refuse what FSDP1 would make wrong."""
        self._may_be_flattened = hosts.is_flattened(self.param_groups)
        for group in self.param_groups if self._may_be_flattened else ():
            hosts.check_flattened(self._algorithm, group, self.gradients)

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
