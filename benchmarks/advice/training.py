"""A task, which is a whole training run but for its rate and momentum, and its optimizers."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from math import cos, inf, isfinite, pi
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from inertial import optim

Batch = tuple[Tensor, Tensor]
MakeOptimizers = Callable[[nn.Module, float, float], list[Optimizer]]


@dataclass
class Task:
    model: nn.Module
    batches: list[Batch]  # one for each step of the run
    optimizers: MakeOptimizers  # from the model, the rate and the momentum
    annealed: bool = False
    max_grad_norm: float | None = None

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        outputs, targets = model(batch[0]), batch[1]
        if targets.is_floating_point():
            return F.mse_loss(outputs, targets)
        return F.cross_entropy(outputs.flatten(0, -2), targets.flatten())

    def schedule(self, step: int) -> float:
        """Constant, or up over the first tenth of the run and then down along a cosine."""
        if not self.annealed:
            return 1.0
        warm, rest = len(self.batches) // 10, len(self.batches) - len(self.batches) // 10
        return (step + 1) / warm if step < warm else (1 + cos(pi * (step - warm) / rest)) / 2

    def train(self, model: nn.Module, lr: float, momentum: float) -> list[float]:
        """The loss at each step. The run ends early at a loss that is not finite."""
        optimizers, params, losses = self.optimizers(model, lr, momentum), _trained(model), []
        for step, batch in enumerate(self.batches):
            loss = self.loss(model, batch)
            losses.append(loss.item())
            if not isfinite(losses[-1]):
                break
            loss.backward()
            if self.max_grad_norm:
                nn.utils.clip_grad_norm_(params, self.max_grad_norm, foreach=True)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = lr * self.schedule(step)
                optimizer.step()
                optimizer.zero_grad()
        return losses

    def final_loss(self, lr: float, momentum: float) -> float:
        """The mean over the last tenth of a run on a copy of the model."""
        torch.manual_seed(0)
        losses = self.train(deepcopy(self.model), lr, momentum)
        return fmean(losses[-len(losses) // 10 :]) if isfinite(losses[-1]) else inf


def sgd(model: nn.Module, lr: float, momentum: float) -> list[Optimizer]:
    return [optim.SGD(_trained(model), lr, momentum)]


def nesterov(model: nn.Module, lr: float, momentum: float) -> list[Optimizer]:
    return [optim.SGD(_trained(model), lr, momentum, weight_decay=1e-4, nesterov=momentum > 0)]


def adamw(model: nn.Module, lr: float, momentum: float) -> list[Optimizer]:
    return [optim.AdamW(_trained(model), lr, (momentum, 0.999))]


def gpt_adamw(model: nn.Module, lr: float, momentum: float) -> list[Optimizer]:
    matrices = [param for param in _trained(model) if param.ndim == 2]
    rest = [param for param in _trained(model) if param.ndim < 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0.0}]
    return [optim.AdamW(groups, lr, (momentum, 0.99))]


def lion(model: nn.Module, lr: float, momentum: float) -> list[Optimizer]:
    return [optim.Lion(_trained(model), lr, (momentum, 0.99))]


def lamb(model: nn.Module, lr: float, momentum: float) -> list[Optimizer]:
    return [optim.LAMB(_trained(model), lr, (momentum, 0.999))]


def rmsprop(model: nn.Module, lr: float, momentum: float) -> list[Optimizer]:
    return [torch.optim.RMSprop(_trained(model), lr, momentum=momentum, foreach=True)]


def torch_muon(model: nn.Module, lr: float, momentum: float) -> list[Optimizer]:
    """torch's Muon for the hidden matrices, and a second optimizer for the rest."""
    hidden = [param for param in _trained(model) if param.ndim == 2][1:-1]
    rest = [param for param in _trained(model) if not any(param is other for other in hidden)]
    return [
        torch.optim.Muon(hidden, lr, momentum=momentum, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr, (momentum, 0.99), fused=True),
    ]


def muon(model: nn.Module, lr: float, momentum: float) -> list[Optimizer]:
    groups = optim.recipes.muon_groups(model, 0.1)
    groups = [g if g["use_muon"] else g | {"betas": (momentum, 0.999)} for g in groups]
    return [optim.Muon(groups, lr, momentum=momentum, adjust_lr_fn="match_rms_adamw")]


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [param for param in model.parameters() if param.requires_grad]
