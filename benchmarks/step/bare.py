"""The limit that memory sets on a step."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
import torch

from benchmarks.peers import Step


@cache
def _sweep(read: int, written: int) -> Any:
    @numba.njit(nogil=True, fastmath=True)
    def sweep(arrays: tuple[np.ndarray, ...]) -> float:
        total = np.float32(0)
        for i in range(len(arrays[0])):
            value = np.float32(0)
            for row in range(read):
                value += arrays[row][i]
            for row in range(read, read + written):
                arrays[row][i] += value
            total += value
        return total

    return sweep


def bare_loop(count: int, passes: list[tuple[int, int]]) -> Step:
    """Makes the same passes over flat arrays as a step does, with next to no arithmetic.

    Each pass is the number of arrays that it only reads, and of those that it also writes.
    """
    threads = torch.get_num_threads()
    arrays = [torch.ones(count).numpy() for _ in range(max(map(sum, passes)))]
    shares = list(zip(*(np.array_split(x, threads) for x in arrays), strict=True))
    pool = ThreadPoolExecutor(threads)
    return lambda: [list(pool.map(_sweep(*sweep), shares)) for sweep in passes]
