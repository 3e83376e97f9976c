"""Minimize smooth and composite functions with momentum.

`api` turns the user's arguments into a `Problem` on flat vectors. `loop` draws steps from one of
the `methods`, and `stopping` says when they have reached a minimum, by what `measure` finds out
about the function. `prox` holds the penalties, and `compare` runs all methods on `examples`.
"""

from inertial.solve import prox
from inertial.solve.api import minimize, scipy_method
from inertial.solve.status import Status

__all__ = ["Status", "minimize", "prox", "scipy_method"]
