"""A model with awkward shapes, gradients that every rank can make, and the settings to try."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from inertial import optim


class Net(nn.Module):
    """On three ranks its shards are uneven, and some are empty."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(6, 300).requires_grad_(False)
        self.wide = nn.Linear(300, 40, bias=False)
        self.norm = nn.BatchNorm1d(40)
        self.head = nn.Linear(40, 1)
        self.narrow = nn.Parameter(torch.randn(7, 3))
        self.filters = nn.Parameter(torch.randn(4, 3, 4, 4))
        self.unused = nn.Parameter(torch.randn(5, 64))

    def forward(self, x):
        hidden = self.norm(self.wide(self.frozen(x))).tanh()
        return self.head(hidden) * self.narrow.mean() + self.filters.square().mean()


@dataclass
class Case:
    kind: type = optim.AdamW
    dtype: torch.dtype = torch.float32
    options: dict = field(default_factory=dict)

    def build(self, mesh=None, **more):
        model = Net().to(self.dtype)
        if mesh is not None:
            fully_shard(model, mesh=mesh)
        optimizer = self.kind(model.parameters(), lr=0.01, **(self.options | more))
        if optimizer.ema_decay:
            optimizer.ema_track_buffers(model)
        return model, optimizer


BF16 = torch.bfloat16
CASES = {
    "fp32": Case(),
    "state16": Case(options={"state_bits": 16}),
    "state8": Case(options={"state_bits": 8}),
    "ema": Case(options={"ema_decay": 0.9}),
    "bf16": Case(dtype=BF16),
    "bf16-24-state8": Case(optim.AdamW, BF16, {"weight_bits": 24, "state_bits": 8}),
    "bf16-16": Case(dtype=BF16, options={"weight_bits": 16}),
    "fp16-nadam": Case(optim.NAdam, torch.float16, {"state_bits": 32}),
    "sgd-damped": Case(optim.SGD, options={"momentum": 0.9, "dampening": 0.5, "state_bits": 8}),
    "sgd-stateless": Case(optim.SGD),
    "lion-ema": Case(optim.Lion, BF16, {"ema_decay": 0.9}),
    "qhm-torch": Case(optim.QHM, options={"state_bits": 8, "backend": "torch"}),
}
METHODS = {
    "prodigy": Case(optim.Prodigy, options={"d0": 1e-2, "d_coef": 300.0}),
    "lamb": Case(optim.LAMB),
    "lars": Case(optim.LARS, options={"momentum": 0.9, "weight_decay": 0.1, "trust_coeff": 0.5}),
    "schedule-free": Case(optim.AdamWScheduleFree, BF16),
}


def world_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def set_grads(model, step):
    """The same gradients, however the model is sharded. `narrow` gets none on even steps."""
    generator = torch.Generator().manual_seed(step)
    for name, param in model.named_parameters():
        grad = torch.randn(param.shape, generator=generator).to(param.dtype)
        if not param.requires_grad or name == "unused" or (name == "narrow" and step % 2 == 0):
            grad = None
        elif isinstance(param, DTensor):
            grad = distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None)
        param.grad = grad


def train(model, optimizer, steps):
    for step in steps:
        set_grads(model, step)
        for buffer in model.buffers():
            buffer.add_(step + 1)
        optimizer.step()
        model.zero_grad()


def batch(step, rank, dtype=torch.float32):
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(10 * step + rank)).to(dtype)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights(model):
    return {name: whole(x) for name, x in model.state_dict().items()}


def snapshot(model, optimizer):
    """The weights, the average and the state of each parameter that has been trained, whole."""
    found = {"weights": weights(model)}
    for name, param in model.named_parameters():
        if param.requires_grad and name != "unused":
            found[name] = {key: whole(x) for key, x in optimizer.full_state(param).items()}
    if optimizer.ema_decay:
        found["average"] = {name: whole(x) for name, x in optimizer.ema_state_dict(model).items()}
    return found


def alone(case, steps, **more):
    """The snapshot after a run on plain tensors, with no help from other ranks."""
    model, optimizer = case.build(gradients="replicated", **more)
    train(model, optimizer, range(steps))
    return snapshot(model, optimizer)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_on_all_ranks(value):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, value)
    for theirs in everyones:
        assert_same(theirs, value)


def norm_of(model):
    grads = [whole(x.grad).double().flatten() for x in model.parameters() if x.grad is not None]
    return torch.cat(grads).norm()


def assert_norm(optimizer, expected):
    torch.testing.assert_close(optimizer.grad_norm, expected, rtol=1e-12, atol=0)


@contextmanager
def counting_all_reduces():
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        yield spy
