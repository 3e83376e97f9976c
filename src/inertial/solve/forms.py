"""Recognising what form the unknowns have: NumPy's, or torch's."""

import sys
from collections.abc import Mapping
from typing import Any

from inertial.solve.unknowns import Unknowns, as_inexact
from inertial.solve.vectors import Vector


def read_unknowns(x: Any, name: str) -> tuple[Unknowns, Vector]:
    """The form of `x`, and a copy of it as a vector."""
    if _holds_tensors(x):
        from inertial.solve.tensors import TensorUnknowns

        unknowns: Unknowns = TensorUnknowns(x)
    else:
        x = as_inexact(x, name)
        unknowns = Unknowns(x.shape, x.dtype)
    return unknowns, unknowns.flat(x, name)


def _holds_tensors(x: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    if torch is None:
        return False
    parts = x.values() if isinstance(x, Mapping) else x if isinstance(x, list | tuple) else [x]
    return any(isinstance(part, torch.Tensor | torch.nn.Module) for part in parts)
