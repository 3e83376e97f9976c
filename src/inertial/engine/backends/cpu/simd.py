"""Prints a list of operations as a vector loop, inside a Numba function.

Numba would vectorise simple rules by itself, but not maxima over blocks or sums, and only after
a second's compiling. Emitting the vectors takes a tenth of that, and never falls back to scalars.
Nothing is reordered or contracted, so results depend on neither the CPU nor the thread count.
"""

from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from inertial.engine.backends.cpu.instructions import (
    INT,
    NARROW_WIDTHS,
    TYPES,
    WIDTHS,
    Instructions,
    vector,
)
from inertial.engine.native import WORD, compile_function
from inertial.engine.tracing import BLOCK, Op, Ops, Scope


@cache
def compile_ops(ops: Ops, columns: tuple[str, ...]) -> Any:
    """Compile `function(row, start, stop, total)`, which sweeps part of one row of the table.

    It adds its sums to the floats at the address `total`.
    """

    def sweep(_: Any, row: Any, start: Any, stop: Any, total: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            _Loops(builder, ops, columns, args[0]).emit(*args[1:])
            return context.get_dummy_value()

        return types.void(*[types.int64] * 4), emit

    body = intrinsic(sweep)
    return compile_function(lambda row, start, stop, total: body(row, start, stop, total))


class _Loops(Instructions):
    """Emits the loops. `outer` holds the values that are fixed within the loop being emitted."""

    def __init__(self, builder: Any, ops: Ops, columns: tuple[str, ...], row: Any) -> None:
        super().__init__(builder, ops, columns, row)
        self.outer: dict[int, Any] = {}
        narrow = any(op.dtype in (torch.int8, torch.int16) for op in ops)
        self.widths = NARROW_WIDTHS if narrow else WIDTHS
        self.late = _second_pass(ops)
        loaded: set[int] = set()
        for place, op in enumerate(ops):
            if (op.name == "load" and op.scope != Scope.TENSOR) or loaded.intersection(op.args):
                loaded.add(place)
        needed_late = {
            arg for x in self.late if ops[x].scope == Scope.ELEMENT for arg in ops[x].args
        }
        self.carried = {
            place: cgutils.alloca_once(builder, TYPES[ops[place].dtype], size=BLOCK)
            for place in sorted((needed_late & loaded) - self.late)
            if ops[place].scope == Scope.ELEMENT
        }
        for room in self.carried.values():
            room.align = 64  # a vector that straddles two cache lines is slow to read back

    def emit(self, start: Any, stop: Any, total: Any) -> None:
        self._scalars(Scope.TENSOR, late=False, index=None)
        if any(op.scope == Scope.BLOCK for op in self.ops):
            self._blocks(start, stop, total)
        elif any(op.scope == Scope.ELEMENT for op in self.ops):
            self._add_sums(self._elements(start, stop, late=False), total)

    def _add_sums(self, reductions: dict[int, Any], total: Any) -> None:
        b = self.builder
        for place, value in reductions.items():
            if (op := self.ops[place]).name == "total":
                cell = self.pointer(total, op.dtype, WORD(op.detail), 1)
                b.store(b.fadd(b.load(cell), value), cell)

    def _blocks(self, start: Any, stop: Any, total: Any) -> None:
        b, length = self.builder, self.row["row_length"]
        per_row = b.udiv(b.add(length, WORD(BLOCK - 1)), WORD(BLOCK))
        with cgutils.for_range_slice(b, start, stop, WORD(1)) as (block, _):
            column = b.mul(b.urem(block, per_row), WORD(BLOCK))
            first = b.add(b.mul(b.udiv(block, per_row), length), column)
            rest = b.sub(length, column)
            last = b.add(first, b.select(b.icmp_signed("<", rest, WORD(BLOCK)), rest, WORD(BLOCK)))
            self._scalars(Scope.BLOCK, late=False, index=block)
            reductions = self._elements(first, last, late=False)
            self._add_sums(reductions, total)
            self.outer |= reductions
            self._scalars(Scope.BLOCK, late=True, index=block)
            self._elements(first, last, late=True)

    def _scalars(self, scope: Scope, late: bool, index: Any) -> None:
        for place, op in enumerate(self.ops):
            if op.scope == scope and (place in self.late) == late and op.name != "block_max":
                self.outer[place] = self.operation(op, [self.outer[x] for x in op.args], index, 1)

    def _elements(self, start: Any, stop: Any, late: bool) -> dict[int, Any]:
        """Whole vectors, then single elements. Returns the value of each reduction."""
        b, ops = self.builder, self.ops
        reductions = [
            i for i, op in enumerate(ops) if op.name in ("block_max", "total") and not late
        ]
        results = {x: self._zeroed(ops[x], 1) for x in reductions}
        first = start
        for lanes in self.widths:
            last = b.add(first, b.and_(b.sub(stop, first), WORD(-lanes)))
            with b.if_then(b.icmp_signed("<", first, last)):
                running = {x: self._zeroed(ops[x], lanes) for x in reductions}
                with cgutils.for_range_slice(b, first, last, WORD(lanes)) as (index, _):
                    self._body(index, b.sub(index, start), lanes, late, running)
                    latch = b.basic_block
                _leave_as_written(latch.terminator)
                for x, at in results.items():
                    folded = self.fold(ops[x], b.load(running[x]))
                    b.store(self.combine(ops[x], b.load(at), folded), at)
            first = last
        return {x: b.load(at) for x, at in results.items()}

    def _zeroed(self, op: Op, lanes: int) -> Any:
        kind = vector(TYPES[op.dtype], lanes)
        variable = cgutils.alloca_once(self.builder, kind)
        self.builder.store(kind(None), variable)
        return variable

    def _body(
        self, index: Any, offset: Any, lanes: int, late: bool, running: dict[int, Any]
    ) -> None:
        b, values = self.builder, {}

        def carried(place: int) -> Any:
            pointer = b.gep(self.carried[place], [offset])
            return b.bitcast(pointer, vector(TYPES[self.ops[place].dtype], lanes).as_pointer())

        def value(place: int) -> Any:
            op = self.ops[place]
            if place not in values:
                if op.scope != Scope.ELEMENT:
                    values[place] = self.splat(self.outer[place], lanes)
                elif late and place in self.carried:
                    values[place] = b.load(carried(place), align=1)
                else:
                    values[place] = self.operation(op, list(map(value, op.args)), index, lanes)
            return values[place]

        if not late:
            for place in self.carried:
                b.store(value(place), carried(place), align=1)
        for place, at in running.items():
            op = self.ops[place]
            b.store(self.combine(op, b.load(at), value(op.args[0])), at)
        stores = [
            place
            for place, op in enumerate(self.ops)
            if (op.name, op.scope, place in self.late) == ("store", Scope.ELEMENT, late)
        ]
        for place in [self.ops[x].args[0] for x in stores] + stores:
            value(place)


def _second_pass(ops: Ops) -> set[int]:
    """The operations for the second of the two passes over a block.

    The first finds its maxima. All else waits, and so fills the time that the CPU needs to turn
    the maxima into scales.
    """
    early = {place for place, op in enumerate(ops) if op.name == "block_max"}
    late = set(early)
    for place in reversed(range(len(ops))):
        if place in early:
            early.update(ops[place].args)
    for place, op in enumerate(ops):
        waits = early and place not in early and op.scope == Scope.ELEMENT
        if waits or late.intersection(op.args):
            late.add(place)
    return late


def _leave_as_written(back_edge: Any) -> None:
    """Tell LLVM not to vectorise or unroll a loop, which would only cost compile time."""
    module = back_edge.module
    hints = [
        module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")]),
        module.add_metadata([ir.MetaDataString(module, "llvm.loop.isvectorized"), INT(1)]),
    ]
    loop = module.add_metadata([INT(len(module.metadata)), *hints])
    loop.operands = (loop, *hints)  # a loop's node starts with itself
    back_edge.set_metadata("llvm.loop", loop)
