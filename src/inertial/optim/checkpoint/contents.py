"""All that saving and loading need to know of an optimizer."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import Tensor

from inertial.engine import Algorithm, Group, State, naming

# The key for the averages of a model's buffers. They are saved inside one parameter's state,
# because distributed checkpoints keep nothing else.
BUFFER_AVERAGES = "ema_buffers"

# What a parameter's entry in a state dict has beyond its live state; see `template`.
Stamp = State


class Notes:
    """What an optimizer remembers of its latest save and load.

    Attributes:
        stamps: Those of its latest state dict, by the parameter's id.
        blank: If that had no state at all: its first group, and the list of indices in it.
        left_out: The frozen parameters whose momentum a distributed load may have dropped.
    """

    def __init__(self) -> None:
        self.stamps: dict[int, Stamp] = {}
        self.blank: tuple[Group, list[int]] | None = None
        self.left_out: list[tuple[Group, Tensor]] = []

    def refuse_thawed(self, trains: Callable[[Tensor], bool]) -> None:
        """Raise if a parameter that may have lost its momentum now `trains`."""
        for group, param in self.left_out:
            if trains(param):
                with naming(group, param):
                    raise RuntimeError(
                        "it was frozen when a distributed checkpoint was loaded. That had "
                        "momentum for a frozen parameter, and torch left it out. Load again with "
                        "requires_grad=True on every parameter that had been trained, and freeze "
                        "them afterwards. Or, to go on without that momentum, call "
                        "optimizer.load_state_dict(optimizer.state_dict())"
                    )


class Contents(NamedTuple):
    """One optimizer, during one call of `state_dict` or `load_state_dict`.

    Attributes:
        name: That of its class, for messages.
        options: The keys that each of its groups has.
        check_group: Raises if a group's options are not valid for it.
        translate: Rewrites a group and its states, if another package saved them.
        buffer_averages: By the buffer's name.
        is_flattened: Whether FSDP1 manages its parameters.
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
    notes: Notes
    is_flattened: bool
    is_template: bool
