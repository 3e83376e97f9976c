"""The time of `tune` and `diagnose`, beside a plain training loop on the same model."""

from pathlib import Path

import torch

import inertial
from benchmarks.advice import models, tasks
from benchmarks.advice.training import MakeOptimizers, Task, adamw, sgd
from benchmarks.timing import alternate, print_table

STEPS = 200


def run(data: Path | None) -> None:
    torch.manual_seed(0)
    header = ["Weights", "Optimizer", "Run, s", "`tune` / run", "`diagnose`, in steps"]
    rows = (_row(width, make) for width in (100, 300, 1000) for make in (sgd, adamw))
    print_table(f"An MLP's run of {STEPS} steps, and `tune` with as many passes", header, rows)


def _row(width: int, make: MakeOptimizers) -> list[object]:
    model = models.mlp(100, width, width, 10, activation=torch.nn.GELU)
    task = Task(model, tasks.digits(STEPS, 32), make)
    problem = model, task.loss, task.batches, make(model, 1e-3, 0.9)
    sides = {
        "run": lambda: task.final_loss(1e-3, 0.9),
        "tune": lambda: inertial.tune(*problem, STEPS, budget=STEPS, progress=False),
        "diagnose": lambda: inertial.diagnose(*problem),
    }
    whole, tune, diagnose = alternate(sides, seconds=0, min_rounds=3).values()
    size = sum(param.numel() for param in model.parameters())
    return [f"{size:,}", make.__name__, whole, tune / whole, round(STEPS * diagnose / whole)]
