"""Find the random generators that a run draws from, and put them back."""

import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

# The way from a loader to its samplers, its data and their transforms.
_PARTS = (
    *("sampler", "batch_sampler", "collate_fn"),
    *("dataset", "datasets", "transform", "transforms"),
)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class RandomState:
    """The state of Python's, NumPy's and torch's own generators, and of those in `held`."""

    def __init__(self, devices: set[torch.device], held: Iterable[object]) -> None:
        self._setters: list[Callable[[], object]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),  # noqa: NPY002
            *map(_setter, (torch.default_generator, *held)),
        ]
        for device in devices:
            if device.type != "cpu":
                module = torch.get_device_module(device)
                state = module.get_rng_state(device)
                self._setters.append(partial(module.set_rng_state, state, device))

    def restore(self) -> None:
        for setter in self._setters:
            setter()


def generators_in(owners: Iterable[object]) -> Iterator[object]:
    """Those that are attributes of the owners, or of their samplers, data sets and transforms."""
    pending, seen = list(owners), set()
    while pending:
        owner = pending.pop()
        if id(owner) in seen:
            continue
        seen.add(id(owner))
        for name, value in getattr(owner, "__dict__", {}).items():
            if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                yield value
            elif name in _PARTS:
                several = name.endswith("s") and isinstance(value, list | tuple)
                pending += value if several else [value]


def _setter(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())
