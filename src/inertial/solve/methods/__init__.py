"""Each method is a generator of iterates, listed here with the options that it takes."""

from inertial.solve.loop import Method
from inertial.solve.methods import auto, gradient_descent, heavy_ball, nesterov

_MOMENTUM_OPTIONS = frozenset({"lr", "momentum", "restart"})

METHODS: dict[str, Method] = {
    "auto": Method(auto.steps, frozenset({"maxcor", "x_scale"}), uses_curvature=True),
    "heavy-ball": Method(heavy_ball.steps, _MOMENTUM_OPTIONS),
    "nesterov": Method(nesterov.steps, _MOMENTUM_OPTIONS),
    "gradient-descent": Method(gradient_descent.steps, frozenset({"lr"})),
}
