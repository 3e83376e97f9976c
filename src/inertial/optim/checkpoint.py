"""Writes and reads state dicts: ours in any number format, and torch's."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from inertial.engine import (
    AVERAGE,
    DTensor,
    Group,
    MismatchError,
    State,
    has_started,
    is_averaged,
    loaded_state,
    naming,
    starting_state,
    stored_format,
)
from inertial.optim import packing, template
from inertial.optim.hosts import checkpoint_is_calling
from inertial.optim.template import BUFFER_AVERAGES

if TYPE_CHECKING:
    from inertial.optim.base import FusedOptimizer

# They say how the receiver stores and computes, not what.
RECEIVERS_OWN = ("state_bits", "weight_bits", "backend")
# Absent from torch's checkpoints, or from its older ones.
OPTIONAL = {
    *RECEIVERS_OWN,
    *("max_grad_norm", "ema_decay", "maximize", "decoupled_weight_decay"),
    *("foreach", "fused", "capturable", "differentiable"),
}


def complete(optimizer: Any, packed: dict[str, Any]) -> None:
    """Add to torch's state dict what ours has besides."""
    states = packed["state"] = dict(packed["state"])
    members = [
        (index, param, group)
        for saved, group in zip(packed["param_groups"], optimizer.param_groups, strict=True)
        for index, param in zip(saved["params"], group["params"], strict=True)
    ]
    if is_template := checkpoint_is_calling():
        for index, param, group in members:
            if state := _start_state(optimizer, param, group):
                states[index] = state
    if members and (buffers := optimizer._average.buffers):
        index = next((index for index, param, _ in members if param.requires_grad), members[0][0])
        states[index] = {**states.get(index, {}), BUFFER_AVERAGES: dict(buffers)}
    # Unless there is no state at all, torch wants an entry for each trainable parameter.
    stamps, wants_all = {}, is_template and any(states.values())
    for index, param, _ in members:
        if states.get(index) or (wants_all and param.requires_grad):
            stamps[id(param)] = template.stamp(optimizer.rule, states.setdefault(index, {}))
            states[index] = packing.pack(optimizer.rule, states[index]) | stamps[id(param)]
    optimizer._latest_stamps = stamps


def _start_state(optimizer: "FusedOptimizer", param: Tensor, group: Group) -> State:
    """A distributed checkpoint loads only into live state, and refuses a saver that lacked it.

    So a parameter that has not been stepped gets the state that its first step would start from.
    """
    live: State = optimizer.state.get(param, {})
    lacks_buffers = param.requires_grad and not has_started(live, optimizer.rule)
    if is_lazy(param) or not (lacks_buffers or (is_averaged(param, group) and AVERAGE not in live)):
        return live
    if state := starting_state(optimizer._algorithm, group, param, live, param.requires_grad):
        live = optimizer.state[param]  # users may hold this dict
        live.clear()
        live.update(state)
    return live


def read(
    optimizer: "FusedOptimizer", saved: Mapping[str, Any]
) -> tuple[list[Group], defaultdict[Tensor, State], dict[str, Any]]:
    """The groups, state and buffer averages to adopt. The optimizer is not touched."""
    groups = _read_groups(optimizer, optimizer.param_groups, saved)
    buffers: dict[str, Any] = {}
    states: defaultdict[Tensor, State] = defaultdict(dict)
    for param, state, its_buffers in _read_states(optimizer, groups, saved):
        buffers |= its_buffers
        if state:
            states[param] = state
    # `dcp.load` puts what is not a tensor under its index as a string. We keep only notes so.
    indices = {str(index) for group in saved["param_groups"] for index in group["params"]}
    # As torch does, keep state that belongs to no parameter.
    states.update({key: x for key, x in saved["state"].items() if str(key) not in indices})
    return groups, states, buffers


def check(
    optimizer: "FusedOptimizer", groups: list[Group], saved: Mapping[str, Any]
) -> dict[str, Any]:
    """Raise as `read` would, had the optimizer these groups. Returns the buffer averages."""
    states = _read_states(optimizer, _read_groups(optimizer, groups, saved), saved)
    return {name: x for _, _, buffers in states for name, x in buffers.items()}


def _read_groups(
    optimizer: "FusedOptimizer", groups: list[Group], saved: Mapping[str, Any]
) -> list[Group]:
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(f"this is not an optimizer's state dict: its keys are {list(saved)[:5]}")
    if len(saved["param_groups"]) != len(groups):
        raise ValueError(
            "loaded state dict has a different number of parameter groups: "
            f"{len(saved['param_groups'])}, not {len(groups)}"
        )
    pairs = zip(groups, saved["param_groups"], strict=True)
    new = [_read_group(optimizer, ours, theirs) for ours, theirs in pairs]
    if not any(saved["state"].values()):
        template.check_stateless(groups, saved["param_groups"])
    return new


def _read_states(
    optimizer: "FusedOptimizer", groups: list[Group], saved: Mapping[str, Any]
) -> Iterator[tuple[Tensor, State, dict[str, Any]]]:
    """Each parameter with its state, and any buffer averages that rode with it."""
    found = dict(saved["state"])
    stamps = template.filled_stamps(optimizer, found.values())
    for group, theirs in zip(groups, saved["param_groups"], strict=True):
        for param, index in zip(group["params"], theirs["params"], strict=True):
            state = packing.unpack(found.pop(index, None) or {})
            live = optimizer.state.get(param, {})
            stamp = stamps.get(id(param))
            if not stamp and (not state or template.is_leftover(param, state, live)):
                continue
            with naming(group, param):
                state = template.as_saved(optimizer.rule, state, live, stamp, theirs)
                buffers = state.pop(BUFFER_AVERAGES, {})
                state = _read_state(optimizer, param, group, state)
            yield param, state, buffers


def _read_group(optimizer: "FusedOptimizer", ours: Group, theirs: Group) -> Group:
    if len(theirs["params"]) != len(ours["params"]):
        raise ValueError(
            "loaded state dict contains a parameter group that doesn't match the size of "
            f"optimizer's group: {len(theirs['params'])} parameters, not {len(ours['params'])}"
        )
    names = optimizer.defaults.keys()
    like = [name for name, options in _torch_options().items() if options <= theirs.keys()]
    missing = sorted(names - OPTIONAL - theirs.keys())
    foreign = sorted(set().union(*(_torch_options()[name] for name in like)) - ours.keys())
    if missing or foreign:
        raise MismatchError(
            f"this checkpoint is not {type(optimizer).__name__}'s: its groups "
            + (f"lack {missing}" if missing else f"have {foreign}")
            + (f", and look like {like[0]}'s" if like else "")
        )
    kept = {name: ours[name] for name in (*names, "param_names") if name in ours}
    group = kept | deepcopy(theirs) | {name: ours[name] for name in ("params", *RECEIVERS_OWN)}
    group.pop("gradients", None)  # ZeroRedundancyOptimizer copies every keyword into its groups
    optimizer._check(group, optimizer.defaults, unchecked="lr")  # schedules take it anywhere
    return group


def _read_state(optimizer: "FusedOptimizer", param: Tensor, group: Group, found: State) -> State:
    tensors = {key: x for key, x in found.items() if isinstance(x, Tensor)}
    for key, tensor in tensors.items():
        _check_shard(param, key, tensor)
    like = param
    if is_lazy(param):  # the first step will check the shape
        shape = next((x.shape for x in tensors.values() if x.dim()), ())
        like = torch.empty(shape, dtype=param.dtype, device=param.device)
    rule = optimizer.rule_of(group)
    started = has_started(found, rule)
    strangers = [key for key, x in tensors.items() if x.dim() and not key.startswith("residual_")]
    if strangers and not started and AVERAGE not in found:
        raise MismatchError(f"its state is not {type(optimizer).__name__}'s: it has {strangers}")
    for name, spec in rule.buffers.items():
        if found.get(name) is not None and not stored_format(found, name, spec):
            raise MismatchError(f"its {name!r} was saved in a narrow format, which is missing")
    own = set(map(id, optimizer.state.get(param, {}).values()))
    state = loaded_state(optimizer._algorithm, group, like, found, lambda x: id(x) in own)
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


@cache
def _torch_options() -> dict[str, set[str]]:
    """The options that tell each of torch's optimizers apart, the most particular first."""
    classes = {name: getattr(torch.optim, name) for name in torch.optim.__all__}
    options = {
        name: set(inspect.signature(kind).parameters) - OPTIONAL - {"params"}
        for name, kind in classes.items()
        if isinstance(kind, type) and kind is not torch.optim.Optimizer
    }
    return dict(sorted(options.items(), key=lambda item: (-len(item[1]), item[0])))
