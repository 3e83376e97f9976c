"""The LLVM instructions for each operation, on single numbers or on vectors."""

from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from inertial.engine.native import WORD
from inertial.engine.tracing import COMPARISONS, Op, Ops, Scope

# Lanes of the main loop, and of the loops for what is left. Narrow types pack whole registers.
WIDTHS, NARROW_WIDTHS = (16, 1), (32, 8, 1)
AHEAD = 192  # elements to prefetch. It pays only for narrow types, whose loops are long

INT = ir.IntType(32)
TYPES = {
    torch.float64: ir.DoubleType(),
    torch.float32: ir.FloatType(),
    torch.int32: INT,
    torch.int16: ir.IntType(16),
    torch.int8: ir.IntType(8),
}
_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTEGER = {"and": "and_", "or": "or_", "shr": "ashr"}
_INTRINSICS = {"sqrt": "sqrt", "abs": "fabs", "pow": "pow", "log": "log"}
_SYMBOLS = dict(zip(COMPARISONS, ("<", "<=", "==", "!="), strict=True))


class Instructions:
    """Emits operations on the tensors that one row of the table points to."""

    def __init__(self, builder: Any, ops: Ops, columns: tuple[str, ...], row: Any) -> None:
        self.builder, self.ops = builder, ops
        table = builder.inttoptr(row, WORD.as_pointer())
        self.row = {x: builder.load(builder.gep(table, [WORD(i)])) for i, x in enumerate(columns)}

    def operation(self, op: Op, args: list[Any], index: Any, lanes: int) -> Any:
        b, is_float = self.builder, op.dtype.is_floating_point
        match op.name:
            case "const":
                return TYPES[op.dtype](op.detail)
            case "field":
                return b.trunc(self.row[op.detail], INT)
            case "position":
                first = self.splat(b.trunc(index, INT), lanes)
                return b.add(first, first.type(list(range(lanes)))) if lanes > 1 else first
            case "load":
                if lanes == NARROW_WIDTHS[0]:
                    self._prefetch(op, index, lanes)
                return b.load(self._place(op, index, lanes), align=1)
            case "store":
                return b.store(args[0], self._place(op, index, lanes), align=1)
            case "where":
                return b.select(*args)
            case "view":
                return b.bitcast(args[0], vector(TYPES[op.dtype], lanes))
            case "cast":
                return self._cast(args[0], self.ops[op.args[0]].dtype, op.dtype, lanes)
            case "flush":
                tiny, zero = (
                    self.splat(TYPES[op.dtype](x), lanes) for x in (torch.finfo(op.dtype).tiny, 0)
                )
                size = self._intrinsic("fabs", op.dtype, args, lanes)
                return b.select(b.fcmp_ordered("<=", size, tiny), zero, args[0])
            case name if name in _INTRINSICS:
                return self._intrinsic(_INTRINSICS[name], op.dtype, args, lanes)
            case name if name in _SYMBOLS:
                if not self.ops[op.args[0]].dtype.is_floating_point:
                    return b.icmp_signed(_SYMBOLS[name], *args)
                return (b.fcmp_unordered if name == "ne" else b.fcmp_ordered)(_SYMBOLS[name], *args)
        return getattr(b, _FLOAT[op.name] if is_float else _INTEGER.get(op.name, op.name))(*args)

    def _prefetch(self, op: Op, index: Any, lanes: int) -> None:
        b, size = self.builder, op.dtype.itemsize
        kind = ir.FunctionType(ir.VoidType(), [TYPES[torch.int8].as_pointer(), INT, INT, INT])
        prefetch = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
        here = b.add(self.row[op.detail[0]], b.mul(index, WORD(size)))
        for line in range(0, lanes * size, 64):
            ahead = b.inttoptr(b.add(here, WORD(AHEAD * size + line)), kind.args[0])
            b.call(prefetch, [ahead, INT(0), INT(3), INT(1)])

    def _cast(self, value: Any, source: torch.dtype, target: torch.dtype, lanes: int) -> Any:
        wider = target.itemsize > source.itemsize
        instruction = {
            (True, True): "fpext" if wider else "fptrunc",
            (False, False): "sext" if wider else "trunc",
            (True, False): "fptosi",
            (False, True): "sitofp",
        }[source.is_floating_point, target.is_floating_point]
        return getattr(self.builder, instruction)(value, vector(TYPES[target], lanes))

    def _intrinsic(self, name: str, dtype: torch.dtype, args: list[Any], lanes: int) -> Any:
        suffix = f"{f'v{lanes}' if lanes > 1 else ''}f{8 * dtype.itemsize}"
        kind = ir.FunctionType(args[0].type, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(
            self.builder.module, kind, f"llvm.{name}.{suffix}"
        )
        return self.builder.call(function, args)

    def combine(self, op: Op, first: Any, second: Any) -> Any:
        b = self.builder
        if op.name == "total":
            return b.fadd(first, second)
        return b.select(b.icmp_signed(">", first, second), first, second)

    def fold(self, op: Op, value: Any) -> Any:
        """Reduce a vector to one number, by halves."""
        if not isinstance(value.type, ir.VectorType):
            return value
        while (count := value.type.count // 2) > 0:
            picks = (ir.VectorType(INT, count)(list(range(at, at + count))) for at in (0, count))
            value = self.combine(op, *(self.builder.shuffle_vector(value, value, x) for x in picks))
        return self.builder.extract_element(value, INT(0))

    def splat(self, value: Any, lanes: int) -> Any:
        if lanes == 1:
            return value
        b = self.builder
        first = b.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, INT(0))
        return b.shuffle_vector(first, first, ir.VectorType(INT, lanes)(None))

    def _place(self, op: Op, index: Any, lanes: int) -> Any:
        name, slot = op.detail
        if op.scope == Scope.TENSOR:
            return self.pointer(
                self.builder.add(self.row[name], WORD(8 * slot)), op.dtype, WORD(0), 1
            )
        return self.pointer(self.row[name], op.dtype, index, lanes)

    def pointer(self, address: Any, dtype: torch.dtype, index: Any, lanes: int) -> Any:
        b, kind = self.builder, TYPES[dtype]
        element = b.gep(b.inttoptr(address, kind.as_pointer()), [index])
        return b.bitcast(element, vector(kind, lanes).as_pointer())


def vector(kind: Any, lanes: int) -> Any:
    return ir.VectorType(kind, lanes) if lanes > 1 else kind
