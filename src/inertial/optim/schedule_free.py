"""Optimizers that need no learning-rate schedule, because they average the weights instead."""

from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from inertial.engine import Group, assign_weight, master_weight
from inertial.optim import origins
from inertial.optim.base import Extras, FusedOptimizer, in_turn
from inertial.optim.classes import BETAS, options_from
from inertial.optim.interrupts import finish
from inertial.optim.ranges import Range
from inertial.optim.wrappers import not_compiled
from inertial.rules.schedule_free import adamw_schedule_free, sgd_schedule_free

_START = {"k": 0, "scheduled_lr": 0.0, "lr_max": -1.0, "weight_sum": 0.0, "train_mode": False}
_RANGES = {"warmup_steps": Range(), "r": Range(-float("inf")), "weight_lr_power": Range()}
# Without any, the average could not be found from the weights.
_MOMENTUM = Range(0, 1, positive=True)


class ScheduleFree(FusedOptimizer):
    """The model holds y, where gradients are taken, after `train`; the average x after `eval`.

    Each group's `train_mode` says which, so a checkpoint fits the weights that were saved with it.
    """

    def train(self) -> None:
        """Move the weights to where training goes on from. Call it before the first step too."""
        self._set_mode(training=True)

    def eval(self) -> None:
        """Move the weights to their average, which is the model to evaluate and to keep."""
        self._set_mode(training=False)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups and isinstance(param_group, dict):
            param_group["train_mode"] = self.param_groups[0]["train_mode"]
        super().add_param_group(param_group)

    @not_compiled
    @in_turn
    @torch.no_grad()
    def _set_mode(self, training: bool) -> None:
        groups = [group for group in self.param_groups if group["train_mode"] != training]
        if not groups:
            return
        self._average.refuse_while_swapped("train()" if training else "eval()")
        origins.follow_weights(self.rule, groups, self.state)
        # Each new weight is worked out once, when its turn comes, so a repeat moves none twice.
        moves = deque(
            (param, cache(partial(self._moved, param, z, _momentum_of(group), training)))
            for group in groups
            for param, z in origins.copies(self.rule, group, self.state)
        )

        def commit() -> None:
            while moves:
                param, moved = moves[0]
                assign_weight(param, self.state[param], moved())
                moves.popleft()
            for group in groups:
                group["train_mode"] = training
            if self._zero:
                self._zero.set_option("train_mode", training)

        finish(commit)
        self._announce_weights()

    def _moved(self, param: Tensor, z: Tensor, beta: float, to_y: bool) -> Tensor:
        """Solves y = βx + (1−β)z for the one that the weight is to become."""
        weight = master_weight(param, self.state[param])
        return weight.lerp(z.to(weight), 1 - beta if to_y else 1 - 1 / beta)

    def _get_ready_for(self, action: str, only_sets_up: Callable[[], bool] = bool) -> None:
        super()._get_ready_for(action, only_sets_up)
        for group in self.param_groups:
            if not (group["train_mode"] or only_sets_up()):
                raise RuntimeError(
                    f"{action} needs train mode: call optimizer.train() before the forward pass, "
                    "and again after optimizer.eval() or after loading a checkpoint"
                )
        origins.follow_weights(self.rule, self.param_groups, self.state)

    def _check(self, group: Group, unchecked: str = "") -> None:
        super()._check(group, unchecked)
        _MOMENTUM.check("betas[0]" if "betas" in group else "momentum", _momentum_of(group))


def _momentum_of(group: Group) -> float:
    return float(group["betas"][0] if "betas" in group else group["momentum"])


class SGDScheduleFree(ScheduleFree):
    """SGD with no schedule. Call `train()` before training and `eval()` before using the model.

    Defazio et al., "The Road Less Scheduled" (2024), with the arguments of the `schedulefree`
    package. See `AdamWScheduleFree` for the options, and `FusedOptimizer` for the extra keywords.
    """

    rule = sgd_schedule_free
    ranges: ClassVar = {"momentum": _MOMENTUM, **_RANGES}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2,
        foreach: bool | None = True,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, options_from(locals()) | _START, **extras)


class AdamWScheduleFree(ScheduleFree):
    """AdamW with no schedule. Call `train()` before training and `eval()` before using the model.

    Defazio et al., "The Road Less Scheduled" (2024), with the arguments of the `schedulefree`
    package. See `FusedOptimizer` for the extra keywords.

    Args:
        warmup_steps: Steps over which the rate rises to `lr`.
        r: Step t counts in the average in proportion to tʳ.
        weight_lr_power: It also counts in proportion to this power of the largest rate so far.
    """

    rule = adamw_schedule_free
    ranges: ClassVar = {"betas": BETAS, **_RANGES}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, options_from(locals()) | _START, **extras)
