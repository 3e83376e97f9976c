"""What the compiler makes of the kernels for an A100 and an H100. No card is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

EVERYTHING = {"amsgrad": True, "state_bits": 8, "weight_bits": 24, "ema_decay": 0.9}
# With each, the bytes an element that its update loads and stores.
KERNELS = {
    "fp32": (("AdamW", "float32", {}), 16, 12),
    "clipped 8-bit": (("AdamW", "float32", {"state_bits": 8, "max_grad_norm": 1.0}), 10, 6),
    "bf16": (("Lion", "bfloat16", {}), 8, 6),
    "fp64": (("NAdam", "float64", {}), 32, 24),
    "staged": (("Staged", "float32", {}), 16, 8),
    "everything": (("Adam", "float16", EVERYTHING), 12, 10),
}
CASES = [(name, capability) for name in KERNELS for capability in (80, 90)]
ELEMENTS_A_THREAD = 8


@pytest.fixture(scope="module")
def everything_compiled(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("triton"))
    run = subprocess.run(
        [sys.executable, "-m", "tests.engine.gpu.ahead_of_time"],
        input=json.dumps([(*KERNELS[name][0], capability) for name, capability in CASES]),
        env={**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": cache},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return dict(zip(CASES, json.loads(run.stdout), strict=True))


@pytest.fixture(params=CASES, ids=lambda case: "{}-sm_{}".format(*case))
def case(request):
    return request.param


@pytest.fixture
def compiled(everything_compiled, case):
    return everything_compiled[case]


def vector_bytes(ptx, instruction):
    found = re.findall(rf"\b{instruction}\.global\.v(\d)\.b(\d+)", ptx)
    return [int(count) * int(bits) // 8 for count, bits in found]


def test_it_is_for_that_card_and_spills_nothing(compiled, case):
    for function in compiled.values():
        assert f".target sm_{case[1]}" in function["ptx"]
        assert (function["STACK"], function["LOCAL"]) == (0, 0)


def test_memory_moves_in_vectors(compiled, case):
    (_, _, options), loaded, stored = KERNELS[case[0]]
    # Beside a float32, four one-byte elements are one plain word.
    in_words = 0 if "state_bits" not in options else 4 if options is EVERYTHING else 2
    for instruction, size in ("ld", loaded), ("st", stored):
        vectors = vector_bytes(compiled["update"]["ptx"], instruction)
        assert max(vectors) == 16
        assert sum(vectors) == (size - in_words) * ELEMENTS_A_THREAD
    if "stage 0" in compiled:
        assert set(vector_bytes(compiled["stage 0"]["ptx"], "ld")) == {16}


def test_arithmetic_is_exact_and_uncontracted(compiled):
    ptx = compiled["update"]["ptx"]
    assert re.search(r"\bmul\.rn\.f(32|64)", ptx)  # ptxas may fuse only a `mul` without `rn`
    assert not re.findall(r"\b(?:fma\.\S+|mul\.f\d\d|div\.full\S+|\S+\.(?:approx|ftz)\S+)", ptx)
