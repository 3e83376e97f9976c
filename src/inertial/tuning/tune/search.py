"""Choose a rate and a momentum by three rounds of ever longer trials, and carry them to the run."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from inertial.tuning.tune.ladder import WIDE_TIE, Ladder
from inertial.tuning.tune.momentum import Momenta
from inertial.tuning.tune.trials import Trial, Trials

# The first two rounds: a trial's share of the budget, the factor between rates, the share to leave.
_EARLY_ROUNDS = ((1 / 40, 4, 0.5), (1 / 14, 2, 0.55))
_FINALISTS = 4  # trials that share the rest of the budget
_FEWEST_STEPS = 3
_HARM = 0.02  # of the untrained model's loss
_QUIET = 0.3  # a trial's noise, below which curvature is what limits the run
# Noise makes a longer run do best at a lower rate, by this power of its length. A schedule that
# ends near zero removes some of the noise itself. Both were fitted to the open benchmark tasks.
_POWER_IF_CONSTANT, _POWER_IF_ANNEALED = 0.35, 0.15
# Steps that keep their length as the gradient shrinks, as LAMB's and Lion's do, never settle at a
# constant rate, noise or not. A rule that declares no dynamics may be one of those.
_POWER_IF_UNKNOWN = 0.6
# Trials are too short to decide below both this many steps and this share of the run. They may miss
# an instability that grows slowly, so the rate is lowered as for at least this much noise.
_SHORT_STEPS, _SHORT_SHARE, _SHORT_NOISE = 100, 1 / 3, 0.5
_LEAST_SHARE = 1 / 8  # of the best trial's rate


class Decision(NamedTuple):
    """The fields of `Advice` that the search finds."""

    lr: float
    momentum: float | None
    lr_range: tuple[float, float]
    needed_budget: int | None
    evidence: tuple[str, ...]


def leave_own_rate(trials: Trials, steps: int) -> Decision | None:
    """None unless the optimizer finds its own rate, which Prodigy keeps as `d` in its groups.

    Short trials favour a large multiple of it, because d starts tiny, and that wrecks the run.
    """
    if "d" not in trials.optimizers.lead:
        return None
    momentum = trials.course.peak_momentum or trials.optimizers.momentum
    trial = trials.run(1.0, momentum, max(2, min(steps, trials.steps_left // _FINALISTS)))
    if trial.diverged:
        return None
    evidence = (
        f"{trials.optimizers.name} finds its own rate, which lr only multiplies, so none was "
        f"sought. At 1, {trial.steps:,} steps took the loss from {trial.losses[0]:.4g} to "
        f"{trial.loss:.4g}."
    )
    return Decision(1.0, momentum, (1.0, 1.0), None, (evidence,))


def search(trials: Trials, guess: float, max_guess: float, steps: int) -> Decision:
    budget, momenta = trials.steps_left, Momenta(trials, steps)
    if budget < _FEWEST_STEPS:
        raise ValueError("the budget ran out before the first trial: pass a larger one")

    def length(share: float) -> int:
        return max(_FEWEST_STEPS, min(steps, int(share)))

    lr, momentum = min(guess / momenta.gain, max_guess), momenta.first
    lr = _harmless(trials, lr, momentum, length(_EARLY_ROUNDS[0][0] * budget), budget // 2)
    for share, factor, left in _EARLY_ROUNDS:
        if trials.steps_left >= length(share * budget):
            first = trials.run(lr, momentum, length(share * budget))
            ladder = Ladder(trials, first, factor, keep=math.ceil(left * budget))
            lr = ladder.bottom if ladder.safest is ladder.best else ladder.safest.lr

    # Rates that still tie need longer trials to part them, and so fewer.
    finalists = _FINALISTS - (len(ladder.tied) >= WIDE_TIE)
    longest = length((trials.steps_left + 1) / finalists - 1)
    noise = ladder.best.noise
    if noise < _QUIET:
        lr, momentum = momenta.lengthened(lr, ladder.best, longest)
    if trials.steps_left >= longest:
        ladder = Ladder(trials, trials.run(lr, momentum, longest), 2, keep=0)
    best, tied = ladder.best, ladder.tied
    if best.diverged:
        raise ValueError(
            f"every trial diverged, down to a learning rate of {best.lr:.2g}: "
            "check that the loss is finite on every batch, or pass a larger budget"
        )
    doubt = _doubt(ladder, steps)
    winner = best if doubt else momenta.challenge(best)
    noise = fmean([noise, best.noise])
    if winner is not best:
        lr = winner.lr
    elif doubt:
        lr = min(tied[0].lr, ladder.bottom)
    else:  # without noise, a rate just above the best may already diverge
        lr = min(ladder.bottom, best.lr) if noise < _QUIET else ladder.bottom

    is_short = best.steps < min(_SHORT_STEPS, _SHORT_SHARE * steps)
    power = _power(trials, max(noise, _SHORT_NOISE) if is_short else noise)
    back_off = max(min(1, best.steps / steps) ** power, _LEAST_SHARE)
    advised, momentum = momenta.for_the_run(lr * back_off, winner, noise < _QUIET)
    scale = advised / lr * winner.lr / best.lr
    lr_range = min(advised, tied[0].lr * scale), max(advised, tied[-1].lr * scale)

    needed = None
    evidence = [*_explain(winner, noise, back_off, steps), *momenta.explain(winner, momentum)]
    if is_short and not doubt:
        doubt = f"Trials of {best.steps} steps are too short to speak for a run of {steps:,}."
    if doubt:
        growth = max(2, min(4, steps / best.steps))
        needed = int(float(f"{growth * trials.budget:.2g}"))
        evidence.insert(0, f"{doubt} For more and longer trials, pass budget={needed}.")
    return Decision(advised, momentum, lr_range, needed, tuple(evidence))


def _harmless(trials: Trials, lr: float, momentum: float | None, steps: int, keep: int) -> float:
    """Lower a first rate that does worse than no training: wrecked models have chance minima."""
    trial = trials.run(lr, momentum, steps)
    if trial.loss < trial.losses[0] or trials.steps_left - 2 * steps < keep:
        return lr
    untrained = trials.run(0.0, momentum, steps).loss
    trials.done.pop()
    while trial.loss > untrained + _HARM * abs(untrained) and trials.steps_left - steps >= keep:
        trial = trials.run(trial.lr / 16, momentum, steps)
    return trial.lr


def _power(trials: Trials, noise: float) -> float:
    """The best rate falls by this power of the run's length."""
    ending = trials.course.rates[-1] / trials.course.peak
    power = noise * (ending * _POWER_IF_CONSTANT + (1 - ending) * _POWER_IF_ANNEALED)
    is_known = trials.optimizers.dynamics(trials.optimizers.lead_param) is not None
    return power if is_known else max(power, ending * _POWER_IF_UNKNOWN)


def _doubt(ladder: Ladder, steps: int) -> str | None:
    """Why the trials have not decided, if they have not."""
    best, tied = ladder.best, ladder.tied
    is_open = len(tied) > 1 and tied[-1] is ladder.rungs[-1]
    if (len(tied) >= WIDE_TIE or is_open) and best.steps < steps:
        return (
            f"Trials of {best.steps:,} steps could not tell rates from {tied[0].lr:.2g} to "
            f"{tied[-1].lr:.2g} apart, as on a plateau, so the lowest was taken."
        )
    if len(tied) < WIDE_TIE and (best is ladder.rungs[0] or ladder.safest is ladder.rungs[-1]):
        end = "highest" if best is ladder.rungs[-1] else "lowest"
        return f"The budget ran out while the best rate was still the {end} one tried."
    if best.loss >= best.losses[0] and best.noise < _QUIET:
        return "No trial lowered the loss: the model may have converged, or need longer trials."
    return None


def _explain(winner: Trial, noise: float, back_off: float, steps: int) -> Iterator[str]:
    yield f"The best of the longest trials, of {winner.steps:,} steps, had rate {winner.lr:.3g}."
    limit = "curvature, not noise, limits" if noise < _QUIET else "noise limits"
    yield f"At its end {noise:.0%} of the gradient was noise, so {limit} this run."
    if back_off < 0.99:
        yield (
            f"A longer run does best at a lower rate, so for {steps:,} steps it was lowered by "
            f"{1 - back_off:.0%}. No trial saw past step {winner.steps:,}."
        )
