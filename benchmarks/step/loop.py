"""The step inside a real training loop, where caches are cold and gradients are new each time."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from torch import nn

from benchmarks.peers import SETTINGS
from benchmarks.timing import print_table
from inertial import optim

MODELS = {
    "MLP, 0.1M": (784, 128, 64, 10),
    "MLP, 0.7M": (784, 512, 512, 10),
    "MLP, 5.8M": (784, 2048, 2048, 10),
    "48 thin layers, 0.2M": (784, *[48] * 47, 10),
}
BATCH, TURN, SECONDS = 32, 10, 2.0


class Loop:
    def __init__(self, widths: tuple[int, ...], name: str, ours: bool) -> None:
        torch.manual_seed(0)
        layers = [(nn.LayerNorm(a), nn.Linear(a, b), nn.GELU()) for a, b in pairwise(widths)]
        self.model = nn.Sequential(*[module for layer in layers for module in layer][1:-1])
        kind = getattr(optim if ours else torch.optim, name)
        self.optimizer = kind(self.model.parameters(), fused=True, **SETTINGS[name])
        self.steps: list[float] = []
        self.iterations: list[float] = []

    def iterate(self) -> None:
        inputs, labels = torch.randn(BATCH, 784), torch.randint(10, (BATCH,))
        start = perf_counter()
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(inputs), labels).backward()
        middle = perf_counter()
        self.optimizer.step()
        end = perf_counter()
        self.steps.append(end - middle)
        self.iterations.append(end - start)


def rows() -> Iterator[list[object]]:
    for label, widths in MODELS.items():
        for name in ("SGD", "AdamW"):
            ours, theirs = Loop(widths, name, ours=True), Loop(widths, name, ours=False)
            ours.iterate()
            deadline = perf_counter() + SECONDS
            while perf_counter() < deadline:
                for loop in [ours] * TURN + [theirs] * TURN:
                    loop.iterate()
            row: list[object] = [label, name]
            for mine, peer in ((ours.steps, theirs.steps), (ours.iterations, theirs.iterations)):
                row += [1e3 * median(mine), f"{median(peer) / median(mine):.2f}x"]
            yield row


def run(data: Path | None) -> None:
    header = ["Model", "Optimizer", "Step, ms", "Speed-up", "Iteration, ms", "Speed-up"]
    print_table("In a training loop, against torch fused", header, rows())
