"""One step for a whole optimizer.

`stepper` keeps a `plan`: `tasks` for the parameters, a `guard` over their tensors, and a `schedule`
of sweeps. `ranks` completes global sums, and `stacks` and `dealing` serve rules that use `whole`.
`inspection` answers questions without stepping.
"""

from inertial.engine.step.inspection import (
    StateLoader,
    choose_backends,
    decoded_state,
    group_of,
    looks_across_weights,
    master_weight,
    memory_order,
    program_of,
    starting_state,
    state_loader,
)
from inertial.engine.step.ranks import GRADIENTS
from inertial.engine.step.stepper import Stepper, advance_groups
from inertial.engine.step.tasks import is_averaged, naming

__all__ = [
    "GRADIENTS",
    "StateLoader",
    "Stepper",
    "advance_groups",
    "choose_backends",
    "decoded_state",
    "group_of",
    "is_averaged",
    "looks_across_weights",
    "master_weight",
    "memory_order",
    "naming",
    "program_of",
    "starting_state",
    "state_loader",
]
