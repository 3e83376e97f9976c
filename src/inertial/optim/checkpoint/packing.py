"""A parameter's state in the types that torch's distributed tools can carry."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from inertial.engine import State, on_shard
from inertial.rules import Rule

_originals = WeakIdKeyDictionary()  # of our views, so that a receiver knows its own tensors again


def pack(rule: Rule, state: State) -> State:
    packed = dict(state)
    for key, value in state.items():
        if key in rule.state and isinstance(value, str):
            packed[key] = 0  # flattening refuses strings, such as the note under torch's key
        elif _is_residual(key, value, torch.int16):  # which neither gloo nor NCCL can gather
            packed[key] = on_shard(value, (*value.shape, 2), _split_bytes)
            _originals[packed[key]] = value
    return packed


def unpack(packed: Mapping[str, Any]) -> State:
    state = dict(packed)
    for key, value in packed.items():
        if _is_residual(key, value, torch.int8) and key.endswith("_32"):
            state[key] = _originals.get(value)
            if state[key] is None:
                state[key] = on_shard(value, value.shape[:-1], _join_bytes)
    return state


def _is_residual(key: object, value: object, dtype: torch.dtype) -> bool:
    return str(key).startswith("residual_") and getattr(value, "dtype", None) == dtype


def _split_bytes(words: Tensor) -> Tensor:
    return words[..., None].view(torch.int8)


def _join_bytes(pairs: Tensor) -> Tensor:
    return pairs.clone(memory_format=torch.contiguous_format).view(torch.int16)[..., 0]
