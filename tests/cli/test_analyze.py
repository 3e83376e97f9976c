import os
import subprocess
import sys

import pytest
from pytest import approx

from inertial import cli, theory
from inertial.solve.examples import EXAMPLES


def python(*words, **env):
    command = [sys.executable, *words]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


def test_the_table(inertial):
    rows = [line.split() for line in inertial.text("analyze", "--kappa", 100).splitlines()[3:6]]
    assert rows == [
        ["gradient-descent", "0.01980198", "0", "0.9802", "691", "1"],
        ["heavy-ball", "0.03305785", "0.6694215", "0.818", "93", "2.68"],
        ["nesterov", "0.01328904", "0.7932747", "0.885", "133", "1"],
    ]


@pytest.mark.parametrize("words", ["--mu 2 --L 200", "--mu 2 --kappa 100", "--L 200 --kappa 100"])
def test_any_two_numbers_give_the_third(inertial, words):
    report = inertial.json("analyze", *words.split())
    assert (report["mu"], report["L"], report["kappa"]) == (2, 200, 100)
    assert report["best"]["heavy-ball"]["lr"] == approx(2 / 121)


@pytest.mark.parametrize("kappa", [1, 37, 1234.5, 2.4e6, 1.1e10])
def test_printed_settings_can_be_typed_back_in(inertial, kappa):
    best = theory.analyze(1, kappa).best
    for line in inertial.text("analyze", "--kappa", kappa).splitlines()[3:6]:
        method, lr, momentum = line.split()[:3]
        steps = theory.steps(float(lr), float(momentum), [1, kappa], method)
        assert steps == approx(best[method].steps, rel=0.01)


def test_the_verdict_on_a_stable_setting(inertial):
    text = inertial.text("analyze", "--kappa", 100, "--lr", 0.001, "--momentum", 0.9)
    assert "heavy-ball with lr 0.001 and momentum 0.9 is stable." in text
    assert "at mu   overdamped" in text
    assert "at L    underdamped" in text
    assert "better  lr 0.03305785 and momentum 0.6694215: 93 steps" in text


def test_the_verdict_on_an_unstable_setting(inertial):
    words = ("analyze", "--kappa", 100, "--lr", 0.02, "--momentum", 0.9, "--method", "nesterov")
    assert "is unstable" in inertial.text(*words)
    given = inertial.json(*words)["given"]
    assert (given["stable"], given["steps"], given["max_lr"]) == (False, None, approx(0.038 / 2.8))


def test_wild_learning_rates(inertial):
    assert "too many to count" in inertial.text("analyze", "--kappa", 100, "--lr", 1e-30)
    assert inertial.json("analyze", "--kappa", 100, "--lr", 1e308)["given"]["rate"] > 1e200


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "give a matrix file"),
        ("--mu 1", "give a matrix file"),
        ("--mu 1 --L 2 --kappa 3", "two of"),
        ("a.mtx --kappa 3", "give a matrix file, or"),
        ("--kappa 0.5", "at least 1"),
        ("--kappa nan", "finite"),
        ("--kappa 1e30", "at most 1e+14"),
        ("--mu 1e307 --L 1e308", "must lie in"),
        ("--kappa many", "invalid float value"),
        ("--mu 3 --L 2", "mu is the smallest"),
        ("--mu -1 --L 2", "mu must be positive"),
        ("--kappa 9 --momentum 0.9", "together with lr"),
        ("--kappa 9 --method nesterov", "give --lr too"),
        ("--kappa 9 --lr 0", "lr must be positive"),
        ("--kappa 9 --lr 0.1 --momentum 1", "momentum must be in [0, 1)"),
        ("--kappa 9 --tol 0", "tol must be in (0, 1)"),
    ],
)
def test_bad_arguments(inertial, words, cause):
    assert cause in inertial.error("analyze", *words.split())


def test_the_help_lists_what_exists():
    assert cli._METHODS == theory.METHODS
    assert cli._PROBLEMS.split(", ") == list(EXAMPLES)


def test_analyze_loads_nothing_heavy_and_prints_to_any_terminal():
    words = ("-X", "importtime", "-m", "inertial", "analyze", "--kappa", "100")
    done = python(*words, PYTHONIOENCODING="ascii")
    assert (done.returncode, "691" in done.stdout) == (0, True)
    loaded = {line.split()[-1].split(".")[0] for line in done.stderr.splitlines()}
    assert loaded & {"numpy", "scipy", "matplotlib", "numba", "torch"} == {"numpy"}


@pytest.mark.parametrize("words", [["explore"], ["compare", "--plot", "never.png"]])
def test_pictures_say_which_extra_they_need(words):
    hide = "import sys; sys.modules['matplotlib'] = None; import inertial.__main__"
    done = python("-c", hide, *words)
    assert (done.returncode, done.stderr.count("\n"), "[plot]" in done.stderr) == (1, 1, True)


def test_explore_says_when_no_window_can_open():
    done = python("-m", "inertial", "explore", MPLBACKEND="agg")
    assert (done.returncode, done.stderr.count("\n"), "display" in done.stderr) == (1, 1, True)
