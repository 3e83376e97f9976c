"""Settings that are known to work, as an optimizer and one of torch's schedulers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from inertial import theory
from inertial.optim.classes import QHM, SGD, AdamW
from inertial.optim.groups import decay_groups as decay_groups
from inertial.optim.groups import muon_groups as muon_groups
from inertial.optim.muon import Muon
from inertial.optim.ranges import Range
from inertial.optim.rates import rescale, set_rate
from inertial.rules.newton_schulz import POLAR_EXPRESS

Decay = Literal["cosine", "linear", "wsd", "step"]
REFERENCE_BATCH = 256
# Where the recipe departs from the defaults of `Muon`, which are torch's.
MUON_SETTINGS: dict[str, Any] = {
    "momentum": 0.85,
    "ns_coefficients": POLAR_EXPRESS,
    "adjust_lr_fn": "match_rms_adamw",
    "eps": 1e-8,
}


def image_classifier(
    model: nn.Module,
    steps: int,
    *,
    batch_size: int = REFERENCE_BATCH,
    lr: float = 0.1,
    momentum: float = 0.9,
    weight_decay: float = 1e-4,
    warmup: int | None = None,
    decay: Decay = "cosine",
    **options: Any,
) -> tuple[SGD, LRScheduler]:
    """Nesterov SGD. `lr` is for batches of 256, and is scaled in proportion to `batch_size`."""
    Range(1).check("batch_size", batch_size)
    rate = lr * batch_size / REFERENCE_BATCH
    optimizer = SGD(decay_groups(model, weight_decay), rate, momentum, nesterov=True, **options)
    return optimizer, schedule(optimizer, steps, warmup=warmup, decay=decay)


def transformer(
    model: nn.Module,
    steps: int,
    *,
    lr: float = 3e-4,
    weight_decay: float = 0.01,
    warmup: int | None = None,
    decay: Decay = "cosine",
    **options: Any,
) -> tuple[AdamW, LRScheduler]:
    """AdamW with β = (0.9, 0.999), for transformers and diffusion models."""
    optimizer = AdamW(decay_groups(model, weight_decay), lr, **options)
    return optimizer, schedule(optimizer, steps, warmup=warmup, decay=decay)


def muon(
    model: nn.Module,
    steps: int,
    *,
    lr: float = 5e-3,
    betas: tuple[float, float] = (0.9, 0.95),
    weight_decay: float = 0.1,
    warmup: int | None = None,
    decay: Decay = "linear",
    floor: float = 0.0,
    **options: Any,
) -> tuple[Muon, LRScheduler]:
    """Muon for the hidden layers' weights, and AdamW with `betas` for the rest; see `muon_groups`.

    `lr` and `weight_decay` are on AdamW's scale. Other keywords, such as `momentum`, go to `Muon`.
    """
    groups = [
        group if group["use_muon"] else group | {"betas": betas}
        for group in muon_groups(model, weight_decay)
    ]
    optimizer = Muon(groups, lr, weight_decay, **(MUON_SETTINGS | options))
    return optimizer, schedule(optimizer, steps, warmup=warmup, decay=decay, floor=floor)


def schedule(
    optimizer: Optimizer,
    steps: int,
    *,
    warmup: int | None = None,
    decay: Decay = "cosine",
    floor: float = 0.0,
) -> LRScheduler:
    """Linear warm-up, then decay. Step it after every optimizer step.

    Args:
        warmup: How many steps the rate rises for; by default 5% of `steps`.
        decay: "cosine" and "linear" fall to the floor at `steps`. "wsd" (warm-up, stable, decay)
            holds the peak, and falls linearly over the last fifth of the run. "step" divides the
            rate by 10 at 1/3, 2/3 and 8/9 of the run.
        floor: The share of the peak rate below which the decay never goes.
    """
    Range(1).check("steps", steps)
    warmup = steps // 20 if warmup is None else warmup
    Range(0, steps).check("warmup", warmup)
    Range(0, 1, closed=True).check("floor", floor)
    if decay not in get_args(Decay):
        raise ValueError(f"Invalid decay: {decay!r}; it must be one of {get_args(Decay)}")
    factor: Callable[[int], float] = _Factor(steps, warmup, decay, floor)
    return _Schedule(optimizer, factor)


def set_momentum(
    optimizer: Optimizer, momentum: float, scheduler: LRScheduler | None = None
) -> None:
    """Change β, and keep the effective rate: the step that a steady gradient settles to.

    For SGD that is α/(1−β), so the rate changes, and the buffer is rescaled so that the next step
    does not jump. Optimizers that keep an average, such as Adam, need only the new β.
    """
    Range(0, 1).check("momentum", momentum)
    groups = optimizer.param_groups
    if any("max_momentum" in group for group in groups):
        raise ValueError("this scheduler sets the momentum itself: give it cycle_momentum=False")
    known = (torch.optim.SGD, torch.optim.Muon, QHM)
    if not isinstance(optimizer, known) and "betas" not in optimizer.defaults:
        raise TypeError(f"it is not known how {type(optimizer).__name__} applies its momentum")
    if not isinstance(optimizer, torch.optim.SGD):
        for group in groups:
            key = "betas" if "betas" in group else "momentum"
            group[key] = (momentum, *group[key][1:]) if key == "betas" else momentum
        return
    if scheduler is None and any("initial_lr" in group for group in groups):
        raise ValueError("a scheduler would undo the new rate: pass it as `scheduler`")
    if len(olds := {float(group["momentum"]) for group in groups}) > 1:
        raise ValueError(f"the groups must start from one momentum, not {sorted(olds)}")
    factor = float(theory.matching_lr(1.0, olds.pop(), momentum))
    rescale(groups, scheduler, factor)
    for group in groups:
        group["momentum"] = momentum
        for param in group["params"]:
            for key, value in optimizer.state.get(param, {}).items():
                is_float = isinstance(value, Tensor) and value.is_floating_point()
                if is_float and str(key).startswith("momentum_buffer"):  # or its 8-bit scales
                    value.div_(factor)


class _Schedule(LambdaLR):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Building a scheduler overwrites the rates of an optimizer that was loaded before it."""
        groups = self.optimizer.param_groups
        rates_are_ours = [group["lr"] for group in groups] == self.get_last_lr()
        super().load_state_dict(state_dict)
        if rates_are_ours:
            for group, rate in zip(groups, self.get_last_lr(), strict=True):
                set_rate(group, rate)


@dataclass
class _Factor:
    steps: int
    warmup: int
    decay: Decay
    floor: float = 0.0

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return (step + 1) / self.warmup
        if self.decay == "step":
            drops = sum(9 * step >= ninths * self.steps for ninths in (3, 6, 8))
            return max(0.1**drops, self.floor)
        start = max(self.warmup, self.steps * 4 // 5) if self.decay == "wsd" else self.warmup
        done = min(1.0, max(0, step - start) / (self.steps - start))
        left = (1 + math.cos(math.pi * done)) / 2 if self.decay == "cosine" else 1 - done
        return self.floor + (1 - self.floor) * left
