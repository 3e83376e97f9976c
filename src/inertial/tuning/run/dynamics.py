"""Ask an optimizer's rule for its preconditioner and momentum, so that no maths is repeated."""

from dataclasses import replace
from inspect import unwrap
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from inertial import optim
from inertial.rules import Dynamics, Rule, Value

Group: TypeAlias = dict[str, Any]


def read_dynamics(
    optimizer: Optimizer, group: Group, param: Tensor, mean_square: Tensor | None
) -> Dynamics | None:
    """None if the rule is unknown or declares none. `scale` is a float or a tensor."""
    rule = _rule_of(optimizer, group)
    if rule is None or rule.dynamics is None:
        return None
    options = SimpleNamespace(**{key: _plain(group[key]) for key in group.keys() - {"params"}})
    if optimizer.state.get(param, {}).get("step", 0):
        read = getattr(optimizer, "full_state", optimizer.state.__getitem__)
        state = {k: (_array if k in rule.buffers else _plain)(v) for k, v in read(param).items()}
    else:  # the state that a first update would leave
        state = {name: scalar.start for name, scalar in rule.scalars.items()}
        state |= dict.fromkeys(rule.buffers, 0.0) | {"step": 1.0}
        grad = 1.0 if mean_square is None else _array(mean_square.sqrt())
        state |= rule(0.0, grad, SimpleNamespace(**state), options)[1]
    with np.errstate(divide="ignore"):
        dynamics = rule.dynamics(SimpleNamespace(**state), options)
    if not np.ndim(dynamics.scale):
        return replace(dynamics, scale=float(dynamics.scale))
    # A weight that has never had a gradient does not move, however large 1/eps is.
    moves = sum(np.not_equal(state.get(name, 0), 0) for name in rule.buffers)
    scale = torch.from_numpy(np.where(moves, dynamics.scale, 0))
    return replace(dynamics, scale=scale.view(param.shape).to(param.device))


def _rule_of(optimizer: Optimizer, group: Group) -> Rule | None:
    """Its own, or that of our drop-in for torch's class, unless a subclass has replaced `step`."""
    if isinstance(optimizer, optim.FusedOptimizer):
        return optimizer.rule_of(group)
    for name in torch.optim.__all__:
        theirs, rule = getattr(torch.optim, name), getattr(getattr(optim, name), "rule", None)
        if rule and unwrap(type(optimizer).step) is unwrap(theirs.step):
            return rule  # type: ignore[no-any-return]
    return None


def _array(tensor: Tensor) -> Value:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().flatten().to("cpu", wide).numpy()


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
