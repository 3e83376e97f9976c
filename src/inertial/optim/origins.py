"""The buffers that start as a copy of the weights: schedule-free's `z` and Prodigy's `p0`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from inertial.engine import Group, MismatchError, State, master_weight, naming, stored_format
from inertial.rules import Rule


def copies(
    rule: Rule, group: Group, states: dict[Tensor, State]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter of the group that has such a buffer, with that buffer."""
    (name,) = (name for name, spec in rule.buffers.items() if spec.starts_at_weight)
    for param in dict.fromkeys(group["params"]):
        if stored := stored_format(states.get(param, {}), name, rule.buffers[name]):
            if (buffer := states[param][stored.key]).shape != param.shape:
                with naming(group, param):
                    raise MismatchError(f"its {name!r} has shape {tuple(buffer.shape)}")
            yield param, buffer


def follow_weights(rule: Rule, groups: list[Group], states: dict[Tensor, State]) -> None:
    """Copy the weights again in each group that has yet to take a step.

    A distributed checkpoint makes the state early, perhaps before pretrained weights are loaded.
    """
    for group in groups:
        if not group["k"]:
            with torch.no_grad():
                for param, buffer in copies(rule, group, states):
                    buffer.copy_(master_weight(param, states[param]))
