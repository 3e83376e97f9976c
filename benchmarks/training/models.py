"""Small networks of the usual kinds."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    """A transformer layer, with the norms first."""

    def __init__(self, width: int, heads: int, is_causal: bool = True) -> None:
        super().__init__()
        self.heads, self.is_causal = heads, is_causal
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        qkv = self.qkv(hidden).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*qkv, is_causal=self.is_causal)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int = 64) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.02)
        self.blocks = nn.Sequential(*(Block(width, 4) for _ in range(2)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.places.weight))


class VisionTransformer(nn.Module):
    """For 16×16 pictures, in patches of 4×4."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.patch_embed = nn.Conv2d(1, width, 4, stride=4)
        self.places = nn.Parameter(0.02 * torch.randn(16, width))
        self.blocks = nn.Sequential(*(Block(width, 4, is_causal=False) for _ in range(2)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, pictures: Tensor) -> Tensor:
        patches = self.patch_embed(pictures).flatten(2).mT
        return self.head(self.blocks(patches + self.places).mean(dim=1))


class Recurrent(nn.Module):
    def __init__(self, vocabulary: int, width: int = 128) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, 32)
        self.lstm = nn.LSTM(32, width, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(tokens))[0])


def cnn() -> nn.Module:
    def layer(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    layers = [*layer(1, 16, 1), *layer(16, 32, 2), *layer(32, 32, 1), *layer(32, 64, 2)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return model.to(memory_format=torch.channels_last)


def mlp(inputs: int, outputs: int, width: int = 128) -> nn.Module:
    hidden = [part for _ in range(3) for part in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), *hidden, nn.Linear(width, outputs))


class TopOfGPT2(nn.Module):
    """A pretrained model's last block, and its frozen output layer for the given words."""

    def __init__(self, gpt2: nn.Module, words: Tensor) -> None:
        super().__init__()
        self.block, self.norm = gpt2.h[-1], gpt2.ln_f
        self.head = nn.Linear(gpt2.config.n_embd, len(words), bias=False).requires_grad_(False)
        self.head.weight.copy_(gpt2.wte.weight.detach()[words])

    def forward(self, hidden: Tensor) -> Tensor:
        return self.head(self.norm(self.block(hidden)))
