"""The optimizers: each is a rule, and the arguments that set its options."""

from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from inertial.engine import Group, State
from inertial.optim.base import Extras, FusedOptimizer
from inertial.optim.ranges import Range
from inertial.rules.adam import adam, nadam
from inertial.rules.lion import lion
from inertial.rules.qhm import qhm
from inertial.rules.sgd import sgd

BETAS = Range(0, 1, pair=True)


class SGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, fused: m ← βm + g; θ ← θ − αm, or θ − α(g + βm) with `nesterov`.

    See `FusedOptimizer` for the extra keywords.
    """

    rule = sgd
    ranges: ClassVar = {"dampening": Range(0, 1, closed=True)}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, options_from(locals()), **extras)


class Adam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam`, fused: θ ← θ − α·m̂/(√v̂ + ε), for averages m of g and v of g².

    See `FusedOptimizer` for the extra keywords.
    """

    rule = adam
    ranges: ClassVar = {"betas": BETAS}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, options_from(locals()), **extras)


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, fused: Adam, with weight decay kept out of the averages.

    See `FusedOptimizer` for the extra keywords.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        FusedOptimizer.__init__(self, params, options_from(locals()), **extras)


class NAdam(FusedOptimizer, torch.optim.NAdam):
    """`torch.optim.NAdam`, fused: Adam with Nesterov's look-ahead.

    See `FusedOptimizer` for the extra keywords.
    """

    rule = nadam
    ranges: ClassVar = {"betas": BETAS, "momentum_decay": Range()}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, options_from(locals(), "fused"), **extras)  # torch's lacks it


class Lion(FusedOptimizer):
    """θ ← θ(1 − α·decay) − α·sign(β₁m + (1−β₁)g), then m ← β₂m + (1−β₂)g.

    Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023).
    See `FusedOptimizer` for the extra keywords.
    """

    rule = lion
    ranges: ClassVar = {"betas": BETAS}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, options_from(locals()), **extras)


class QHM(FusedOptimizer):
    """m ← βm + (1−β)g; θ ← θ − α((1−ν)g + νm). With `nu=1` it is averaged momentum.

    Ma and Yarats, "Quasi-hyperbolic momentum and Adam for deep learning" (2019). Weight decay is
    added to the gradient, as in SGD. See `FusedOptimizer` for the extra keywords.
    """

    rule = qhm
    ranges: ClassVar = {"momentum": Range(0, 1), "nu": Range(0, 1, closed=True)}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.999,
        nu: float = 0.7,
        weight_decay: float = 0.0,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, options_from(locals()), **extras)


def options_from(arguments: dict[str, Any], *dropped: str) -> dict[str, Any]:
    """A constructor's options, given its `locals()`."""
    others = {"self", "params", "extras", "__class__", *dropped}
    return {name: value for name, value in arguments.items() if name not in others}


def count_by_parameter(group: Group, states: dict[Tensor, State]) -> None:
    """Give each parameter the count of steps that another package has saved in its group."""
    if (step := group.pop("step", None)) is not None:
        for state in states.values():
            state.setdefault("step", float(step))
