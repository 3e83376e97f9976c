"""The `options` of `minimize`, checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Any
from warnings import warn

import numpy as np
from scipy.optimize import OptimizeWarning

from inertial.solve.unknowns import Unknowns
from inertial.solve.vectors import Array

COMMON = frozenset({"gtol", "ftol", "xtol", "maxiter", "maxfun", "history", "progress", "disp"})
FOR_DIFFERENCES = frozenset({"eps", "finite_diff_rel_step"})


@dataclass(frozen=True, slots=True)
class Options:
    lr: float | None = None
    momentum: float | None = None
    restart: bool | None = None
    maxcor: float | None = None
    gtol: float | None = None
    ftol: float | None = None
    xtol: float | None = None
    maxiter: float = 15_000
    maxfun: float = inf
    history: bool = False
    progress: bool = False
    disp: bool = False
    # These three hold a number for each entry of a vector.
    x_scale: Array | None = None
    eps: Array | None = None
    finite_diff_rel_step: Array | None = None


_RANGES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "lr": ("positive and finite", lambda value: 0 < value < inf),
    "momentum": ("in [0, 1]", lambda value: 0 <= value <= 1),
    "maxcor": ("whole and at least 1", lambda value: value >= 1 and value % 1 == 0),
    "maxfun": ("at least 1", lambda value: value >= 1),
    **dict.fromkeys(("gtol", "ftol", "xtol", "maxiter"), ("at least 0", lambda value: value >= 0)),
}


def read_options(
    given: Mapping[str, Any], method: str, own: frozenset[str], unknowns: Unknowns
) -> Options:
    """`own` names the options that this call takes beside the common ones. None means default."""
    values: dict[str, Any] = {}
    unused = []
    for name, value in given.items():
        if value is None:
            continue
        if name not in COMMON and name not in own:
            unused.append(str(name))
        elif name in _RANGES:
            expected, holds = _RANGES[name]
            if not (isinstance(value, Real) and holds(value)):
                raise ValueError(f"{name} must be a number, {expected}; got {value!r}")
            values[name] = float(value)
        elif name == "x_scale" or name in FOR_DIFFERENCES:
            values[name] = _lengths(value, name, unknowns)
        elif value in (True, False) or name == "disp":
            values[name] = bool(value)
        else:
            raise ValueError(f"{name} must be True or False, got {value!r}")
    if values.keys() >= FOR_DIFFERENCES:
        raise ValueError("give eps or finite_diff_rel_step, not both")
    if unused:
        warn(
            f"Unknown solver options: {', '.join(unused)} "
            f"(in this call, method {method!r} takes {', '.join(sorted(COMMON | own))})",
            OptimizeWarning,
            stacklevel=3,
        )
    return Options(**values)


def _lengths(given: Any, name: str, unknowns: Unknowns) -> Array:
    if not isinstance(given, str):
        lengths = np.full(unknowns.size, unknowns.spread(given, name))
        if ((lengths > 0) & (lengths < inf)).all():
            return np.repeat(lengths, 2) if unknowns.is_complex else lengths
    raise ValueError(f"{name} must hold positive, finite numbers; got {given!r}")
