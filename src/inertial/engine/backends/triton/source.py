"""Prints a kernel's operations as Triton functions that reach their tensors through the table.

The table's "grad" and "weight" columns hold the address of a cell, and the cell this step's
address. So the table is uploaded once, and only the cells change.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import torch

from inertial.engine.backends import table
from inertial.engine.tracing import BLOCK, TOTALS, Kernel, Op, Ops, Scope, Stage

WARP = 32
PIECES = 4
VECTOR = 16  # bytes in the widest load
# They follow `table.columns` in each row: `table.units`, and the first program that sweeps it.
OWN_COLUMNS = ("units", "first_program")

_SYMBOLS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "shl": "<<", "shr": ">>"},
    **{"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
_CALLS = {"sqrt": "tl.sqrt", "abs": "tl.abs", "where": "tl.where", "pow": "power", "log": "tl.log"}
# For float32, the plain ones are approximations.
_EXACT_CALLS = {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn"}


def _runs(stage: Stage) -> str:
    """The test of whether a stage runs for a tensor. A NaN clipping factor skips the step."""
    if stage.sum_count:  # the factor may be the last step's
        return "grad != 0"
    return f"(grad {'==' if stage.idle else '!='} 0) & (factor == factor)"


class Source(NamedTuple):
    """The text of `name(table, owners, results)`.

    Attributes:
        share: How much one program does: tensors for "prepare", `table.units` for "sweep".
    """

    name: str
    text: str
    warps: int
    share: int


@cache
def print_prepare(stage: Stage) -> Source:
    """A thread for each tensor. `owners` lists the rows, and -1 pads it to whole warps."""
    printer = _Printer(stage.kernel, stage.kernel.prepare)
    lines = [
        f"owner = tl.load(owners + tl.program_id(0) * {WARP} + tl.arange(0, {WARP}))",
        *printer.read_row("tl.maximum(owner, 0)"),
        f"mask = (owner >= 0) & ({_runs(stage)})",
        *printer.operations(Scope.TENSOR, mask="mask"),
    ]
    return Source("prepare", _function("prepare", lines), warps=1, share=WARP)


@cache
def print_sweep(stage: Stage) -> Source:
    """A program for each tile of a tensor. `owners` has its row, and `results` its sums."""
    kernel, sums = stage.kernel, range(stage.sum_count)
    printer = _Printer(kernel, kernel.update)
    warps, tile = (8, 8192) if sums and len(printer.streams) == 1 else (4, 1024)
    share, locate = (tile // BLOCK, _locate_blocks) if kernel.blocked else (tile, _locate_elements)
    # Every access takes as many elements as the widest can, so none changes hands between threads.
    lanes = VECTOR // max(dtype.itemsize for dtype in printer.streams.values())
    misfit = " | ".join(
        [f"({'row_length' if kernel.blocked else '(stop - start)'} & {lanes - 1})"]
        + [f"({name} & {lanes * dtype.itemsize - 1})" for name, dtype in printer.streams.items()]
    )
    # Single loads need more registers than vectors do, so they take the tile in pieces.
    piece = share // PIECES
    work = [
        *printer.operations(Scope.TENSOR),
        f"start = (program - first_program) * {share}",
        f"stop = tl.minimum(start + {share}, units)",
        f"if ({misfit}) == 0:",
        *_indent([*locate(share), *printer.tile(lanes)]),
        "else:",
        "    while start < stop:",
        *_indent(_indent([*locate(piece), *printer.tile(1), f"start += {piece}"])),
    ]
    lines = [
        "program = tl.program_id(0)",
        *printer.read_row("tl.load(owners + program)"),
        *(f"total{at} = tl.full((), 0, tl.float64)" for at in sums),
        f"if {_runs(stage)}:",
        *_indent(work),
        *(f"tl.store(results + program * {len(sums)} + {at}, total{at})" for at in sums),
    ]
    return Source("sweep", _function("sweep", lines), warps, share)


@cache
def print_fold(clips: bool = False) -> Source:
    """A program for each sum, whose row says where its partial sums are and where it goes.

    With `clips`, what goes there is the clipping factor, and `results` gets the norm and the
    count of skipped steps.
    """
    lanes, wide = 2048, torch.float64
    names = ["first", "count", "stride", "target", *(["limit"] if clips else [])]
    finish = [f"tl.store({_pointer('target', wide)}, total)"]
    if clips:
        one, nan, inf, tiny = (_constant(x, wide) for x in (1.0, math.nan, math.inf, 1e-6))
        finish = [
            "norm = tl.sqrt(total)",
            f"factor = tl.load({_pointer('limit', wide)}) / (norm + {tiny})",
            f"factor = tl.where(norm < {inf}, tl.where(factor < {one}, factor, {one}), {nan})",
            f"tl.store({_pointer('target', wide)}, factor)",
            "tl.store(results, norm)",
            "skipped = tl.load(results + 1)",
            "tl.debug_barrier()",  # every thread must have read the old count
            f"tl.store(results + 1, tl.where(norm < {inf}, skipped, skipped + {one}))",
        ]
    lines = [
        f"row = table + tl.program_id(0) * {len(names)}",
        *(f"{name} = tl.load(row + {at})" for at, name in enumerate(names)),
        f"running = tl.full(({lanes},), 0, tl.float64)",
        "start = tl.full((), 0, tl.int64)",
        "while start < count:",
        f"    at = start + tl.arange(0, {lanes})",
        f"    partials = {_pointer('first', wide)} + at * stride",
        "    running += tl.load(partials, mask=at < count, other=0)",
        f"    start += {lanes}",
        "total = tl.reduce(running, 0, add)",
        *finish,
    ]
    return Source("fold", _function("fold", lines), warps=8, share=1)


def _locate_elements(elements: int) -> list[str]:
    """The work is `count` elements from `origin`, which has 64 bits, with a `lane` for each."""
    return [
        "origin = start",
        "count = (stop - start).to(tl.int32)",
        f"lane = tl.arange(0, {elements})",
    ]


def _locate_blocks(blocks: int) -> list[str]:
    """The same, with a line for each block. A block's number fits 32 bits, which divide faster."""
    return [
        f"per_row = ((row_length + {BLOCK - 1}) // {BLOCK}).to(tl.int32)",
        f"block = start.to(tl.int32) + tl.arange(0, {blocks})[:, None]",
        "inside = block < stop",
        f"column = (block % per_row).to(tl.int64) * {BLOCK}",
        "origin = (block // per_row).to(tl.int64) * row_length + column",
        f"count = tl.where(inside, tl.minimum(row_length - column, {BLOCK}).to(tl.int32), 0)",
        f"lane = tl.arange(0, {BLOCK})[None, :]",
    ]


class _Printer:
    """Value number n is `vn`. State has names of the user's choice, so it goes by its column."""

    def __init__(self, kernel: Kernel, ops: Ops) -> None:
        self._ops, self._is_blocked = ops, kernel.blocked
        self._names = {
            name: name if name in table.FIELDS else f"address{at}"
            for at, name in enumerate(table.columns(kernel))
        }
        self.streams = {
            self._names[op.detail[0]]: op.dtype
            for op in ops
            if op.name in ("load", "store") and op.scope == Scope.ELEMENT
        }

    def read_row(self, number: str) -> Iterator[str]:
        """The compiler drops the loads that nothing uses."""
        names = [*self._names.values(), *OWN_COLUMNS]
        yield f"row = table + {number} * {len(names)}"
        yield from (f"{name} = tl.load(row + {at})" for at, name in enumerate(names))
        yield from (f"{x} = tl.load({_pointer(x, torch.int64)})" for x in ("grad", "weight"))
        yield f"factor = tl.load({_pointer(TOTALS, torch.float64)})"

    def tile(self, lanes: int) -> Iterator[str]:
        """The work on one tile, given that all its bounds and addresses fall on whole `lanes`."""
        # Dividing and multiplying changes nothing, but proves the alignment to the compiler.
        yield f"offset = origin // {lanes} * {lanes} + lane"
        yield f"mask = lane < count // {lanes} * {lanes}"
        for name, dtype in self.streams.items():
            start = f"tl.multiple_of({_pointer(name, dtype)}, {lanes * dtype.itemsize})"
            yield f"{name}_elements = {start} + offset"
        yield from self.operations(Scope.BLOCK, Scope.ELEMENT)

    def operations(self, *scopes: Scope, mask: str | None = None) -> Iterator[str]:
        for place, op in enumerate(self._ops):
            if op.scope not in scopes:
                continue
            args = [f"v{arg}" for arg in op.args]
            if op.name == "total":
                terms = f"tl.where(mask, {args[0]}, 0)"
                terms = f"tl.reduce({terms}, 1, add)" if self._is_blocked else terms
                yield f"total{op.detail} += tl.reduce({terms}, 0, add)"
            elif op.name == "store":
                if op.scope == Scope.BLOCK:  # all the block's threads must have read the old value
                    yield "tl.debug_barrier()"
                pointer, guard = self._place(op, mask)
                yield f"tl.store({pointer}, {args[0]}, mask={guard})"
            elif op.name == "load":
                yield "v{} = tl.load({}, mask={})".format(place, *self._place(op, mask))
            else:
                yield f"v{place} = {_expression(op, args)}"

    def _place(self, op: Op, tensor_mask: str | None) -> tuple[str, str | None]:
        name, slot = self._names[op.detail[0]], op.detail[1]
        if op.scope == Scope.ELEMENT:
            return f"{name}_elements", "mask"
        if op.scope == Scope.BLOCK:
            return f"{_pointer(name, op.dtype)} + block", "inside"
        return _pointer(f"({name} + {8 * slot})", op.dtype), tensor_mask


def _expression(op: Op, args: list[str]) -> str:
    match op.name:
        case "const":
            return _constant(op.detail, op.dtype)
        case "field":
            return f"{op.detail}.to(tl.int32)"
        case "position":
            return "offset.to(tl.int32)"
        case "cast" | "view":
            return f"{args[0]}.to({_type(op.dtype)}, bitcast={op.name == 'view'})"
        case "flush":
            tiny = _constant(torch.finfo(op.dtype).tiny, op.dtype)
            return f"tl.where(tl.abs({args[0]}) <= {tiny}, 0, {args[0]})"
        case "block_max":
            return f"tl.reduce(tl.where(mask, {args[0]}, 0), 1, larger)[:, None]"
        case "and" | "or" | "xor" if op.dtype == torch.bool:
            # The interpreter turns a flag into a float when it broadcasts one.
            return "({1}.to(tl.int32) {0} {2}.to(tl.int32)) != 0".format(_SYMBOLS[op.name], *args)
        case name if name in _EXACT_CALLS and op.dtype == torch.float32:
            return f"{_EXACT_CALLS[name]}({', '.join(args)})"
        case name if name in _CALLS:
            return f"{_CALLS[name]}({', '.join(args)})"
    return f" {_SYMBOLS[op.name]} ".join(args)


def _constant(value: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return f"tl.full((), {value}, {_type(dtype)})"
    # By its bits: Triton has no literal for NaN, and drops the sign of zero.
    integer = torch.int32 if dtype == torch.float32 else torch.int64
    bits = torch.tensor(value, dtype=dtype, device="cpu").view(integer).item()
    return f"{_constant(bits, integer)}.to({_type(dtype)}, bitcast=True)"


def _type(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "tl.")


def _pointer(address: str, dtype: torch.dtype) -> str:
    return f"{address}.to(tl.pointer_type({_type(dtype)}))"


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _function(name: str, lines: list[str]) -> str:
    return "\n".join([f"def {name}(table, owners, results):", *_indent(lines), ""])
