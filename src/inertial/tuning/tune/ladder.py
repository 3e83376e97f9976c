"""Trials of one length and momentum at evenly spaced rates, and where their losses point."""

import math
from itertools import takewhile

from inertial.tuning.tune.trials import Trial, Trials

WIDE_TIE = 3  # rungs
_MAX_RUNGS = 24
_FALL = 0.1  # of the loss
_STEEPEST = 3  # a rise counts for at most this many times the fall before it


class Ladder:
    """`rungs` are the trials in order of rate."""

    def __init__(self, trials: Trials, first: Trial, factor: float, keep: int) -> None:
        """Add rungs until worse ones lie on both sides, or fewer than `keep` steps would be left.

        It does not climb along a plateau, because rates that have wrecked a model tie there too.
        """
        self.rungs, self._factor = [first], factor
        while trials.steps_left - first.steps >= keep and len(self.rungs) < _MAX_RUNGS:
            lowest, highest = self.rungs[0], self.rungs[-1]
            if self.safest is lowest and (lowest is not highest or lowest.diverged or not keep):
                self.rungs.insert(0, trials.run(lowest.lr / factor, first.momentum, first.steps))
            elif self.safest is highest or (not keep and self._tie_is_open):
                self.rungs.append(trials.run(highest.lr * factor, first.momentum, first.steps))
            else:
                break

    @property
    def safest(self) -> Trial:
        """The best rung or, on a plateau, the lowest that ties with it.

        Rates that are far too low tie as well, but their loss has not fallen first.
        """
        best = self.best
        has_fallen = best.losses[0] - best.loss > _FALL * abs(best.loss)
        return self.tied[0] if has_fallen else best

    @property
    def best(self) -> Trial:
        """Equal losses mean that the rates moved nothing, or diverged: take the nearest to use."""
        best = min(reversed(self.rungs), key=lambda trial: trial.loss)
        return self.rungs[0] if best.diverged else best

    @property
    def tied(self) -> list[Trial]:
        """The best rung, with the neighbours on either side that it does not clearly beat."""
        best = self.best
        at = self.rungs.index(best)
        below = [*takewhile(best.ties, reversed(self.rungs[:at]))]
        return [*reversed(below), best, *takewhile(best.ties, self.rungs[at + 1 :])]

    @property
    def _tie_is_open(self) -> bool:
        """Whether one more rung could show a narrow tie to be a plateau."""
        return self.tied[-1] is self.rungs[-1] and len(self.tied) < WIDE_TIE

    @property
    def bottom(self) -> float:
        """The rate at the bottom of a parabola through the best rung and its neighbours."""
        best = self.best
        at = self.rungs.index(best)
        if best is self.rungs[-1] and not best.diverged:
            return math.sqrt(best.lr * self.safest.lr)
        if at == 0:
            return best.lr / math.sqrt(self._factor)
        fall, rise = (self.rungs[at + side].loss - best.loss for side in (-1, 1))
        if math.isinf(fall) or not fall:
            return best.lr
        rise = min(rise, _STEEPEST * fall)  # the loss of a run that has broken down says no more
        return float(best.lr * self._factor ** ((fall - rise) / (fall + rise) / 2))
