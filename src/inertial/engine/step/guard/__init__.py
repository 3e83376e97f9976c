"""Makes sure that no step uses a stale address or lets threads race.

`guard` remembers how the tensors were, `fingerprint` compares them in one compiled call, and
`overlap` finds shared memory.
"""

from inertial.engine.step.guard.fingerprint import ARRIVED, CHANGED, MOVED
from inertial.engine.step.guard.guard import Guard
from inertial.engine.step.guard.overlap import sharers

__all__ = ["ARRIVED", "CHANGED", "MOVED", "Guard", "sharers"]
