"""16-bit floats, with or without extra bits beside them, in integer arithmetic.

A float32 is first put on a *ruler*: an integer that holds the 16-bit float's own bits, and below
them the `SPARE` bits that it lacks. Rounding, splitting and joining are then additions and shifts.
"""

import torch

from inertial.engine.formats.noise import Noise
from inertial.engine.tracing import Traced, clamp, where

SPARE = {torch.bfloat16: 16, torch.float16: 13}
INFINITY = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00}
SIGN, MAGNITUDE = 0x80000000, 0x7FFFFFFF
FP16_NORMAL = 2.0**-14  # the smallest normal float16
FP16_REBIAS = (127 - 15) << 23
EXPONENT_ONE = 1 << 23


def join(dtype: torch.dtype, half: Traced, residual: Traced | None = None) -> Traced:
    """The float32 that a 16-bit float (loaded as int16) and its residual stand for."""
    half = half.to(torch.int32)
    ruler = half << SPARE[dtype]
    if residual is not None:
        # Beside 0, inf or NaN a residual is left over from before an edit, and would wrap around.
        size = half & 0x7FFF
        ordinary = (size > 0) & (size < INFINITY[dtype])
        ruler = ruler + where(
            ordinary, residual.to(torch.int32) << unkept(dtype, residual.dtype), 0
        )
    return _from_ruler(dtype, ruler)


def split(
    dtype: torch.dtype, value: Traced, residual_dtype: torch.dtype, noise: Noise
) -> tuple[Traced, Traced]:
    """The nearest 16-bit float (ties away from zero) as int16, and the residual."""
    spare, dropped = SPARE[dtype], unkept(dtype, residual_dtype)
    ruler = _to_ruler(dtype, value)
    exact = ruler
    if dropped:
        ruler = ruler + noise.draw(dropped)
    if dtype == torch.float16:
        # Zero keeps no residual, and updates of under 6e-8 must still be able to leave it.
        tiny = (exact & (0x7FFF << spare)) == 0
        ruler = where(tiny, (exact + noise.draw(spare)) >> spare << spare, ruler)
    half = (ruler + (1 << (spare - 1))) >> spare
    return half.to(torch.int16), ((ruler - (half << spare)) >> dropped).to(residual_dtype)


def round_stochastically(dtype: torch.dtype, value: Traced, noise: Noise) -> Traced:
    return ((_to_ruler(dtype, value) + noise.draw(SPARE[dtype])) >> SPARE[dtype]).to(torch.int16)


def unkept(dtype: torch.dtype, residual_dtype: torch.dtype) -> int:
    """How many of the spare bits do not fit in the residual."""
    return max(0, SPARE[dtype] - 8 * residual_dtype.itemsize)


def _to_ruler(dtype: torch.dtype, value: Traced) -> Traced:
    bits = value.view(torch.int32)
    if dtype == torch.float16:
        size = abs(value)
        # Adding the smallest normal number lays the subnormals out evenly in one binade.
        subnormal = (size + FP16_NORMAL).view(torch.int32) - EXPONENT_ONE
        magnitude = where(size < FP16_NORMAL, subnormal, bits & MAGNITUDE) - FP16_REBIAS
        bits = clamp(magnitude, high=INFINITY[dtype] << 13) | ((bits >> 3) & 0xF0000000)
    # A NaN with every bit set would round up into a number.
    return where(value != value, (INFINITY[dtype] | 0x240) << SPARE[dtype], bits)


def _from_ruler(dtype: torch.dtype, ruler: Traced) -> Traced:
    if dtype == torch.bfloat16:
        return ruler.view(torch.float32)
    magnitude = ruler & 0x0FFFFFFF
    subnormal = (magnitude + (FP16_REBIAS + EXPONENT_ONE)).view(torch.float32) - FP16_NORMAL
    normal = magnitude + FP16_REBIAS
    normal = where(magnitude < INFINITY[dtype] << 13, normal, normal + FP16_REBIAS)  # inf and NaN
    size = where(magnitude < EXPONENT_ONE, subnormal.view(torch.int32), normal)
    return (size | (ruler & SIGN)).view(torch.float32)
