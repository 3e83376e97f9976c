"""One float32 step of each of the newer methods, beside the package that it follows."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.peers import Step
from benchmarks.references import reference
from benchmarks.shapes import SHAPES, gpt2, parameters
from benchmarks.step.bare import bare_loop
from benchmarks.timing import alternate, print_table
from inertial import optim

# Few tensors, because torch.compile takes a minute to trace a step over hundreds.
MODELS = {"MLP": SHAPES["MLP"], "Transformer": gpt2(layers=2, vocabulary=16384)}
LARGE = "Transformer"
WARM_UP_STEPS = 10  # torch.compile may trace each of the first eight anew


class Method(NamedTuple):
    """`passes` has, for each sweep over memory, the arrays only read and those also written."""

    options: dict[str, Any]
    passes: list[tuple[int, int]]
    modes: tuple[str, ...] = ("loop", "foreach", "compiled")


DECAY = {"lr": 1e-4, "weight_decay": 0.01}
# torch.compile traces schedulefree's step again for each new count, and then gives up.
EAGER = ("loop", "foreach")
METHODS = {
    "RMSprop": Method({"lr": 1e-4}, [(1, 2)]),
    "RAdam": Method({"lr": 1e-4}, [(1, 3)]),
    "AdEMAMix": Method(DECAY, [(1, 4)]),
    "SGDScheduleFree": Method(DECAY, [(1, 2)], EAGER),
    "AdamWScheduleFree": Method(DECAY, [(1, 3)], EAGER),
    # The gradients never change here, which at the usual `d_coef` would send d to infinity.
    "Prodigy": Method({"d_coef": 1e-9}, [(4, 0), (1, 4)], ("default", "compiled")),
    "LAMB": Method(DECAY, [(1, 0), (4, 0), (1, 3)]),
    "LARS": Method({**DECAY, "momentum": 0.9}, [(2, 0), (1, 2)]),
}


def warmed(step: Step) -> Step:
    for _ in range(WARM_UP_STEPS):
        step()
    return step


def stepping(optimizer: Any) -> Step:
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer.step


def peer(name: str, mode: str, params: list[nn.Parameter]) -> Step:
    options = METHODS[name].options | ({"foreach": mode == "foreach"} if mode in EAGER else {})
    if name == "AdEMAMix":  # its package has a compiled mode of its own
        create = import_module("pytorch_optimizer").create_optimizer
        model, compiled = nn.ParameterList(params), mode == "compiled"
        return stepping(create(model, name, compile=compiled, weight_decouple=True, **options))
    step = stepping(reference(name)(params, **options))
    return torch.compile(step) if mode == "compiled" else step


def row(model: str, name: str) -> list[object]:
    method, shapes = METHODS[name], MODELS[model]
    params, theirs = parameters(shapes), parameters(shapes)  # some peers write to the gradients
    torch.compiler.reset()
    sides = {"ours": warmed(stepping(getattr(optim, name)(params, **method.options)))}
    sides |= {mode: warmed(peer(name, mode, theirs)) for mode in method.modes}
    if model == LARGE:
        sides["bare"] = bare_loop(sum(x.numel() for x in params), method.passes)
    times = alternate(sides, seconds=1.5)
    ours, bare = times.pop("ours"), times.pop("bare", None)
    fastest = min(times, key=times.__getitem__)
    eager = min(time for mode, time in times.items() if mode != "compiled")
    return [
        *(model, name, 1e3 * ours, 1e3 * times[fastest], fastest),
        *(f"{times[fastest] / ours:.2f}x", f"{eager / ours:.2f}x"),
        f"{bare / ours:.0%}" if bare else "",
    ]


def rows() -> Iterator[list[object]]:
    return (row(model, name) for model in MODELS for name in METHODS)


def run(data: Path | None) -> None:
    header = ["Shapes", "Optimizer", "Ours, ms", "Peer, ms", "Its fastest mode", "Speed-up"]
    print_table("One step", [*header, "Over uncompiled", "Of a bare loop's speed"], rows())
