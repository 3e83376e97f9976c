"""Products with the Hessian, its largest eigenvalues, and the stability limit that they set."""

from inertial.tuning.curvature.hessian import AGREEMENT, Hessian, twice_differentiable
from inertial.tuning.curvature.lanczos import TOLERANCE, estimates, top_eigenpair, top_eigenvalue
from inertial.tuning.curvature.limit import max_lr, regime
from inertial.tuning.curvature.scaled import ScaledHessian, Spread

__all__ = ["AGREEMENT", "TOLERANCE", "Hessian", "ScaledHessian", "Spread", "estimates", "max_lr"]
__all__ += ["regime", "top_eigenpair", "top_eigenvalue", "twice_differentiable"]
