"""A parameter's state: which format it is in, and bringing it into the one that a program needs."""

from inertial.engine.state.conform import Conformer, assign_weight
from inertial.engine.state.keys import (
    VERSION,
    VERSION_KEY,
    MismatchError,
    after_hand_edits,
    has_started,
    stored_format,
)

__all__ = [
    "VERSION",
    "VERSION_KEY",
    "Conformer",
    "MismatchError",
    "after_hand_edits",
    "assign_weight",
    "has_started",
    "stored_format",
]
