"""Reads a checkpoint's parameter groups, and refuses those of another algorithm."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from typing import Any

import torch

from inertial.engine import Group, MismatchError
from inertial.optim.checkpoint import template
from inertial.optim.checkpoint.contents import Contents

# They say how the receiver stores and computes, not what.
RECEIVERS_OWN = ("state_bits", "weight_bits", "backend")
# A checkpoint may change these, but a saved None does not turn them off.
STAY_ON = ("max_grad_norm", "ema_decay")
# Absent from torch's checkpoints, or from its older ones.
OPTIONAL = {
    *RECEIVERS_OWN,
    *STAY_ON,
    *("maximize", "decoupled_weight_decay", "foreach", "fused", "capturable", "differentiable"),
}


def read_groups(ours: Contents, saved: Mapping[str, Any]) -> list[Group]:
    """New groups, with the optimizer's parameters and the checkpoint's options."""
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(f"this is not an optimizer's state dict: its keys are {list(saved)[:5]}")
    if len(saved["param_groups"]) != len(ours.groups):
        raise ValueError(
            "loaded state dict has a different number of parameter groups: "
            f"{len(saved['param_groups'])}, not {len(ours.groups)}"
        )
    pairs = zip(ours.groups, saved["param_groups"], strict=True)
    groups = [_read_group(ours, mine, theirs) for mine, theirs in pairs]
    if not any(saved["state"].values()):
        template.check_stateless(ours.groups, saved["param_groups"])
    return groups


def _read_group(ours: Contents, mine: Group, theirs: Group) -> Group:
    if len(theirs["params"]) != len(mine["params"]):
        raise ValueError(
            "loaded state dict contains a parameter group that doesn't match the size of "
            f"optimizer's group: {len(theirs['params'])} parameters, not {len(mine['params'])}"
        )
    _check_algorithm(ours, mine, theirs)
    group = {
        name: mine[name] for name in (*ours.algorithm.option_names, "param_names") if name in mine
    }
    group |= deepcopy(theirs)
    group |= {name: mine[name] for name in ("params", *RECEIVERS_OWN)}
    group |= {name: mine[name] for name in STAY_ON if group[name] is None}
    group.pop("gradients", None)  # ZeroRedundancyOptimizer copies every keyword into its groups
    ours.check_group(group)
    return group


def _check_algorithm(ours: Contents, mine: Group, theirs: Group) -> None:
    like = [name for name, options in _torch_options().items() if options <= theirs.keys()]
    missing = sorted(set(ours.options) - OPTIONAL - theirs.keys())
    foreign = sorted(set().union(*(_torch_options()[name] for name in like)) - mine.keys())
    if missing or foreign:
        raise MismatchError(
            f"this checkpoint is not {ours.name}'s: its groups "
            + (f"lack {missing}" if missing else f"have {foreign}")
            + (f", and look like {like[0]}'s" if like else "")
        )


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
