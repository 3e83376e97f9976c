"""Run every method on one problem, beside what the theory predicts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inertial import theory
from inertial.solve import Status, minimize
from inertial.solve.examples import Example
from inertial.solve.vectors import Array

_DIVERGED = 1e20  # times the first error; a well-tuned transient reaches 0.26·√κ
_PATIENCE = 20


@dataclass(frozen=True)
class Record:
    """One method's run. "auto" has no settings and no prediction.

    `measured` is the step from which the distance to the minimizer stayed under the tolerance, and
    `gradients` the evaluations made by then; both are None unless `outcome` is "converged". The
    other outcomes are "diverged", "stuck" (at rest elsewhere) and "unfinished".
    `error` is the last distance over the first, and `path` is kept for up to two unknowns.
    """

    method: str
    lr: float | None
    momentum: float | None
    rate: float | None
    predicted: float | None
    measured: int | None
    gradients: int | None
    outcome: str
    error: float
    losses: Array
    path: Array | None


def adjusted(
    problem: Example,
    lr: float | None = None,
    momentum: float | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Example:
    """The problem with any of its choices replaced. Gradient descent keeps no momentum."""
    if lr is not None and not 0 < lr < math.inf:
        raise ValueError(f"lr must be positive and finite; got {lr}")
    if tol is not None and not 0 < tol < 1:
        raise ValueError(f"tol must be in (0, 1); got {tol}")
    if max_steps is not None and max_steps < 1:
        raise ValueError(f"max_steps must be at least 1; got {max_steps}")
    settings = {
        method: (
            lr or alpha,
            beta if momentum is None or method == "gradient-descent" else momentum,
        )
        for method, (alpha, beta) in problem.settings.items()
    }
    return replace(
        problem, settings=settings, tol=tol or problem.tol, max_steps=max_steps or problem.max_steps
    )


def compare(problem: Example) -> list[Record]:
    """Run each of the problem's methods and, if its gradients are exact, "auto"."""
    methods = [*problem.settings] + ["auto"] * (not problem.noise)
    return [_run(problem, method) for method in methods]


def shortfall(problem: Example, runs: Sequence[Record]) -> str:
    """Which runs the step limit cut short, and whether it had to. Empty if none."""
    cut = [run for run in runs if run.outcome == "unfinished"]
    if not cut:
        return ""
    names = ", ".join(run.method for run in cut)
    text = f"Stopped at the limit of {problem.max_steps:,} steps: {names}."
    needed = min(run.predicted or 0 for run in cut)
    if problem.max_steps < needed < math.inf:
        kappa = max(problem.curvatures) / min(problem.curvatures)
        text += f" At κ = {kappa:.2g} the theory asks for {needed:,.0f} or more."
    return text


def _run(problem: Example, method: str) -> Record:
    options: dict[str, Any] = {"gtol": 0, "maxiter": problem.max_steps}
    lr = momentum = rate = predicted = None
    if method in problem.settings:
        lr, momentum = problem.settings[method]
        rate = float(theory.rate(lr, momentum, problem.curvatures, method).max())
        predicted = theory.steps(lr, momentum, problem.curvatures, method, tol=problem.tol)
        options |= {"lr": lr} if method == "gradient-descent" else {"lr": lr, "momentum": momentum}
    watch = _Watch(problem)
    with np.errstate(over="ignore", invalid="ignore"):  # diverging is one of the outcomes
        result = minimize(
            problem.fun,
            problem.x0,
            method=method,
            jac=watch.grad,
            callback=watch.see,
            options=options,
        )
    steps = len(watch.losses) - 1
    if not watch.error < _DIVERGED or result.status == Status.DIVERGED:
        outcome = "diverged"
    elif watch.error < problem.tol and (
        steps < problem.max_steps or steps >= watch.settled + _PATIENCE
    ):
        outcome = "converged"
    elif steps < problem.max_steps or _at_rest(watch.losses):
        outcome = "stuck"
    else:
        outcome = "unfinished"
    converged = outcome == "converged"
    return Record(
        method=method,
        lr=lr,
        momentum=momentum,
        rate=rate,
        predicted=predicted,
        measured=watch.settled if converged else None,
        gradients=watch.gradients_to_settle if converged else None,
        outcome=outcome,
        error=watch.error,
        losses=np.array(watch.losses),
        path=np.array(watch.path) if watch.path else None,
    )


def _at_rest(losses: list[float]) -> bool:
    recent = losses[-_PATIENCE:]
    return len(losses) > _PATIENCE and max(recent) - min(recent) <= 1e-14 * min(recent)


class _Watch:
    """Follows a run without keeping its iterates, and ends it once the verdict is clear."""

    def __init__(self, problem: Example):
        self.problem = problem
        self.noise = np.random.default_rng(0)
        self.distance = np.linalg.norm(problem.x0 - problem.minimizer)
        self.losses = [problem.fun(problem.x0)]
        self.path = [problem.x0] if problem.x0.size <= 2 and np.isrealobj(problem.x0) else []
        self.error = 1.0
        self.settled = 1
        self.gradients = self.gradients_to_settle = 0

    def grad(self, x: Array) -> Array:
        self.gradients += 1
        exact = self.problem.grad(x)
        if not self.problem.noise:
            return exact
        return exact + self.noise.normal(scale=self.problem.noise, size=x.shape)

    def see(self, x: Array) -> None:
        step = len(self.losses)
        # Asking the solver for the loss would make Nesterov evaluate a second gradient each step.
        self.losses.append(self.problem.fun(x))
        if self.path:
            self.path.append(x)
        self.error = float(np.linalg.norm(x - self.problem.minimizer) / self.distance)
        if not self.error < self.problem.tol:
            self.settled = step + 1
        elif step == self.settled:
            self.gradients_to_settle = self.gradients
        # Ringing dips under the tolerance long before it stays there, so watch as long again.
        if step >= 2 * self.settled + _PATIENCE or not self.error < _DIVERGED:
            raise StopIteration
