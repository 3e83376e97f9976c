"""Applies any rule to many tensors. docs/architecture.md is the tour."""

from inertial._extras import require

require("torch", extra="torch")

from torch.distributed.tensor import DTensor

from inertial.engine import private
from inertial.engine.choice import check_backend, check_differentiable
from inertial.engine.clipping import ClipRecord
from inertial.engine.inspection import (
    choose_backends,
    decoded_state,
    group_of,
    loaded_state,
    memory_order,
    program_of,
    sharing_memory,
    starting_state,
)
from inertial.engine.intake import is_averaged, naming
from inertial.engine.norm import GRADIENTS, world_size
from inertial.engine.options import Group
from inertial.engine.precision import check_widths
from inertial.engine.program import AVERAGE, AVERAGE_PRIMED
from inertial.engine.site import local, on_shard
from inertial.engine.state import (
    VERSION,
    VERSION_KEY,
    MismatchError,
    State,
    has_started,
    stored_format,
)
from inertial.engine.stepper import Stepper
from inertial.engine.task import Algorithm, Choice

__all__ = [
    "AVERAGE",
    "AVERAGE_PRIMED",
    "GRADIENTS",
    "VERSION",
    "VERSION_KEY",
    "Algorithm",
    "Choice",
    "ClipRecord",
    "DTensor",
    "Group",
    "MismatchError",
    "State",
    "Stepper",
    "check_backend",
    "check_differentiable",
    "check_widths",
    "choose_backends",
    "decoded_state",
    "group_of",
    "has_started",
    "is_averaged",
    "loaded_state",
    "local",
    "memory_order",
    "naming",
    "on_shard",
    "private",
    "program_of",
    "sharing_memory",
    "starting_state",
    "stored_format",
    "world_size",
]
