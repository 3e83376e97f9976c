"""A group's options, split into flags, which shape a kernel, and numbers, which it reads."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import is_, itemgetter
from typing import Any, TypeAlias

import numpy as np
import torch

Group: TypeAlias = dict[str, Any]
# Each option's name with its value, in which a `Number` stands for every number.
Signature: TypeAlias = tuple[tuple[str, Any], ...]

_WIDTHS = ("state_bits", "weight_bits")  # numbers, but they shape the kernel
_IMMUTABLE = (float, int, str, type(None), np.generic)


@dataclass(frozen=True)
class Number:
    slot: int
    nonzero: bool


class GroupOptions:
    """Follows one parameter group, so that kernels always read today's numbers.

    Attributes:
        numbers: The value for each slot. Its address never changes.
        on_device: The tensor for each slot whose value lives on an accelerator.
    """

    def __init__(self, group: Group, names: Iterable[str]) -> None:
        self.group = group
        self._names = tuple(name for name in names if name in group)
        self._immutable = True  # no value can change in place
        self._get = itemgetter(*self._names)
        self._values = self._get(group)
        self.signature, numbers = self._parse(self._values)
        self.numbers = np.array(numbers, dtype=np.float64)

    def refresh(self) -> bool:
        """Read the group again. False if its kernels no longer serve."""
        values = self._get(self.group)
        if self._immutable and (all(map(is_, values, self._values)) or self._follow_floats(values)):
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

    def as_tensors(self) -> list[torch.Tensor]:
        """A float64 scalar for each slot, wherever its value lives."""
        on_host = torch.from_numpy(self.numbers).unbind()
        return [self.on_device.get(slot, x).detach().double() for slot, x in enumerate(on_host)]

    def _follow_floats(self, values: tuple[Any, ...]) -> bool:
        """The short way for what schedulers do: put one nonzero float in place of another."""
        for new, old, (_, number) in zip(values, self._values, self.signature, strict=True):
            if new is not old:
                if not (isinstance(new, float) and new and type(number) is Number and old):
                    return False
                self.numbers[number.slot] = new
        return True

    def _parse(self, values: tuple[Any, ...]) -> tuple[Signature, list[float]]:
        numbers: list[float] = []
        self.on_device: dict[int, torch.Tensor] = {}
        self._immutable = True

        def parse(name: str, value: Any) -> Any:
            self._immutable &= isinstance(value, (tuple, *_IMMUTABLE))
            if isinstance(value, (tuple, list)) or _size(value) > 1:
                return tuple(parse(name, item) for item in value)
            is_number = hasattr(value, "__float__") and not isinstance(value, (bool, np.bool_))
            if not is_number or name in _WIDTHS:
                return value
            if isinstance(value, torch.Tensor):
                if not value.is_cpu:  # reading it would wait for the device
                    self.on_device[len(numbers)] = value
                value = value.item() if value.is_cpu else 1.0
            numbers.append(float(value))
            return Number(len(numbers) - 1, numbers[-1] != 0)

        parsed = tuple(zip(self._names, map(parse, self._names, values), strict=True))
        return parsed, numbers


def _size(value: Any) -> int:
    return math.prod(getattr(value, "shape", ()))
