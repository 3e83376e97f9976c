"""All of one parameter's number formats together."""

from functools import cache
from typing import NamedTuple

import torch

from inertial.engine.formats.buffers import Blocks, Format, floats
from inertial.engine.formats.noise import Noise
from inertial.engine.formats.weights import Weights
from inertial.engine.tracing import Kernel, assemble, constant
from inertial.rules import Buffer


class Precision(NamedTuple):
    """How one parameter's numbers are stored."""

    weights: Weights
    grad: torch.dtype
    state: torch.dtype  # int8 stands for `Blocks`
    scalars: torch.dtype
    block_order: tuple[int, ...] = ()

    def format_of(self, name: str, buffer: Buffer) -> Format:
        if not buffer.narrow:
            return floats(name, self.weights.compute_dtype, self.weights.dtype)
        if self.state == torch.int8:
            return Blocks(name, buffer.signed, self.block_order)
        return floats(name, self.state, self.weights.dtype)


FLOAT32 = Precision(Weights(torch.float32, 32), torch.float32, torch.float32, torch.float32)


@cache
def converter(source: Format | Weights, target: Format | Weights) -> Kernel:
    """Reads values in one format and writes them in another."""
    value, noise = source.read(), Noise(constant(0, torch.int32))
    if isinstance(target, Weights):
        return assemble(target.write(value, noise)[0])
    return assemble(target.write(value, noise))
