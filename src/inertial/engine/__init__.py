"""Applies any rule to many tensors. docs/architecture.md is the tour.

Each folder uses only those after it: step, state, backends, params, programs, formats, tracing.
"""

from inertial._extras import require

require("torch", extra="torch")

from inertial.engine import private
from inertial.engine.backends import Choice, check_backend, check_differentiable
from inertial.engine.params import (
    DTensor,
    State,
    check_widths,
    has_float64,
    local,
    on_shard,
    world_size,
)
from inertial.engine.programs import AVERAGE, AVERAGE_PRIMED, next_average
from inertial.engine.state import (
    VERSION,
    VERSION_KEY,
    MismatchError,
    assign_weight,
    has_started,
    stored_format,
)
from inertial.engine.step import (
    GRADIENTS,
    StateLoader,
    Stepper,
    advance_groups,
    choose_backends,
    decoded_state,
    group_of,
    is_averaged,
    looks_across_weights,
    master_weight,
    memory_order,
    naming,
    program_of,
    starting_state,
    state_loader,
)
from inertial.engine.tracing import Algorithm, Group

__all__ = [
    "AVERAGE",
    "AVERAGE_PRIMED",
    "GRADIENTS",
    "VERSION",
    "VERSION_KEY",
    "Algorithm",
    "Choice",
    "DTensor",
    "Group",
    "MismatchError",
    "State",
    "StateLoader",
    "Stepper",
    "advance_groups",
    "assign_weight",
    "check_backend",
    "check_differentiable",
    "check_widths",
    "choose_backends",
    "decoded_state",
    "group_of",
    "has_float64",
    "has_started",
    "is_averaged",
    "local",
    "looks_across_weights",
    "master_weight",
    "memory_order",
    "naming",
    "next_average",
    "on_shard",
    "private",
    "program_of",
    "starting_state",
    "state_loader",
    "stored_format",
    "world_size",
]
