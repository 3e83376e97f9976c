"""Gets the most from ten minutes on a CUDA card: a quick check, then timings, then the tests.

Each stage prints as it goes, so a run that is cut short still has results.
"""

import argparse
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from time import monotonic

import torch

ROOT = Path(__file__).parents[1]
MOST_WORKERS = 12  # compiling takes most of the time, and each worker holds a CUDA context

_WORKERS = ["-n", str(min(MOST_WORKERS, os.cpu_count() or 1))] if find_spec("xdist") else []
_PYTEST = ["pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
STAGES = {
    "smoke": ["benchmarks", "gpu.smoke"],
    "kernels": ["benchmarks", "gpu.kernels"],
    "iterations": ["benchmarks", "gpu.iterations"],
    "minimize": ["benchmarks", "minimize.tensors"],
    "streams": [*_PYTEST, *_WORKERS, "tests/engine/gpu"],
    "tests": [*_PYTEST, *_WORKERS, "-k", "cuda and not test_cuda", "tests/engine", "tests/optim"],
    "huge": [*_PYTEST, "-m", "huge", "-k", "cuda", "tests/optim"],
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; default: all")
    stages = parser.parse_args().stages or list(STAGES)
    if unknown := set(stages) - STAGES.keys():
        parser.error(f"no such stage: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        sys.exit("This check needs a CUDA card, and torch sees none.")
    paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    env["TRITON_INTERPRET"] = "0"
    failed, start = [], monotonic()
    for stage in stages:  # all of them, whatever fails: time on a card is scarce
        print(f"\n## {stage}, at {monotonic() - start:.0f} s", flush=True)
        threads = {"OMP_NUM_THREADS": "1"} if STAGES[stage][0] == "pytest" else {}
        if subprocess.run(
            [sys.executable, "-m", *STAGES[stage]], cwd=ROOT, env=env | threads
        ).returncode:
            failed.append(stage)
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nAll passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
