"""How much memory training will take, before any is allocated."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from inertial.engine import (
    is_averaged,
    local,
    starting_state,
)
from inertial.optim.base import FusedOptimizer
from inertial.optim.classes import AdamW


@dataclass(frozen=True)
class MemoryReport:
    """Bytes on this rank, for `count` weights. Activations are not included."""

    count: int
    weights: int
    gradients: int
    state: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.state

    @property
    def bytes_per_weight(self) -> float:
        return self.total / self.count

    def __str__(self) -> str:
        lines = [f"{self.count:,} weights"]
        for name in ("weights", "gradients", "state", "total"):
            size = getattr(self, name)
            lines.append(
                f"{name:<10}{size / 2**20:>12,.1f} MiB {size / self.count:>6.2f} bytes each"
            )
        return "\n".join(lines)


def memory_report(
    model: nn.Module | Iterable[Any],
    optimizer: Callable[..., FusedOptimizer] = AdamW,
    *,
    dtype: torch.dtype | None = None,
    backward_step: bool = False,
    **options: Any,
) -> MemoryReport:
    """What `optimizer(model.parameters(), **options)` would need. The model may be on "meta".

    Args:
        model: A module, or parameters or groups as for an optimizer.
        dtype: Count the weights as if they had been cast to this.
        backward_step: Count only the largest gradient, as when stepping with `backward_step`.
    """
    given = model.parameters() if isinstance(model, nn.Module) else model
    planner = optimizer([dict(x) if isinstance(x, dict) else x for x in given], **options)
    shadows: list[Tensor] = []
    gradients, state = [], 0
    for group in planner.param_groups:
        settings = group | {"backend": None, "params": shadows}
        for param in group["params"]:
            cast = dtype if param.is_floating_point() else None
            shadows.append(shadow := torch.empty_like(local(param), dtype=cast, device="meta"))
            grad = shadow if param.requires_grad else None
            gradients.append(0 if grad is None else grad.nbytes)
            if grad is not None or is_averaged(param, group):
                kept = starting_state(planner._algorithm, settings, shadow, {}, grad is not None)
                state += sum(x.nbytes for x in kept.values() if isinstance(x, Tensor))
    return MemoryReport(
        count=sum(shadow.numel() for shadow in shadows),
        weights=sum(shadow.nbytes for shadow in shadows),
        gradients=max(gradients) if backward_step else sum(gradients),
        state=state,
    )
