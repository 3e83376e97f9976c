"""Which momenta the trials try, and how the rate moves with the momentum."""

import math
from collections.abc import Iterator

from inertial import theory
from inertial.tuning.tune.trials import Trial, Trials

_CHOICES = (0.0, 0.5, 0.75, 0.9, 0.96, 0.98, 0.99, 0.995, 0.998)
# A short trial with a long window lags, and can sit on a plateau that the run would leave.
_IN_TRIALS, _USUAL = 0.75, 0.9
_NEGLIGIBLE, _LONGEST = 0.01, 0.1  # windows, as shares of the run
# Where gradients are summed, the best rate falls by about this power of the window. It would be 0
# if only curvature limited it, and 1 if only noise did. A step of several choices is cautious.
_POWER, _CAUTIOUS_POWER = 0.4, 0.6
_FEWEST_WINDOWS = 4  # in a trial without noise


class Momenta:
    """A momentum β averages a window of 1/(1−β) gradients."""

    def __init__(self, trials: Trials, steps: int) -> None:
        self._trials, self._steps = trials, steps
        optimizers, course = trials.optimizers, trials.course
        dynamics = optimizers.dynamics(optimizers.lead_param)
        self._sums = dynamics is not None and dynamics.method in theory.CLASSICAL
        self._is_unknown = dynamics is None
        self._is_free = optimizers.takes_momentum and not course.momenta
        # Where noise limits a run, any window that is a negligible part of it does about as well.
        usual = (_USUAL, optimizers.momentum or 0)
        self._usual = max(m if _window(m) <= _NEGLIGIBLE * steps else 0 for m in usual)

        self.first = optimizers.momentum
        if course.momenta:
            self.first = course.peak_momentum
        elif self._is_free:
            self.first = min(_IN_TRIALS, _within(_LONGEST * steps))
            if self._is_unknown:  # it is not known how to carry a rate to another momentum
                self.first = max(self.first, self._usual)
        self.gain = _window(self.first or 0) if self._sums else 1.0  # of a steady gradient

    def challenge(self, winner: Trial) -> Trial:
        """Lengthen the window, or else shorten it, for as long as that clearly wins."""
        for direction in (1, -1) if self._is_free else ():
            start = winner
            for momentum in _CHOICES[::direction]:
                is_next = direction * (momentum - (winner.momentum or 0)) > 0
                if not is_next or _window(momentum) > max(1, winner.steps / 2):
                    continue
                if self._trials.steps_left < winner.steps:
                    return winner
                lr = self._moved(winner.lr, winner, momentum, _POWER)
                trial = self._trials.run(lr, momentum, winner.steps)
                if not trial.beats(winner):
                    break
                winner = trial
            if winner is not start:
                break
        return winner

    def lengthened(self, lr: float, best: Trial, steps: int) -> tuple[float, float | None]:
        """The rate and momentum for trials of `steps` without noise: the longest useful window.

        Ringing dies down as exp(−steps/window), and must not outlast the fall of the loss.
        """
        if not self._is_free:
            return lr, best.momentum
        fall = math.log(best.losses[0] / best.loss) if 0 < best.loss < best.losses[0] else 0
        momentum = max(_within(steps / max(_FEWEST_WINDOWS, 2 * fall)), best.momentum or 0)
        return self._moved(lr, best, momentum, _CAUTIOUS_POWER), momentum

    def for_the_run(self, lr: float, winner: Trial, is_quiet: bool) -> tuple[float, float | None]:
        """The advised rate and momentum, where `lr` is the rate for the winner's momentum."""
        if not self._is_free or winner.momentum is None or self.first is None:
            return lr, winner.momentum
        if is_quiet and self._sums and winner.momentum > self.first:
            growth = math.sqrt(max(1, self._steps / winner.steps))
            momentum = _within(growth * _window(winner.momentum))
            return self._moved(lr, winner, momentum, _CAUTIOUS_POWER), momentum
        momentum = max(winner.momentum, self._usual)
        return self._moved(lr, winner, momentum, 1), momentum

    def explain(self, winner: Trial, advised: float | None) -> Iterator[str]:
        if self._trials.course.momenta:
            yield "The scheduler moves the momentum, and the trials followed it."
        elif self._is_free:
            tried = sorted({trial.momentum or 0 for trial in self._trials.done})
            if len(tried) == 1:
                yield f"Only a momentum of {tried[0]} was tried; a larger budget would try others."
            else:
                yield f"Momenta tried: {', '.join(map(str, tried))}. {winner.momentum} was kept."
            if advised != winner.momentum:
                yield f"The run is long enough for {advised}, and the rate is the one to match."

    def _moved(self, lr: float, trial: Trial, momentum: float, power: float) -> float:
        ratio = _window(trial.momentum or 0) / _window(momentum)
        if self._is_unknown:  # a longer window may lengthen its steps, so take the safe side
            return float(lr * min(1, ratio) ** _POWER)
        return float(lr * ratio**power) if self._sums else lr


def _window(momentum: float) -> float:
    return round(float(theory.window(momentum)), 6)


def _within(window: float) -> float:
    """The highest of the choices whose window is no longer."""
    return max(momentum for momentum in _CHOICES if _window(momentum) <= max(1, window))
