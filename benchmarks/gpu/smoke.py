"""Every kind of kernel once, on the card and on the CPU."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import nn

from benchmarks.gpu.queued import has_card
from benchmarks.shapes import parameters
from benchmarks.timing import print_table
from inertial import optim

SHAPES = [(64, 256), (33, 131), (64, 256), (2, 3)]
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
CLIP = {"max_grad_norm": 0.1}
CASES: list[tuple[str, torch.dtype, dict[str, Any]]] = [
    ("AdamW", FP32, {}),
    ("AdamW", FP32, {**CLIP, "ema_decay": 0.9}),
    ("AdamW", BF16, {}),
    ("AdamW", FP32, {**CLIP, "state_bits": 8}),
    ("AdamW", FP16, {"state_bits": 8, "weight_bits": 24}),
    ("NAdam", torch.float64, {}),
    ("SGD", FP32, {"momentum": 0.9, "dampening": 0.5}),
    ("Lion", BF16, {"weight_bits": 16}),
    ("LAMB", FP32, {}),
    ("Prodigy", FP32, {}),
    ("Muon", FP32, CLIP),
    ("AdamW", BF16, {**CLIP, "state_bits": 8, "backend": "torch"}),
]


def three_steps(
    name: str, params: list[nn.Parameter], options: dict[str, Any]
) -> tuple[Any, float]:
    """The optimizer, and the seconds that its first step took."""
    optimizer, start = getattr(optim, name)(params, **options), perf_counter()
    optimizer.step()
    params[0].sum().item()
    seconds = perf_counter() - start
    optimizer.step()
    optimizer.step()
    return optimizer, seconds


def row(name: str, dtype: torch.dtype, options: dict[str, Any], device: str) -> list[object]:
    start, here = parameters(SHAPES, dtype), parameters(SHAPES, dtype)
    there = [nn.Parameter(x.detach().to(device, copy=True)) for x in start]
    for origin, *copies in zip(start, here, there, strict=True):
        for param in copies:
            param.data.copy_(origin)
            param.grad = origin.grad.to(param.device, copy=True)
    three_steps(name, here, options)
    optimizer, seconds = three_steps(name, there, options)
    first, expected, found = (
        torch.cat([x.detach().cpu().double().flatten() for x in xs]) for xs in (start, here, there)
    )
    error = float((found - expected).norm() / (expected - first).norm())
    allowed = 0.02 if name == "Muon" or dtype.itemsize == 2 else 1e-3  # float16 products; last bits
    backends = ", ".join({x.backend for x in optimizer.backends().values()})
    return [backends, seconds, error, "ok" if error < allowed else "WRONG"]


def rows(device: str, failures: list[str]) -> Iterator[list[object]]:
    for name, dtype, options in CASES:
        label = f"{name}, {str(dtype).removeprefix('torch.')}, {options}"
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "inertial is not using")
                cells = row(name, dtype, options, device)
        except Exception as error:  # the other kinds may still work
            cells = ["", "", "", f"{type(error).__name__}: {error}"]
        failures += [] if cells[-1] == "ok" else [label]
        yield [label, *cells]


def check(device: str) -> None:
    failures: list[str] = []
    header = ["Case", "Backend", "First step, s", "Error over the change", "Result"]
    print_table("Each kind of kernel against the CPU", header, rows(device, failures))
    if failures:
        raise SystemExit(f"{len(failures)} kinds of kernel failed")


def run(data: Path | None) -> None:
    if has_card():
        check("cuda")
