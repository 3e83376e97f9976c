"""Models for whole training iterations, in plain torch. Each computes its own loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Adapted(nn.Module):
    """A frozen linear layer with a LoRA adapter."""

    def __init__(self, layer: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) + self.up(self.down(x))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), widen, nn.GELU(), narrow)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(
        self,
        width: int = 768,
        layers: int = 12,
        batch: tuple[int, int] = (8, 512),
        lora: bool = False,
    ) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(50304, width), nn.LayerNorm(width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.register_buffer("tokens", torch.randint(50304, batch))
        if lora:
            self.requires_grad_(False)
            for block in self.blocks:
                block.qkv, block.out = Adapted(block.qkv), Adapted(block.out)

    def forward(self) -> Tensor:
        logits = self.norm(self.blocks(self.embedding(self.tokens))) @ self.embedding.weight.T
        return functional.cross_entropy(logits.flatten(0, 1), self.tokens.roll(-1).flatten())


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *(_convolution(inputs, width, 1), nn.ReLU()),
            *(_convolution(width, width, 3, stride), nn.ReLU()),
            _convolution(width, 4 * width, 1),
        )
        self.skip = (
            nn.Identity() if inputs == 4 * width else _convolution(inputs, 4 * width, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.main(x) + self.skip(x)).relu()


class Classifier(nn.Module):
    def __init__(self, batch: tuple[int, ...], *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.register_buffer("inputs", torch.randn(batch))
        self.register_buffer("labels", torch.randint(10, batch[:1]))

    def forward(self) -> Tensor:
        return functional.cross_entropy(self.layers(self.inputs), self.labels)


def resnet50(batch: int = 64, size: int = 224) -> nn.Module:
    layers, inputs = [_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1))
            inputs = 4 * width
    layers += nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)
    return Classifier((batch, 3, size, size), *layers).to(memory_format=torch.channels_last)


def mlp() -> nn.Module:
    hidden = nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()
    return Classifier((64, 784), *hidden, nn.Linear(64, 10))
