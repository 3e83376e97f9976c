"""One training run, with the same loop, batches, clipping and choice of schedule for every side."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.training.tasks import Task
from inertial.optim import recipes

Settings = dict[str, Any]  # "method", "steps", "lr", and that method's other options
MAX_GRAD_NORM = 1.0


class Result(NamedTuple):
    loss: float  # on the held-out examples
    seconds: float  # of all training, the optimizer included


def train(task: Task, settings: Settings, seed: int) -> Result:
    torch.set_num_threads(1)  # so that a race repeats the grid's losses
    torch.manual_seed(seed)
    model = task.make_model().train()
    batches = torch.randint(len(task.training[0]), (settings["steps"], task.batch_size))
    start = perf_counter()
    update = (_ours if settings["method"] == "Muon" else _torchs)(model, **settings)
    for rows in batches:
        task.loss(model, *(part[rows] for part in task.training)).backward()
        update()
    seconds = perf_counter() - start
    with torch.no_grad():
        return Result(task.loss(model.eval(), *task.held_out).item(), seconds)


def _ours(model: nn.Module, method: str, **options: Any) -> Callable[[], None]:
    optimizer, scheduler = recipes.muon(model, max_grad_norm=MAX_GRAD_NORM, **options)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    return update


def _torchs(
    model: nn.Module,
    method: str,
    steps: int,
    lr: float,
    momentum: float,
    weight_decay: float,
    warmup_share: float,
    decay: recipes.Decay,
    beta2: float | None = None,
) -> Callable[[], None]:
    params, groups = list(model.parameters()), recipes.decay_groups(model, weight_decay)
    if method == "AdamW":
        optimizer = torch.optim.AdamW(groups, lr, (momentum, beta2), fused=True)
    else:
        optimizer = torch.optim.SGD(groups, lr, momentum, nesterov=True, fused=True)
    scheduler = recipes.schedule(optimizer, steps, warmup=int(warmup_share * steps), decay=decay)

    def update() -> None:
        nn.utils.clip_grad_norm_(params, MAX_GRAD_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    return update
