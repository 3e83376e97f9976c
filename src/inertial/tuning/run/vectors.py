"""Flat vectors as long as the model."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_CHUNK = 2**18


def zeros(size: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    if torch.device(device).type != "cpu":
        return torch.zeros(size, dtype=dtype, device=device)
    # NumPy asks for huge pages. With torch's own, page faults cost more than the arithmetic.
    return torch.from_numpy(np.zeros(size * dtype.itemsize, np.uint8)).view(dtype)


def chunks(*vectors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Pieces that fit in the cache, so that no temporary is as long as the model."""
    return zip(*(vector.split(_CHUNK) for vector in vectors), strict=True)


def dot(left: Tensor, right: Tensor) -> float:
    """In chunks, because one float32 sum over millions of terms loses its small ones."""
    return torch.stack([torch.dot(a, b) for a, b in chunks(left, right)]).sum().item()


def norm(vector: Tensor) -> float:
    return math.sqrt(dot(vector, vector))


def relative_gap(left: Tensor, right: Tensor) -> float:
    """0 if both vectors are 0, and inf if either is not finite."""
    distance = math.hypot(*(norm(a - b) for a, b in chunks(left, right)))
    if not math.isfinite(distance):
        return math.inf
    return distance and distance / max(norm(left), norm(right))
