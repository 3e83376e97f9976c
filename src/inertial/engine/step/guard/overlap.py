"""Finds tensors that share memory, on which threads would race."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from inertial.engine.params import extent, is_ordinary

Spans = NDArray[np.int64]  # a row of first addresses, and a row of the addresses just past the ends


def spans_of(tensors: Iterable[Tensor]) -> Spans:
    """The memory of each. One that has none of its own gets an empty span at 0."""
    spans: list[int] = []
    for x in tensors:
        has_memory = is_ordinary(x) and x.numel() and not x.is_meta
        start = x.data_ptr() if has_memory else 0
        spans += start, start + extent(x) if has_memory else 0
    return np.array(spans, np.int64).reshape(-1, 2).T


class WrittenMemory:
    """The memory that a step may write. The address spaces of devices do not overlap.

    Attributes:
        bounds: The spans, with each of the two rows sorted by itself.
    """

    def __init__(self) -> None:
        self.bounds: Spans = np.zeros((2, 0), np.int64)

    def add(self, spans: Spans) -> None:
        self.bounds = np.ascontiguousarray(np.concatenate([self.bounds, spans], axis=1))
        self.bounds.sort(kind="stable")  # which is quick where most is in order already

    def move(self, old: Spans, new: Spans) -> None:
        """Replace spans that overlap no others."""
        self.bounds[[[0], [1]], self.bounds[0].searchsorted(old[0])] = new
        self.bounds.sort(kind="stable")

    def has_overlaps(self) -> bool:
        return bool((self.bounds[0, 1:] < self.bounds[1, :-1]).any())

    def overlaps(self, spans: Spans) -> NDArray[np.intp]:
        """How many written spans each of these meets."""
        begun: NDArray[np.intp] = self.bounds[0].searchsorted(spans[1])
        ended: NDArray[np.intp] = self.bounds[1].searchsorted(spans[0], "right")
        return begun - ended


def overlapping(written: Spans, read: Spans) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which written spans meet any other span, and which spans to be read meet a written one."""
    everything, writes = WrittenMemory(), WrittenMemory()
    everything.add(np.concatenate([written, read], axis=1))
    writes.add(written)
    return everything.overlaps(written) > 1, writes.overlaps(read) > 0
