"""Race four optimizers to learn a photograph: a small network maps a pixel's place to its colour.

Each trains for the same number of seconds, on a GPU if there is one, and is scored on pixels that
it never saw. The photograph ships with scikit-learn (by vultilion on Flickr, CC BY 2.0).
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from sklearn.datasets import load_sample_image
from torch import Tensor, nn

from inertial import optim
from inertial.optim import FusedOptimizer, recipes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH, HELD_OUT, WIDTH, SCORES = 2048, 10_000, 64, 25
WARMUP = 0.2  # the share of the time in which the rate rises

# Each method's settings are at or next to the best of a search. `train` sets the schedule.
METHODS: dict[str, Callable[[nn.Module], FusedOptimizer]] = {
    "gradient descent": lambda model: optim.SGD(model.parameters(), 1.0),
    "Nesterov": lambda model: optim.SGD(model.parameters(), 1.0, 0.95, nesterov=True),
    "AdamW": lambda model: optim.AdamW(model.parameters(), 0.02, (0.8, 0.9)),
    "Muon": lambda model: recipes.muon(model, steps=1, lr=0.02, weight_decay=0.01)[0],
}
COLOURS = ("#888888", "#009E73", "#0072B2", "#D55E00")


class Pixels:
    """Every pixel's place, as sines and cosines, and its colour."""

    def __init__(self) -> None:
        self.photograph = torch.tensor(load_sample_image("flower.jpg")) / 255
        sides = (torch.linspace(0, 1, size) for size in self.photograph.shape[:2])
        angles = torch.cartesian_prod(*sides)[:, :, None] * math.pi * 2.0 ** torch.arange(8)
        self.places = torch.cat([angles.sin(), angles.cos()], dim=1).flatten(1).to(DEVICE)
        self.colours = self.photograph.flatten(0, 1).to(DEVICE)
        order = torch.randperm(len(self.places), generator=torch.Generator().manual_seed(0))
        self.held_out, self.training = order[:HELD_OUT].to(DEVICE), order[HELD_OUT:].to(DEVICE)

    def loss(self, model: nn.Module, rows: Tensor) -> Tensor:
        return nn.functional.mse_loss(model(self.places[rows]), self.colours[rows])

    def batch(self) -> Tensor:
        return self.training[torch.randint(len(self.training), (BATCH,), device=DEVICE)]


@dataclass
class Run:
    model: nn.Module
    steps: int = 0
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)


def train(method: str, pixels: Pixels, budget: float) -> Run:
    """The rate rises and then falls with the clock, which stands still during scoring."""
    torch.manual_seed(0)
    hidden = [part for _ in range(3) for part in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    first, last = nn.Linear(pixels.places.shape[1], WIDTH), nn.Linear(WIDTH, 3)
    run = Run(nn.Sequential(first, nn.ReLU(), *hidden, last).to(DEVICE))
    optimizer = METHODS[method](run.model)
    optimizer.max_grad_norm = 1.0
    peak = optimizer.defaults["lr"]

    def step(share_of_peak: float) -> float:
        start = perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = peak * share_of_peak
        optimizer.zero_grad()
        pixels.loss(run.model, pixels.batch()).backward()
        optimizer.step()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return perf_counter() - start

    step(1e-3)  # compiles, so it is not timed
    done = 0.0
    while done < 1:
        done += step(min(1e-3 + done / WARMUP, (1 - done) / (1 - WARMUP))) / budget
        run.steps += 1
        if done >= min(1, (len(run.losses) + 1) / SCORES):
            run.seconds.append(done * budget)
            with torch.no_grad():
                run.losses.append(pixels.loss(run.model, pixels.held_out).item())
    return run


@torch.no_grad()
def save_plot(runs: dict[str, Run], pixels: Pixels, budget: float, path: Path) -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subfigures(1, 2)
    axes, panels = left.subplots(), right.subplots(2, 2).flat
    for (method, run), colour, panel in zip(runs.items(), COLOURS, panels, strict=True):
        axes.semilogy(run.seconds, run.losses, color=colour, linewidth=2.2, label=method)
        painted = torch.cat([run.model(places) for places in pixels.places.split(8 * BATCH)])
        panel.imshow(painted.clamp(0, 1).view(pixels.photograph.shape).cpu())
        panel.set_title(f"{method}, {run.steps:,} steps", color=colour, size=10, weight="bold")
        panel.axis("off")
    finals = [run.losses[-1] for run in runs.values()]
    axes.set(xlim=(0, budget), ylim=(0.85 * min(finals), 2.5 * max(finals)))
    axes.set_xlabel("seconds on a GPU" if DEVICE.type == "cuda" else "seconds on a CPU")
    axes.set_ylabel("squared error on held-out pixels")
    axes.set_title("A small network learns a photograph", loc="left", weight="bold")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.yaxis.set_major_formatter("{x:.3f}")
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower left", frameon=False)
    right.supxlabel("Photograph: vultilion on Flickr, CC BY 2.0", size=7, color="#666666")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5.0, help="for each optimizer")
    parser.add_argument("--plot", type=Path, default=Path("demo.png"))
    args = parser.parse_args()
    if not 0 < args.seconds < math.inf:
        parser.error("--seconds must be a positive number")

    pixels, runs = Pixels(), {}
    print(f"{f'{args.seconds:g} s each on {DEVICE}':<20}{'steps':>8}{'held-out loss':>16}")
    for method in METHODS:
        run = runs[method] = train(method, pixels, args.seconds)
        print(f"{method:<20}{run.steps:>8}{run.losses[-1]:>16.5f}", flush=True)
    save_plot(runs, pixels, args.seconds, args.plot)
    print(f"Saved the loss curves and the pictures to {args.plot}")


if __name__ == "__main__":
    main()
