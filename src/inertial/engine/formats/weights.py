"""The number formats of a weight: its own tensor and, beside a 16-bit one, the bits it lacks."""

from dataclasses import dataclass

import torch

from inertial.engine.formats import halves
from inertial.engine.formats.buffers import NAMES, Floats
from inertial.engine.formats.noise import Noise
from inertial.engine.tracing import Traced, load, store


@dataclass(frozen=True)
class Weights:
    """Weights of one type, of which `bits` bits are kept in all."""

    dtype: torch.dtype
    bits: int

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def residual(self) -> tuple[str, torch.dtype] | None:
        """Its key in the state, and its type."""
        if self.dtype not in halves.SPARE or self.bits == 16:
            return None
        dtype = torch.int16 if self.bits == 32 else torch.int8
        return f"residual_{NAMES[self.dtype]}_{self.bits}", dtype

    def read(self) -> Traced:
        if self.residual is None:
            return Floats("weight", self.dtype).read()
        return halves.join(self.dtype, load("weight", torch.int16), load(*self.residual))

    def write(self, value: Traced, noise: Noise) -> tuple[list[Traced], Traced]:
        """The stores, and the weight that they keep."""
        if self.dtype not in halves.SPARE:
            return [store("weight", value)], value
        if self.residual is None:
            half = halves.round_stochastically(self.dtype, value, noise)
            return [store("weight", half)], halves.join(self.dtype, half)
        key, residual_dtype = self.residual
        half, residual = halves.split(self.dtype, value, residual_dtype, noise)
        kept = halves.join(self.dtype, half, residual)
        return [store("weight", half), store(key, residual)], kept
