"""Prodigy, which finds its own learning rate."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Unpack

import numpy as np
from torch import Tensor
from torch.optim.optimizer import ParamsT

from inertial.engine import Group, State
from inertial.optim import origins
from inertial.optim.base import Extras, FusedOptimizer
from inertial.optim.classes import BETAS, options_from
from inertial.optim.ranges import Range
from inertial.rules.prodigy import prodigy

_OF_THE_ESTIMATE = ("betas", "beta3", "d0", "d_coef", "growth_rate")


class Prodigy(FusedOptimizer):
    """AdamW at the rate `lr` × d, where d is estimated as it trains. Leave `lr` at 1.

    Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner" (2024), with
    the arguments of the `prodigyopt` package. Read d from `param_groups[0]["d"]`. See
    `FusedOptimizer` for the extra keywords.

    Args:
        beta3: How slowly the estimate forgets. None means √β₂.
        decouple: False adds weight decay to the gradient, as Adam does.
        safeguard_warmup: Keep a warm-up of `lr` from inflating d.
        d0: The first d.
        d_coef: Multiplies the estimate. This is the option to tune, if any.
        growth_rate: The most that d may be multiplied by in one step, after its first rise.
    """

    rule = prodigy
    ranges: ClassVar = {
        "betas": BETAS,
        "beta3": Range(0, 1, closed=True, optional=True),
        "eps": Range(positive=True),
        "d0": Range(positive=True),
        "d_coef": Range(positive=True),
        "growth_rate": Range(1, math.inf, closed=True),
    }
    fixed: ClassVar = {"slice_p": 1, "fsdp_in_use": False}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        **extras: Unpack[Extras],
    ) -> None:
        options = options_from(locals()) | {"d": d0, "d_max": d0, "d_numerator": 0.0, "k": 0}
        super().__init__(params, options, **extras)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, which joins the one estimate of d that all groups share."""
        if isinstance(param_group, dict) and not self.param_groups:
            for name in ("d", "d_max"):
                param_group.setdefault(name, param_group.get("d0", self.defaults["d0"]))
        elif isinstance(param_group, dict):
            first = self.param_groups[0]
            for name in _OF_THE_ESTIMATE:
                param_group.setdefault(name, first[name])
                if not np.array_equal(param_group[name], first[name]):
                    raise ValueError(
                        f"all groups share one estimate of d, so {name} cannot be "
                        f"{first[name]} in one and {param_group[name]} in another"
                    )
            param_group.update({name: first[name] for name in self.rule.group_values})
        super().add_param_group(param_group)

    @staticmethod
    def translate(group: Group, states: dict[Tensor, State]) -> None:
        """prodigyopt flattens `s` and `p0`, and keeps a single 0 for a `p0` that is all zeros."""
        for name in ("d_hat", "d_denom"):  # which would go stale
            group.pop(name, None)
        for state in states.values():
            if not isinstance(state.get("step"), int):  # ours is a tensor, if there is one
                continue
            del state["step"]
            shape = state["exp_avg_sq"].shape
            for name in ("s", "p0"):
                if state[name].numel() == shape.numel():
                    state[name] = state[name].reshape(shape)
                elif state[name].dim() == 0:
                    state[name] = state[name].expand(shape)

    def _get_ready_for(self, action: str, only_sets_up: Callable[[], bool] = bool) -> None:
        super()._get_ready_for(action, only_sets_up)
        origins.follow_weights(self.rule, self.param_groups, self.state)
