"""The values that each option may take."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from inertial.engine import (
    check_backend,
    check_differentiable,
    check_widths,
)


class Range(NamedTuple):
    """From `low` up to `high`, which is itself allowed only if `closed`."""

    low: float = 0.0
    high: float = math.inf
    closed: bool = False
    pair: bool = False  # two numbers are needed; otherwise one, or a tuple of any length
    positive: bool = False  # 0 is not allowed
    optional: bool = False  # None is allowed

    def __str__(self) -> str:
        opening, closing = "(" if self.positive else "[", "]" if self.closed else ")"
        return f"{opening}{self.low:g}, {self.high:g}{closing}"

    def check(self, name: str, value: Any) -> None:
        if value is None and self.optional:
            return
        is_pair = len(value) == 2 if is_sequence(value) else getattr(value, "shape", ()) == (2,)
        if self.pair and not is_pair:
            raise ValueError(f"Invalid {name}: {value!r}; it must be a pair in {self}")
        if self.pair or is_sequence(value):
            for index, item in enumerate(value):
                self._replace(pair=False).check(f"{name}[{index}]", item)
            return
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f"Tensor {name} must be 1-element, not {tuple(value.shape)}")
            value = value.item()
        if isinstance(value, str) or not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a number in {self}, not {value!r}")
        is_inside = self.low <= value < self.high or (self.closed and value == self.high)
        if not is_inside or (self.positive and value == 0):
            raise ValueError(
                f"Invalid {_LABELS.get(name, f'{name} value')}: {value}; it must be in {self}"
            )


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


# torch's words for them, which some programs look for.
_LABELS = {
    "lr": "learning rate",
    "eps": "epsilon value",
    "betas[0]": "beta parameter at index 0",
    "betas[1]": "beta parameter at index 1",
}
# Keywords of the optimizer as a whole, which no checkpoint restores.
NOT_IN_GROUPS = ("gradients", "ema_warmup")
# For any optimizer that has an option of that name.
COMMON = {
    "lr": Range(),
    "eps": Range(),
    "weight_decay": Range(),
    "momentum": Range(),
    "betas": Range(0, 1),
}


def check_group(
    group: dict[str, Any], ranges: Mapping[str, Range], numbers: Collection[str] = ()
) -> None:
    """Raise if an option is out of range, or if one of `numbers` is not one number."""
    for name in (*numbers, "ema_decay", "max_grad_norm"):
        if is_sequence(value := group.get(name)) or isinstance(value, str):
            raise TypeError(f"{name} must be a number, not {value!r}")
    for name, allowed in ranges.items():
        allowed.check(name, group[name])
    if group["ema_decay"] is not None:
        Range(0, 1, closed=True).check("ema_decay", group["ema_decay"])
    if (limit := group["max_grad_norm"]) is not None and not limit > 0:
        raise ValueError(
            f"Invalid max_grad_norm: {limit}; it must be in (0, inf]. Use None for no clipping"
        )
    check_widths(group["state_bits"], group["weight_bits"])
    check_backend(group["backend"])
    if group.get("differentiable"):
        check_differentiable(group)


@cache
def numbers_of(constructor: Callable[..., None]) -> tuple[str, ...]:
    """The arguments whose default is one number."""
    arguments = inspect.signature(constructor).parameters.values()
    return tuple(x.name for x in arguments if type(x.default) in (int, float))
