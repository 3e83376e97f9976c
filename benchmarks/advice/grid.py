"""`tune` beside a grid of full runs over rate and momentum, and beside Lightning's `lr_find`."""

import logging
import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from math import log2
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import inertial
from benchmarks.advice import tasks
from benchmarks.advice.training import Batch, Task
from benchmarks.timing import print_table

Builder = Callable[[Path | None], Task]

SEEDS = (0, 1, 2)
MOMENTA, RATES = (0.7, 0.9, 0.97), 10


@dataclass
class Case:
    build: Builder
    best: tuple[float, float]  # the grid's rate and momentum
    advice: "inertial.tuning.Advice"
    ratios: dict[str, float]  # each adviser's final loss, over the grid's best


def run(data: Path | None) -> None:
    torch.set_num_threads(1)  # these models are too small for more
    report("Open tasks", tasks.OPEN, data)
    report("Tasks seen once before", tasks.SEEN, data)
    report("Held-out tasks", tasks.HELD_OUT, data)


def report(title: str, builders: tuple[Builder, ...], data: Path | None) -> None:
    cases: list[Case] = []

    def rows() -> Iterator[list[object]]:
        for build in builders:
            try:
                seeds = [measure(build, seed, data) for seed in SEEDS]
            except FileNotFoundError as error:
                print(f"Left out {build.__name__}: {error}")
                continue
            cases.extend(seeds)
            yield [
                build.__name__,
                "; ".join("{:.2g}, {}".format(*case.best) for case in seeds),
                "; ".join(f"{case.advice.lr:.2g}, {case.advice.momentum}" for case in seeds),
                " ".join(f"{case.ratios['`tune`']:.2f}" for case in seeds),
            ]

    print_table(title, ["Task", "Grid's rate, momentum", "Advice", "Loss / best"], rows())
    header = ["Adviser", "Cases", "Within 10%", "Within 5%", "Worst", "Worst language model"]
    print_table(f"{title}, in all", header, (_summary(name, cases) for name in cases[0].ratios))
    cost = max(case.advice.passes / case.advice.steps for case in cases) / RATES / len(MOMENTA)
    undecided = sum(case.advice.needed_budget is not None for case in cases)
    print(f"\n`tune` cost at most {cost:.1%} of the grid, and was undecided {undecided} times.")


def _summary(name: str, cases: list[Case]) -> list[object]:
    cases = [case for case in cases if name in case.ratios]
    ratios = np.array([case.ratios[name] for case in cases])
    is_language = [case.build in tasks.LANGUAGE_MODELS for case in cases]
    within = [(ratios <= bar).sum() for bar in (1.1, 1.05)]
    return [name, len(cases), *within, ratios.max(), ratios.max(where=is_language, initial=0)]


def measure(build: Builder, seed: int, data: Path | None) -> Case:
    torch.manual_seed(seed)
    task = build(data)
    steps, loss_at = len(task.batches), cache(task.final_loss)
    optimizers = task.optimizers(task.model, 1e-3, 0.9)
    lowest = -7 if isinstance(optimizers[0], torch.optim.SGD) else -12
    grid = {point: loss_at(*point) for m in MOMENTA for point in _row(loss_at, m, lowest)}

    def advise(budget: int | None) -> "inertial.tuning.Advice":
        options = {"schedule": task.schedule, "max_grad_norm": task.max_grad_norm, "budget": budget}
        problem = task.model, task.loss, task.batches, optimizers, steps
        torch.manual_seed(0)
        return inertial.tune(*problem, **options, progress=False)

    advice, frugal = advise(None), advise(min(steps, 1000))
    settings = {
        "`tune`": (advice.lr, advice.momentum),
        "`tune`, budget of one run": (frugal.lr, frugal.momentum),
    }
    if len(optimizers) == 1:
        suggestion, steepest = lr_find(task)
        settings |= {"`lr_find`": (suggestion, 0.9), "Its sweep, by log rate": (steepest, 0.9)}
    best = min(grid, key=grid.__getitem__)
    ratios = {name: loss_at(*setting) / grid[best] for name, setting in settings.items()}
    return Case(build, best, advice, ratios)


def _row(
    loss_at: Callable[[float, float], float], momentum: float, lowest: int
) -> list[tuple[float, float]]:
    """Powers of 2 at one momentum, moved for free until the best is not at an end."""
    while True:
        points = [(2.0**power, momentum) for power in range(lowest, lowest + RATES)]
        place = round(log2(min(points, key=lambda point: loss_at(*point))[0])) - lowest
        if 0 < place < RATES - 1:
            return points
        lowest += 1 if place else -1


def lr_find(task: Task) -> tuple[float, float]:
    """Lightning's suggestion with its defaults, and the steepest point of its sweep by log rate.

    Its own rule takes the slope against the rate itself, where noise at tiny rates often wins.
    """
    import lightning
    from lightning.pytorch.tuner import Tuner

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.lr = deepcopy(task.model), 1e-3

        def training_step(self, batch: Batch) -> torch.Tensor:
            return task.loss(self.model, batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return task.optimizers(self.model, self.lr, 0.9)[0]

    logging.disable(logging.WARNING)
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(
            accelerator="cpu", default_root_dir=folder, logger=False, enable_progress_bar=False
        )
        loader = torch.utils.data.DataLoader(task.batches, batch_size=None)
        finder = Tuner(trainer).lr_find(Module(), loader)
    rates, losses = (finder.results[key][10:-1] for key in ("lr", "loss"))  # as it trims them
    return finder.suggestion(), rates[np.nanargmin(np.gradient(losses))]
