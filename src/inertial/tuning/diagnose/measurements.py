"""The numbers that `diagnose` measures, and those that follow from them."""

from dataclasses import dataclass

from inertial import theory
from inertial.rules import Dynamics
from inertial.tuning.curvature import max_lr, regime


@dataclass(frozen=True, repr=False)
class Measurements:
    """Rates are those of the group with the highest one. Without `dynamics`, limits are None."""

    optimizer: str
    dynamics: Dynamics | None  # as that group's rule declares them, without the preconditioner
    lr: float
    momentum: float | None
    loss: float
    batches: int
    sharpness: float
    scaled_sharpness: float  # after the preconditioner, the ratios between groups and weight decay
    curvature_variance: float  # of the scaled Hessian along that direction, from step to step
    gradient_noise: float  # the variance of a step's gradient, over the square of its mean
    sharpest: dict[str, float]  # each parameter's share of that direction, largest first
    by_differences: bool
    product_error: float
    preconditioned: bool
    scaling_estimated: bool

    @property
    def max_lr(self) -> float | None:
        """The local stability limit, with the noise between batches counted."""
        variance = self.curvature_variance
        return max_lr(self.dynamics, self.scaled_sharpness, variance) if self.dynamics else None

    @property
    def noiseless_max_lr(self) -> float | None:
        return max_lr(self.dynamics, self.scaled_sharpness) if self.dynamics else None

    @property
    def effective_lr(self) -> float | None:
        """The step for each unit of a steady gradient, apart from any preconditioner."""
        if not self.dynamics or self.dynamics.method not in theory.CLASSICAL:
            return self.lr if self.dynamics else None
        return float(theory.effective_lr(self.lr * self.dynamics.scale, self.dynamics.momentum))

    @property
    def window(self) -> float:
        """How many gradients the momentum averages."""
        return float(theory.window(self.momentum or 0.0))

    @property
    def damping(self) -> str | None:
        """The regime of the sharpest direction, as `theory.regime` names it."""
        return regime(self.dynamics, self.lr, self.scaled_sharpness) if self.dynamics else None
