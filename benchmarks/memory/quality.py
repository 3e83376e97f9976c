"""Whether narrow formats train as well as float32, and how closely they follow Adam's step size."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.func import functional_call

from benchmarks.timing import print_table
from inertial import optim

SEEDS = (0, 1, 2)
BF16, FP16 = torch.bfloat16, torch.float16
MODES: dict[str, tuple[torch.dtype, Callable[..., Any]]] = {
    "fp32": (torch.float32, optim.AdamW),
    "fp32, `state_bits=16`": (torch.float32, partial(optim.AdamW, state_bits=16)),
    "fp32, `state_bits=8`": (torch.float32, partial(optim.AdamW, state_bits=8)),
    "bf16": (BF16, optim.AdamW),
    "bf16, 24 and 8 bits": (BF16, partial(optim.AdamW, weight_bits=24, state_bits=8)),
    "bf16, 16 and 8 bits": (BF16, partial(optim.AdamW, weight_bits=16, state_bits=8)),
    "fp16": (FP16, optim.AdamW),
    "bf16, torch's AdamW": (BF16, torch.optim.AdamW),
}


class Digits(nn.Sequential):
    steps, lr = 400, 1e-3

    def __init__(self) -> None:
        super().__init__(
            *(nn.Conv2d(1, 16, 3), nn.GroupNorm(4, 16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3), nn.GroupNorm(4, 32), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
        )
        images, labels = load_digits(return_X_y=True)
        self.data = torch.tensor(images).float().view(-1, 1, 8, 8) / 16, torch.tensor(labels)

    def batch(self, final: bool) -> tuple[Tensor, Tensor]:
        rows = slice(None) if final else torch.randint(len(self.data[1]), (32,))
        return self.data[0][rows], self.data[1][rows]


class Characters(nn.Module):
    steps, lr, context, width = 500, 2e-3, 32, 64

    def __init__(self, text: Tensor) -> None:
        super().__init__()
        self.text = text
        self.tokens, self.places = (
            nn.Embedding(65, self.width),
            nn.Embedding(self.context, self.width),
        )
        layer = partial(nn.TransformerEncoderLayer, dropout=0.0, batch_first=True, norm_first=True)
        self.layers = nn.ModuleList(layer(self.width, 2, 2 * self.width) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(self.width), nn.Linear(self.width, 65))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(self.context)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden).flatten(0, 1)

    def batch(self, final: bool) -> tuple[Tensor, Tensor]:
        windows = self.text.unfold(0, self.context + 1, 1)
        chosen = windows[::1000] if final else windows[torch.randint(len(windows), (8,))]
        return chosen[:, :-1], chosen[:, 1:].flatten()


def final_loss(make_model: Callable[[], Any], mode: str, seed: int) -> float:
    """Weights and gradients have the mode's type. The model's own arithmetic is always float32."""
    dtype, make_optimizer = MODES[mode]
    torch.manual_seed(seed)
    model = make_model().to(dtype)
    optimizer = make_optimizer(model.parameters(), lr=model.lr)
    schedule = optim.recipes.schedule(optimizer, model.steps)

    def loss(final: bool) -> Tensor:
        inputs, labels = model.batch(final)
        weights = {name: param.float() for name, param in model.named_parameters()}
        return nn.functional.cross_entropy(functional_call(model, weights, inputs), labels)

    for _ in range(model.steps):
        optimizer.zero_grad()
        loss(final=False).backward()
        optimizer.step()
        schedule.step()
    return loss(final=True).item()


def quality_rows(tasks: dict[str, Callable[[], Any]]) -> Iterator[list[object]]:
    exact: dict[str, float] = {}
    for mode in MODES:
        row: list[object] = [mode]
        for name, make_model in tasks.items():
            losses = [final_loss(make_model, mode, seed) for seed in SEEDS]
            gap = mean(losses) / exact.setdefault(name, mean(losses)) - 1
            row += [f"{mean(losses):.4f} ({min(losses):.4f} to {max(losses):.4f})", f"{gap:+.2%}"]
        yield row


def step_size_rows() -> Iterator[list[object]]:
    """Scales span 1,000x inside each block, and drop 10x half-way through 8,000 steps."""
    torch.manual_seed(0)
    weights = {bits: nn.Parameter(torch.zeros(64, 128)) for bits in (32, 16, 8)}
    optimizer = optim.Adam([{"params": [x], "state_bits": bits} for bits, x in weights.items()])
    sizes: dict[int, list[Tensor]] = {bits: [] for bits in weights}
    for step in range(8000):
        grad = torch.randn(64, 128) * torch.logspace(0, -3, 128) / (10 if step >= 4000 else 1)
        for weight in weights.values():
            weight.grad = grad
        optimizer.step()
        for bits, weight in weights.items() if step % 50 == 49 else ():
            sizes[bits].append(optimizer.full_state(weight)["exp_avg_sq"].rsqrt())
    for bits in (16, 8):
        ratios = torch.stack(sizes[bits]) / torch.stack(sizes[32])
        yield [bits, f"{ratios.log().abs().quantile(0.99).exp():.2f}x"]


def tasks_from(data: Path | None) -> dict[str, Callable[[], Any]]:
    if data is None:
        print("(without --data, the transformer on tinyshakespeare.txt is left out)")
        return {"CNN": Digits}
    characters = torch.tensor(list((data / "tinyshakespeare.txt").read_bytes()))
    return {
        "CNN": Digits,
        "Transformer": partial(Characters, characters.unique(return_inverse=True)[1]),
    }


def run(data: Path | None) -> None:
    tasks = tasks_from(data)
    header = ["Mode", *(cell for name in tasks for cell in (f"{name}'s loss", "Against fp32"))]
    print_table("Final loss, over three seeds", header, quality_rows(tasks))
    print_table("Adam's step size", ["`state_bits`", "99% are within"], step_size_rows())
