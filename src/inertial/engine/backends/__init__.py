"""The three ways to run a kernel over many tensors, and the choice among them.

A backend knows about twenty operations and nothing of optimizers. Each provides a `Sweep`.
"""

from inertial.engine.backends.choice import (
    Choice,
    check_backend,
    check_differentiable,
    choose_backend,
    refuse_if_asked,
)
from inertial.engine.backends.fallback import TwinSweep, convert
from inertial.engine.backends.queueing import is_capturing, refuse_capture
from inertial.engine.backends.sweep import Addresses, Job, Share, Sweep, Workspace, clip_factor

__all__ = [
    "Addresses",
    "Choice",
    "Job",
    "Share",
    "Sweep",
    "TwinSweep",
    "Workspace",
    "check_backend",
    "check_differentiable",
    "choose_backend",
    "clip_factor",
    "convert",
    "is_capturing",
    "refuse_capture",
    "refuse_if_asked",
]
