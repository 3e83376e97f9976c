"""Two changes to torch's operators, made while the Hessian's products are taken."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from inertial.engine import private
from inertial.tuning.run import HALF

# The arguments from which each operator of a backward pass tells the side of a kink.
_SIDE_ARGUMENTS = {
    "threshold_backward": (1,),
    "leaky_relu_backward": (1,),
    "hardtanh_backward": (1,),
    "hardsigmoid_backward": (1,),
    "max_pool2d_with_indices_backward": (7,),
    "max_pool3d_with_indices_backward": (7,),
    "adaptive_max_pool2d_backward": (2,),
    "adaptive_max_pool3d_backward": (2,),
    "sgn": (0,),
    "sign": (0,),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), (0, 1)),
}


def intercepting(handle: Callable[[Any, list[Any], dict[str, Any]], Any]) -> Any:
    """A context in which each of torch's operators is run as `handle(operator, args, kwargs)`."""
    mode = _mode_class(private.need("DispatchMode", "diagnose"))()
    mode.handle = handle
    return mode


@cache
def _mode_class(base: Any) -> Any:
    class Mode(base):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.handle(func, list(args), kwargs or {})

    return Mode


class SameSides:
    """Keep every pass on the sides of ReLU's and other kinks that the first pass took.

    Crossing a kink makes the gradient jump, and over a short step the jumps drown the curvature.
    """

    def __init__(self) -> None:
        self._first: dict[tuple[Any, ...], Tensor] = {}
        self._calls: defaultdict[Any, int] = defaultdict(int)
        self._in_backward = False

    def run_pass(self, forward: Callable[[], Tensor]) -> None:
        self._calls.clear()
        with intercepting(self._run):
            self._in_backward = False
            loss = forward()
            self._in_backward = True
            loss.backward()

    def _run(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        # Going forward a kink costs less, so only the two commonest are held there.
        if name in ("relu", "relu_"):
            off = self._as_first(name, args[0] <= 0)
            return args[0].masked_fill_(off, 0) if name == "relu_" else args[0].masked_fill(off, 0)
        if name == "max_pool2d_with_indices":
            values, indices = func(*args, **kwargs)
            picked = args[0].flatten(-2).gather(-1, self._as_first(name, indices).flatten(-2))
            return values.copy_(picked.view(values.shape)), indices
        for position in _SIDE_ARGUMENTS.get(name, ()) if self._in_backward else ():
            if isinstance(args[position], Tensor):
                args[position] = self._as_first(name, args[position])
        return func(*args, **kwargs)

    def _as_first(self, name: str, side: Tensor) -> Tensor:
        kind = (name, side.shape, side.dtype)
        self._calls[kind] += 1
        call = (*kind, self._calls[kind])
        if call not in self._first:
            self._first[call] = side.clone()
        return self._first[call]


class NoHalfPrecision:
    """Turn casts to 16 bits, autocast's among them, into casts to float32.

    `needed` tells whether there were any, and `bytes_made` adds up the sizes of all results.
    """

    def __init__(self) -> None:
        self.needed, self.bytes_made = False, 0

    def __call__(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("dtype") in HALF:
            self.needed = True
            kwargs = kwargs | {"dtype": torch.float32}
        result = func(*args, **kwargs)
        for part in result if isinstance(result, tuple | list) else [result]:
            if isinstance(part, Tensor) and not func.is_view:
                self.bytes_made += part.numel() * part.element_size()
        return result
