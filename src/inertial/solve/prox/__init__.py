"""Penalties and sets for `minimize(..., prox=)`. PyProximal's operators work there too."""

from inertial.solve.prox.group_l1 import GroupL1
from inertial.solve.prox.l1 import L1
from inertial.solve.prox.sets import L1Ball, Simplex
from inertial.solve.prox.tv import TV

__all__ = ["L1", "TV", "GroupL1", "L1Ball", "Simplex"]
