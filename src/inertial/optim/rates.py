"""Changing learning rates so that a scheduler does not undo the change."""

from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

# Where torch's schedulers keep rates: in the groups, and in themselves.
_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_OWN_RATES = ("base_lrs", "max_lrs", "min_lrs", "_last_lr", "eta_min", "default_min_lr")


def parts_of(scheduler: LRScheduler | None) -> list[LRScheduler]:
    """The scheduler and, if it chains others, all of those."""
    parts = [scheduler] if scheduler else []
    for part in parts:
        parts += getattr(part, "_schedulers", [])
    return parts


def rescale(groups: list[dict[str, Any]], scheduler: LRScheduler | None, factor: float) -> None:
    """Multiply the groups' rates, and every rate that the scheduler has given or will give."""
    places = [(group, key) for group in groups for key in _GROUP_RATES]
    places += [(vars(part), key) for part in parts_of(scheduler) for key in _OWN_RATES]

    def scaled(value: Any) -> Any:
        return [scaled(item) for item in value] if isinstance(value, list) else value * factor

    # Every new value is found before any is written, because tensors and lists may be shared.
    updates = [(at, key, scaled(at[key])) for at, key in places if at.get(key) is not None]
    for owner, key, value in updates:
        if key == "lr":
            set_rate(owner, value)
        else:
            owner[key] = value


def set_rate(group: dict[str, Any], rate: float | Tensor) -> None:
    if isinstance(group["lr"], Tensor):  # a CUDA graph holds its address
        group["lr"].fill_(float(rate))
    else:
        group["lr"] = rate
