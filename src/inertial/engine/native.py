"""The few machine-level operations that Numba's Python lacks. Addresses are plain integers."""

import ctypes
import gc
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import cfunc, config, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

CAN_COMPILE = not config.DISABLE_JIT
WORD = ir.IntType(64)
Function = TypeVar("Function", bound=Callable[..., Any])


def compile_function(function: Callable[..., None], *helpers: Any) -> Any:
    """Compile a function of integers to machine code, with a C entry point at `.address`.

    Args:
        helpers: The `helper`s that it calls, each after those that it calls in turn.
    """
    main = threading.main_thread()
    if threading.current_thread() is not main or not main.is_alive():
        return _compile(function, helpers)
    # Signal handlers run on the main thread, and LLVM's callbacks would swallow what they raise.
    with ThreadPoolExecutor(1) as elsewhere:
        return elsewhere.submit(_compile, function, helpers).result()


def _compile(function: Callable[..., None], helpers: tuple[Any, ...]) -> Any:
    def integers_for(plain: Callable[..., Any]) -> list[Any]:
        return [types.int64] * plain.__code__.co_argcount

    was_collecting = gc.isenabled()
    gc.disable()  # beside torch's million objects, collecting would take a third of the time
    try:
        for each in (x for x in helpers if not x.signatures):
            each.compile(types.int64(*integers_for(each.py_func)))
            each.disable_compile()  # or it would be compiled again for each constant argument
        return cfunc(types.void(*integers_for(function)), error_model="numpy")(function)
    finally:
        if was_collecting:
            gc.enable()


def helper(function: Function) -> Function:
    """Marks a function of integers that compiled functions call."""
    compile_lazily = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
    return cast(Function, compile_lazily(function))


def address_of(function: Any) -> int:
    """The entry point of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def python_api(name: str) -> int:
    """The entry point of a function of Python's own C interface."""
    return address_of(getattr(ctypes.pythonapi, name))


def _floats(_: Any, address: Any) -> Any:
    """The 64-bit floats from an address on, to be indexed."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], ir.DoubleType().as_pointer())

    return types.CPointer(types.float64)(types.int64), emit


def _words(_: Any, address: Any) -> Any:
    """The 64-bit integers from an address on, to be indexed."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], WORD.as_pointer())

    return types.CPointer(types.int64)(types.int64), emit


def _scratch(_: Any) -> Any:
    """The address of eight words on the calling function's stack."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, WORD, size=8), WORD)

    return types.int64(), emit


def _call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(WORD, [WORD] * len(arguments))
        values = [builder.extract_value(args[1], i) for i in range(len(arguments))]
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), emit


def _take_ticket(_: Any, address: Any) -> Any:
    """Add one to the integer at an address, atomically, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], WORD.as_pointer())
        return builder.atomic_rmw("add", pointer, WORD(1), "monotonic")

    return types.int64(types.int64), emit


words, floats, scratch = map(intrinsic, (_words, _floats, _scratch))
call, take_ticket = map(intrinsic, (_call, _take_ticket))
