"""Reads the call stack, for the two of torch's tools that give no other sign of themselves."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any


def checkpoint_is_calling() -> bool:
    """Whether anything in torch.distributed.checkpoint has led here.

    A step that it takes, with lr=0 and zero gradients, only makes state to load into. The values
    alone do not show that: LoRA's first step under a warm-up looks the same on a rank that owns
    only A matrices.
    """
    return any(module.startswith("torch.distributed.checkpoint.") for module, _ in _callers())


def zero_under_construction() -> Any:
    """The ZeroRedundancyOptimizer whose constructor has led here, or None."""
    wanted = "torch.distributed.optim.zero_redundancy_optimizer", "__init__"
    for module, frame in _callers():
        if (module, frame.f_code.co_name) == wanted:
            return frame.f_locals["self"]
    return None


def _callers() -> Iterator[tuple[str, FrameType]]:
    """Each running call, with the name of its module."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield str(frame.f_globals.get("__name__")), frame
