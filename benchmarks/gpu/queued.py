"""Timing work on a card, which runs behind the CPU."""

from collections.abc import Callable, Mapping
from time import perf_counter

import torch

from benchmarks.peers import Step
from benchmarks.timing import alternate

QUEUED_SECONDS = 0.03  # of steps between two synchronisations


def has_card() -> bool:
    if not torch.cuda.is_available():
        print("(there is no CUDA card, so the GPU cases are left out)")
        return False
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    return True


def queued_seconds(steps: Mapping[str, Step], device: str) -> dict[str, float]:
    """Each step's time when queued without waiting, as in training: the slower of CPU and card."""
    wait: Callable[[], None] = torch.get_device_module(device).synchronize

    def queue(step: Step, count: int) -> Step:
        def run_and_wait() -> None:
            for _ in range(count):
                step()
            wait()

        return run_and_wait

    counts = {}
    for side, step in steps.items():
        queue(step, 2)()
        start = perf_counter()
        queue(step, 1)()
        counts[side] = max(1, round(QUEUED_SECONDS / (perf_counter() - start)))
    queues = {side: queue(step, counts[side]) for side, step in steps.items()}
    return {side: time / counts[side] for side, time in alternate(queues, seconds=0).items()}
