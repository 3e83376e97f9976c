"""A diagnosis in plain words."""

import math
from collections.abc import Iterator

from inertial.tuning.curvature import AGREEMENT, max_lr
from inertial.tuning.diagnose.measurements import Measurements

_NEAR, _FAR_BELOW = 0.5, 0.05  # shares of the limit


def verdict(run: Measurements) -> Iterator[str]:
    """The one thing to do next, and then why."""
    if run.dynamics is None:
        yield "Run inertial.tune to choose the learning rate."
        yield f"No stability limit is known for {run.optimizer}, so its rate cannot be judged."
        return
    if run.scaled_sharpness <= 0:
        yield "Diagnose again after some training."
        yield "The loss curves upward in no direction here, so curvature sets no limit on the rate."
        return
    limit = max_lr(run.dynamics, run.scaled_sharpness, run.curvature_variance)
    share, of_limit = run.lr / limit, f"the local stability limit of {limit:.3g}"
    if share > 1:
        yield f"Lower the learning rate to about {limit / 2:.2g}, unless the loss keeps falling."
        yield f"It is {share:.3g} times {of_limit}, so steps along the sharpest direction grow."
    elif share >= _NEAR:
        yield f"Lower the rate to about {run.lr / 2:.2g} only if the loss stalls or spikes."
        yield f"It is at {share:.0%} of {of_limit}."
    else:
        far = share < _FAR_BELOW
        yield f"Run inertial.tune to find {'a higher' if far else 'the best'} learning rate."
        yield f"This one is {100 * share:.2g}% of {of_limit}:"
        if far:
            yield "probably too low, unless a schedule holds it there."
        else:
            yield "the run is stable here, which does not show that it is well tuned."
    if share >= _NEAR and limit < max_lr(run.dynamics, run.scaled_sharpness) / 2:
        doubled = max_lr(run.dynamics, run.scaled_sharpness, run.curvature_variance / 2)
        yield f"Batch noise sets this limit: twice the batch would raise it to {doubled:.3g}."


def table(run: Measurements) -> list[tuple[str, str]]:
    """The measurements that apply to this run, by label."""
    is_scaled = not math.isclose(run.sharpness, run.scaled_sharpness, rel_tol=1e-4)
    rows = {"Loss": run.loss, "Sharpness": run.sharpness, "Stability limit": run.max_lr}
    if is_scaled:
        rows["Sharpness, as the optimizer scales it"] = run.scaled_sharpness
    if run.batches > 1:
        rows["Limit without noise"] = run.noiseless_max_lr
        rows["Standard deviation of curvature"] = math.sqrt(run.curvature_variance)
        rows["Gradient noise (variance / mean squared)"] = run.gradient_noise
    rows |= {"Effective learning rate": run.effective_lr, "Window, in steps": run.window}
    cells = [(label, f"{value:.3g}") for label, value in rows.items() if value is not None]
    return [*cells, ("Sharpest direction", run.damping)] if run.damping else cells


def caveats(run: Measurements) -> list[str]:
    """What makes these measurements less sure than usual."""
    notes = []
    if run.batches == 1:
        notes.append("One batch was read, so the noise between batches is unknown and not counted.")
    if run.scaling_estimated:
        notes.append(
            "The optimizer has taken no step, so its scaling is estimated from these batches. "
            "It changes quickly at first: diagnose again after some training."
        )
    elif run.preconditioned:
        notes.append("The optimizer's scaling is taken as frozen; it shrinks steps that grow.")
    if run.by_differences:
        notes.append(
            "Double backward failed or disagreed here, so differences of gradients were used."
        )
    if run.product_error > AGREEMENT:
        notes.append(
            f"Two ways of measuring curvature differed by {run.product_error:.0%}, as they do when "
            "the loss is rough or random, so the figures may be that far off."
        )
    return notes
