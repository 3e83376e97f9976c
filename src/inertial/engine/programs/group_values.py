"""The options that a rule itself updates, such as a count that a whole group shares."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from inertial.engine.tracing import (
    OPTIONS,
    TOTALS,
    GroupOptions,
    Scope,
    Traced,
    assemble,
    lift,
    store,
)

# Takes a group's numbers and the global sums, and returns each new value by name.
Advance = Callable[[Any, Any], dict[str, float]]

_ONLY_SHARED = "a GroupValue may depend only on options and global sums"
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "and": "&", "or": "|"}
_SYMBOLS |= {"xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_TEMPLATES = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _SYMBOLS.items()}
_TEMPLATES |= {"abs": "abs({0})", "sqrt": "np.sqrt({0})", "log": "np.log({0})"}
_TEMPLATES["where"] = "{1} if {0} else {2}"


def group_stores(kept: Mapping[str, Traced | float]) -> list[Traced]:
    if any(isinstance(x, Traced) and x.scope != Scope.TENSOR for x in kept.values()):
        raise TypeError(_ONLY_SHARED)
    return [store(name, lift(value, torch.float64), Scope.TENSOR) for name, value in kept.items()]


def compile_advance(stores: list[Traced], known: Mapping[int, Traced]) -> Advance | None:
    """The arithmetic behind the new values as a Python function, since it runs at every step."""
    lines, results = [], []
    names: dict[str, Any] = {"np": np}
    for place, op in enumerate(assemble(stores, known).prepare):
        if op.name == "const":
            names[f"v{place}"] = np.float64(op.detail)  # NumPy's floats, so that 1/0 is inf
        elif op.name == "store":
            results.append(f"{op.detail[0]!r}: v{op.args[0]}")
        elif op.name != "load":
            lines.append(f"v{place} = " + _TEMPLATES[op.name].format(*(f"v{x}" for x in op.args)))
        elif op.detail[0] in (OPTIONS, TOTALS):
            lines.append("v{} = {}[{}]".format(place, *op.detail))
        else:
            raise TypeError(_ONLY_SHARED)
    body = "\n    ".join([*lines, f"return {{{', '.join(results)}}}"])
    exec(f"def advance({OPTIONS}, {TOTALS}):\n    {body}", names)
    return np.errstate(all="ignore")(names.pop("advance")) if results else None


def advance_group(advance: Advance, options: GroupOptions, totals: Sequence[float]) -> None:
    """Work out the group's new values, and write them to it."""
    for slot, value in options.on_device.items():
        options.numbers[slot] = value.item()
    specs, numbers = options.rule.group_values, options.numbers
    new = advance(numbers, np.array(totals) if len(totals) > 1 else totals)
    options.group.update({name: specs[name].type(value) for name, value in new.items()})
