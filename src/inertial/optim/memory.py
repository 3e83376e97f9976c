"""How much memory training will take, before any is allocated."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from inertial.engine import (
    State,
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
    optimizer: Callable[..., Optimizer] = AdamW,
    *,
    dtype: torch.dtype | None = None,
    backward_step: bool = False,
    **options: Any,
) -> MemoryReport:
    """What `optimizer(model.parameters(), **options)` would need. The model may be on "meta".

    Args:
        model: A module, or parameters or groups as for an optimizer.
        optimizer: One of our classes, or one of torch's to compare it with.
        dtype: Count the weights as if they had been cast to this.
        backward_step: Count only the largest gradient, as when stepping with `backward_step`.
    """
    given = model.parameters() if isinstance(model, nn.Module) else model
    planner = optimizer(_shadows(given, dtype), **options)
    shadows = [shadow for group in planner.param_groups for shadow in group["params"]]
    gradients = [shadow.nbytes * shadow.requires_grad for shadow in shadows]
    states = _our_states(planner) if isinstance(planner, FusedOptimizer) else _stepped(planner)
    return MemoryReport(
        count=sum(shadow.numel() for shadow in shadows),
        weights=sum(shadow.nbytes for shadow in shadows),
        gradients=max(gradients) if backward_step else sum(gradients),
        state=sum(x.nbytes for state in states for x in state.values() if isinstance(x, Tensor)),
    )


def _shadows(given: Any, dtype: torch.dtype | None) -> Any:
    """The same parameters or groups, as tensors like this rank's part that take no memory."""
    if isinstance(given, Tensor):
        cast = dtype if given.is_floating_point() else None
        shadow = torch.empty_like(local(given), dtype=cast, device="meta")
        return shadow.requires_grad_(given.requires_grad)
    if isinstance(given, dict):
        return given | {"params": _shadows(given["params"], dtype)}
    return [_shadows(x[1] if isinstance(x, tuple) else x, dtype) for x in given]  # without names


def _our_states(planner: FusedOptimizer) -> Iterator[State]:
    for group in planner.param_groups:
        anywhere = group | {"backend": None}
        for shadow in group["params"]:
            if shadow.requires_grad or is_averaged(shadow, group):
                yield starting_state(planner._algorithm, anywhere, shadow, {}, shadow.requires_grad)


def _stepped(planner: Optimizer) -> Iterable[State]:
    """Other optimizers show their state only by taking a step."""
    for group in planner.param_groups:
        group.update(fused=False, foreach=False, capturable=False)  # they need a real device
        for shadow in group["params"]:
            shadow.grad = torch.empty_like(shadow) if shadow.requires_grad else None
    try:
        planner.step()
    except (RuntimeError, TypeError) as error:
        raise TypeError(
            f"memory_report cannot follow {type(planner).__name__}, whose step needs real values"
        ) from error
    return planner.state.values()
