"""Train a small network on scikit-learn's digits, with inertial's optimizers and with torch's."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from time import perf_counter
from types import ModuleType
from typing import Any

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import tqdm

from inertial import optim

METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "gradient descent": ("SGD", {"lr": 0.02}),
    "heavy ball": ("SGD", {"lr": 0.02, "momentum": 0.9}),
    "Nesterov": ("SGD", {"lr": 0.02, "momentum": 0.9, "nesterov": True}),
    "AdamW": ("AdamW", {"lr": 1e-3}),
}
COLOURS = ("#777777", "#0072B2", "#D55E00", "#009E73")
BATCH = 64


@dataclass
class Run:
    losses: list[float]
    accuracy: float
    step_seconds: float


def train(package: ModuleType, method: str, data: list[torch.Tensor], epochs: int, bar: Any) -> Run:
    images, test_images, labels, test_labels = data
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 10)
    )
    name, options = METHODS[method]
    optimizer = getattr(package, name)(model.parameters(), fused=True, **options)
    losses, step_times = [], []
    for _ in range(epochs):
        epoch = []
        for batch in torch.randperm(len(labels)).split(BATCH):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            start = perf_counter()
            optimizer.step()
            step_times.append(perf_counter() - start)
            epoch.append(loss.item())
        losses.append(mean(epoch))
        bar.update()
    accuracy = (model(test_images).argmax(dim=1) == test_labels).float().mean().item()
    return Run(losses, accuracy, median(step_times))


def save_plot(runs: dict[str, tuple[Run, Run]], path: Path) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for (method, (ours, torchs)), colour in zip(runs.items(), COLOURS, strict=True):
        epochs = range(1, len(ours.losses) + 1)
        axes.semilogy(epochs, ours.losses, color=colour, label=method)
        axes.semilogy(epochs, torchs.losses, "o", color=colour, markersize=4, fillstyle="none")
    axes.set(xlabel="epoch", ylabel="training loss", title="inertial (lines) and torch (circles)")
    axes.legend()
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--plot", type=Path, default=Path("demo.png"))
    args = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, random_state=0)
    data = [torch.from_numpy(part) for part in parts]
    with tqdm(total=2 * len(METHODS) * args.epochs, unit="epoch", leave=False, disable=None) as bar:
        runs = {
            method: (
                train(optim, method, data, args.epochs, bar),
                train(torch.optim, method, data, args.epochs, bar),
            )
            for method in METHODS
        }

    print(f"{'':<18}{'':<13}{'loss':>8}{'test accuracy':>16}{'step':>10}")
    for method, pair in runs.items():
        for label, library, run in zip(
            (method, ""), ("inertial", "torch fused"), pair, strict=True
        ):
            print(
                f"{label:<18}{library:<13}{run.losses[-1]:>8.4f}{run.accuracy:>16.1%}"
                f"{1e6 * run.step_seconds:>7.0f} µs"
            )
    save_plot(runs, args.plot)
    print(f"Saved the loss curves to {args.plot}")


if __name__ == "__main__":
    main()
