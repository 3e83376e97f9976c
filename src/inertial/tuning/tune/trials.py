"""Short runs from the user's weights, all on the same batches, within a budget of passes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from inertial.tuning.run import Batches, Course, Objective, Optimizers, dot
from inertial.tuning.summary import settings_in_words

_RESERVE = 2  # passes kept back to find the cause of an exception
_CLEAR_GAP, _LARGE_GAP = 0.01, 0.1  # shares of a loss, or of its fall
_STEADY_MEAN = 10  # steps
_BLOW_UP = 30  # times the loss at the user's own weights


@dataclass(frozen=True)
class Trial:
    """One trial run. `losses` has a value for each step, up to the first that is not finite."""

    lr: float
    momentum: float | None
    steps: int
    losses: tuple[float, ...]
    diverged: bool
    noise: float = 1.0  # the share of the last gradient's square that differs between batches

    @property
    def loss(self) -> float:
        """The mean over the last quarter, or up to half of a short trial; inf if it diverged."""
        return math.inf if self.diverged else fmean(_ending(self.losses))

    def beats(self, other: "Trial") -> bool:
        """Whether it ends lower, batch for batch, by more than two standard errors and a margin."""
        if self.diverged or other.diverged:
            return other.diverged
        pairs = zip(_ending(other.losses), _ending(self.losses), strict=True)
        gaps = [theirs - ours for theirs, ours in pairs]
        margin = min(_CLEAR_GAP * abs(self.loss), _LARGE_GAP * max(0, self.losses[0] - self.loss))
        doubt = margin + 2 * stdev(gaps) / math.sqrt(len(gaps))
        return fmean(gaps) > min(doubt, _LARGE_GAP * abs(self.loss))

    def ties(self, other: "Trial") -> bool:
        return not self.beats(other)


def _ending(losses: Sequence[float]) -> Sequence[float]:
    count = len(losses)
    return losses[-max(count // 4, min(count // 2, _STEADY_MEAN), 2) :]


@dataclass
class Trials:
    """Runs trials, and keeps them in `done`."""

    objective: Objective
    optimizers: Optimizers
    batches: Batches
    course: Course
    accumulate: int
    max_grad_norm: float | None
    budget: int
    bar: "tqdm[Any]"
    done: list[Trial] = field(default_factory=list)

    @property
    def steps_left(self) -> int:
        """The length of the longest trial that the budget allows, with the checks at its end."""
        return (self.budget - _RESERVE - self.objective.passes) // self.accumulate - 2

    def rewind(self) -> Iterator[Any]:
        """Go back to the start of the run, and return its batches."""
        snapshot = self.objective.snapshot
        snapshot.rewind_weights()
        snapshot.rewind_modules()
        snapshot.random.restore()
        return self.batches.forever()

    def loss(self, batch: Any, backward: bool = False) -> float:
        """The loss, or inf where it raises only because the weights have gone astray."""
        try:
            loss = self.objective.loss(batch)  # never under no_grad: it may take gradients itself
            if backward:
                (loss / self.accumulate if self.accumulate > 1 else loss).backward()
        except (ValueError, RuntimeError):
            if not self._fails(batch):
                raise
            self.objective.snapshot.rewind_weights()
            self.objective.snapshot.rewind_modules()
            if self._fails(batch):
                raise
            return math.inf
        return loss.item()

    def run(self, lr: float, momentum: float | None, steps: int, may_swing: bool = False) -> Trial:
        """Train from the user's weights. A blow-up is divergence, unless the loss `may_swing`."""
        for trial in self.done:
            if (trial.lr, trial.momentum, trial.steps) == (lr, momentum, steps):
                return trial
        self.bar.set_postfix_str(settings_in_words(lr, momentum), refresh=False)
        stream, course = self.rewind(), self.course.squeezed(steps)
        scratch = self.optimizers.scratch(self.objective.model)
        losses: list[float] = []
        peak, peak_step, peak_batches, noise = -math.inf, 0, [], 1.0
        for step, share in enumerate(course.rates):
            loss, batches, grads = self._gradient(stream)
            losses.append(loss)
            if not loss <= peak:
                peak, peak_step, peak_batches = loss, step, batches
            if math.isinf(loss):
                break
            if step == steps - 1:  # no loss would show this step's update
                noise = self._noise(grads, self._gradient(stream)[2])
            else:
                scratch.set(lr * share, course.momenta[step] if course.momenta else momentum)
                self.step(scratch, grads)
            del grads
        # A run that explodes may settle again by luck. A hard batch must not be taken for that.
        ceiling = _BLOW_UP * max(abs(losses[0]), losses[0] - min(losses))
        diverged = peak == math.inf or (peak > ceiling and not may_swing)
        diverged = diverged and peak > _BLOW_UP * abs(self._untrained_loss(peak_step, peak_batches))
        self.done.append(Trial(lr, momentum, steps, tuple(losses), diverged, noise))
        return self.done[-1]

    def step(self, scratch: Optimizers, grads: list[Tensor | None]) -> None:
        """Update the model's weights with copies of the user's optimizers."""
        for alias, param, grad in zip(scratch.params, self.objective.params, grads, strict=True):
            if alias.data_ptr() != param.data_ptr():  # as a max-norm constraint leaves it
                alias.data = param.data
            alias.grad = grad
        if self.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(scratch.params, self.max_grad_norm)
        for optimizer in scratch.members:
            optimizer.step()
        for alias in scratch.params:
            alias.grad = None

    def _gradient(self, stream: Iterator[Any]) -> tuple[float, list[Any], list[Tensor | None]]:
        """The next step's loss, which is inf if it is not finite, its batches and its gradients."""
        batches = list(islice(stream, self.accumulate))
        loss = sum(self.loss(batch, backward=True) for batch in batches) / self.accumulate
        self.bar.update(self.objective.passes - self.bar.n)
        return loss if math.isfinite(loss) else math.inf, batches, self.objective.take_grads()

    def _noise(self, *grads: list[Tensor | None]) -> float:
        """From two steps' gradients at the same weights: 0 if they are equal, 1 if unrelated."""
        first, second = map(self.objective.flat, grads)
        size = dot(first, first) + dot(second, second)
        return min(1.0, dot(first.sub_(second), first) / size) if 0 < size < math.inf else 1.0

    def _untrained_loss(self, step: int, batches: list[Any]) -> float:
        self.rewind()
        numbered = enumerate(batches, step * self.accumulate)
        return fmean(self.objective.checked_loss(b, index).item() for index, b in numbered)

    def _fails(self, batch: Any) -> bool:
        try:
            self.objective.loss(batch).backward()
        except (ValueError, RuntimeError):
            return True
        finally:
            self.objective.take_grads()
        return False
