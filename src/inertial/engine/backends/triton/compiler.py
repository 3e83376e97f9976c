"""Turns printed source into something to launch. Only this module imports Triton."""

import hashlib
import linecache
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from inertial.engine.backends.triton.source import Source

_SIGNATURE = {"table": "*i64", "owners": "*i32", "results": "*fp64"}
# The other backends round every product, keep subnormals, and let integers wrap around.
_EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}


def is_interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


@cache
def load(source: Source, device: torch.device) -> Any:
    """A function to launch as `function[grid](*args)`. Nothing runs here, and nothing is tuned."""
    if device.type == "cpu":
        return _Interpreted(source)
    with torch.cuda.device(device):
        compiled = compile_for(source, triton.runtime.driver.active.get_current_target())
        compiled[1, 1, 1]  # builds the launcher and loads the code, either of which may fail
    return compiled


def compile_for(source: Source, target: Any) -> Any:
    """`target` is a `GPUTarget`, which need not be present."""
    function = triton.JITFunction(_define(source, libdevice.pow))
    # Unless it is told that it may use every register, ptxas spills a few to fit in more programs.
    options = {"num_warps": source.warps, "maxnreg": 255, **_EXACT}
    return triton.compile(ASTSource(function, _SIGNATURE), target, options)


class _Interpreted:
    _lock = threading.Lock()  # the interpreter keeps its state in globals

    def __init__(self, source: Source) -> None:
        self._function = InterpretedFunction(_define(source, self._power))

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*args: torch.Tensor) -> None:
            with self._lock, np.errstate(all="ignore"):
                self._function[grid](*args)

        return launch

    @staticmethod
    def _power(base: Any, exponent: Any) -> Any:
        """The interpreter has no libdevice."""
        base, exponent = tl.broadcast(base, exponent)
        handle = interpreter_builder.binary_op(base.handle, exponent.handle, np.float_power)
        return tl.tensor(handle, base.type)


def _define(source: Source, power: Any) -> Any:
    """Triton reads a function's text through `inspect`, which looks in `linecache`."""
    path = f"<inertial-{hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = len(source.text), None, source.text.splitlines(keepends=True), path
    # Unlike tl.sum and tl.max, these serve whether or not Triton was imported to interpret.
    reducers = {"add": tl.standard._sum_combine, "larger": tl.standard._elementwise_max}
    namespace = {"__name__": __name__, "tl": tl, "power": power, **reducers}
    exec(compile(source.text, path, "exec"), namespace)
    return namespace[source.name]
