"""Every training feature beside torch's way to do it, on a small and a large model."""

import copy
import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random
from statistics import geometric_mean
from timeit import repeat
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks import peers
from benchmarks.shapes import Shape, gpt2, parameters
from benchmarks.timing import alternate, print_table
from inertial import optim

Params = list[nn.Parameter]
SIZES: dict[str, list[Shape]] = {
    "0.2M": [
        (24, 3, 5, 5),
        (24,),
        (40, 24, 3, 3),
        (40,),
        (75, 40, 3, 3),
        (75,),
        (333, 470),
        (333,),
    ],
    "15M": [*gpt2(width=328, layers=6, vocabulary=15_013), (500, 420, 3, 3)],
}
FUSED = partial(torch.optim.AdamW, fused=True)


def timed(ours: peers.Step, peer: peers.Step) -> float:
    mine, theirs = alternate({"ours": ours, "peer": peer}, seconds=0.3).values()
    return theirs / mine


def fastest_peer(name: str) -> peers.Maker:
    if name == "Adam":
        return peers.stepping(torch.optim.Adam, fused=True)
    if name == "QHM":  # torch has none, and its Nesterov SGD moves the same bytes
        name = "SGD"
    return list(peers.standard(name).values())[-1]


def option_rows(shapes: list[Shape]) -> Iterator[list[object]]:
    for name in ("SGD", "Adam", "AdamW", "NAdam", "Lion", "QHM"):
        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
            params, plain = parameters(shapes, dtype), fastest_peer(name)
            cases: list[tuple[dict[str, Any], peers.Maker]] = [
                ({}, plain),
                ({"max_grad_norm": 1.0}, peers.clipped(plain)),
                ({"ema_decay": 0.99}, peers.with_average(plain, 0.99)),
                ({"state_bits": 16}, plain),
                ({"state_bits": 8}, plain),
            ]
            ratios = []
            for options, peer in cases:
                peer = peers.with_master_copies(peer) if dtype.itemsize == 2 else peer
                ratios.append(timed(peers.ours(name, **options)(params), peer(params)))
            yield [name, str(dtype).removeprefix("torch."), *ratios]


def channels_last(kind: Any, params: Params) -> peers.Step:
    for param in params:
        if param.dim() == 4:
            param.data = param.data.contiguous(memory_format=torch.channels_last)
            param.grad = torch.randn_like(param)
    return kind(params).step


def with_gaps(kind: Any, params: Params) -> peers.Step:
    for param in params:
        param.data = torch.stack([param.data] * 2, dim=-1)[..., 0]
    return (torch.optim.AdamW if kind is FUSED else kind)(params).step  # fused misreads them


def scheduled_groups(kind: Any, params: Params) -> peers.Step:
    optimizer = kind([{"params": [param]} for param in params])
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.99999)
    return lambda: (optimizer.step(), schedule.step())


def missing_gradients(kind: Any, params: Params) -> peers.Step:
    optimizer, grads = kind(params), [param.grad for param in params]
    optimizer.step()

    def three_steps() -> None:  # timed together, since their work differs
        for turn in range(3):
            for at, (param, grad) in enumerate(zip(params, grads, strict=True)):
                param.grad = None if at % 3 == turn else grad
            optimizer.step()

    return three_steps


def moving_weights(kind: Any, params: Params) -> peers.Step:
    optimizer, places = kind(params), [(param.data, param.data.clone()) for param in params]

    def two_steps() -> None:
        for turn in range(2):
            for param, place in zip(params, places, strict=True):
                param.data = place[turn]
            optimizer.step()

    return two_steps


def first_step(kind: Any, params: Params) -> peers.Step:
    return lambda: kind(params).step()


def saving(kind: Any, params: Params) -> peers.Step:
    optimizer = kind(params)
    optimizer.step()
    return lambda: torch.save(optimizer.state_dict(), io.BytesIO())


def loading(kind: Any, params: Params) -> peers.Step:
    optimizer, file = kind(params), io.BytesIO()
    optimizer.step()
    torch.save(optimizer.state_dict(), file)
    return lambda: (file.seek(0), optimizer.load_state_dict(torch.load(file)))


def swapping_the_average(kind: Any, params: Params) -> peers.Step:
    if kind is FUSED:
        averages = copy.deepcopy(params)

        @torch.no_grad()
        def by_hand() -> None:
            originals = [param.clone() for param in params]
            torch._foreach_copy_(params, averages)
            torch._foreach_copy_(params, originals)

        return by_hand
    optimizer = kind(params, ema_decay=0.9)
    optimizer.step()

    def swap() -> None:
        with optimizer.ema_weights():
            pass

    return swap


def stepping_in_backward(kind: Any, params: Params) -> peers.Step:
    def loss() -> torch.Tensor:
        return torch.stack([param.square().sum() for param in params]).sum()

    optimizer = kind(params)
    if kind is FUSED:
        return lambda: (optimizer.zero_grad(), loss().backward(), optimizer.step())
    return lambda: optimizer.backward_step(loss())


def interpreted(kind: Any, params: Params) -> peers.Step:
    return (torch.optim.AdamW(params) if kind is FUSED else kind(params, backend="torch")).step


SITUATIONS: dict[str, Callable[[Any, Params], peers.Step]] = {
    "`channels_last`": channels_last,
    "A group for each tensor, with a scheduler": scheduled_groups,
    "A different third of the gradients missing": missing_gradients,
    "`param.data` replaced before each step": moving_weights,
    "Construction and first step, compiled before": first_step,
    "`torch.save` of the state": saving,
    "`torch.load` and `load_state_dict`": loading,
    "`ema_weights`, against swapping by hand": swapping_the_average,
    "`backward_step`, against backward and step": stepping_in_backward,
    "Weights with gaps in memory, against torch's default": with_gaps,
    '`backend="torch"`, against torch\'s default': interpreted,
}


def situation_rows() -> Iterator[list[object]]:
    for label, make in SITUATIONS.items():
        pairs = (
            [make(x, parameters(shapes)) for x in (optim.AdamW, FUSED)] for shapes in SIZES.values()
        )
        yield [label, *(timed(*pair) for pair in pairs)]


def few_at_a_time(kind: Any, count: int) -> list[float]:
    """Seconds for each of two epochs, in which every step has eight parameters' gradients."""
    params = parameters([(64,)] * count)
    optimizer, pairs = kind(params), [(param, param.grad) for param in params]
    optimizer.zero_grad()
    Random(0).shuffle(pairs)

    def epoch() -> None:
        for start in range(0, count, 8):
            for param, grad in pairs[start : start + 8]:
                param.grad = grad
            optimizer.step()
            for param, _ in pairs[start : start + 8]:
                param.grad = None

    return repeat(epoch, number=1, repeat=2)


def few_at_a_time_rows() -> Iterator[list[object]]:
    kinds = optim.AdamW, torch.optim.AdamW, FUSED
    for count in (1000, 10_000):
        runs = [[few_at_a_time(kind, count) for kind in kinds] for _ in range(3)]
        ours, *peers_times = np.median(runs, axis=0)
        yield [f"{count:,}", *(float(x) for times in peers_times for x in times / ours)]


def run(data: Path | None) -> None:
    options = ["Plain", "Clipping", "Average", "16-bit state", "8-bit state"]
    for size, shapes in SIZES.items():
        rows = list(option_rows(shapes))
        print_table(f"Speed-up at {size} weights", ["Optimizer", "Weights", *options], rows)
        print(f"\nGeometric mean: {geometric_mean([x for row in rows for x in row[2:]]):.2f}")
    print_table("AdamW's speed-up in other situations", ["Situation", *SIZES], situation_rows())
    header = [f"{x} epoch, torch's {y}" for y in ("default", "fused") for x in ("First", "Second")]
    print_table("With eight gradients at each step", ["Parameters", *header], few_at_a_time_rows())
