"""Traced values, flattened into the lists of operations that backends print or interpret."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from inertial.engine.tracing.trace import Scope, Traced, store

BLOCK = 128  # elements of a row that share a scale, in 8-bit state
COEFFICIENTS = "coefficients"  # scratch memory: an 8-byte slot for each value


class Op(NamedTuple):
    name: str
    args: tuple[int, ...]  # places of earlier operations
    dtype: torch.dtype
    scope: Scope
    detail: Any


# Operations in an order that can run. Every load comes before every store.
Ops = tuple[Op, ...]


@dataclass(frozen=True)
class Kernel:
    """`prepare` runs once for a tensor, and leaves coefficients for `update`, which sweeps it."""

    prepare: Ops
    update: Ops

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.prepare, self.update))

    @cached_property
    def pointers(self) -> dict[str, torch.dtype]:
        """The memory that it touches, by name, with the type of each element."""
        return {
            op.detail[0]: op.dtype
            for op in self.update + self.prepare
            if op.name in ("load", "store")
        }

    @cached_property
    def blocked(self) -> bool:
        """Whether it reads or writes 8-bit state, and so must go through each row by blocks."""
        return any(op.scope == Scope.BLOCK for op in self.update)

    @cached_property
    def coefficient_count(self) -> int:
        return sum(op.name == "store" and op.detail[0] == COEFFICIENTS for op in self.prepare)

    def __str__(self) -> str:
        return (
            f"once for each tensor:\n{_show(self.prepare)}\nfor each weight:\n{_show(self.update)}"
        )


def assemble(effects: Iterable[Traced], known: Mapping[int, Traced] | None = None) -> Kernel:
    """Order the work behind these stores, with all that a whole tensor shares in `prepare`.

    Args:
        known: For the `id` of each value that an earlier kernel works out, the load that reads it.
    """
    effects = list(effects)
    once = _Listing(known or {})
    sweep = _Listing(known or {}, hoist_into=once)
    update = sweep.finish([x for x in effects if x.scope != Scope.TENSOR])
    prepare = once.finish([x for x in effects if x.scope == Scope.TENSOR] + sweep.hoisted)
    return Kernel(prepare, update)


class _Listing:
    """Collects operations, each distinct one once."""

    def __init__(self, known: Mapping[int, Traced], hoist_into: "_Listing | None" = None) -> None:
        self._known = known
        self.hoisted: list[Traced] = []
        self._hoist_into = hoist_into
        self._slots: dict[int, int] = {}
        self._places: dict[Op, int] = {}
        self._seen: dict[int, tuple[int, Traced]] = {}  # holds the value, so its id stays its own

    def add(self, value: Traced) -> int:
        value = self._known.get(id(value), value)
        if id(value) not in self._seen:
            op = self._hoist(value) or Op(
                value.name, tuple(map(self.add, value.args)), value.dtype, value.scope, value.detail
            )
            self._seen[id(value)] = self._places.setdefault(op, len(self._places)), value
        return self._seen[id(value)][0]

    def _hoist(self, value: Traced) -> Op | None:
        """The load that stands for a value which the other listing works out."""
        stays = value.scope != Scope.TENSOR or value.name == "const" or value.dtype == torch.bool
        if stays or self._hoist_into is None:
            return None
        slot = self._slots.setdefault(self._hoist_into.add(value), len(self._slots))
        if slot == len(self.hoisted):
            self.hoisted.append(store(COEFFICIENTS, value, Scope.TENSOR, slot))
        return Op("load", (), value.dtype, Scope.TENSOR, (COEFFICIENTS, slot))

    def finish(self, effects: list[Traced]) -> Ops:
        for value in [effect.args[0] for effect in effects] + effects:
            self.add(value)
        return tuple(self._places)


def _show(ops: Ops) -> str:
    lines = []
    for place, op in enumerate(ops):
        detail = "{}[{}]".format(*op.detail) if isinstance(op.detail, tuple) else op.detail
        words = ([] if detail is None else [str(detail)]) + [f"v{arg}" for arg in op.args]
        dtype = str(op.dtype).removeprefix("torch.")
        result = "" if op.name in ("store", "total") else f"v{place}: {dtype} = "
        lines.append(f"    {result}{op.name}({', '.join(words)})")
    return "\n".join(lines)
