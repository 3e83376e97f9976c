"""The steps that ours are timed against. Each maker takes parameters and returns a step."""

import contextlib
import io
import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from inertial import optim

Step = Callable[[], object]
Maker = Callable[[list[nn.Parameter]], Step]

SETTINGS: dict[str, dict[str, Any]] = {
    "SGD": {"lr": 1e-3, "momentum": 0.9, "nesterov": True},
    "AdamW": {"lr": 1e-3, "weight_decay": 0.01},
    "NAdam": {"lr": 1e-3},
    "Lion": {"lr": 1e-4, "weight_decay": 0.01},
}


def stepping(kind: Callable[..., Any], **options: Any) -> Maker:
    return lambda params: kind(params, **options).step


def ours(name: str, **options: Any) -> Maker:
    return stepping(getattr(optim, name), **SETTINGS.get(name, {}), **options)


def standard(name: str) -> dict[str, Maker]:
    """torch's fastest modes, or lion-pytorch."""
    if name == "Lion":
        return third_party("lion_pytorch", "Lion", **SETTINGS[name])
    make = partial(stepping, getattr(torch.optim, name), **SETTINGS[name])
    if name == "NAdam":
        return {"torch": make(), "torch foreach": make(foreach=True)}
    return {"torch fused": make(fused=True)}


def compiled(name: str) -> dict[str, Maker]:
    """`torch.compile` of the standard step, where torch has no fused kernel."""
    makers = standard(name)
    if not makers or "torch fused" in makers:
        return {}

    def make(params: list[nn.Parameter]) -> Step:
        torch.compiler.reset()
        step = torch.compile(list(makers.values())[-1](params))
        for _ in range(3):  # it traces again once there is state
            step()
        return step

    return {"compiled": make}


def deepspeed(name: str) -> dict[str, Maker]:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    where = {"AdamW": ("adam", "DeepSpeedCPUAdam"), "Lion": ("lion", "DeepSpeedCPULion")}
    if name not in where:
        return {}
    return third_party(f"deepspeed.ops.{where[name][0]}", where[name][1], **SETTINGS[name])


def third_party(module: str, name: str, **options: Any) -> dict[str, Maker]:
    package = module.partition(".")[0]
    if find_spec(package) is None:
        print(f"({package} is not installed, so its {name} is left out)")
        return {}

    def make(params: list[nn.Parameter]) -> Step:
        with contextlib.redirect_stdout(io.StringIO()):
            return stepping(getattr(import_module(module), name), **options)(params)

    return {package.replace("_", "-"): make}


def clipped(make: Maker, limit: float = 1.0) -> Maker:
    def make_clipped(params: list[nn.Parameter]) -> Step:
        step = make(params)
        return lambda: (nn.utils.clip_grad_norm_(params, limit, foreach=True), step())

    return make_clipped


def with_master_copies(make: Maker) -> Maker:
    """torch's way to train 16-bit weights accurately."""

    def make_mixed(params: list[nn.Parameter]) -> Step:
        masters = [nn.Parameter(param.detach().float()) for param in params]
        for master in masters:
            master.grad = torch.zeros_like(master)
        inner = make(masters)

        @torch.no_grad()
        def step() -> None:
            torch._foreach_copy_([x.grad for x in masters], [x.grad for x in params])
            inner()
            torch._foreach_copy_(params, masters)

        return step

    return make_mixed


def with_average(make: Maker, decay: float) -> Maker:
    def make_averaged(params: list[nn.Parameter]) -> Step:
        step, averages = make(params), [param.detach().clone() for param in params]
        update = torch.optim.swa_utils.get_ema_multi_avg_fn(decay)
        return lambda: (step(), update(averages, params, None))

    return make_averaged
