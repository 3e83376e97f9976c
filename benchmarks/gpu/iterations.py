"""Whole training iterations on a card, beside `clip_grad_norm_` and torch's fused AdamW."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from benchmarks.gpu import models
from benchmarks.gpu.queued import has_card, queued_seconds
from benchmarks.peers import Step
from benchmarks.timing import print_table
from inertial import optim

Build = Callable[[], nn.Module]
MODELS: dict[str, Build] = {
    "GPT-2": models.GPT,
    "GPT-2 with LoRA": partial(models.GPT, lora=True),
    "ResNet-50": models.resnet50,
    "Small MLP": models.mlp,
}


def torchs(model: nn.Module) -> Step:
    params = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(params, lr=1e-4, fused=True)
    return lambda: (nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


def ours(model: nn.Module, **options: object) -> Step:
    params = [x for x in model.parameters() if x.requires_grad]
    return optim.AdamW(params, lr=1e-4, max_grad_norm=1.0, **options).step


SIDES: dict[str, Callable[[nn.Module], Step]] = {
    "torch": torchs,
    "ours": ours,
    "ours, 8-bit": partial(ours, state_bits=8),
    "our Muon": lambda model: (
        optim.Muon(optim.recipes.muon_groups(model, 0.1), lr=1e-4, max_grad_norm=1.0).step
    ),
}


def row(name: str, build: Build, device: str) -> list[object]:
    def iteration(model: nn.Module, step: Step) -> None:
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = model()
        loss.backward()
        step()

    built = {side: build() for side in SIDES}
    sides = {side: partial(iteration, x, SIDES[side](x)) for side, x in built.items()}
    peer, *others = queued_seconds(sides, device).values()
    return [name, 1e3 * peer, *(f"{peer / x:.2f}x" for x in others)]


def rows(builds: Mapping[str, Build], device: str) -> Iterator[list[object]]:
    def sharded(policy: OffloadPolicy) -> nn.Module:
        model, mesh = builds["GPT-2"]().to(device), init_device_mesh(device, (1,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, offload_policy=policy)
        return model

    for name, build in builds.items():
        yield row(name, lambda build=build: build().to(device), device)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield row("GPT-2, FSDP2 on one rank", partial(sharded, OffloadPolicy()), device)
    offload = CPUOffloadPolicy(pin_memory=device == "cuda")
    yield row("The same, offloaded to the CPU", partial(sharded, offload), device)
    dist.destroy_process_group()


def compare(builds: Mapping[str, Build], device: str) -> None:
    header = ["Model", "torch, ms", *(f"Speed-up: {side}" for side in list(SIDES)[1:])]
    print_table("An iteration with clipping, under bf16 autocast", header, rows(builds, device))


def run(data: Path | None) -> None:
    if has_card():
        compare(MODELS, "cuda")
