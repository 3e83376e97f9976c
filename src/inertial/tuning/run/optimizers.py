"""One optimizer or several, seen as a single list of groups with one rate and one momentum."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, TypeAlias, TypeVar

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from inertial.optim import FusedOptimizer
from inertial.rules import Dynamics
from inertial.tuning.run.dynamics import Group, read_dynamics

_T = TypeVar("_T")
OneOrMore: TypeAlias = _T | Sequence[_T]


class Optimizers:
    """`lr` and `momentum` are those of the lead group, which is the one with the highest rate."""

    def __init__(self, given: OneOrMore[Optimizer]) -> None:
        self.members = [unwrap(optimizer) for optimizer in listed(given)]
        self.name = " and ".join(type(member).__name__ for member in self.members)
        self.owners = [member for member in self.members for _ in member.param_groups]
        self.groups = [group for member in self.members for group in member.param_groups]
        self.group_index = {
            param: index
            for index, group in enumerate(self.groups)
            for param in group["params"]
            if param.requires_grad and param.numel()
        }
        self.params: list[Tensor] = list(self.group_index)
        if not self.params:
            raise ValueError("none of the optimizer's parameters requires a gradient")
        if any(param.is_complex() for param in self.params):
            raise ValueError("complex parameters are not supported")
        if any(group.get("lr") is None for group in self.groups):
            raise ValueError(
                f"every group needs a learning rate, and one of {self.name}'s has none"
            )
        used = sorted(set(self.group_index.values()))
        directions = {bool(self.groups[index].get("maximize")) for index in used}
        if len(directions) > 1:
            raise ValueError("some of the optimizer's groups maximize the loss and some minimize")
        self.maximize = directions.pop()

        # At the start of a warm-up every rate is 0, and the ratios are in `initial_lr`.
        rates = [float(group["lr"]) for group in self.groups]
        if not any(rates[index] for index in used):
            rates = [float(group.get("initial_lr", 0)) for group in self.groups]
        if not any(rates[index] for index in used):
            rates = [1.0] * len(rates)
        self.lead_index = max(used, key=lambda index: rates[index])
        self.lead = self.groups[self.lead_index]
        self.lead_param = next(p for p in self.params if self.group_index[p] == self.lead_index)
        self.ratios = [rate / rates[self.lead_index] for rate in rates]
        self.lr, self.momentum = float(self.lead["lr"]), momentum_of(self.lead)
        # torch's RMSprop makes its momentum buffer in the first step or never.
        self.takes_momentum = self.momentum is not None and not any(
            group.get("momentum") == 0 and owner.state and not isinstance(owner, FusedOptimizer)
            for owner, group in zip(self.owners, self.groups, strict=True)
        )

    def dynamics(self, param: Tensor, mean_square: Tensor | None = None) -> Dynamics | None:
        """What the parameter's rule declares. `mean_square` of the gradient stands in for state."""
        index = self.group_index[param]
        return read_dynamics(self.owners[index], self.groups[index], param, mean_square)

    def has_stepped(self, param: Tensor) -> bool:
        return bool(self.owners[self.group_index[param]].state.get(param, {}).get("step", 0))

    def set(self, lr: float, momentum: float | None) -> None:
        """Keeps the ratios between the groups' rates. A momentum of None changes none."""
        for group, ratio in zip(self.groups, self.ratios, strict=True):
            group["lr"] = _assigned(group["lr"], lr * ratio)
        self.set_momentum(momentum)

    def set_momentum(self, momentum: float | None) -> None:
        if momentum is None or not self.takes_momentum:
            return
        for group in self.groups:
            if "betas" in group:
                group["betas"] = (_assigned(group["betas"][0], momentum), *group["betas"][1:])
            if "momentum" in group:
                group["momentum"] = _assigned(group["momentum"], momentum)

    def scratch(self, model: nn.Module) -> "Optimizers":
        """Copies with state of their own, over aliases that share the parameters' memory."""
        aliases: dict[int, Any] = {
            id(param): nn.Parameter(param.data, param.requires_grad)
            for group in self.groups
            for param in group["params"]
        }
        # An optimizer may hold modules, as when it averages their buffers. They are not copied.
        aliases |= {id(module): module for module in model.modules()}
        copies = Optimizers([_copy(member, aliases) for member in self.members])
        for group in copies.groups:
            if group.get("maximize"):
                group["maximize"] = False  # the objective carries the sign
        return copies


def listed(given: OneOrMore[_T]) -> list[_T]:
    return list(given) if isinstance(given, Sequence) else [given]


def unwrap(optimizer: Any) -> Optimizer:
    """The optimizer itself, where Lightning or accelerate has wrapped it."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch optimizer or a list, not {type(optimizer).__name__}")
    if isinstance(optimizer, LBFGS):
        raise TypeError("LBFGS is not supported: it evaluates the loss itself, many times a step")
    return optimizer


def momentum_of(group: Group) -> float | None:
    momentum = group.get("momentum", group.get("betas", [None])[0])
    return None if momentum is None else float(momentum)


def _assigned(old: Any, value: float) -> Any:
    """A tensor is filled in place: a captured graph may hold its address."""
    return old.fill_(value) if isinstance(old, Tensor) else value


def _copy(optimizer: Optimizer, aliases: dict[int, Any]) -> Optimizer:
    copied = deepcopy(optimizer, aliases)
    # torch's copy drops the attributes that a subclass added.
    for name, value in vars(optimizer).items():
        if name not in vars(copied) and not hasattr(FusedOptimizer, name):
            vars(copied)[name] = value if isinstance(value, nn.Module) else deepcopy(value, aliases)
    if train := getattr(copied, "train", None):  # a schedule-free optimizer steps only after it
        train()
    return copied
