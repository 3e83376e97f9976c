"""The small networks that the tasks train."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LETTERS = 65


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [nn.Flatten(), nn.Linear(*widths[:2])]
    for index in range(1, len(widths) - 1):
        layers += [activation(), nn.Linear(*widths[index : index + 2])]
    return nn.Sequential(*layers)


class Block(nn.Module):
    """Attention and an MLP, each after a layer norm."""

    def __init__(self, width: int, causal: bool = True) -> None:
        super().__init__()
        self.causal = causal
        self.mix = nn.Sequential(nn.LayerNorm(width, bias=False), _linear(width, 3 * width))
        self.project = _linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, bias=False),
            *(_linear(width, 4 * width), nn.GELU(), _linear(4 * width, width)),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        parts = self.mix(hidden).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*parts, is_causal=self.causal)
        hidden = hidden + self.project(mixed.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class GPT(nn.Module):
    """As GPT-2 is made: initial weights of 0.02, and the embedding tied to the output layer."""

    def __init__(self, layers: int, width: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(LETTERS, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width, bias=False), _linear(width, LETTERS)
        self.head.weight = self.tokens.weight
        for name, param in self.named_parameters():
            if param.ndim == 2:
                joins_the_stream = name.endswith(("project.weight", "mlp.3.weight"))
                nn.init.normal_(param, std=0.02 / (2 * layers if joins_the_stream else 1) ** 0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.blocks(self.tokens(tokens) + self.positions.weight)
        return self.head(self.norm(hidden)).float()


class LoRA(nn.Module):
    """A frozen layer with an adapter of rank 4 that starts at zero."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer
        self.down, self.up = _linear(layer.in_features, 4), _linear(4, layer.out_features)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layer(hidden) + 2 * self.up(self.down(hidden))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(LETTERS, 24)
        self.lstm = nn.LSTM(24, 48, batch_first=True)
        self.head = nn.Linear(48, LETTERS)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(tokens))[0])


class RowAttention(nn.Module):
    """A one-layer transformer over the rows of a digit."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(10, 24), nn.Linear(24, 10)
        self.positions = nn.Parameter(0.02 * torch.randn(10, 24))
        self.block = Block(24, causal=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.block(self.embed(images.squeeze(1)) + self.positions).mean(1))


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + super().forward(hidden)


class Factors(nn.Module):
    def __init__(self, rows: int, columns: int, rank: int) -> None:
        super().__init__()
        self.rows = nn.Parameter(0.1 * torch.randn(rows, rank))
        self.columns = nn.Parameter(0.1 * torch.randn(columns, rank))

    def forward(self, places: Tensor) -> Tensor:
        return (self.rows[places[:, 0]] * self.columns[places[:, 1]]).sum(-1, keepdim=True)


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.means, self.others = mlp(10, 64, 16), mlp(20, 64, 16)

    def forward(self, rows: Tensor) -> Tensor:
        queries, keys = self.means(rows[:, :10]), self.others(rows[:, 10:])
        return F.normalize(queries) @ F.normalize(keys).T / 0.1


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)
