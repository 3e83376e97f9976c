"""Values that remember the arithmetic that made them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
import torch


class Scope(IntEnum):
    """How often a value changes along a tensor."""

    TENSOR = 0
    BLOCK = 1
    ELEMENT = 2


Operand: TypeAlias = "Traced | float"
COMPARISONS = ("lt", "le", "eq", "ne")


def _operator(name: str, swap: bool = False) -> Callable[["Traced", Operand], "Traced"]:
    def method(self: "Traced", other: Operand) -> "Traced":
        args = _promote(other, self) if swap else _promote(self, other)
        if name not in ("and", "or", "xor") and args[0].dtype == torch.bool:
            args = tuple(arg.to(torch.float64) for arg in args)
        return apply(name, *args, dtype=torch.bool if name in COMPARISONS else None)

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Traced:
    """The result of operation `name` on `args`. `detail` is a literal, or a place in memory."""

    name: str
    args: tuple["Traced", ...]
    dtype: torch.dtype
    scope: Scope
    detail: Any = None
    nonzero: bool | None = None  # known only for an option, which an `if` may therefore test

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __neg__(self) -> "Traced":
        return self * -1

    def __invert__(self) -> "Traced":
        return self == 0

    def __abs__(self) -> "Traced":
        return apply("abs", self)

    def __pow__(self, exponent: Operand) -> "Traced":
        if not isinstance(exponent, Traced):
            if exponent < 0:
                return 1 / self**-exponent
            if exponent == 0.5:
                return apply("sqrt", self)
            if exponent in (1, 2, 3, 4):
                return self if exponent == 1 else self * self ** (exponent - 1)
        return _power(self, exponent)

    def __rpow__(self, base: float) -> "Traced":
        return _power(base, self)

    def __bool__(self) -> bool:
        if self.nonzero is None:
            raise TypeError(
                "in a rule, `if` can test a flag, or an option for being nonzero "
                "(`if options.momentum:`); use where(condition, a, b) for anything else"
            )
        return self.nonzero

    def __array_ufunc__(self, function: Any, method: str, *args: Any) -> "Traced":
        return self.__array_function__(function, (), args, {})

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "Traced":
        if function not in _PRIMITIVES:
            raise TypeError(
                f"a rule cannot call {function.__name__}: it has arithmetic, comparisons, "
                "abs, sqrt, log, sign, where, maximum, minimum, tensor_sum, global_sum and whole"
            )
        return _PRIMITIVES[function](*args, **kwargs)

    def to(self, dtype: torch.dtype) -> "Traced":
        if dtype == self.dtype:
            return self
        if self.dtype == torch.bool:
            return where(self, constant(1, dtype), 0)
        return apply("cast", self, dtype=dtype)

    def view(self, dtype: torch.dtype) -> "Traced":
        """The same bits as another type."""
        return apply("view", self, dtype=dtype)


def apply(name: str, *args: Traced, dtype: torch.dtype | None = None) -> Traced:
    return Traced(name, args, dtype or args[-1].dtype, max(arg.scope for arg in args))


def constant(value: float, dtype: torch.dtype) -> Traced:
    if dtype.is_floating_point:
        return Traced("const", (), dtype, Scope.TENSOR, float(value))
    return Traced("const", (), dtype, Scope.TENSOR, (int(value) + 2**31) % 2**32 - 2**31)


def lift(value: Operand, dtype: torch.dtype) -> Traced:
    return value.to(dtype) if isinstance(value, Traced) else constant(value, dtype)


def _promote(*operands: Operand) -> tuple[Traced, ...]:
    """Literals and float64 coefficients take the type of the weights that they meet."""
    numbers = [x for x in operands if isinstance(x, Traced) and x.dtype != torch.bool]
    if numbers:
        dtype = max(numbers, key=lambda x: (x.scope, -x.dtype.itemsize)).dtype
    else:
        dtype = torch.float64
        if all(isinstance(x, (Traced, bool, np.bool_)) for x in operands):
            return tuple(x if isinstance(x, Traced) else constant(x, dtype) != 0 for x in operands)
    return tuple(lift(x, dtype) for x in operands)


def _power(base: Operand, exponent: Operand) -> Traced:
    power = apply("pow", *_promote(base, exponent))
    if power.scope != Scope.TENSOR:
        raise TypeError("a rule can raise a per-weight value only to the powers ±0.5 and ±1 to ±4")
    return power


def _logarithm(value: Traced) -> Traced:
    if value.scope != Scope.TENSOR:
        raise TypeError("a rule can take the logarithm of options and counts, not of each weight")
    return apply("log", value.to(torch.float64))


def where(condition: "Traced | bool", then: Operand, otherwise: Operand) -> Traced:
    branches = _promote(then, otherwise)
    if not isinstance(condition, Traced):
        return branches[0 if condition else 1]
    return apply("where", condition if condition.dtype == torch.bool else condition != 0, *branches)


def _maximum(first: Operand, second: Operand) -> Traced:
    a, b = _promote(first, second)
    return where((a > b) | (a != a), a, b)


def _minimum(first: Operand, second: Operand) -> Traced:
    a, b = _promote(first, second)
    return where((a < b) | (a != a), a, b)


def clamp(value: Traced, low: "Operand | None" = None, high: "Operand | None" = None) -> Traced:
    """One instruction a bound. A NaN value stays NaN; a NaN bound is ignored."""
    if low is not None:
        value = where(value < low, low, value)
    return value if high is None else where(value > high, high, value)


_PRIMITIVES: dict[Any, Callable[..., Traced]] = {
    np.sqrt: lambda x: apply("sqrt", x),
    np.log: _logarithm,
    np.sign: lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    np.absolute: abs,
    np.where: where,
    np.maximum: _maximum,
    np.minimum: _minimum,
    # A NumPy scalar on the left of an operator arrives here.
    np.add: _operator("add"),
    np.subtract: _operator("sub"),
    np.multiply: _operator("mul"),
    np.divide: _operator("div"),
    np.power: _power,
    np.less: _operator("lt"),
    np.less_equal: _operator("le"),
    np.greater: _operator("lt", swap=True),
    np.greater_equal: _operator("le", swap=True),
    np.equal: _operator("eq"),
    np.not_equal: _operator("ne"),
}


def load(pointer: str, dtype: torch.dtype, scope: Scope = Scope.ELEMENT, slot: int = 0) -> Traced:
    return Traced("load", (), dtype, scope, (pointer, slot))


def store(pointer: str, value: Traced, scope: Scope = Scope.ELEMENT, slot: int = 0) -> Traced:
    return Traced("store", (value,), value.dtype, scope, (pointer, slot))


def field(name: str) -> Traced:
    """An integer that describes the tensor: see `Geometry.fields`."""
    return Traced("field", (), torch.int32, Scope.TENSOR, name)


def position() -> Traced:
    """The element's place in its tensor, modulo 2³²."""
    return Traced("position", (), torch.int32, Scope.ELEMENT)


def block_max(value: Traced) -> Traced:
    """The largest of a block's non-negative integers."""
    return Traced("block_max", (value,), value.dtype, Scope.BLOCK)


def total(value: Traced, slot: int) -> Traced:
    """Add the value up over the tensor, as one of the kernel's results."""
    return Traced("total", (value,), value.dtype, Scope.ELEMENT, slot)


def nodes(values: Iterable[Traced]) -> list[Traced]:
    """The values and all that they were made from, each once, and each after its arguments."""
    found: dict[int, Traced] = {}
    for value in values:
        _visit(value, found)
    return list(found.values())


def _visit(value: Traced, found: dict[int, Traced]) -> None:
    if id(value) not in found:
        for arg in value.args:
            _visit(arg, found)
        found[id(value)] = value


def pointers(values: Iterable[Traced]) -> set[str]:
    """The names of the memory that is read or written in working these values out."""
    return {x.detail[0] for x in nodes(values) if x.name in ("load", "store")}
