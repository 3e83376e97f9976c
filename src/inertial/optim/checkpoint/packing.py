"""A parameter's state in the types that torch's distributed tools can carry."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from inertial.engine import State, on_shard
from inertial.rules import Rule

_originals = WeakIdKeyDictionary()  # of our views, so that a receiver knows its own tensors again
# Ends the key of a residual that is carried as floats.
_AS_FLOATS = "_as_floats"


def pack(rule: Rule, state: State, is_flattened: bool) -> State:
    """A copy of the dict to save. It shares its tensors' memory, except under FSDP1."""
    packed = dict(state)
    for key, value in state.items():
        if key in rule.state and isinstance(value, str):
            packed[key] = 0  # flattening refuses strings, such as the note under torch's key
        elif is_flattened and str(key).startswith("residual_"):
            # FSDP1 gathers only tensors that have the weight's shape and all one dtype.
            buffers = [x for x in state.values() if isinstance(x, Tensor) and x.dim()]
            dtype = next((x.dtype for x in buffers if x.is_floating_point()), torch.bfloat16)
            packed[key + _AS_FLOATS] = _recast(packed.pop(key), dtype)
        elif _is_residual(key, value, torch.int16):  # which neither gloo nor NCCL can gather
            packed[key] = on_shard(value, (*value.shape, 2), _split_bytes)
            _originals[packed[key]] = value
    return packed


def unpack(packed: Mapping[str, Any]) -> State:
    """Undo `pack`, apart from the notes."""
    state = dict(packed)
    for key, value in packed.items():
        if str(key).startswith("residual_") and key.endswith(_AS_FLOATS):
            name = key.removesuffix(_AS_FLOATS)
            state[name] = _recast(state.pop(key), torch.int16 if "_32" in name else torch.int8)
        elif _is_residual(key, value, torch.int8) and key.endswith("_32"):
            state[key] = _originals.get(value)
            if state[key] is None:
                state[key] = on_shard(value, value.shape[:-1], _join_bytes)
    return state


def _recast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bits in a dtype of the same width, and otherwise the same numbers."""
    return tensor.view(dtype) if tensor.itemsize == dtype.itemsize else tensor.to(dtype)


def _is_residual(key: object, value: object, dtype: torch.dtype) -> bool:
    return str(key).startswith("residual_") and getattr(value, "dtype", None) == dtype


def _split_bytes(words: Tensor) -> Tensor:
    return words[..., None].view(torch.int8)


def _join_bytes(pairs: Tensor) -> Tensor:
    return pairs.clone(memory_format=torch.contiguous_format).view(torch.int16)[..., 0]
