"""`minimize`, with SciPy's signature, and the adapter that lets SciPy call it."""

from collections.abc import Callable, Mapping
from typing import Any
from warnings import warn

import numpy as np
from scipy.optimize import OptimizeResult

from inertial.solve.bounds import Box, read_bounds
from inertial.solve.forms import read_unknowns
from inertial.solve.inverse_hessian import InverseHessian
from inertial.solve.loop import Run
from inertial.solve.methods import METHODS
from inertial.solve.objective import Objective, uses_differences
from inertial.solve.options import FOR_DIFFERENCES, read_options
from inertial.solve.penalty import ForeignPenalty, Penalty
from inertial.solve.problem import Problem
from inertial.solve.prox.operator import Operator
from inertial.solve.status import MESSAGES, Status
from inertial.solve.unknowns import Unknowns
from inertial.solve.watchers import Result, Watchers


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str | None = "auto",
    jac: Callable[..., Any] | bool | str | None = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    prox: Any = None,
) -> OptimizeResult:
    """Minimize `fun(x, *args)`, plus the penalty `prox` if given, within `bounds`.

    The arguments and the result are those of `scipy.optimize.minimize`, except that `x0` may
    have any shape and be float32 or complex. It may also be a torch tensor, a list or dict of
    tensors, or a module, which is updated in place. `fun`, `jac` and `result.x` have its form.

    Args:
        method: "auto", which needs no tuning, "heavy-ball", "nesterov" or "gradient-descent".
        jac: The gradient as a function; True if `fun` returns (value, gradient); None for finite
            differences or, with torch, autograd. For complex x it is ∂f/∂Re(x) + i·∂f/∂Im(x).
        bounds: A `Bounds`, a (low, high) pair for each unknown, or one pair for all.
        tol: The default for `gtol`.
        options: `gtol`, `ftol`, `xtol`, `maxiter`, `maxfun`, `history`, `progress` and `disp`;
            for "auto" also `maxcor` and `x_scale`; for the other methods `lr`, `momentum` and
            `restart`; and for finite differences `eps` or `finite_diff_rel_step`.
        prox: A penalty from `inertial.prox`, or an operator in PyProximal's style.

    By default, `success` means that the result is a minimum to working accuracy, by a test that
    does not depend on the units of `fun` or x. Given `gtol`, it means that ‖g‖∞ ≤ `gtol`, where g
    is the gradient or, with `bounds` or `prox`, the gradient mapping.

    >>> from scipy.optimize import rosen, rosen_der
    >>> minimize(rosen, [-1.2, 1.0], jac=rosen_der).x.round(4)
    array([1., 1.])
    """
    name = "auto" if method is None else str(method).lower()
    if name not in METHODS:
        raise ValueError(f"Unknown solver {method!r}: choose from {', '.join(map(repr, METHODS))}")
    if constraints:
        raise ValueError(
            f"Method {name} cannot handle constraints: use bounds, or prox with a projection"
        )
    for label, given in (("hess", hess), ("hessp", hessp)):
        if given is not None:
            message = f"Method {name} does not use Hessian information ({label})."
            warn(message, RuntimeWarning, stacklevel=2)
    unknowns, start = read_unknowns(np.atleast_1d(x0) if np.isscalar(x0) else x0, "x0")
    if not (len(start) and unknowns.vectors.xp.isfinite(start).all()):
        raise ValueError("x0 holds NaN or inf" if len(start) else "x0 is empty")
    box = read_bounds(bounds, unknowns)
    penalty = _penalty(prox, unknowns, box)

    taken = METHODS[name].options
    if uses_differences(jac, unknowns):
        taken |= FOR_DIFFERENCES
    if prox is not None:  # proximal steps keep no memory, and some must treat all unknowns alike
        taken -= {"maxcor", "x_scale"} if penalty.needs_step else {"maxcor"}
    given_options = dict(options or {})
    if given_options.get("gtol") is None:
        given_options["gtol"] = tol
    settings = read_options(given_options, name, taken, unknowns)
    if name == "heavy-ball" and settings.lr is None:
        raise ValueError(
            "method 'heavy-ball' needs options={'lr': ...}; method 'auto' chooses its own steps"
        )

    arguments = args if isinstance(args, tuple) else (args,)
    objective = Objective(fun, jac, arguments, unknowns, box, settings)
    start = penalty.enter(start)
    problem = Problem(objective, penalty, start, settings)
    watchers = Watchers(problem, settings, callback)
    try:
        with np.errstate(all="ignore"):  # overflow is an outcome here, and gets its own status
            run = Run(problem, METHODS[name], start, settings, watchers)
            del start
            status, point = run.solve()
    except BaseException:
        if hasattr(problem, "best"):  # a module is left at the best point, not at the last trial
            unknowns.argument(problem.best.x)
        raise
    finally:
        watchers.close()
    problem.curvature = None  # `hess_inv` keeps the problem alive
    result: OptimizeResult = Result(
        message=MESSAGES[status],
        success=status is Status.CONVERGED,
        status=int(status),
        fun=point.total,
        x=unknowns.argument(point.x),
        nit=run.nit,
        jac=unknowns.shaped(point.grad),
        nfev=objective.nfev,
        njev=objective.njev,
    )
    if prox is None:
        result["hess_inv"] = InverseHessian(problem, point)
    if settings.history:
        result["history"] = watchers.history()
    if settings.disp:
        print(f"{result.message} fun={result.fun:.8g}, nit={result.nit}, nfev={result.nfev}")
    return result


def scipy_method(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    tol: float | None = None,
    method: str = "auto",
    prox: Any = None,
    **options: Any,
) -> OptimizeResult:
    """Pass this as `method=` to `scipy.optimize.minimize`. `method` and `prox` go in `options`."""
    if type(fun).__name__ == "MemoizeJac":  # SciPy split jac=True in two, which only costs time
        fun, jac = fun.fun, True  # type: ignore[attr-defined]
    return minimize(
        fun,
        x0,
        args,
        method,
        jac,
        hess,
        hessp,
        bounds,
        constraints,
        tol,
        callback,
        options,
        prox=prox,
    )


def _penalty(prox: Any, unknowns: Unknowns, box: Box | None) -> Penalty:
    if prox is None:
        return Penalty(unknowns, box)
    if isinstance(prox, Operator):
        return prox.bind(unknowns, box)
    return ForeignPenalty(prox, unknowns, box)
