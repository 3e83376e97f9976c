import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx

from inertial import theory
from inertial.solve import examples
from tests.theory.runs import iterates

BOWL = (lambda x: np.sum(x**2) * 1.5, lambda x: 3 * x)


def test_settings_and_back():
    assert theory.Ball(2, 3).settings(0.1) == approx((0.005, 0.85))
    ball = theory.Ball.from_settings(0.005, 0.85, time_step=0.1)
    assert (ball.mass, ball.friction) == approx((2, 3))


def test_heavy_ball_solves_the_difference_equation():
    ball, h = theory.Ball(2, 3), 0.1
    x = iterates("heavy-ball", *ball.settings(h), 3, 30)[:, 0]
    force = ball.mass * np.diff(x, 2) / h**2 + ball.friction * np.diff(x)[:-1] / h + 3 * x[1:-1]
    assert_allclose(force, 0, atol=1e-11)


def test_the_steps_approach_the_ball_at_first_order():
    def distance(steps):
        ball = theory.Ball(2, 1)
        rolled = ball.roll(*BOWL, [1.0], np.linspace(0, 5, steps + 1)).position
        return np.abs(rolled - iterates("heavy-ball", *ball.settings(5 / steps), 3, steps)).max()

    assert distance(100) / distance(1000) == approx(10, rel=0.05)


@pytest.mark.parametrize("x0", [1.0, 1e-9, [[1.0, -2.0], [3.0, 0.0]]])
def test_critical_damping_has_the_known_solution(x0):
    friction = theory.critical_friction(12, 3)
    assert friction == 12
    times = np.linspace(0, 20, 50)
    rolled = theory.Ball(12, friction).roll(*BOWL, x0, times)
    expected = np.multiply.outer((1 + times / 2) * np.exp(-times / 2), x0)
    assert_allclose(rolled.position, expected, rtol=1e-6)


def test_energy_never_rises_and_only_friction_takes_it():
    problem, times = examples.bumpy_slope(), np.linspace(0, 10, 500)
    energy = theory.Ball(2, 0.5).roll(problem.fun, problem.grad, problem.x0, times, 1.0).energy
    assert energy[0] == approx(problem.fun(problem.x0) + 1)
    assert (np.diff(energy) < 0).all()
    energy = theory.Ball(2, 0).roll(problem.fun, problem.grad, problem.x0, times).energy
    assert_allclose(energy, energy[0], rtol=1e-7)
