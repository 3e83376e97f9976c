"""The ways in which a run ends."""

from enum import IntEnum


class Status(IntEnum):
    """The values of `result.status`."""

    CONVERGED = 0
    MAXITER = 1
    STALLED = 2
    NOT_FINITE = 3
    ROUNDING_FLOOR = 4
    UNBOUNDED = 5
    MAXFUN = 6
    DIVERGED = 7
    SADDLE = 8
    CALLBACK = 99  # as in SciPy


MESSAGES = {
    Status.CONVERGED: "Converged: this is a minimum, to within the tolerance.",
    Status.MAXITER: "Reached the limit on iterations (maxiter).",
    Status.STALLED: "The line search stalled: fun does not fall where the gradient says it should. "
    "The gradient may be wrong (try scipy.optimize.check_grad), or fun noisy.",
    Status.NOT_FINITE: "fun or its gradient is NaN or inf, at this point or just downhill of it. "
    "If fun has a limited domain, give it as bounds.",
    Status.ROUNDING_FLOOR: "Reached the rounding floor: the tolerance is not met, but what is left "
    "to gain is lost in rounding, in an inexact prox, or at a kink of fun. "
    "Raise the tolerance if you gave one, or use more precision.",
    Status.UNBOUNDED: "The function appears to be unbounded below.",
    Status.MAXFUN: "Reached the limit on function evaluations (maxfun).",
    Status.DIVERGED: "Diverged: fun or its gradient became NaN or inf. "
    "Lower lr, or use method='auto'.",
    Status.SADDLE: "Came to rest at a point that is no minimum: lower values lie beside it. "
    "Start elsewhere, or use method='auto'.",
    Status.CALLBACK: "`callback` raised `StopIteration`.",
}


class Stop(Exception):
    """Ends a run from wherever the cause is found."""

    def __init__(self, status: Status) -> None:
        super().__init__(status)
        self.status = status
