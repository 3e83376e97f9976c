"""Checks a state dict and converts it to the receiver's formats, without changing the receiver."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from inertial.engine import (
    DTensor,
    Group,
    MismatchError,
    State,
    StateLoader,
    has_started,
    naming,
    state_loader,
)
from inertial.optim.checkpoint import packing, template
from inertial.optim.checkpoint.contents import BUFFER_AVERAGES, Contents
from inertial.optim.checkpoint.groups import read_groups, translated
from inertial.optim.checkpoint.wholeness import Wholeness


class Loaded(NamedTuple):
    """What the optimizer is to hold from now on."""

    groups: list[Group]
    state: defaultdict[Tensor, State]
    buffer_averages: dict[str, State]
    left_out: list[tuple[Group, Tensor]]  # see `Notes`


def read(ours: Contents, saved: Mapping[str, Any]) -> Loaded:
    """Read a `translated` state dict, or raise if it does not fit. It is emptied on the way."""
    loaded, saved_started = Loaded(read_groups(ours, saved), defaultdict(dict), {}, []), 0
    for param, arrival, averages in _read_states(ours, loaded.groups, saved):
        loaded.buffer_averages.update(averages)
        saved_started = max(saved_started, arrival.started)
        if arrival.state:
            loaded.state[param] = arrival.state
    if saved_started:
        loaded.left_out.extend(_left_out(ours, loaded, saved_started))
    # `dcp.load` puts what is not a tensor under its index as a string. We keep only notes so.
    indices = {str(index) for group in saved["param_groups"] for index in group["params"]}
    # As torch does, keep state that belongs to no parameter.
    loaded.state.update({key: x for key, x in saved["state"].items() if str(key) not in indices})
    return loaded


def _left_out(ours: Contents, loaded: Loaded, saved_started: int) -> list[tuple[Group, Tensor]]:
    """The frozen parameters without momentum, if fewer have some than when they were saved."""
    members = [(group, param) for group in loaded.groups for param in group["params"]]
    lacking = [
        (group, param)
        for group, param in members
        if not has_started(loaded.state.get(param, {}), ours.algorithm.rule_of(group))
    ]
    is_short = len(members) - len(lacking) < saved_started
    return [(group, param) for group, param in lacking if is_short and not param.requires_grad]


def read_share(
    ours: Contents, all_groups: list[Group], saved: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, State]]:
    """This rank's part of a state dict for `all_groups`, and its averages of the model's buffers.

    Every rank's part is checked, so all ranks refuse a wrong one together without a collective.
    """
    everyones = ours._replace(groups=all_groups)
    saved = translated(everyones, saved)
    found = dict(saved["state"])
    states = _read_states(everyones, read_groups(everyones, saved), saved)
    anyones_averages = {name: x for _, _, averages in states for name, x in averages.items()}
    index_of = {
        param: index
        for group, theirs in zip(all_groups, saved["param_groups"], strict=True)
        for param, index in zip(group["params"], theirs["params"], strict=True)
    }
    groups = [
        theirs | {"params": [index_of[param] for param in mine["params"]]}
        for mine, theirs in zip(ours.groups, saved["param_groups"], strict=True)
    ]
    state = {index: found[index] for x in groups for index in x["params"] if found.get(index)}
    # Each saver kept them with one of its parameters, and this rank may have none of those.
    averages = (x[BUFFER_AVERAGES] for x in state.values() if BUFFER_AVERAGES in x)
    return {"state": state, "param_groups": groups}, next(averages, anyones_averages)


def _read_states(
    ours: Contents, groups: list[Group], saved: Mapping[str, Any]
) -> Iterator[tuple[Tensor, template.Arrival, dict[str, State]]]:
    """Each parameter with its state, and any averages of buffers that were saved with it.

    Each is taken out of `saved`, so that only one is ever held twice.
    """
    found = saved["state"]
    stamps = template.filled_stamps(ours, found.values())
    for group, theirs in zip(groups, saved["param_groups"], strict=True):
        rule, wholeness = ours.algorithm.rule_of(group), Wholeness(ours, group)
        load = state_loader(ours.algorithm, group)
        for param, index in zip(group["params"], theirs["params"], strict=True):
            state = packing.unpack(found.pop(index, None) or {})
            live, stamp = ours.state.get(param, {}), stamps.get(id(param))
            is_leftover = ours.is_template and template.is_leftover(param, state, live)
            if not stamp and (not state or is_leftover):
                continue
            with naming(group, param):
                arrival = template.as_saved(rule, state, live, stamp, theirs)
                averages = arrival.state.pop(BUFFER_AVERAGES, {})
                wholeness.check(arrival.state, arrival.is_whole)
                state = _read_state(load, param, arrival.state, live)
            yield param, arrival._replace(state=state), averages


def _read_state(load: StateLoader, param: Tensor, found: State, live: State) -> State:
    tensors = {key: x for key, x in found.items() if isinstance(x, Tensor)}
    for key, tensor in tensors.items():
        _check_shard(param, key, tensor)
    like = param
    if is_lazy(param):  # the first step will check the shape
        shape = next((x.shape for x in tensors.values() if x.dim()), ())
        like = torch.empty(shape, dtype=param.dtype, device=param.device)
    own = set(map(id, live.values()))
    state = load(like, found, lambda x: id(x) in own)
    for key, tensor in tensors.items():  # what users keep there themselves
        if state.get(key) is tensor and id(tensor) not in own:
            state[key] = tensor.to(param.device, copy=True)
    return state


def _check_shard(param: Tensor, key: str, tensor: Tensor) -> None:
    """A pickled DTensor is one rank's shard, and its mesh remembers whose."""
    if isinstance(param, DTensor) and isinstance(tensor, DTensor):
        ours, theirs = _which_shard(param), _which_shard(tensor)
        if tensor.placements == param.placements and ours != theirs:
            raise MismatchError(
                f"its {key!r} is shard {theirs}, and this rank holds shard {ours}. Save each "
                "rank's state dict in a file of its own, or use torch.distributed.checkpoint"
            )


def _which_shard(tensor: DTensor) -> str:
    mesh = tensor.device_mesh
    dims = zip(mesh.get_coordinate() or (), mesh.shape, tensor.placements, strict=False)
    return " by ".join(f"{at} of {size}" for at, size, how in dims if not how.is_replicate())
