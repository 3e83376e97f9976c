"""A group's options, split into flags, which shape a kernel, and numbers, which it reads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from operator import is_, itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from inertial.engine.tracing.trace import Scope, Traced
from inertial.rules import Rule

Group: TypeAlias = dict[str, Any]
# Each option's name with its value, in which a `Number` stands for every number.
Signature: TypeAlias = tuple[tuple[str, Any], ...]

OPTIONS = "options"  # the name by which kernels know the numbers
_WIDTHS = ("state_bits", "weight_bits")  # numbers, but they shape the kernel
_IMMUTABLE = (tuple, float, int, str, type(None), np.generic)


@dataclass(frozen=True)
class Algorithm:
    """What the engine needs to know of an optimizer.

    Attributes:
        rule_of: Gives a group's rule. It may look only at the group's flags.
        option_names: The keys of a group that rules read. A group may lack some.
        twin: torch's class for the same update, if there is one.
        ema_warmup: Whether an average that starts now warms up.
    """

    rule_of: Callable[[Group], Rule]
    option_names: tuple[str, ...]
    twin: type[torch.optim.Optimizer] | None
    ema_warmup: bool = False


class Number(NamedTuple):
    slot: int
    nonzero: bool | None  # None for one that the rule itself changes


@cache
def _key_of(signature: Signature) -> object:
    return object()


def trace_options(signature: Signature) -> SimpleNamespace:
    """The options as a rule sees them while it is traced."""
    return SimpleNamespace(**{name: _trace(value) for name, value in signature})


def _trace(value: Any) -> Any:
    if isinstance(value, Number):
        return Traced("load", (), torch.float64, Scope.TENSOR, (OPTIONS, value.slot), value.nonzero)
    return tuple(map(_trace, value)) if isinstance(value, tuple) else value


class GroupOptions:
    """Follows one parameter group, so that kernels always read today's numbers.

    Attributes:
        numbers: The value for each slot. Its `address` never changes.
        on_device: The tensor for each slot whose value lives on an accelerator.
    """

    def __init__(self, group: Group, algorithm: Algorithm) -> None:
        self.group, self.algorithm, self.rule = group, algorithm, algorithm.rule_of(group)
        self._names = tuple(name for name in algorithm.option_names if name in group)
        self._absent = frozenset(algorithm.option_names).difference(group)
        self._immutable = True  # no value can change in place
        self._get = itemgetter(*self._names)
        self._values = self._get(group)
        self.signature, numbers = self._parse(self._values)
        self.signature_key = _key_of(self.signature)  # quicker to hash
        self.numbers = np.array(numbers, dtype=np.float64)
        self.address: int = self.numbers.ctypes.data

    def refresh(self) -> bool:
        """Read the group again. False if its kernels no longer serve."""
        try:
            values = self._get(self.group)
        except KeyError:
            return False
        if self._absent and not self.group.keys().isdisjoint(self._absent):
            return False
        if self._immutable and (all(map(is_, values, self._values)) or self._follow(values)):
            self._values = values
            return True
        places = self.on_device.keys()
        signature, numbers = self._parse(values)
        if signature != self.signature or places != self.on_device.keys():
            self._immutable = False
            return False
        self.numbers[:] = numbers
        self._values = values
        return True

    def with_numbers(self, numbers: NDArray[np.float64]) -> "GroupOptions":
        """Options with the same signature, and these numbers."""
        other = GroupOptions(self.group, self.algorithm)
        other.numbers[:], other.on_device = numbers, {}
        return other

    def slot_of(self, name: str) -> int:
        slot: int = dict(self.signature)[name].slot
        return slot

    def by_name(self) -> SimpleNamespace:
        """The group's own values, for a function that is not traced."""
        return SimpleNamespace(**dict(zip(self._names, self._values, strict=True)))

    def as_tensor(self, slot: int, device: torch.device) -> torch.Tensor:
        """One number as a float64 tensor: on the CPU if it lives there, or else on `device`."""
        if slot in self.on_device:  # moved first, since its own device may have no float64
            return self.on_device[slot].detach().reshape(()).to(device).double()
        return self._number_tensors[slot]

    @cached_property
    def _number_tensors(self) -> tuple[torch.Tensor, ...]:
        return torch.from_numpy(self.numbers).unbind()

    def _follow(self, values: tuple[Any, ...]) -> bool:
        """The short way for what schedulers do: put one plain number in place of another."""
        for new, old, (_, number) in zip(values, self._values, self.signature, strict=False):
            if new is not old:
                is_plain = isinstance(new, float) or type(new) is int
                if not (is_plain and type(number) is Number) or number.nonzero == (not new):
                    return False
                self.numbers[number.slot] = new
        return True

    def _parse(self, values: tuple[Any, ...]) -> tuple[Signature, list[float]]:
        numbers: list[float] = []
        self.on_device: dict[int, torch.Tensor] = {}
        self._immutable = True
        named = zip(self._names, values, strict=True)
        parsed = [(name, self._parse_value(name, value, numbers)) for name, value in named]
        return (*parsed, ("ema_warmup", self.algorithm.ema_warmup)), numbers

    def _parse_value(self, name: str, value: Any, numbers: list[float]) -> Any:
        self._immutable &= isinstance(value, _IMMUTABLE)
        is_sequence = isinstance(value, Sequence) and not isinstance(value, (str, bytes))
        if is_sequence or math.prod(getattr(value, "shape", ())) > 1:
            return tuple(self._parse_value(name, item, numbers) for item in value)
        is_number = hasattr(value, "__float__") and not isinstance(value, (bool, np.bool_))
        if not is_number or name in _WIDTHS:
            return value
        if isinstance(value, torch.Tensor):
            if not value.is_cpu:  # reading it would wait for the device
                self.on_device[len(numbers)] = value
            value = value.item() if value.is_cpu else 1.0
        numbers.append(float(value))
        nonzero = None if name in self.rule.group_values else numbers[-1] != 0
        return Number(len(numbers) - 1, nonzero)
