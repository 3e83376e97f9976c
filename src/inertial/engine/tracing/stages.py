"""Cuts a traced step into stages wherever it looks across weights.

A stage is one sweep over memory. It works out again what it needs from the stages before it, but
for the results of their cuts, and only the last stage stores weights and state.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch

from inertial.engine.tracing.kernel import Kernel, assemble
from inertial.engine.tracing.trace import Scope, Traced, load, nodes, store, total
from inertial.rules import reductions

# The float64 cells that hold the results of cuts: TOTALS for all parameters, SUMS for each one.
TOTALS, SUMS = "totals", "sums"
CLIP_SLOT = 0  # of TOTALS. The step puts the clipping factor there, and NaN to skip itself

_LAST = 2**31
_calls = itertools.count(1)


class Cut(IntEnum):
    """What is done with a stage's results before the next stage runs."""

    TENSOR_SUM = 0
    WHOLE = 1
    GLOBAL_SUM = 2
    NONE = 3


class Turn(NamedTuple):
    """When a stage runs. The stages of all parameters run in the order of their turns.

    Attributes:
        round: How many global sums, one after another, it waits for. Clipping counts as the first.
        depth: How many other cuts it waits for within its round.
    """

    round: int
    depth: int
    cut: Cut


CLIPPING, FINAL = Turn(0, _LAST, Cut.GLOBAL_SUM), Turn(_LAST, _LAST, Cut.NONE)


@dataclass(frozen=True, eq=False)
class Stage:
    """One sweep.

    Attributes:
        slots: The cells that its sums go to, or the numbers of the stacks that it fills.
        functions: What to apply to each of those stacks.
        idle: It is for a parameter that has no gradient.
    """

    kernel: Kernel
    turn: Turn = FINAL
    slots: range = range(0)
    functions: tuple[reductions.StackFunction, ...] = ()
    idle: bool = False

    @property
    def sum_count(self) -> int:
        return 0 if self.functions else len(self.slots)


def stack_name(slot: int) -> str:
    """The name by which kernels know a parameter's place in a scratch stack."""
    return f"stack_{slot}"


def _cut(cut: Cut, value: Traced, function: reductions.StackFunction | None = None) -> Traced:
    if value.scope == Scope.TENSOR:
        raise TypeError(f"{cut.name.lower()} needs a value that differs from weight to weight")
    if function and value.dtype == torch.bool:
        raise TypeError("whole needs numbers, not a condition")
    if function:
        return Traced("cut", (value,), value.dtype, Scope.ELEMENT, (cut, next(_calls), function))
    wide = value.to(torch.float64)
    return Traced("cut", (wide,), wide.dtype, Scope.TENSOR, (cut, next(_calls), None))


reductions.tensor_sum.register(Traced, lambda x: _cut(Cut.TENSOR_SUM, x))
reductions.global_sum.register(Traced, lambda x: _cut(Cut.GLOBAL_SUM, x))
reductions.apply_to_whole.register(Traced, lambda x, function, _: _cut(Cut.WHOLE, x, function))


def split(
    values: Iterable[Traced], clipping: Traced | None
) -> tuple[list[Stage], dict[int, Traced]]:
    """The stages that must run before these values are known, and the load for each cut's result.

    Args:
        clipping: The global sum that clips the gradients, which comes before all else.
    """
    stages: list[Stage] = []
    known: dict[int, Traced] = {}
    used = {Cut.TENSOR_SUM: 0, Cut.WHOLE: 0, Cut.GLOBAL_SUM: CLIP_SLOT + 1}
    for turn, cuts in sorted(_turns(nodes(values), clipping).items()):
        cuts.sort(key=lambda x: x.detail[1])  # so that each parameter's n-th sum has one cell
        first = CLIP_SLOT if turn == CLIPPING else used[turn.cut]
        slots = range(first, first + len(cuts))
        used[turn.cut] = slots.stop
        effects = []
        for slot, cut in zip(slots, cuts, strict=True):
            if turn.cut is Cut.WHOLE:
                effects.append(store(stack_name(slot), cut.args[0]))
                known[id(cut)] = load(stack_name(slot), cut.dtype)
            else:
                effects.append(total(cut.args[0], slot - first))
                cells = SUMS if turn.cut is Cut.TENSOR_SUM else TOTALS
                known[id(cut)] = load(cells, cut.dtype, Scope.TENSOR, slot)
        functions = tuple(cut.detail[2] for cut in cuts if turn.cut is Cut.WHOLE)
        stages.append(Stage(assemble(effects, known), turn, slots, functions))
    return stages, known


def _turns(values: list[Traced], clipping: Traced | None) -> dict[Turn, list[Traced]]:
    """The cuts among the values, by the first turn in which each can be made."""
    ready: dict[int, tuple[int, int]] = {}  # the round and depth from which a value is known
    turns: dict[Turn, list[Traced]] = defaultdict(list)
    for value in values:
        round_, depth = max((ready[id(arg)] for arg in value.args), default=(1, 0))
        if value is clipping:
            turns[CLIPPING].append(value)
        elif value.name == "cut" and value.detail[0] is Cut.GLOBAL_SUM:
            if round_ == _LAST:
                raise TypeError("a rule cannot take a global_sum of what `whole` returns")
            turns[Turn(round_, _LAST, Cut.GLOBAL_SUM)].append(value)
            round_, depth = round_ + 1, 0
        elif value.name == "cut":
            if value.detail[0] is Cut.WHOLE and round_ != _LAST:
                round_, depth = _LAST, 0  # stacks are reused, so no global sum can come between
            turns[Turn(round_, depth, value.detail[0])].append(value)
            depth += 1
        ready[id(value)] = round_, depth
    return turns
