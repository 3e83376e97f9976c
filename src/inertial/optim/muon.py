"""Muon for a model's matrices and AdamW for the rest, as one optimizer."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from inertial.optim.base import Extras, FusedOptimizer
from inertial.optim.classes import BETAS, options_from
from inertial.optim.ranges import Range
from inertial.rules import Rule
from inertial.rules.adam import adam
from inertial.rules.muon import muon

# What Adam's rule reads beside Muon's own options, with the values that make it AdamW.
_ADAMW = {
    "betas": (0.9, 0.999),
    "amsgrad": False,
    "maximize": False,
    "decoupled_weight_decay": True,
}
_SCALES = (None, "original", "match_rms_adamw")


class Muon(FusedOptimizer, torch.optim.Muon):
    """`torch.optim.Muon`: W ← (1 − α·decay)W − α·s·O, where O is the momentum, orthogonalised.

    Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024).
    `recipes.muon` sets it up for a model. See `FusedOptimizer` for the extra keywords.

    A parameter with more than two dimensions, such as a convolution's, is the matrix (first
    dimension, all the others). A group may also have these keys:

    - `"use_muon": False` gives it AdamW, with its `lr`, `weight_decay`, `eps` and `betas`.
    - `"stacked": True` makes each slice along the first dimension a matrix, as for experts.

    Args:
        ns_coefficients: (a, b, c) for every Newton-Schulz pass, or a list of `ns_steps` of them.
        adjust_lr_fn: For an A×B matrix, s is √max(1, A/B). With "match_rms_adamw" it is
            0.2·√max(A, B), so that AdamW's rate and decay carry over.
    """

    rule = muon
    has_twin = False  # torch's step multiplies in bfloat16, and takes only matrices
    ranges: ClassVar = {"ns_steps": Range(0, 100), "betas": BETAS}
    group_options = ("use_muon", "stacked", *_ADAMW)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, options_from(locals()), **extras)

    @classmethod
    def rule_of(cls, group: dict[str, Any]) -> Rule:
        return cls.rule if group.get("use_muon", True) else adam

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and not param_group.get("use_muon", True):
            param_group.update(_ADAMW | param_group)
        super().add_param_group(param_group)
        try:  # only now are its parameters a list of tensors
            _check_params(param_group)
        except ValueError:
            self.param_groups.pop()
            raise

    def _check(self, group: dict[str, Any], unchecked: str = "") -> None:
        super()._check(group, unchecked)
        if not group.get("use_muon", True):
            return
        for name in ("betas", "amsgrad", "maximize"):
            if group.get(name):
                raise ValueError(f'{name} is only for groups with "use_muon": False')
        if group["adjust_lr_fn"] not in _SCALES:
            raise ValueError(
                f"Adjust learning rate function {group['adjust_lr_fn']} is not supported; "
                f"it must be one of {_SCALES}"
            )
        _check_coefficients(group["ns_coefficients"], group["ns_steps"])


def _check_coefficients(coefficients: Any, passes: int) -> None:
    def is_triple(x: Any) -> bool:
        return _length(x) == 3 and all(not _length(y) and math.isfinite(y) for y in x)

    if passes != int(passes):
        raise ValueError(f"Invalid ns_steps: {passes}; it must be a whole number")
    one_for_each = _length(coefficients) == passes > 0 and all(map(is_triple, coefficients))
    if not (one_for_each or is_triple(coefficients)):
        raise ValueError(
            f"Invalid ns_coefficients: {coefficients!r}; it must be exactly 3 values, or a list "
            f"with 3 for each of the {passes} passes that ns_steps asks for"
        )


def _length(value: Any) -> int:
    """0 for a number, which may be a tensor."""
    return len(value) if hasattr(value, "__len__") and getattr(value, "shape", None) != () else 0


def _check_params(group: dict[str, Any]) -> None:
    if not group.get("use_muon", True):
        return
    for param in group["params"]:
        if param.is_complex():
            raise ValueError(
                'Muon does not support complex parameters: give them "use_muon": False'
            )
        if param.dim() < 2:
            raise ValueError(
                f"Muon only supports 2D parameters and larger, not one of size {param.size()}. Put "
                'it in a group with "use_muon": False, as recipes.muon_groups(model, ...) does'
            )
        if group.get("stacked") and param.dim() < 3:
            raise ValueError(f'a "stacked" group needs stacks of matrices, not {param.size()}')
