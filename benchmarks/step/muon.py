"""Muon's step on a CPU, beside torch's, which multiplies in bfloat16, and timm's in float32."""

import math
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


def run(data: Path | None) -> None:
    timm = import_module(reference("Muon").__module__)
    in_float32 = partial(timm.zeropower_via_newtonschulz, dtype=torch.float32)
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    speedups: dict[str, list[float]] = {"timm": [], "torch": []}

    def row(name: str) -> list[object]:
        params, kinds = parameters(SHAPES[name]), {"ours": optim.Muon, "timm": timm.Muon}
        if has_bfloat16 or name in SMALL:
            kinds["torch"] = torch.optim.Muon
        steps = {label: kind(params, lr=1e-3).step for label, kind in kinds.items()}
        times = alternate(steps, min_rounds=3)
        ours = times.pop("ours")
        for peer, time in times.items():
            speedups[peer].append(time / ours)
        return [
            name,
            1e3 * ours,
            *(f"{times[x] / ours:.2f}x" if x in times else "" for x in speedups),
        ]

    with mock.patch.object(timm, "zeropower_via_newtonschulz", in_float32):
        header = ["Shapes", "Ours, ms", "Over timm", "Over torch"]
        print_table("Muon's step", header, map(row, SHAPES))
    means = map(geometric_mean, speedups.values())
    print("\nGeometric mean: {:.2f}x over timm, {:.2f}x over torch".format(*means))
