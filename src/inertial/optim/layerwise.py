"""LARS and LAMB, for large batches: each tensor takes a step in proportion to its own norm."""

from typing import ClassVar, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from inertial.engine import Group, State
from inertial.optim.base import Extras, FusedOptimizer
from inertial.optim.classes import BETAS, count_by_parameter, options_from
from inertial.optim.ranges import Range
from inertial.rules.layerwise import lamb, lars


class LARS(FusedOptimizer):
    """SGD on q(g + decay·θ), where q = trust_coeff·‖θ‖ / (‖g‖ + decay·‖θ‖ + ε) for each tensor.

    You et al., "Large Batch Training of Convolutional Networks" (2017), with the arguments of
    timm's `Lars`. See `FusedOptimizer` for the extra keywords.

    Args:
        trust_clip: Use the smaller of q and `lr` as the rate, in place of their product (LARC).
        always_adapt: Apply q in groups without weight decay too. Otherwise they get plain SGD.
    """

    rule = lars
    ranges: ClassVar = {"dampening": Range(0, 1, closed=True), "trust_coeff": Range()}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        trust_coeff: float = 0.001,
        eps: float = 1e-8,
        trust_clip: bool = False,
        always_adapt: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(params, options_from(locals()), **extras)


class LAMB(FusedOptimizer):
    """θ ← θ − α·u·‖θ‖/‖u‖ for each tensor, where u = m̂/(√v̂ + ε) + decay·θ is AdamW's step.

    You et al., "Large Batch Optimization for Deep Learning" (2020), with the arguments of timm's
    `Lamb`. As there, `max_grad_norm` is 1 by default. See `FusedOptimizer` for the extra keywords.

    Args:
        grad_averaging: False makes m a sum, m ← β₁m + g.
        trust_clip: Keep ‖θ‖/‖u‖ at or below 1.
        always_adapt: Apply ‖θ‖/‖u‖ in groups without weight decay too. Otherwise they get Adam.
        decoupled_decay: Shrink θ directly, and leave the decay out of u.
    """

    rule = lamb
    ranges: ClassVar = {"betas": BETAS}
    fixed: ClassVar = {"caution": False, "corrected_weight_decay": False}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        *,
        trust_clip: bool = False,
        always_adapt: bool = False,
        decoupled_decay: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        extras.setdefault("max_grad_norm", 1.0)
        super().__init__(params, options_from(locals()), **extras)

    @staticmethod
    def translate(group: Group, states: dict[Tensor, State]) -> None:
        """timm counts steps in the group."""
        count_by_parameter(group, states)
