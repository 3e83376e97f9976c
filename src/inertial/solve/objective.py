"""The user's function and gradient, counted and kept away from the solver's own vectors."""

from collections.abc import Callable
from contextvars import copy_context
from math import inf, nan
from typing import Any

import numpy as np

from inertial.solve.bounds import Box
from inertial.solve.differences import SCHEMES, Differences
from inertial.solve.options import Options
from inertial.solve.rounding import Rounding
from inertial.solve.status import Status, Stop
from inertial.solve.unknowns import Unknowns
from inertial.solve.vectors import Array, Vector

FLOAT32_EPS = float(np.finfo(np.float32).eps)


def uses_differences(jac: Any, unknowns: Unknowns) -> bool:
    """Check `jac`, and say whether it asks for finite differences."""
    if not (callable(jac) or jac is None or (np.isscalar(jac) and jac in (0, 1, *SCHEMES))):
        raise ValueError(f"jac must be a function, True, None or one of {SCHEMES}, got {jac!r}")
    if jac == "cs" and (unknowns.is_complex or unknowns.has_autograd):
        raise ValueError("jac='cs' needs an x0 that is a real NumPy array")
    return isinstance(jac, str) or not (jac or unknowns.has_autograd)


class Objective:
    """Calls `fun` and `jac` on copies of x, which they may keep or spoil."""

    def __init__(
        self,
        fun: Callable[..., Any],
        jac: Any,
        args: tuple[Any, ...],
        unknowns: Unknowns,
        box: Box | None,
        options: Options,
    ) -> None:
        self.rounding = Rounding(unknowns.eps)
        self.differences: Differences | None = None
        if uses_differences(jac, unknowns):
            value = self._complex_value if jac == "cs" else self._value_of_array
            scheme, jac = jac or None, None
            self.differences = Differences(value, scheme, unknowns, box, options, self.rounding)
        elif not jac:
            fun, jac = unknowns.with_autograd(fun), True
        self._fun, self._jac, self._args = fun, jac, args
        self._unknowns, self._vectors = unknowns, unknowns.vectors
        self._returns_pair = bool(jac) and not callable(jac)
        # The loop silences NumPy's warnings. The user's code runs under the user's own settings.
        self.as_user = copy_context().run
        self.nfev = self.njev = 0
        self.maxfun = inf

    @property
    def is_rough(self) -> bool:
        """Whether gradients are forward differences that better ones can still replace."""
        return self.differences is not None and self.differences.is_rough

    def __call__(
        self, x: Vector, spare: Vector | None = None, ceiling: float = inf
    ) -> tuple[float, Vector]:
        """The value, and a gradient that is valid until the next call.

        `spare` is a copy of x. Above `ceiling`, differences are not worth taking: they are NaN.
        """
        if self.nfev >= self.maxfun:
            raise Stop(Status.MAXFUN)
        unknowns, vectors = self._unknowns, self._vectors
        value, grad = self._call(vectors.copy(x) if spare is None else spare)
        if self.differences and not value <= ceiling:
            return value, x * nan
        self.njev += 1
        if self.differences:
            return value, vectors.from_numpy(self.differences.gradient(vectors.to_numpy(x), value))
        if not self._returns_pair:
            grad = self.as_user(self._jac, unknowns.argument(vectors.copy(x)), *self._args)
        if grad is None:
            raise TypeError("the gradient is None: is a return statement missing?")
        return value, unknowns.borrow(grad, "the gradient")

    def value(self, x: Vector) -> float:
        """The value alone. `x` is given away."""
        return self._call(x)[0]

    def _call(self, x: Vector) -> tuple[float, Any]:
        self.nfev += 1
        output = self.as_user(self._fun, self._unknowns.argument(x), *self._args)
        if not self._returns_pair:
            return self._scalar(output), None
        if not (isinstance(output, (tuple, list)) and len(output) == 2):
            raise ValueError("with jac=True, fun must return a pair: the value and the gradient")
        return self._scalar(output[0]), output[1]

    def _value_of_array(self, x: Array) -> float:
        return self._call(self._vectors.from_numpy(x))[0]

    def _complex_value(self, x: Array) -> complex:
        self.nfev += 1
        output = self.as_user(self._fun, x.reshape(self._unknowns.shape), *self._args)
        if self.njev == 1 and not np.iscomplexobj(output):
            raise ValueError(
                "jac='cs' needs a fun that carries complex numbers through, but it "
                "returned a real one (abs, norm and float do that): use jac='3-point'"
            )
        return complex(np.asarray(output).item())

    def _scalar(self, value: Any) -> float:
        if isinstance(value, float):
            return float(value)
        is_several = isinstance(value, (tuple, list)) and len(value) != 1
        if is_several or (array := np.asarray(self._unknowns.number(value))).size != 1:
            raise ValueError(
                "fun must return a scalar; if it also returns the gradient, set jac=True"
            )
        if array.dtype.kind not in "biuf":
            raise TypeError(f"fun must return a real number, got {value!r}")
        if array.dtype == np.float32:
            self.rounding.set_eps(FLOAT32_EPS)
        return float(array.item())
