"""The "torch" backend, which needs no compiler.

`interpreter` runs a kernel as torch calls on the `pieces` that `sweep` arranges. `twins` hands the
work to torch's own optimizers instead.
"""

from inertial.engine.backends.fallback.pieces import convert
from inertial.engine.backends.fallback.sweep import InterpretedSweep
from inertial.engine.backends.fallback.twins import FusedSweep, TwinSweep

__all__ = ["FusedSweep", "InterpretedSweep", "TwinSweep", "convert"]
