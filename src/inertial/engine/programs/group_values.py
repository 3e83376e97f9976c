"""The options that a rule itself updates, such as a count that a whole group shares."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from inertial.engine.tracing import (
    OPTIONS,
    TOTALS,
    GroupOptions,
    Ops,
    Scope,
    Traced,
    assemble,
    lift,
    store,
)

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    **{
        "div": operator.truediv,
        "and": operator.and_,
        "or": operator.or_,
        "sqrt": np.sqrt,
        "log": np.log,
    },
    "where": lambda condition, then, otherwise: then if condition else otherwise,
}


def group_stores(kept: Mapping[str, Traced | float]) -> list[Traced]:
    return [store(name, lift(value, torch.float64), Scope.TENSOR) for name, value in kept.items()]


def group_operations(stores: list[Traced], known: Mapping[int, Traced]) -> Ops:
    """The arithmetic behind the new values, which may read only options and global sums."""
    ops = assemble(stores, known).prepare
    if read := {op.detail[0] for op in ops if op.name == "load"} - {OPTIONS, TOTALS}:
        raise TypeError(
            f"a GroupValue may depend only on options and global sums, not on {sorted(read)}"
        )
    return ops


def advance_group(ops: Ops, options: GroupOptions, totals: Sequence[float]) -> None:
    """Work out the group's new values, and write them to it."""
    values: list[Any] = []
    new = {}
    with np.errstate(all="ignore"):  # NumPy's floats, so that 1/0 is inf, as in a kernel
        for name, args, _, _, detail in ops:
            if name in _FUNCTIONS:
                value = _FUNCTIONS[name](*[values[arg] for arg in args])
            elif name == "store":
                value = new[detail[0]] = options.rule.group_values[detail[0]].type(values[args[0]])
            elif name == "const":
                value = np.float64(detail)
            elif detail[0] == TOTALS:
                value = np.float64(totals[detail[1]])
            elif detail[1] in options.on_device:
                value = np.float64(options.on_device[detail[1]].item())
            else:
                value = options.numbers[detail[1]]
            values.append(value)
    options.group.update(new)
