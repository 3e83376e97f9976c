"""Seconds to the same held-out loss, for the settings that `grids` chose."""

import json
from pathlib import Path
from statistics import geometric_mean, mean

from benchmarks.timing import print_table
from benchmarks.training.grids import CHOSEN, SEEDS
from benchmarks.training.runs import Result, Settings, train
from benchmarks.training.tasks import TASKS, Task, available

IN_THE_MEAN = ("MLP", "CNN", "LSTM", "ViT")


def race(task: Task, sides: list[Settings]) -> list[Result]:
    """Each side's mean over the seeds. The sides take turns, after a short run that compiles."""
    for settings in sides:
        train(task, settings | {"steps": 3}, seed=0)
    rounds = [[train(task, settings, seed) for settings in sides] for seed in SEEDS]
    return [Result(*map(mean, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]


def run(data: Path | None) -> None:
    chosen, speedups = json.loads(CHOSEN.read_text()), {}

    def row(name: str) -> list[object]:
        sides = [chosen[name]["peer"], chosen[name]["ours"]]
        peer, ours = results = race(TASKS[name](data), sides)
        speedups[name] = peer.seconds / ours.seconds
        cells = [
            f"{settings['steps']:,} steps, {result.seconds:.1f} s: {result.loss:.4g}"
            for settings, result in zip(sides, results, strict=True)
        ]
        missed = (
            "" if ours.loss <= peer.loss else f", at a {ours.loss / peer.loss - 1:.1%} higher loss"
        )
        return [
            name,
            f"{sides[0]['method']}, {cells[0]}",
            cells[1],
            f"{speedups[name]:.2f}x{missed}",
        ]

    header = ["Task", "Best peer", "`recipes.muon`", "Sooner"]
    print_table("Time to the same held-out loss", header, map(row, available(data)))
    names = [name for name in IN_THE_MEAN if name in speedups]
    print(
        f"\nGeometric mean of {', '.join(names)}: {geometric_mean(map(speedups.get, names)):.2f}x"
    )
