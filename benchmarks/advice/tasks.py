"""Small training runs on real data. Each function builds one from torch's random state."""

from pathlib import Path

import torch
from sklearn import datasets
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.advice import models, training
from benchmarks.advice.training import Batch, Task, adamw, gpt_adamw, nesterov, sgd


def gpt(data: Path | None) -> Task:
    return Task(models.GPT(2, 32, 16), characters(data, 400), gpt_adamw, True, max_grad_norm=1.0)


def gpt_constant(data: Path | None) -> Task:
    """Without a warm-up or clipping."""
    return Task(models.GPT(1, 48, 16), characters(data, 300), gpt_adamw)


def gpt_long(data: Path | None) -> Task:
    """Twice as long as the default budget."""
    return Task(models.GPT(1, 32, 16), characters(data, 2000), gpt_adamw, True, max_grad_norm=1.0)


def lora(data: Path | None) -> Task:
    """A GPT is trained on the text, and then adapted in bf16 to read it backwards."""
    model = models.GPT(1, 32, 16)
    Task(model, characters(data, 400), gpt_adamw, True, 1.0).train(model, 0.01, 0.9)
    block = model.requires_grad_(False).blocks[0]
    block.mix[1], block.mlp[1] = models.LoRA(block.mix[1]), models.LoRA(block.mlp[1])
    backwards = [(y.flip(1), x.flip(1)) for x, y in characters(data, 200, size=4)]
    return Task(model.bfloat16(), backwards, adamw, True, max_grad_norm=1.0)


def lstm(data: Path | None) -> Task:
    return Task(models.Recurrent(), characters(data, 300), sgd, True)


def mlp(data: Path | None) -> Task:
    return Task(models.mlp(100, 128, 64, 10), digits(600, 32), sgd)


def long_run(data: Path | None) -> Task:
    """Three times as long as the default budget."""
    return Task(models.mlp(100, 32, 10), digits(3000, 16), adamw, True)


def short_run(data: Path | None) -> Task:
    """A network with layer norm is trained on digits, and then for 40 steps on transposed ones."""
    model = nn.Sequential(
        *(nn.Flatten(), nn.Linear(100, 128), nn.LayerNorm(128), nn.GELU()),
        *(nn.Linear(128, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 10)),
    )
    Task(model, digits(400, 32), adamw).train(model, 3e-3, 0.9)
    return Task(model, [(x.mT, labels) for x, labels in digits(40, 128)], sgd)


def cnn(data: Path | None) -> Task:
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )
    return Task(model, digits(250, 32), nesterov, True)


def residual(data: Path | None) -> Task:
    """Two residual blocks with dropout, and no normalisation."""
    blocks = [models.Residual(48) for _ in range(2)]
    model = nn.Sequential(nn.Flatten(), nn.Linear(100, 48), *blocks, nn.Linear(48, 10))
    return Task(model, digits(400, 32), training.lion, True)


def two_optimizers(data: Path | None) -> Task:
    return Task(models.mlp(100, 32, 32, 10), digits(250, 64), training.torch_muon, True)


def photograph(data: Path | None) -> Task:
    return Task(models.mlp(32, 64, 64, 3, activation=nn.Tanh), pixels(500, 64), adamw, True)


def denoising(data: Path | None) -> Task:
    """A small network removes noise from patches of a photograph."""
    clean = patches(400, 32)
    noisy = clean + 0.1 * torch.randn_like(clean)
    model = models.mlp(75, 96, 75, activation=nn.SiLU)
    return Task(model, list(zip(noisy, clean, strict=True)), sgd)


def factorization(data: Path | None) -> Task:
    """A photograph's brightness as a matrix of rank 8, learned from entries drawn at random."""
    photo = _photo("flower.jpg")[::4, ::4].mean(-1)
    photo = (photo - photo.mean()) / photo.std()
    rows, columns = (torch.randint(size, (500, 256)) for size in photo.shape)
    batches = zip(torch.stack([rows, columns], -1), photo[rows, columns, None], strict=True)
    return Task(models.Factors(*photo.shape, rank=8), list(batches), sgd)


def contrastive(data: Path | None) -> Task:
    """Two towers match each tumour's mean measurements to its other ones, within a batch."""
    table = _standardized(datasets.load_breast_cancer().data)
    draws = [table[torch.randperm(len(table))[:48]] for _ in range(300)]
    batches = [(rows + 0.1 * torch.randn_like(rows), torch.arange(48)) for rows in draws]
    return Task(models.Towers(), batches, training.rmsprop)


def large_batch(data: Path | None) -> Task:
    return Task(models.mlp(100, 48, 10), digits(200, 512), sgd, True)


def full_logistic(data: Path | None) -> Task:
    """Logistic regression on columns that are scaled but not centred, and so ill-conditioned."""
    source = datasets.load_breast_cancer()
    table = torch.tensor(source.data / source.data.max(0), dtype=torch.float32)
    return Task(nn.Linear(30, 2), [(table, torch.tensor(source.target))] * 300, sgd)


def full_sgd(data: Path | None) -> Task:
    return Task(models.mlp(32, 32, 3, activation=nn.Tanh), pixels(1, 512) * 400, sgd)


def full_adam(data: Path | None) -> Task:
    """An autoencoder of patches."""
    (clean,) = patches(1, 256)
    return Task(models.mlp(75, 32, 8, 32, 75, activation=nn.SiLU), [(clean, clean)] * 300, adamw)


def gpt_muon(data: Path | None) -> Task:
    batches = characters(data, 300, context=24)
    return Task(models.GPT(2, 32, 24), batches, training.muon, True, max_grad_norm=1.0)


def vision_transformer(data: Path | None) -> Task:
    return Task(models.RowAttention(), digits(400, 16), adamw, True)


def full_wine(data: Path | None) -> Task:
    """Six of a wine's measurements from the other seven."""
    table = _standardized(datasets.load_wine().data)
    model = models.mlp(7, 16, 6, activation=nn.Tanh)
    return Task(model, [(table[:, :7], table[:, 7:])] * 300, nesterov)


def next_letter(data: Path | None) -> Task:
    """An MLP over the embeddings of eight letters, for twice the default budget."""
    layers = models.mlp(64, 48, models.LETTERS, activation=nn.Tanh)
    batches = [(x, y[:, -1]) for x, y in characters(data, 2000, size=32, context=8)]
    return Task(nn.Sequential(nn.Embedding(models.LETTERS, 8), layers), batches, sgd)


def gpt_lion(data: Path | None) -> Task:
    return Task(models.GPT(1, 32, 16), characters(data, 250), training.lion, max_grad_norm=1.0)


def colours(data: Path | None) -> Task:
    """A patch's colours from its brightness, with LAMB at a constant rate."""
    batches = [(x.unflatten(-1, (3, 25)).mean(-2), x) for x in patches(150, 32)]
    return Task(models.mlp(25, 48, 75), batches, training.lamb)


def full_diabetes(data: Path | None) -> Task:
    source = datasets.load_diabetes()
    batch = _standardized(source.data), _standardized(source.target[:, None])
    return Task(models.mlp(10, 12, 1, activation=nn.Tanh), [batch] * 300, adamw)


def autoencoder(data: Path | None) -> Task:
    batches = [(x, x.flatten(1)) for x, _ in digits(700, 16)]
    return Task(models.mlp(100, 24, 100, activation=nn.Tanh), batches, nesterov, True)


OPEN = (
    *(gpt, gpt_constant, gpt_long, lora, lstm),
    *(mlp, long_run, short_run, cnn, residual, two_optimizers),
    *(photograph, denoising, factorization, contrastive),
    *(large_batch, full_logistic, full_sgd, full_adam),
)
# Chosen before the search was designed. Their results were known when it was last changed.
SEEN = (gpt_muon, vision_transformer, full_wine, next_letter)
# Chosen before that change, and first run after it.
HELD_OUT = (gpt_lion, colours, full_diabetes, autoencoder)
LANGUAGE_MODELS = (gpt, gpt_constant, gpt_long, lora, lstm, gpt_muon, next_letter, gpt_lion)


def digits(steps: int, size: int) -> list[Batch]:
    """Handwritten digits, shifted at random and with noise, so that no run learns them by heart."""
    source = datasets.load_digits()
    images = F.pad(torch.tensor(source.images, dtype=torch.float32) / 16, (2, 2, 2, 2))
    crops = images.unfold(1, 10, 1).unfold(2, 10, 1)
    picks = torch.randint(len(images), (steps, size))
    inputs = crops[picks, *torch.randint(3, (2, steps, size))].unsqueeze(2)
    inputs += 0.2 * torch.randn_like(inputs)
    return list(zip(inputs, torch.tensor(source.target)[picks], strict=True))


def characters(data: Path | None, steps: int, size: int = 8, context: int = 16) -> list[Batch]:
    if data is None:
        raise FileNotFoundError("it needs --data")
    text = torch.frombuffer(
        bytearray((data / "tinyshakespeare.txt").read_bytes()), dtype=torch.uint8
    )
    windows = text.unique(return_inverse=True)[1].unfold(0, context + 1, 1)
    picked = windows[torch.randint(len(windows), (steps, size))]
    return [(window[:, :-1], window[:, 1:]) for window in picked]


def pixels(steps: int, size: int) -> list[Batch]:
    """The colours of a photograph's pixels, from sines and cosines of their positions."""
    photo = _photo("flower.jpg")
    rows, columns = (torch.randint(length, (steps, size)) for length in photo.shape[:2])
    phases = torch.stack([rows, columns], -1) / 640 @ (12 * torch.randn(2, 16))
    inputs = torch.cat([phases.sin(), phases.cos()], -1)
    return list(zip(inputs, photo[rows, columns], strict=True))


def patches(steps: int, size: int) -> Tensor:
    windows = _photo("china.jpg").unfold(0, 5, 1).unfold(1, 5, 1)
    rows, columns = (torch.randint(length, (steps, size)) for length in windows.shape[:2])
    return windows[rows, columns].flatten(2)


def _photo(name: str) -> Tensor:
    return torch.tensor(datasets.load_sample_image(name)) / 255


def _standardized(values: object) -> Tensor:
    table = torch.tensor(values, dtype=torch.float32)
    return (table - table.mean(0)) / table.std(0)
