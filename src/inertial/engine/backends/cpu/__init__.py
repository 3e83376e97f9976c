"""The "numba" backend. `simd` and `instructions` compile kernels; `sweep` runs them."""

from inertial.engine.backends.cpu.sweep import NumbaSweep

__all__ = ["NumbaSweep"]
