"""Adds to torch's state dict what ours holds besides."""

from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from inertial.engine import AVERAGE, Group, State, has_started, is_averaged, starting_state
from inertial.optim.checkpoint import packing, template
from inertial.optim.checkpoint.contents import BUFFER_AVERAGES, Contents
from inertial.optim.interrupts import finish


def complete(ours: Contents, packed: dict[str, Any]) -> None:
    """Put the buffers' averages and a stamp for each parameter into `packed`, and pack it."""
    states = packed["state"] = dict(packed["state"])
    members = [
        (index, param, group)
        for saved, group in zip(packed["param_groups"], ours.groups, strict=True)
        for index, param in zip(saved["params"], group["params"], strict=True)
    ]
    if ours.is_template:
        for index, param, group in members:
            if state := _start_state(ours, param, group):
                states[index] = state
    if members and ours.buffer_averages:
        index = next((index for index, param, _ in members if param.requires_grad), members[0][0])
        states[index] = {**states.get(index, {}), BUFFER_AVERAGES: dict(ours.buffer_averages)}
    # Unless there is no state at all, torch wants an entry for each trainable parameter.
    wants_all = ours.is_template and any(states.values())
    started = _count_started(ours) if ours.is_template else 0
    stamps = {}
    for index, param, group in members:
        if states.get(index) or (wants_all and param.requires_grad):
            rule, state = ours.algorithm.rule_of(group), states.get(index, {})
            stamp = stamps[id(param)] = template.stamp(rule, state, started)
            states[index] = packing.pack(rule, state, ours.is_flattened) | stamp
    first = packed["param_groups"][0]
    ours.notes.stamps = stamps
    ours.notes.blank = None if stamps or ours.is_template else (first, first["params"])


def _count_started(ours: Contents) -> int:
    """How many parameters have momentum. Any that an earlier load has lost count as one."""
    return bool(ours.notes.left_out) + sum(
        has_started(ours.state.get(param, {}), ours.algorithm.rule_of(group))
        for group in ours.groups
        for param in group["params"]
    )


def _start_state(ours: Contents, param: Tensor, group: Group) -> State:
    """Give a parameter that has not been stepped the state that its first step would start from.

    A distributed checkpoint loads only into state that exists, and only what the saver had too.
    """
    live = ours.state.get(param, {})
    lacks_buffers = param.requires_grad and not has_started(live, ours.algorithm.rule_of(group))
    if is_lazy(param) or not (lacks_buffers or (is_averaged(param, group) and AVERAGE not in live)):
        return live
    if state := starting_state(ours.algorithm, group, param, live, param.requires_grad):
        live = ours.state[param]  # users may hold this dict

        def commit() -> None:
            live.clear()
            live.update(state)

        finish(commit)
    return live
