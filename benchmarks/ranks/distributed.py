"""Clip + AdamW on two ranks, sharded as by FSDP2 or by ZeRO, and distributed checkpoints."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor

from benchmarks.shapes import SHAPES, parameters
from benchmarks.timing import print_table
from inertial import optim

RANKS = 2
ROUNDS = {"LoRA": 100, "GPT-2": 9}

Side = Callable[[], object]
Row = list[object]


def run(data: Path | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_on_rank, (Path(folder),), RANKS)


def _on_rank(rank: int, folder: Path) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    store, timeout = (folder / "store").as_uri(), timedelta(minutes=5)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS, timeout=timeout)
    times = ["inertial, ms", "torch fused, ms", "Speed-up"]
    for title, header, rows in (
        ("Clip + AdamW on DTensors", ["Shapes", *times, "All-reduces"], _sharded_steps()),
        ("Clip + AdamW under ZeRO", ["Shapes", *times], _zero_steps()),
        ("Distributed checkpoints", ["Case", *times], _checkpoints(folder)),
    ):
        finished = list(rows)
        if rank == 0:
            print_table(f"{title}, {RANKS} ranks", header, finished)
    dist.destroy_process_group()


def _sharded_steps() -> Iterator[Row]:
    rows = [_sharded_step(name) for name in ROUNDS]
    yield from rows
    yield ["geometric mean", "", "", geometric_mean([row[3] for row in rows]), ""]


def _sharded_step(name: str) -> list[Any]:
    params = _sharded_parameters(name)
    ours = optim.AdamW(params, max_grad_norm=1.0)
    theirs = _clipped(params, torch.optim.AdamW(params, fused=True))
    times = _compare(ours.step, theirs, ROUNDS[name], _moving_gradients(params))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        ours.step()
    return [name, *times, spy.call_count]


def _zero_steps() -> Iterator[Row]:
    for name, rounds in ROUNDS.items():
        params = parameters(SHAPES[name])
        clipping = {"max_grad_norm": 1.0, "gradients": "partitioned"}
        ours = ZeroRedundancyOptimizer(params, optim.AdamW, **clipping)
        theirs = _clipped(params, ZeroRedundancyOptimizer(params, torch.optim.AdamW, fused=True))
        yield [name, *_compare(ours.step, theirs, rounds // 3)]


def _checkpoints(folder: Path) -> Iterator[Row]:
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    for name, bits in (("LoRA", 32), ("ResNet-50", 32), ("ResNet-50", 8)):
        model = nn.ParameterList(_sharded_parameters(name))
        ours = optim.AdamW(model.parameters(), state_bits=bits)
        theirs = torch.optim.AdamW(model.parameters(), fused=True)
        sides = [_round_trip(model, x, folder / type(x).__module__) for x in (ours, theirs)]
        yield [f"{name}, {bits}-bit state: save and load", *_compare(*sides, rounds=2)]


def _round_trip(model: nn.Module, optimizer: torch.optim.Optimizer, path: Path) -> Side:
    def save_and_load() -> None:
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=path)
        state = get_optimizer_state_dict(model, optimizer)
        dcp.load(state, checkpoint_id=path)
        set_optimizer_state_dict(model, optimizer, state)

    optimizer.step()
    return save_and_load


def _sharded_parameters(name: str) -> list[nn.Parameter]:
    mesh, params = init_device_mesh("cpu", (RANKS,)), []
    for whole in parameters(SHAPES[name]):
        weight, grad = (
            distribute_tensor(x.detach(), mesh, [Shard(0)], src_data_rank=None)
            for x in (whole, whole.grad)
        )
        params.append(nn.Parameter(weight))
        params[-1].grad = grad
    return params


def _moving_gradients(params: list[nn.Parameter]) -> Side:
    """FSDP2 puts each step's gradients in new tensors, so no side may rely on the old ones."""
    sets = cycle([[param.grad.clone() for param in params] for _ in range(3)])

    def move() -> None:
        for param, grad in zip(params, next(sets), strict=True):
            param.grad = grad

    return move


def _clipped(params: list[nn.Parameter], optimizer: torch.optim.Optimizer) -> Side:
    return lambda: (nn.utils.clip_grad_norm_(params, 1.0, foreach=True), optimizer.step())


def _compare(ours: Side, theirs: Side, rounds: int, prepare: Side = tuple) -> list[float]:
    """Both medians in ms, and their ratio. Ranks must agree, so rounds are counted, not timed."""
    samples: dict[Side, list[float]] = {ours: [], theirs: []}
    for _ in range(1 + rounds):
        for side, times in samples.items():
            prepare()
            dist.barrier()
            start = perf_counter()
            side()
            times.append(perf_counter() - start)
    slowest = torch.tensor([times[1:] for times in samples.values()])
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    our_time, their_time = (1e3 * median(times) for times in slowest.tolist())
    return [our_time, their_time, their_time / our_time]
