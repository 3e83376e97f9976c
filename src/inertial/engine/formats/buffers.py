"""The number formats of a buffer: the tensors that each keeps, and how it is read and written."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from inertial.engine.formats import halves
from inertial.engine.formats.noise import Noise
from inertial.engine.tracing import Scope, Traced, apply, block_max, clamp, load, store, where

NAMES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
}


# Its exponent's low bits are zero, so a byte cut straight from a larger float counts up from it.
FLOOR, FLOOR_BITS = 2.0, 0x40000000


class Part(NamedTuple):
    """One of a format's tensors: its type, and whether it has a number for each weight or block."""

    dtype: torch.dtype
    scope: Scope = Scope.ELEMENT


@dataclass(frozen=True)
class Floats:
    """One float for each weight."""

    key: str
    dtype: torch.dtype

    @property
    def parts(self) -> dict[str, Part]:
        return {self.key: Part(self.dtype)}

    def read(self) -> Traced:
        if self.dtype in halves.SPARE:
            return halves.join(self.dtype, load(self.key, torch.int16))
        return load(self.key, self.dtype)

    def write(self, value: Traced, noise: Noise) -> list[Traced]:
        """The stores that keep a value. Subnormals become 0, since CPUs are slow on them."""
        if self.dtype != torch.bfloat16:
            return [store(self.key, apply("flush", value.to(self.dtype)))]
        value = value.to(torch.float32)
        # Subnormals round towards zero; so does NaN, which noise could carry over into a number.
        jitter = where(abs(value) > torch.finfo(torch.float32).tiny, noise.draw(16), 0)
        return [store(self.key, ((value.view(torch.int32) + jitter) >> 16).to(torch.int16))]


@dataclass(frozen=True)
class Blocks:
    """One byte for each weight: a tiny float, relative to the largest in its block.

    A code has 3 bits of mantissa, and a sign and 4 bits of exponent, or 5 bits of exponent. The
    value is shifted up by FLOOR first, which gives it an exact zero and even steps near zero.
    Blocks follow memory order; `order` gives the dimensions in that order if it is not the usual.
    """

    name: str
    signed: bool
    order: tuple[int, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.name}_q8" + "".join(f"_{dim}" for dim in self.order)

    @property
    def parts(self) -> dict[str, Part]:
        return {
            self.key: Part(torch.int8),
            f"{self.key}_scale": Part(torch.float32, Scope.BLOCK),
        }

    def read(self) -> Traced:
        byte = load(self.key, torch.int8).to(torch.int32)
        scale = load(f"{self.key}_scale", torch.float32, Scope.BLOCK)
        if not self.signed:
            return ((((byte & 0xFF) << 20) | FLOOR_BITS).view(torch.float32) - FLOOR) * scale
        shifted = ((byte << 20) & (halves.SIGN | 0x7F << 20)) | FLOOR_BITS
        floor = shifted & (halves.SIGN | FLOOR_BITS)
        return (shifted.view(torch.float32) - floor.view(torch.float32)) * scale

    def write(self, value: Traced, noise: Noise) -> list[Traced]:
        top = FLOOR * 2.0 ** (15 if self.signed else 31)
        bits = value.to(torch.float32).view(torch.int32)
        size = bits & halves.MAGNITUDE  # as integers NaN is the largest, so it reaches the scale
        # The bounds keep every code's value normal, and spare the neighbours of an infinity.
        peak = clamp(block_max(size).view(torch.float32), 2.0**-90, torch.finfo(torch.float32).max)
        scale = peak * (1 / (top - FLOOR))
        shifted = size.view(torch.float32) * (1 / scale) + FLOOR
        code = (shifted.view(torch.int32) + noise.draw(20)) >> 20
        if self.signed:
            code = code | ((bits >> 24) & 0x80)
        return [
            store(self.key, code.to(torch.int8)),
            store(f"{self.key}_scale", scale, Scope.BLOCK),
        ]


Format = Floats | Blocks


def floats(name: str, dtype: torch.dtype, weight_dtype: torch.dtype) -> Floats:
    """Buffer `name` as plain floats. Any type but the weight's gets a key of its own, because
    loaders cast silently between equal keys."""
    return Floats(name if dtype == weight_dtype else f"{name}_{NAMES[dtype]}", dtype)


def find_renamed(name: str, signed: bool, keys: Iterable[object]) -> Format | None:
    """The format, other than torch's own, in which these keys hold buffer `name`."""
    for key in map(str, keys):
        if not key.startswith(name):
            continue
        for dtype, suffix in NAMES.items():
            if key == f"{name}_{suffix}":
                return Floats(key, dtype)
        if match := re.fullmatch(rf"{name}_q8((?:_\d+)*)", key):
            return Blocks(name, signed, tuple(map(int, match[1].split("_")[1:])))
    return None
