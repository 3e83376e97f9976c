"""Runs a list of operations as ordinary torch calls, on any device."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from inertial.engine.params import has_float64
from inertial.engine.tracing import BLOCK, Kernel, Op, Ops, Scope

# Tensors by the `detail` of the operation that loads, stores or sums them. Values that differ by
# element have shape (rows, width), and by block (rows, blocks).
Values = Mapping[Any, Tensor]
POSITION = None  # the key of the elements' places, whose operation has no detail


def cast(value: Tensor, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """`value.to(device, dtype)`, with float32 for float64 on a device that has none."""
    if dtype == torch.float64 and not has_float64(device or value.device):
        dtype = torch.float32
    return value.to(dtype) if device is None else value.to(dtype).to(device)


def sent(value: Tensor, device: torch.device) -> Tensor:
    """Arithmetic takes a CPU scalar as it is, but `where` and `copy_` would wait for the GPU."""
    if value.device == device:
        return value
    if not value.is_cpu or value.dim():
        return cast(value, value.dtype, device)
    return torch.full((), value.item(), dtype=value.dtype, device=device)


def _flush(value: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.hardshrink(value, torch.finfo(value.dtype).tiny, out=out)


def _divide(*args: Tensor, out: Tensor | None = None) -> Tensor:
    """Given a divisor on the CPU, CUDA would multiply by its reciprocal, which rounds otherwise."""
    return torch.div(*_together(args), out=out)


def _sqrt(value: Tensor, out: Tensor | None = None) -> Tensor:
    """torch's CPU root can be one unit off. NumPy's is exact, so the backends agree to the bit."""
    if type(value) is not Tensor or not value.is_cpu:
        return torch.sqrt(value, out=out)
    out = torch.empty_like(value) if out is None else out
    numbers = value.numpy()
    np.sqrt(numbers, out=numbers if out is value else out.numpy())
    return out


def _power(*args: Tensor) -> Tensor:
    """NumPy's too: torch's CPU power of many numbers can differ from its power of one."""
    if not all(x.is_cpu for x in args):
        return torch.pow(*_together(args))
    if not any(x.dim() for x in args):
        return torch.pow(*args)
    return torch.from_numpy(np.float_power(*(x.numpy() for x in args)))


def _logarithm(value: Tensor) -> Tensor:
    if not (value.is_cpu and value.dim()):
        return torch.log(value)
    return torch.stack([*map(torch.log, value)])


def _where(*args: Tensor, out: Tensor | None = None) -> Tensor:
    condition, then, otherwise = _together(args)
    return torch.where(condition, then, otherwise, out=out)


def _together(values: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    for value in values:
        if not value.is_cpu:
            return tuple(sent(x, value.device) for x in values)
    return values


def _block_max(value: Tensor) -> Tensor:
    padded = functional.pad(value, (0, -value.shape[1] % BLOCK))
    return padded.reshape(len(value), -1, BLOCK).amax(dim=-1)


def _widen(value: Tensor, shape: tuple[int, int]) -> Tensor:
    """A number for each block, row or tensor, repeated for each of its elements."""
    if value.dim() and value.shape[1] > 1:
        return value[..., None].expand(*value.shape, BLOCK).flatten(-2)[:, : shape[1]]
    return value.expand(shape)


# These take `out=`.
_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "abs")},
    **{name: getattr(torch, name) for name in ("lt", "le", "eq", "ne")},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{"shl": torch.bitwise_left_shift, "shr": torch.bitwise_right_shift},
    **{"div": _divide, "sqrt": _sqrt, "flush": _flush, "where": _where},
}


class _Call(NamedTuple):
    place: int
    function: Callable[..., Tensor]
    args: tuple[int, ...]
    widened: tuple[int, ...]  # those of the arguments that must be repeated for each element
    spent: tuple[int, ...]  # the values that nothing later needs
    reuses: int | None  # one of them, whose memory can take the result
    stored_to: Any  # the key of the memory that can take the result, as nothing later reads it


class Interpreter:
    """Each operation is a pass over memory, so it writes in place wherever it safely can.

    Attributes:
        inputs: The operations whose values the caller must give.
    """

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._users: dict[int, list[int]] = defaultdict(list)
        for place, op in enumerate(ops):
            for arg in op.args:
                self._users[arg].append(place)
        given = {at: op for at, op in enumerate(ops) if op.name in ("load", "field", "position")}
        self.inputs = list(given.values())
        self._input_places = {op.detail: at for at, op in given.items()}
        self._outputs = {op.detail: op.args[0] for op in ops if op.name in ("store", "total")}
        with torch.inference_mode(False):
            self._constants = [
                torch.tensor(op.detail, dtype=op.dtype, device="cpu")
                if op.name == "const"
                else None
                for op in ops
            ]
        self._calls = [
            self._plan_call(place, op)
            for place, op in enumerate(ops)
            if op.args and op.name not in ("store", "total")
        ]
        self._start_in_targets()
        # One store could change what another is about to write.
        self._borrowed = {at for at in self._outputs.values() if ops[at].name in ("load", "view")}

    def run(
        self, inputs: Values, targets: Values | None = None, shape: tuple[int, int] = (1, 1)
    ) -> dict[Any, Tensor]:
        """The value for each store, and each value that is to be summed.

        Args:
            targets: Memory that a store's value may be written straight into. None forbids all
                writing in place, which tensor subclasses may not support.
        """
        values: list[Any] = self._constants.copy()
        for key, place in self._input_places.items():
            values[place] = inputs[key]
        for place, function, args, widened, spent, reuses, stored_to in self._calls:
            given = [values[arg] for arg in args]
            for at in widened:
                given[at] = _widen(given[at], shape)
            if targets is not None and stored_to in targets:
                values[place] = function(*given, out=targets[stored_to])
            elif targets is not None and reuses is not None:
                values[place] = function(*given, out=values[reuses])
            else:
                values[place] = function(*given)
            for arg in spent:
                values[arg] = None
        for place in self._borrowed:
            values[place] = values[place].clone()
        return {key: values[place] for key, place in self._outputs.items()}

    def _plan_call(self, place: int, op: Op) -> _Call:
        ops, by_element = self._ops, op.scope == Scope.ELEMENT
        function: Any = {
            **_ELEMENTWISE,
            "pow": _power,
            "log": _logarithm,
            "block_max": _block_max,
            "cast": partial(cast, dtype=op.dtype)
            if op.dtype == torch.float64
            else partial(Tensor.to, dtype=op.dtype),
            "view": partial(Tensor.view, dtype=op.dtype),
        }[op.name]
        args = op.args
        if op.name in ("add", "mul", "and", "or", "xor") and ops[args[0]].scope == Scope.TENSOR:
            args = args[::-1]  # only the second argument may be on the CPU where `out` is not
        widened = [
            at
            for at, arg in enumerate(args)
            if (by_element and ops[arg].scope == Scope.BLOCK)
            or (op.name == "block_max" and ops[arg].scope != Scope.ELEMENT)
        ]
        spent = tuple(arg for arg in op.args if self._users[arg][-1] == place)
        reuses = stored_to = None
        if self._takes_out(op, args):
            own = (x for x in spent if ops[x].name in _ELEMENTWISE and self._is_free(x, place))
            reuses = next(
                (x for x in own if (ops[x].scope, ops[x].dtype) == (op.scope, op.dtype)), None
            )
            stores = (ops[x].detail for x in self._users[place] if ops[x].name == "store")
            free = (x for x in stores if self._is_free(self._input_places.get(x, -1), place))
            stored_to = next(free, None)
        return _Call(place, function, args, tuple(widened), spent, reuses, stored_to)

    def _start_in_targets(self) -> None:
        """Where a temporary turns into a stored value, let it lie in the target from the start."""
        ends_in: dict[int | None, Any] = {}
        for at, call in reversed(list(enumerate(self._calls))):
            key = call.stored_to or ends_in.get(call.place)
            can_write = self._takes_out(self._ops[call.place], call.args)
            if key and can_write and self._is_free(self._input_places.get(key, -1), call.place):
                self._calls[at], ends_in[call.reuses] = call._replace(stored_to=key), key

    def _takes_out(self, op: Op, args: tuple[int, ...]) -> bool:
        is_first_large = self._ops[args[0]].scope != Scope.TENSOR
        return op.scope == Scope.ELEMENT and op.name in _ELEMENTWISE and is_first_large

    def _is_free(self, value: int, place: int) -> bool:
        """Whether nothing after `place` reads the value's memory."""
        return all(x <= place and self._ops[x].name != "view" for x in self._users[value])


@cache
def interpreters(kernel: Kernel) -> tuple[Interpreter, Interpreter]:
    """For its `prepare` and its `update`."""
    return Interpreter(kernel.prepare), Interpreter(kernel.update)
