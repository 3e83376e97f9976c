"""What a user meets first: the import, a missing extra, the demo."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def python(*args):
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True)


def test_importing_loads_no_heavy_library():
    loaded = python("-c", "import sys, inertial; print(*sys.modules)").stdout.split()
    assert "inertial" in loaded
    assert not {"numpy", "scipy", "numba", "torch", "matplotlib"} & set(loaded)


@pytest.mark.parametrize(
    ("missing", "part", "extra"),
    [("torch", "optim", "torch"), ("torch", "tune", "torch"), ("matplotlib", "plot", "plot")],
)
def test_a_missing_extra_says_what_to_install(missing, part, extra):
    result = python("-c", f"import sys, inertial; sys.modules[{missing!r}] = None; inertial.{part}")
    assert f'pip install ".[{extra}]"' in result.stderr


def test_the_demo_ranks_the_methods(tmp_path):
    ticking = (  # a clock on which every step takes a second
        "import itertools, runpy, sys, time, torch; "
        "time.perf_counter = itertools.count().__next__; "
        "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    )
    demo = ROOT / "examples/photograph.py"
    result = python("-c", ticking, demo, "--seconds", 64, "--plot", tmp_path / "demo.png")
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines()[1:5]]
    assert {row[-2] for row in rows} == {"64"}
    plain, nesterov, adamw, muon = (float(row[-1]) for row in rows)
    assert max(muon, adamw) < nesterov < plain
    assert (tmp_path / "demo.png").stat().st_size > 10_000
