"""Training tasks on real data, each with examples that training never sees."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from sklearn.datasets import load_digits, load_sample_image
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.training import models

Examples = tuple[Tensor, Tensor]  # inputs and targets
SIDE = 16  # of the pictures that hold the digits


@dataclass(frozen=True)
class Task:
    make_model: Callable[[], nn.Module]
    training: Examples
    held_out: Examples
    batch_size: int
    steps: int  # that the peers get

    def loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            return F.mse_loss(model(inputs), targets)
        return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def transformer(data: Path) -> Task:
    return Task(partial(models.Transformer, 65, 32), *_characters(data, 32), 32, steps=1500)


def lstm(data: Path) -> Task:
    return Task(partial(models.Recurrent, 65), *_characters(data, 32), 32, steps=800)


def cnn(data: Path | None) -> Task:
    return Task(models.cnn, *_cluttered_digits(), 128, steps=600)


def vit(data: Path | None) -> Task:
    """Held out: the recipe's defaults were chosen before this task was first run."""
    return Task(models.VisionTransformer, *_cluttered_digits(), 64, steps=800)


def photograph(data: Path | None) -> Task:
    """A pixel's colour, from sines and cosines of its place."""
    colours = _photograph("china.jpg")
    places = torch.cartesian_prod(*(torch.linspace(0, 1, size) for size in colours.shape[:2]))
    angles = (places[:, :, None] * math.pi * 2.0 ** torch.arange(8)).flatten(1)
    order = torch.randperm(len(places), generator=torch.Generator().manual_seed(0))
    inputs, targets = torch.cat([angles.sin(), angles.cos()], dim=1), colours.flatten(0, 1)
    parts = [(inputs[rows], targets[rows]) for rows in (order[20_000:], order[:20_000])]
    return Task(partial(models.mlp, 32, 3), *parts, 1024, steps=1000)


@torch.no_grad()
def fine_tuning(data: Path) -> Task:
    """The last block of distilgpt2, which was trained with AdamW, learns Shakespeare."""
    from transformers import AutoModel, AutoTokenizer

    text = (data / "tinyshakespeare.txt").read_text()[:50_000]
    tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, verbose=False)
    windows = torch.tensor(tokens["input_ids"]).unfold(0, 33, 32)
    gpt2 = AutoModel.from_pretrained("distilbert/distilgpt2")
    hidden = gpt2(windows[:, :-1], output_hidden_states=True).hidden_states[-2]
    words, targets = windows[:, 1:].unique(return_inverse=True)
    parts = [(hidden[rows], targets[rows]) for rows in (slice(-64), slice(-64, None))]
    return Task(partial(deepcopy, models.TopOfGPT2(gpt2, words)), *parts, 8, steps=40)


TASKS: dict[str, Callable[..., Task]] = {
    "Transformer": transformer,
    "MLP": photograph,
    "CNN": cnn,
    "LSTM": lstm,
    "ViT": vit,
    "Fine-tuning": fine_tuning,
}
NEED_DATA = ("Transformer", "LSTM", "Fine-tuning")


def available(data: Path | None) -> list[str]:
    if data is None:
        print(f"(without --data, these are left out: {', '.join(NEED_DATA)})")
    return [name for name in TASKS if data or name not in NEED_DATA]


def _characters(data: Path, context: int) -> list[Examples]:
    """The last tenth of the text is held out."""
    characters = torch.tensor(list((data / "tinyshakespeare.txt").read_bytes()))
    text = characters.unique(return_inverse=True)[1]
    cut = len(text) * 9 // 10
    parts = text[:cut].unfold(0, context + 1, 1), text[cut:].unfold(0, context + 1, 3 * context)
    return [(windows[:, :-1], windows[:, 1:]) for windows in parts]


def _photograph(name: str) -> Tensor:
    return torch.tensor(load_sample_image(name)) / 255


def _cluttered_digits() -> list[Examples]:
    """Digits turned, scaled and moved, over pieces of a photograph. A quarter are held out."""
    torch.manual_seed(0)
    images, labels = (torch.tensor(part) for part in load_digits(return_X_y=True))
    images = images.float().view(-1, 1, 8, 8) / 16
    pieces = _photograph("china.jpg").mean(dim=2).unfold(0, SIDE, 4).unfold(1, SIDE, 4)
    pieces, order = pieces.reshape(-1, 1, SIDE, SIDE), torch.randperm(len(labels))

    def examples(digits: Tensor, copies: int) -> Examples:
        rows = digits.repeat(copies)
        angle, size, right, down = 2 * torch.rand(4, len(rows)) - 1
        cos, sin = (turn(0.6 * angle) * (1.6 + 0.3 * size) for turn in (torch.cos, torch.sin))
        maps = torch.stack([cos, -sin, 0.6 * right, sin, cos, 0.6 * down], dim=1).view(-1, 2, 3)
        grid = F.affine_grid(maps, [len(rows), 1, SIDE, SIDE], align_corners=False)
        moved = F.grid_sample(images[rows], grid, align_corners=False)
        return moved + pieces[torch.randint(len(pieces), (len(rows),))] - 0.7, labels[rows]

    return [examples(order[450:], 60), examples(order[:450], 10)]
