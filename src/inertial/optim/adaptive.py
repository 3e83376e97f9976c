"""Relatives of Adam that scale each weight's step by its own history: RMSprop, RAdam, AdEMAMix."""

from typing import ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from inertial.engine import Group, State
from inertial.optim.base import Extras, FusedOptimizer
from inertial.optim.classes import BETAS, count_by_parameter, options_from
from inertial.optim.ranges import Range
from inertial.rules.ademamix import ademamix
from inertial.rules.radam import radam
from inertial.rules.rmsprop import rmsprop


class RMSprop(FusedOptimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, fused: θ ← θ − α·g/(√v + ε), for an average v of g².

    See `FusedOptimizer` for the extra keywords.
    """

    rule = rmsprop
    ranges: ClassVar = {"alpha": Range(0, 1, closed=True)}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, options_from(locals()), **extras)


class RAdam(FusedOptimizer, torch.optim.RAdam):
    """`torch.optim.RAdam`, fused: Adam with a warm-up of its own.

    See `FusedOptimizer` for the extra keywords.
    """

    rule = radam
    ranges: ClassVar = {"betas": BETAS}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, options_from(locals()), **extras)


class AdEMAMix(FusedOptimizer):
    """AdamW whose step also holds `alpha` times a slow average of the gradients.

    Pagliardini et al., "The AdEMAMix Optimizer: Better, Faster, Older" (2024).
    See `FusedOptimizer` for the extra keywords.

    Args:
        betas: For the fast average, the average of squares, and the slow average.
        beta3_warmup: Steps over which the slow average's half-life rises from the fast one's.
        alpha_warmup: Steps over which `alpha` rises from 0.
        decoupled_weight_decay: False adds the decay to the gradient instead, as Adam does.
    """

    rule = ademamix
    ranges: ClassVar = {
        "alpha": Range(),
        "beta3_warmup": Range(optional=True),
        "alpha_warmup": Range(optional=True),
    }
    fixed: ClassVar = {"fixed_decay": False, "cautious": False, "stable_adamw": False}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 2.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        decoupled_weight_decay: bool = True,
        maximize: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, options_from(locals()), **extras)

    def _check(self, group: Group, unchecked: str = "") -> None:
        if not hasattr(betas := group["betas"], "__len__") or len(betas) != 3:
            raise ValueError(f"Invalid betas: {betas!r}; AdEMAMix needs three numbers in [0, 1)")
        super()._check(group, unchecked)

    @staticmethod
    def translate(group: Group, states: dict[Tensor, State]) -> None:
        """pytorch-optimizer has one warm-up for both, and counts steps in the group."""
        if "t_alpha_beta3" in group:
            group["beta3_warmup"] = group["alpha_warmup"] = group.pop("t_alpha_beta3")
            group["decoupled_weight_decay"] = group.pop("weight_decouple", False)
            count_by_parameter(group, states)
