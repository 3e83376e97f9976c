"""All that saving and loading need to know of an optimizer."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import Tensor

from inertial.engine import Algorithm, Group, State

# The key for the averages of a model's buffers. They are saved inside one parameter's state,
# because distributed checkpoints keep nothing else.
BUFFER_AVERAGES = "ema_buffers"

# What a parameter's entry in a state dict has beyond its live state; see `template`.
Stamp = State


class Contents(NamedTuple):
    """One optimizer, during one call of `state_dict` or `load_state_dict`.

    Attributes:
        name: That of its class, for messages.
        options: The keys that each of its groups has.
        check_group: Raises if a group's options are not valid for it.
        translate: Rewrites a group and its states, if another package saved them.
        buffer_averages: By the buffer's name.
        stamps: Those of its latest state dict, by the parameter's id. Saving replaces them.
        is_template: Whether torch.distributed.checkpoint is the caller. It loads by filling in
            the tensors of the receiver's own state dict.
    """

    name: str
    algorithm: Algorithm
    options: Collection[str]
    check_group: Callable[[Group], None]
    translate: Callable[[Group, dict[Tensor, State]], None]
    groups: list[Group]
    state: dict[Tensor, State]
    buffer_averages: dict[str, State]
    stamps: dict[int, Stamp]
    is_template: bool
