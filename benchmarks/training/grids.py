"""Tune each side on each task, and find how few steps Muon needs. It writes `chosen.json`."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.timing import print_table
from benchmarks.training.runs import Settings, train
from benchmarks.training.tasks import TASKS, available

CHOSEN = Path(__file__).with_name("chosen.json")
TUNING_SEED, SEEDS = 0, (1, 2, 3)
RATES = [float(f"{digit}e{power}") for power in range(-5, 2) for digit in (1, 2, 3, 5)]
SHARED = {
    "lr": RATES,
    "decay": ("cosine", "linear", "wsd"),
    "momentum": (0.5, 0.8, 0.9, 0.95, 0.98),
    "warmup_share": (0.0, 0.05, 0.2, 0.4),
}
GRIDS: dict[str, Mapping[str, Sequence[Any]]] = {
    "AdamW": SHARED | {"beta2": (0.9, 0.95, 0.99, 0.999), "weight_decay": (0.0, 0.01, 0.1, 0.3)},
    "Nesterov": SHARED | {"weight_decay": (0.0, 1e-4, 1e-3)},
    "Muon": {"lr": RATES},  # all else is the recipe's default
}
USUAL = {"decay": "linear", "momentum": 0.9, "warmup_share": 0.05}
STARTS: dict[str, Settings] = {
    "AdamW": USUAL | {"lr": 1e-2, "beta2": 0.99, "weight_decay": 0.1},
    "Nesterov": USUAL | {"lr": 0.3, "weight_decay": 1e-4},
    "Muon": {"lr": 1e-2},
}
ONLY_ADAMW = ("Transformer", "Fine-tuning")

Loss = Callable[[Settings, int], float]  # of a run with this seed


def tuned(loss: Loss, method: str, steps: int, **start: Any) -> Settings:
    """Move one option at a time along its grid, until no neighbouring setting does better."""
    best, before = {"method": method, "steps": steps, **STARTS[method], **start}, None
    while best != before:
        before = best
        for name, values in GRIDS[method].items():
            for direction in (1, -1):
                for value in values[values.index(best[name]) :: direction][1:]:
                    if loss(best | {name: value}, TUNING_SEED) >= loss(best, TUNING_SEED):
                        break
                    best = best | {name: value}
    return best


def mean_loss(loss: Loss, settings: Settings) -> float:
    return mean(loss(settings, seed) for seed in SEEDS)


def shortest(loss: Loss, settings: Settings, target: float, steps: int) -> Settings:
    """The shortest whole run, in twentieths of `steps` and up to `steps`, that reaches `target`."""

    def reaches(twentieths: int) -> bool:
        return mean_loss(loss, settings | {"steps": steps * twentieths // 20}) <= target

    twentieths = 20 * settings["steps"] // steps
    while twentieths < 20 and not reaches(twentieths):
        twentieths += 1
    while twentieths > 1 and reaches(twentieths - 1):
        twentieths -= 1
    return settings | {"steps": steps * twentieths // 20}


def choose(name: str, loss: Loss, steps: int) -> dict[str, Settings]:
    start, guess = ({"lr": 5e-4}, steps) if name == "Fine-tuning" else ({}, steps // 2)
    methods = ("AdamW",) if name in ONLY_ADAMW else ("AdamW", "Nesterov")
    peers = [tuned(loss, method, steps, **start) for method in methods]
    peer = min(peers, key=lambda settings: mean_loss(loss, settings))
    ours = tuned(loss, "Muon", guess, **start)
    return {"peer": peer, "ours": shortest(loss, ours, mean_loss(loss, peer), steps)}


def run(data: Path | None) -> None:
    chosen = json.loads(CHOSEN.read_text())

    def row(name: str) -> list[object]:
        task = TASKS[name](data)

        @cache
        def loss(settings: tuple[Any, ...], seed: int) -> float:
            value = train(task, dict(settings), seed).loss
            return value if math.isfinite(value) else math.inf

        chosen[name] = choose(name, lambda x, seed: loss(tuple(x.items()), seed), task.steps)
        CHOSEN.write_text(json.dumps(chosen, indent=2) + "\n")
        return [name, *chosen[name].values(), loss.cache_info().currsize]

    print_table("Best settings", ["Task", "Peer", "Muon", "Runs"], map(row, available(data)))
