"""Pruning and growing a parameter together with its state."""

from typing import Any

import torch
from torch import Tensor

from inertial.engine import (
    AVERAGE,
    Algorithm,
    Group,
    State,
    local,
    memory_order,
    starting_state,
    stored_format,
)
from inertial.optim.interrupts import finish


@torch.no_grad()
def edit(
    algorithm: Algorithm,
    group: Group,
    param: Tensor,
    live: State,
    keep: Any,
    append: Tensor | None,
    reset: Any,
) -> None:
    """Change `param` and its `live` state in place, as `FusedOptimizer.edit_rows` describes.

    All formats edit alike: each keeps a row's numbers in that row, and zero as zero bytes.
    """
    if local(param) is not param or param.dim() == 0:
        raise ValueError("edit_rows needs a plain tensor with at least one dimension")
    added = param[:0] if append is None else append.to(param)
    if added.dim() != param.dim() or added.shape[1:] != param.shape[1:]:
        raise ValueError(
            f"rows of shape {tuple(param.shape[1:])} are needed, "
            f"but append has shape {tuple(added.shape)}"
        )
    numbers = torch.arange(len(param), device=param.device)
    kept = numbers if keep is None else numbers[keep].reshape(-1)
    cleared = torch.isin(kept, numbers[:0] if reset is None else numbers[reset])
    fresh = torch.cat([cleared, cleared.new_ones(len(added))])

    def edited(tensor: Tensor, new_rows: Tensor | None = None) -> Tensor:
        shape = len(fresh), *tensor.shape[1:]
        result = torch.empty_permuted(
            shape, memory_order(tensor), dtype=tensor.dtype, device=tensor.device
        )
        result[: len(kept)] = tensor[kept]
        if new_rows is None:
            result[fresh] = 0
        else:
            result[len(kept) :] = new_rows
        return result

    weights = edited(param, added)
    state = starting_state(algorithm, group, param, live) if live else {}
    for key, value in state.items():
        if isinstance(value, Tensor) and value.shape[:1] == param.shape[:1]:
            state[key] = edited(value)
    if AVERAGE in state:
        state[AVERAGE][fresh] = weights[fresh].to(state[AVERAGE])
    buffers = algorithm.rule_of(group).buffers.items()
    if copies := [stored_format(state, name, x) for name, x in buffers if x.starts_at_weight]:
        start = starting_state(algorithm, group | {"params": [weights]}, weights, {})
        for key in (key for stored in copies if stored for key in stored.parts):
            state[key][fresh] = start[key][fresh]

    def commit() -> None:
        live.update(state)
        if keep is not None or append is not None:
            param.grad = None
            # Another dtype makes autograd forget the old shape, which a live graph would impose.
            other = torch.float16 if weights.dtype == torch.float32 else torch.float32
            param.data = param.new_empty(0, dtype=other)
            param.data = weights

    finish(commit)
