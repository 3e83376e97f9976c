"""What `tune` returns, and how it is put into effect."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from inertial.tuning.run import OneOrMore, Optimizers, apply_settings
from inertial.tuning.summary import Section, Summary, settings_in_words
from inertial.tuning.tune.trials import Trial

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class Advice(Summary):
    """`lr` is the peak rate of the group with the highest one. For Adam, `momentum` is β₁."""

    lr: float
    momentum: float | None  # None if the optimizer has none
    lr_range: tuple[float, float]  # the rates that the trials could not tell from the best
    needed_budget: int | None  # if they could not decide, the budget to try next
    steps: int
    passes: int
    trials: tuple[Trial, ...]
    evidence: tuple[str, ...]
    cycles_momentum: bool  # the trials followed a scheduler's momentum, given here at the peak rate

    def apply(
        self, optimizer: OneOrMore[Optimizer], scheduler: OneOrMore[LRScheduler] | None = None
    ) -> None:
        """Set the rate and the momentum, and keep the ratios between the groups' rates.

        A scheduler is rescaled so that its peak over the run is the advised rate.
        """
        momentum = None if self.cycles_momentum and scheduler is not None else self.momentum
        apply_settings(Optimizers(optimizer), scheduler, self.steps, self.lr, momentum)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Each trial's loss against its learning rate, with the advice marked."""
        from inertial.plot.trials import trial_losses

        points = [(trial.lr, trial.momentum, trial.steps, trial.loss) for trial in self.trials]
        return trial_losses(points, self.lr, self.lr_range, self.trials[0].losses[0], ax=ax)

    def _title(self) -> str:
        settings = settings_in_words(self.lr, self.momentum)
        return (
            f"Undecided: {settings} is the safe side" if self.needed_budget else f"Use {settings}"
        )

    def _sections(self) -> list[Section]:
        trials = sorted(self.trials, key=lambda trial: (trial.steps, trial.momentum or 0, trial.lr))
        rows = [
            (
                f"{trial.steps:,}",
                f"{trial.lr:.3g}",
                "none" if trial.momentum is None else f"{trial.momentum:.3g}",
                f"{trial.loss:.4g}".replace("inf", "diverged"),
            )
            for trial in trials
        ]
        header = ("Steps", "Learning rate", "Momentum", "Loss at the end")
        return [
            Section("Evidence", self.evidence),
            Section(f"Trials ({self.passes:,} passes in all)", rows=rows, header=header),
        ]
