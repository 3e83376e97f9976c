"""One optimizer step on a CUDA card, beside torch's fastest way to do the same."""

import gc
from collections.abc import Callable, Iterator, Mapping
from itertools import cycle
from math import prod
from pathlib import Path

import torch
from torch import nn

from benchmarks import peers
from benchmarks.gpu.queued import has_card, queued_seconds
from benchmarks.peers import Maker, Step
from benchmarks.shapes import SHAPES, Shape, gpt2, parameters
from benchmarks.timing import print_table

MODELS = {**SHAPES, "1B": gpt2(width=2048, layers=18)}
CLIP = {"max_grad_norm": 1.0}
DECAY = 0.999


def run(data: Path | None) -> None:
    if has_card():
        compare(MODELS, "cuda", copied=2**28)


def compare(models: Mapping[str, list[Shape]], device: str, copied: int) -> None:
    source = torch.randn(copied, device=device)
    target = torch.empty_like(source)
    bandwidth = (
        2 * source.nbytes / queued_seconds({"copy": lambda: target.copy_(source)}, device)["copy"]
    )
    print(f"A copy moves {bandwidth / 1e9:,.0f} GB/s, counting reads and writes.")

    def table(
        title: str,
        name: str,
        rivals: dict[str, Maker],
        moved: int,
        dtype: torch.dtype = torch.float32,
        wrap: Callable[[Maker], Maker] = lambda make: make,
        **how: object,
    ) -> None:
        """`moved` is the bytes that the step must read and write for each weight."""
        ours = {"triton": peers.ours(name, backend="triton", **how)}
        sides = {**ours, "default": peers.ours(name, **how), **rivals}
        sides = {side: wrap(make) for side, make in sides.items()}
        header = ["model", *(f"{side}, ms" for side in sides), "triton, % of a copy's bandwidth"]
        header += [f"{side} over the best peer" for side in ("triton", "default")]
        print_table(title, header, _rows(models, sides, dtype, device, moved / bandwidth))

    fused = peers.standard("AdamW")
    table("Nesterov SGD", "SGD", peers.standard("SGD"), 20)
    table("AdamW", "AdamW", fused, 28)
    table("AdamW, with gradients that move", "AdamW", fused, 28, wrap=_with_moving_gradients)
    table("NAdam", "NAdam", peers.standard("NAdam"), 28)
    table("Lion", "Lion", peers.standard("Lion") or {"plain torch": _plain_lion}, 20)
    table("AdamW, bf16", "AdamW", fused, 18, dtype=torch.bfloat16)
    averaged = {side: peers.with_average(make, DECAY) for side, make in fused.items()}
    table("AdamW + an average", "AdamW", averaged, 36, ema_decay=DECAY)
    table("Clipping + AdamW", "AdamW", _clipped(fused), 32, **CLIP)
    settings = {**peers.SETTINGS["AdamW"], "master_weight_bits": None}
    flash = peers.third_party("flashoptim", "FlashAdamW", **settings) if device == "cuda" else {}
    table("Clipping + 8-bit AdamW", "AdamW", _clipped(fused | flash), 20, state_bits=8, **CLIP)
    models = {name: [x for x in models[name] if len(x) == 2 and max(x) < 10**4] for name in models}
    table("Muon, on the matrices alone", "Muon", {"torch": peers.stepping(torch.optim.Muon)}, 40)


def _rows(
    models: Mapping[str, list[Shape]],
    sides: Mapping[str, Maker],
    dtype: torch.dtype,
    device: str,
    least_for_a_weight: float,
) -> Iterator[list[object]]:
    for model, shapes in models.items():
        gc.collect()  # the last row's optimizers
        params = parameters(shapes, dtype, device)  # shared, so that 1B fits
        seconds = queued_seconds({side: make(params) for side, make in sides.items()}, device)
        triton, default, *rivals = seconds.values()
        share = 100 * least_for_a_weight * sum(map(prod, shapes)) / triton
        ratios = [min(rivals) / ours for ours in (triton, default)]
        yield [model, *(1e3 * x for x in seconds.values()), share, *ratios]


def _plain_lion(params: list[nn.Parameter]) -> Step:
    """Stands in for lion-pytorch: also a tensor at a time, in five operations to its eight."""
    lr, decay = (peers.SETTINGS["Lion"][name] for name in ("lr", "weight_decay"))
    means = [torch.zeros_like(param) for param in params]

    @torch.no_grad()
    def step() -> None:
        for param, mean in zip(params, means, strict=True):
            assert param.grad is not None
            param.mul_(1 - lr * decay).sub_(mean.lerp(param.grad, 0.1).sign_(), alpha=lr)
            mean.lerp_(param.grad, 0.01)

    return step


def _clipped(makers: Mapping[str, Maker]) -> dict[str, Maker]:
    return {side: peers.clipped(make) for side, make in makers.items()}


def _with_moving_gradients(make: Maker) -> Maker:
    def make_moving(params: list[nn.Parameter]) -> Step:
        step = make(params)
        places = cycle([[torch.clone(param.grad) for param in params] for _ in range(2)])

        def move_and_step() -> None:
            for param, grad in zip(params, next(places), strict=True):
                param.grad = grad
            step()

        return move_and_step

    return make_moving
