"""Repeatable noise for stochastic rounding."""

import torch

from inertial.engine.tracing import Traced, field, position

GOLDEN = 0x9E3779B9  # 2³² divided by the golden ratio


def shift_right(bits: Traced, count: int) -> Traced:
    """Shift in zeros. Written with signed integers, since torch has no unsigned ones."""
    return (bits >> count) & ((1 << (32 - count)) - 1)


def _scramble(bits: Traced) -> Traced:
    for multiplier in (0x7FEB352D, 0x846CA68B):
        bits = (bits ^ shift_right(bits, 16)) * multiplier
    return bits ^ shift_right(bits, 16)


class Noise:
    """Noise that depends only on the tensor's size, its step count and the element's place.

    Each step hashes a fresh seed for the whole tensor, and walks from it in golden-ratio strides.
    So an element's noise is uniform, and independent between steps, which is all that unbiased
    rounding needs, at the cost of one addition. Threads, shards and replicas agree on it.
    """

    def __init__(self, step: Traced) -> None:
        seed = _scramble(_scramble(field("key")) + step.to(torch.int32))
        self._word = position() * GOLDEN + (seed + field("first") * GOLDEN)

    def draw(self, count: int) -> Traced:
        """`count` random bits. Added to an integer, they make dropping as many bits unbiased."""
        return shift_right(self._word, 32 - count)
