from dataclasses import replace

import numpy as np
import pytest
from matplotlib.image import imread
from pytest import approx
from scipy.optimize import approx_fprime

from inertial import theory
from inertial.plot.comparison import comparison
from inertial.solve.compare import compare
from inertial.solve.examples import EXAMPLES, from_matrix


def column(inertial, name, *words):
    return {run["method"]: run[name] for run in inertial.json("compare", *words)["runs"]}


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_problem_is_what_it_claims(name):
    problem = EXAMPLES[name]()
    minimizer = np.broadcast_to(problem.minimizer, problem.x0.shape)
    assert problem.fun(minimizer) == 0
    for x in (problem.x0, 0.45 * problem.x0, -0.2 * problem.x0):
        assert problem.grad(x) == approx(approx_fprime(x, problem.fun), rel=1e-4)
    hessian = np.atleast_2d(approx_fprime(minimizer, problem.grad))
    assert np.linalg.eigvalsh(hessian).max() == approx(max(problem.curvatures), rel=1e-4)


@pytest.mark.parametrize(
    ("words", "steps"),
    [
        ("valley", [691, 93, 133]),
        ("worked-example", [44, 81, 42]),
        ("worked-example --momentum 0.5", [44, 15, 19]),
    ],
)
def test_on_quadratics_the_measured_steps_are_the_predicted_ones(inertial, words, steps):
    runs = inertial.json("compare", *words.split())["runs"][:3]
    assert [run["predicted"] for run in runs] == [run["measured"] for run in runs] == steps


def test_a_longer_valley_cut_short(inertial):
    text = inertial.text("compare", "--kappa", 1e4, "--max-steps", 2000)
    assert "69,078   > 2,000" in text
    assert "1,056     1,056" in text
    assert "limit of 2,000 steps: gradient-descent. At κ = 1e+04 the theory asks for 69,078" in text


def test_the_quickest_run_is_not_squeezed_against_the_axis():
    example = replace(EXAMPLES["rosenbrock"](), max_steps=3000)
    runs = compare(example)
    ax = comparison(example, runs).axes[-1]
    assert ax.transLimits.transform(ax.transScale.transform([runs[-1].measured, 1]))[0] > 0.3
    assert "limit of 3,000 steps: gradient-descent" in ax.get_title()


def test_a_matrixs_predicted_losses_lie_on_the_measured_ones():
    example = from_matrix(np.diag(np.geomspace(1, 1e3, 40)))
    runs = compare(replace(example, max_steps=300))
    dashed = [line for line in comparison(example, runs).axes[0].lines if line.get_ls() == "--"]
    for run, line in zip(runs[:3], dashed[:3], strict=True):
        steps, predicted = line.get_data()
        assert predicted == approx(run.losses[steps.astype(int)], rel=1e-6)


@pytest.mark.parametrize(
    ("words", "outcomes"),
    [
        ("cycle", ["converged", "unfinished", "converged", "converged"]),
        ("bumpy-slope", ["stuck", "converged", "converged"]),
        ("noisy-valley", ["converged"] * 3),
        ("valley --lr 0.025 --momentum 0.9", ["diverged", "converged", "diverged", "converged"]),
        ("worked-example --lr 1e300", ["diverged"] * 3),
    ],
)
def test_outcomes(inertial, words, outcomes):
    assert [*column(inertial, "outcome", *words.split()).values()][: len(outcomes)] == outcomes


@pytest.mark.parametrize("name", ["plateau", "rosenbrock"])
def test_momentum_is_several_times_quicker(inertial, name):
    steps = column(inertial, "measured", name)
    assert steps["gradient-descent"] > 3 * max(steps["heavy-ball"], steps["nesterov"])


def test_a_matrix(inertial, tmp_path):
    np.save(tmp_path / "a.npy", np.diag(np.arange(1, 51)))
    runs = inertial.json("compare", tmp_path / "a.npy", "--plot", tmp_path / "a.svg")["runs"]
    for run in runs[:3]:
        assert run["lr"] == approx(theory.optimal(1, 50, run["method"]).lr)
        assert 0.75 * run["predicted"] <= run["measured"] <= run["predicted"]
    assert runs[3]["measured"] < runs[1]["measured"]
    assert "50 unknowns" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize("words", ["cycle", "valley --lr 1e200", "plateau --max-steps 1"])
def test_plot(inertial, tmp_path, words):
    inertial.text("compare", *words.split(), "--plot", tmp_path / "runs.png")
    assert imread(tmp_path / "runs.png").std() > 0.05


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("mountain", "no problem is named 'mountain'"),
        ("cycle --kappa 9", "only to the problem 'valley'"),
        ("--lr 0", "lr must be positive"),
        ("--momentum 1", "momentum must be in [0, 1)"),
        ("--tol 2", "tol must be in (0, 1)"),
        ("--max-steps 0", "at least 1"),
        ("--plot runs.doc", "must end in"),
        ("--plot nowhere/runs.png", "no folder nowhere"),
    ],
)
def test_bad_arguments(inertial, words, cause):
    assert cause in inertial.error("compare", *words.split())
