"""Measurements of the function near a point, by probes whose length is fitted to it.

`noise` finds how much its values scatter, `hessian` finds all of its curvature at a gradient for
each unknown, and `diagonal` estimates the curvature in each unknown from a few gradients in all.
"""

from inertial.solve.measure.diagonal import measure_diagonal
from inertial.solve.measure.fine_hessian import FineHessian
from inertial.solve.measure.hessian import Hessian
from inertial.solve.measure.noise import measure_noise

__all__ = ["FineHessian", "Hessian", "measure_diagonal", "measure_noise"]
