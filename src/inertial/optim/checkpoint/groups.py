"""Reads a checkpoint's parameter groups, and refuses those of another algorithm."""

import inspect
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cache
from typing import Any

import torch

from inertial.engine import Group, MismatchError
from inertial.optim.checkpoint import template
from inertial.optim.checkpoint.contents import Contents
from inertial.optim.ranges import NOT_IN_GROUPS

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


def translated(ours: Contents, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict in the optimizer's own terms. It shares only the values with `saved`."""
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(f"this is not an optimizer's state dict: its keys are {list(saved)[:5]}")
    if len(saved["param_groups"]) != len(ours.groups):
        raise ValueError(
            "loaded state dict has a different number of parameter groups: "
            f"{len(saved['param_groups'])}, not {len(ours.groups)}"
        )
    template.check_not_blank(ours, saved)
    groups, found = [dict(group) for group in saved["param_groups"]], dict(saved["state"])
    for mine, theirs in zip(ours.groups, groups, strict=True):
        if len(theirs["params"]) != len(mine["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of "
                f"optimizer's group: {len(theirs['params'])} parameters, not {len(mine['params'])}"
            )
        places = zip(mine["params"], theirs["params"], strict=True)
        index_of = {param: index for param, index in places if found.get(index)}
        states = {param: dict(found[index]) for param, index in index_of.items()}
        ours.translate(theirs, states)
        found.update({index_of[param]: state for param, state in states.items()})
    return {"state": found, "param_groups": groups}


def read_groups(ours: Contents, saved: Mapping[str, Any]) -> list[Group]:
    """New groups, with the optimizer's parameters and the checkpoint's options."""
    pairs = zip(ours.groups, saved["param_groups"], strict=True)
    groups = [_read_group(ours, mine, theirs) for mine, theirs in pairs]
    if not any(saved["state"].values()):
        template.check_stateless(ours.groups, saved["param_groups"])
    return groups


def _read_group(ours: Contents, mine: Group, theirs: Group) -> Group:
    _check_algorithm(ours, mine, theirs)
    group = {
        name: mine[name] for name in (*ours.algorithm.option_names, "param_names") if name in mine
    }
    group |= deepcopy(theirs)
    group |= {name: mine[name] for name in ("params", *RECEIVERS_OWN)}
    group |= {name: mine[name] for name in STAY_ON if group[name] is None}
    for name in NOT_IN_GROUPS:  # ZeroRedundancyOptimizer copies every keyword into its groups
        group.pop(name, None)
    ours.check_group(group)
    return group


def _check_algorithm(ours: Contents, mine: Group, theirs: Group) -> None:
    like = [name for name, options in _known_options().items() if options <= theirs.keys()]
    missing = sorted(set(ours.options) - OPTIONAL - theirs.keys())
    foreign = sorted(set().union(*(_known_options()[name] for name in like)) - mine.keys())
    if missing or foreign:
        # Other packages' groups may have the same options, but have neither of these keys.
        named = like if theirs.keys() & {"foreach", "state_bits"} else []
        raise MismatchError(
            f"this checkpoint is not {ours.name}'s: its groups "
            + (f"lack {missing}" if missing else f"have {foreign}")
            + (f", and look like {named[0]}'s" if named else "")
        )


@cache
def _known_options() -> dict[str, set[str]]:
    """The options that tell torch's optimizers and ours apart, the most particular first."""
    classes = {x.__name__: x for x in _own_subclasses(torch.optim.Optimizer)}
    classes |= {name: getattr(torch.optim, name) for name in torch.optim.__all__}
    options = {
        name: set(inspect.signature(kind).parameters) - OPTIONAL - {"params", "extras"}
        for name, kind in classes.items()
        if isinstance(kind, type) and kind is not torch.optim.Optimizer
    }
    return dict(sorted(options.items(), key=lambda item: (-len(item[1]), item[0])))


def _own_subclasses(kind: type[object]) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        if subclass.__module__.startswith("inertial."):
            if "rule" in vars(subclass):
                yield subclass
            yield from _own_subclasses(subclass)
