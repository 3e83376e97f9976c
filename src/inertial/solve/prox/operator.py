"""What the penalties in `inertial.prox` share."""

from abc import ABC, abstractmethod
from math import inf
from numbers import Real
from typing import Any

from inertial.solve.bounds import Box
from inertial.solve.forms import read_unknowns
from inertial.solve.penalty import Penalty
from inertial.solve.unknowns import Unknowns


class Operator(ABC):
    """A penalty as the user holds it. It keeps no state, so one can serve many runs."""

    @abstractmethod
    def bind(self, unknowns: Unknowns, box: Box | None) -> Penalty:
        """The penalty for one run."""

    def __call__(self, x: Any) -> float:
        """The penalty's value."""
        unknowns, vector = read_unknowns(x, "x")
        return self.bind(unknowns, None).value(vector)

    def prox(self, x: Any, tau: float) -> Any:
        """argmin self(z) + ‖z − x‖²/(2·tau)."""
        check_tau(tau)
        unknowns, vector = read_unknowns(x, "x")
        return unknowns.shaped(self.bind(unknowns, None).prox(vector, tau))

    def _refuse_bounds(self, box: Box | None) -> None:
        if box:
            raise ValueError(
                f"bounds cannot be combined with {type(self).__name__}, only with L1 and TV: "
                "clipping its result would give a wrong minimum"
            )


def check_tau(tau: float) -> None:
    if not 0 < tau < inf:
        raise ValueError(f"tau must be positive and finite, got {tau!r}")


def checked_size(value: float, name: str) -> float:
    if not (isinstance(value, Real) and 0 <= value < inf):
        raise ValueError(f"{name} must be a number, finite and at least 0, got {value!r}")
    return float(value)
