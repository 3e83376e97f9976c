"""Muon's step on a CPU, beside torch's, which multiplies in bfloat16, and timm's in float32."""

import math
import os
import subprocess
import sys
from collections.abc import Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean
from unittest import mock

import torch

from benchmarks.references import reference
from benchmarks.shapes import Shape, gpt2, parameters, resnet50
from benchmarks.timing import alternate, print_table
from inertial import optim


def hidden(shapes: Iterable[Shape]) -> list[Shape]:
    """As matrices, which are all that torch's takes."""
    return [(shape[0], math.prod(shape[1:])) for shape in shapes if len(shape) > 1]


SHAPES = {
    "Transformer, 2 × 64": hidden(gpt2(64, 2)[2:]),
    "Transformer, 2 × 256": hidden(gpt2(256, 2)[2:]),
    "LoRA": [(8, 768), (768, 8)] * 96,
    "ResNet-50": hidden(resnet50()[:-2]),
    "GPT-2, two layers": hidden(gpt2(layers=2)[2:]),
}
SMALL = list(SHAPES)[:3]  # without bfloat16 instructions, torch needs minutes for the others


def compare(title: str, names: Iterable[str]) -> None:
    timm = import_module(reference("Muon").__module__)
    in_float32 = partial(timm.zeropower_via_newtonschulz, dtype=torch.float32)
    speedups = []

    def row(name: str) -> list[object]:
        params = parameters(SHAPES[name])
        kinds = {"ours": optim.Muon, "torch": torch.optim.Muon, "timm": timm.Muon}
        steps = {label: kind(params, lr=1e-3).step for label, kind in kinds.items()}
        ours, *peers = alternate(steps, min_rounds=3).values()
        speedups.append([peer / ours for peer in peers])
        return [name, 1e3 * ours, *(f"{speedup:.2f}x" for speedup in speedups[-1])]

    with mock.patch.object(timm, "zeropower_via_newtonschulz", in_float32):
        print_table(title, ["Shapes", "Ours, ms", "Over torch", "Over timm"], map(row, names))
    means = map(geometric_mean, zip(*speedups, strict=True))
    print("\nGeometric mean: {:.2f}x over torch, {:.2f}x over timm".format(*means), flush=True)


def run(data: Path | None) -> None:
    compare("Muon's step", SHAPES)
    # torch's speed depends on the processor's bfloat16 instructions, which oneDNN can be denied.
    without = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-m", __name__], env=without, check=True)


if __name__ == "__main__":
    compare("Muon's step, with oneDNN held to AVX2", SMALL)
