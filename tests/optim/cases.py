"""The table of optimizers and number formats, and the plumbing that the tests share."""

import copy
import io
from itertools import groupby
from typing import NamedTuple

import pytest
import torch
from torch import nn

from inertial import optim


def started(optimizer):
    """The optimizer, in train mode if it has modes."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


class Case(NamedTuple):
    name: str
    options: dict

    def __str__(self):
        return "-".join([self.name, *(key for key in self.options if key != "lr")])

    def ours(self, params, target=None, **extras):
        backend = target.backend if target else None
        options = {"backend": backend, **self.options, **extras}
        return started(getattr(optim, self.name)(self.grouped(params), **options))

    def grouped(self, params):
        return params

    def torchs(self, params):
        return getattr(torch.optim, self.name)(params, **self.options)


class MuonCase(Case):
    """Splits each group, keeping its order, so that vectors get AdamW."""

    def grouped(self, params):
        params = list(params)
        return [
            group | {"params": list(run), "use_muon": is_matrix}
            for group in (params if isinstance(params[0], dict) else [{"params": params}])
            for is_matrix, run in groupby(group["params"], lambda param: param.dim() > 1)
        ]


MUON = MuonCase("Muon", {"lr": 0.01})
NESTEROV = Case("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True})
DAMPED = Case("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.4, "weight_decay": 0.1})
ADAMW = Case("AdamW", {"lr": 0.01})
NADAM = Case("NAdam", {"lr": 0.01, "weight_decay": 0.1})
ADEMAMIX = Case("AdEMAMix", {"lr": 0.01, "betas": (0.8, 0.9, 0.99), "alpha_warmup": 3})
SCHEDULE_FREE = Case("AdamWScheduleFree", {"lr": 0.05, "warmup_steps": 2})
LION = Case("Lion", {"lr": 0.01, "weight_decay": 0.1})
TORCH_CASES = [
    Case("SGD", {"lr": 0.05}),
    NESTEROV,
    DAMPED,
    Case("Adam", {"lr": 0.01, "amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    ADAMW,
    NADAM,
    Case("RMSprop", {"lr": 0.01, "alpha": 0.9, "momentum": 0.5, "centered": True}),
    Case("RAdam", {"lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.1}),
]
CASES = [
    *TORCH_CASES,
    LION,
    Case("QHM", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
    ADEMAMIX,
    SCHEDULE_FREE,
    Case("SGDScheduleFree", {"lr": 0.05, "weight_decay": 0.1}),
    Case("Prodigy", {"d0": 1e-2, "d_coef": 30.0}),
    Case("LAMB", {"lr": 0.01, "max_grad_norm": None}),
    Case("LARS", {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.1, "trust_coeff": 0.02}),
    MUON,
]


class Mode(NamedTuple):
    dtype: torch.dtype
    state_bits: int | None = None
    weight_bits: int | None = None

    def __str__(self):
        return f"{str(self.dtype)[6:]}-s{self.state_bits}-w{self.weight_bits}"

    @property
    def options(self):
        return {"state_bits": self.state_bits, "weight_bits": self.weight_bits}


FP32, EIGHT_BIT = Mode(torch.float32), Mode(torch.float32, 8)
MODES = [
    FP32,
    Mode(torch.float32, 16),
    EIGHT_BIT,
    Mode(torch.float64),
    Mode(torch.float64, 32),
    Mode(torch.bfloat16),
    Mode(torch.bfloat16, 32),
    Mode(torch.bfloat16, 8, 24),
    Mode(torch.bfloat16, 8, 16),
    Mode(torch.float16),
    Mode(torch.float16, 8, 24),
    Mode(torch.float16, 16, 16),
]
SHAPES = [(3, 150), (5,), (2, 4, 3, 3)]


def each(name, values):
    return pytest.mark.parametrize(name, values, ids=str)


def noise(shape, seed, dtype=torch.float32):
    """Values that are exact in every float type, so that runs in any two can be compared."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    return ((values * 32).round().clamp(-127, 127) / 32 + 1 / 64).to(dtype)


def make_params(target=None, dtype=torch.float32, shapes=SHAPES):
    device = target.device if target else "cpu"
    return [nn.Parameter(noise(shape, i, dtype).to(device)) for i, shape in enumerate(shapes)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_grads(params, step, scale=1.0):
    for i, param in enumerate(params):
        values = noise(param.shape, 1000 * (step + 1) + i) * scale
        param.grad = torch.empty_like(param).copy_(values)


def train(optimizer, steps, start=0):
    for step in range(start, start + steps):
        give_grads(params_of(optimizer), step)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    """The weights and the state, by the parameter's place."""
    return copy.deepcopy(
        [
            {"weight": param.detach(), **optimizer.state.get(param, {})}
            for param in params_of(optimizer)
        ]
    )


def assert_identical(actual, expected):
    actual, expected = (
        [{k: v for k, v in entry.items() if not isinstance(v, str)} for entry in x]
        if isinstance(x, list) and x and isinstance(x[0], dict)
        else x
        for x in (actual, expected)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_close(actual, expected):
    """To the rounding of float32."""
    torch.testing.assert_close(
        actual, expected, rtol=1e-5, atol=2e-6, check_device=False, check_dtype=False
    )


def through_disk(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def copies_of(params):
    return [nn.Parameter(param.detach().clone()) for param in params]
