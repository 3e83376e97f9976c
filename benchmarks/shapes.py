"""The parameter shapes of some models, from overhead-bound to memory-bound."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

Shape = tuple[int, ...]


def mlp(*widths: int) -> list[Shape]:
    return [shape for a, b in pairwise(widths) for shape in ((b, a), (b,))]


def resnet50() -> list[Shape]:
    def conv_and_norm(inputs: int, outputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = conv_and_norm(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += conv_and_norm(inputs, width, 1) + conv_and_norm(width, width, 3)
            shapes += conv_and_norm(width, 4 * width, 1)
            if block == 0:
                shapes += conv_and_norm(inputs, 4 * width, 1)
            inputs = 4 * width
    return shapes + mlp(inputs, 1000)


def gpt2(width: int = 768, layers: int = 12, vocabulary: int = 50257) -> list[Shape]:
    norm: list[Shape] = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    feed_forward = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    layer = [*norm, *attention, *norm, *feed_forward]
    return [(vocabulary, width), (1024, width), *layer * layers, *norm]


SHAPES: dict[str, list[Shape]] = {
    "MLP": mlp(784, 128, 64, 10),
    "LoRA": [(8, 768), (768, 8)] * 96,
    "ResNet-50": resnet50(),
    "GPT-2": gpt2(),
}
# Nothing in the engine was tuned on these.
UNSEEN: dict[str, list[Shape]] = {
    "Policy network": mlp(17, 256, 256, 6),
    "LSTM": [(2000, 96), *[(768, 96), (768, 192), (768,), (768,)] * 2, *mlp(192, 2000)],
    "Small ViT": gpt2(width=192, layers=4, vocabulary=1000),
    "Small BERT": gpt2(width=512, layers=4, vocabulary=30522),
}


def parameters(
    shapes: Sequence[Shape], dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> list[nn.Parameter]:
    """Random weights, each with a random gradient."""
    pool = torch.randn(2**20, device=device)  # drawing every number would outlast the benchmark

    def random(shape: Shape, scale: float) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        for piece in tensor.view(-1).split(len(pool)):
            piece.copy_(scale * pool[: len(piece)])
        return tensor

    params = [nn.Parameter(random(shape, 0.02)) for shape in shapes]
    for param in params:
        param.grad = random(param.shape, 0.01)
    return params
