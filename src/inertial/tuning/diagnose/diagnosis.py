"""The function `diagnose`, and its result."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from inertial.tuning.curvature import (
    Hessian,
    ScaledHessian,
    Spread,
    max_lr,
    top_eigenpair,
    top_eigenvalue,
    twice_differentiable,
)
from inertial.tuning.diagnose.measurements import Measurements
from inertial.tuning.diagnose.verdict import caveats, table, verdict
from inertial.tuning.run import Batches, LossFn, OneOrMore, Optimizers, borrow, dot, require_counts
from inertial.tuning.summary import Section, Summary, settings_in_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class Diagnosis(Measurements, Summary):
    """What `diagnose` measured. Print it for the verdict, or `save` it as a page."""

    @property
    def verdict(self) -> str:
        """The one thing to do next, and then why."""
        return " ".join(verdict(self))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The run's place on a stability map or, without one, where the sharpest direction lies."""
        from inertial.plot.report import run_on_map, share_bars

        rule, curvature, variance = self.dynamics, self.scaled_sharpness, self.curvature_variance
        if rule is None or curvature <= 0:
            return share_bars(self.sharpest, ax)
        if rule.lean is not None:  # it is drawn on the map that has the same noiseless limit
            curvature, variance = max_lr(replace(rule, lean=None)) / max_lr(rule, curvature), 0
        return run_on_map(self.lr, rule.momentum, curvature, variance, rule.method, ax)

    def _title(self) -> str:
        return f"{self.optimizer} at {settings_in_words(self.lr, self.momentum)}"

    def _sections(self) -> list[Section]:
        shares = [(name, f"{share:.0%}") for name, share in self.sharpest.items() if share >= 0.01]
        sections = [
            Section("Verdict", [self.verdict]),
            Section("Measurements", rows=table(self)),
            Section("Where the sharpest direction lies", rows=shares[:5]),
            Section("What this cannot tell", caveats(self)),
        ]
        return [section for section in sections if section.rows or section.paragraphs]


def diagnose(
    model: nn.Module,
    loss_fn: LossFn,
    batches: Iterable[Any],
    optimizer: OneOrMore[Optimizer],
    *,
    accumulate: int = 1,
    max_batches: int = 8,
) -> Diagnosis:
    """Measure sharpness and batch noise at the present weights, and judge the optimizer's settings.

    `loss_fn(model, batch)` returns a scalar. The first `max_batches` of `batches` are read, and
    `accumulate` of them make one step of the run. The model is measured in training mode; it, the
    optimizer and the random state are left as they were.
    """
    require_counts(accumulate=accumulate, max_batches=max_batches)
    optimizers = Optimizers(optimizer)
    is_fresh = [not optimizers.has_stepped(param) for param in optimizers.params]
    with (
        borrow(model, loss_fn, batches, optimizers, widen=True) as objective,
        twice_differentiable(),
    ):
        read = [objective.private_copy(b) for b in islice(Batches(batches).once(), max_batches)]
        # Batches that ran out are the whole population; otherwise they are a sample of it.
        freedom = accumulate * max(1, len(read) - (len(read) == max_batches))
        hessian = Hessian(objective, read)
        gradient_noise, mean_square = _gradient_noise(hessian, freedom, any(is_fresh))
        hessian.verify()

        scaled = ScaledHessian(hessian, objective, optimizers, mean_square)
        del mean_square
        curvature, direction = top_eigenpair(scaled, objective.random_direction())
        if scaled.is_plain:
            sharpness = curvature - float(scaled.shifts[0])
        else:
            sharpness = top_eigenvalue(hessian, objective.random_direction())
        variance = scaled.squared_deviations(direction) / freedom if len(read) > 1 else 0.0
        shares = [dot(part.flatten(), part.flatten()) for part in objective.split(direction)]

    names: dict[object, str] = {param: name for name, param in model.named_parameters()}
    labels = [names.get(p, f"parameter {index}") for index, p in enumerate(optimizers.params)]
    dynamics = scaled.lead
    if dynamics and scaled.is_preconditioned:
        dynamics = replace(dynamics, scale=1.0)
    return Diagnosis(
        optimizer=optimizers.name,
        dynamics=dynamics,
        lr=optimizers.lr,
        momentum=optimizers.momentum,
        loss=sum(hessian.losses) / len(read) * (-1 if optimizers.maximize else 1),
        batches=len(read),
        sharpness=sharpness,
        scaled_sharpness=curvature,
        curvature_variance=variance,
        gradient_noise=gradient_noise,
        sharpest=dict(sorted(zip(labels, shares, strict=True), key=lambda item: -item[1])),
        by_differences=hessian.by_differences,
        product_error=hessian.error,
        preconditioned=scaled.is_preconditioned,
        scaling_estimated=scaled.is_preconditioned and all(is_fresh),
    )


def _gradient_noise(hessian: Hessian, freedom: int, squares: bool) -> tuple[float, Tensor | None]:
    """A step's gradient's variance over its squared mean and, if asked, its mean `squares`."""
    spread = Spread(hessian.gradients(), elementwise=squares)
    variance, signal = spread.total / freedom, dot(spread.mean, spread.mean)
    if spread.squares is not None:
        spread.squares.div_(freedom).addcmul_(spread.mean, spread.mean)
    return variance / signal if signal else math.inf if variance else 0.0, spread.squares
