"""Without the cycle collector, what is dropped is freed at once."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from tests.optim.cases import ADAMW, CASES, each, through_disk

OPTIONS = [
    {"max_grad_norm": 1.0, "ema_decay": 0.9, "state_bits": 8},
    {"backend": "torch", "ema_decay": 0.9},
]


@pytest.fixture(autouse=True)
def _no_collector():
    gc.disable()
    yield
    gc.enable()


def compute_loss(model):
    return model(torch.randn(3, 40, dtype=model[0].weight.dtype)).square().mean()


def step(model, optimizer):
    compute_loss(model).backward()
    optimizer.step()


def evaluate(model, optimizer):
    optimizer.ema_track_buffers(model)
    step(model, optimizer)
    with optimizer.ema_weights():
        optimizer.ema_state_dict(model)


USES = {
    "backward_step": lambda model, ours: ours.backward_step(compute_loss(model)),
    "average": evaluate,
    "load": lambda _, ours: ours.load_state_dict(through_disk(ours.state_dict())),
    "distributed": get_optimizer_state_dict,
    "edit_rows": lambda model, ours: ours.edit_rows(model[0].weight, reset=[0]),
    "inspect": lambda model, ours: (ours.backends(), ours.kernel(model[0].weight)),
}


def trained(case, dtype=torch.float32, use=step, **options):
    model = nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40)).to(dtype)
    model.register_buffer("scale", torch.ones(2))
    model.optimizer = case.ours(model.parameters(), **options)  # as stable-baselines3 does
    for action in (step, use, step):
        action(model, model.optimizer)
    return model


def state_refs(optimizer):
    states = optimizer.state.values()
    return [weakref.ref(x) for state in states for x in state.values() if torch.is_tensor(x)]


def assert_freed_when_dropped(make):
    model = make()
    tensors = [*model.parameters(), *model.buffers(), *(x.grad for x in model.parameters())]
    refs = [*map(weakref.ref, [model.optimizer, *tensors]), *state_refs(model.optimizer)]
    del model, tensors
    assert not [ref() for ref in refs if ref() is not None]


@pytest.mark.parametrize(
    ("case", "options"), [*((x, {}) for x in CASES), *((ADAMW, x) for x in OPTIONS)], ids=str
)
def test_a_dropped_model_and_optimizer_are_freed(case, options):
    assert_freed_when_dropped(lambda: trained(case, **options))


@each("name", [name for name in USES if name != "distributed"])  # there torch keeps the model
def test_they_are_freed_after_any_use(name):
    assert_freed_when_dropped(lambda: trained(ADAMW, torch.bfloat16, USES[name], ema_decay=0.9))


@each("name", USES)
def test_cleared_state_is_freed(name):
    model = trained(ADAMW, torch.bfloat16, USES[name], ema_decay=0.9)
    USES[name](model, model.optimizer)
    refs = state_refs(model.optimizer)
    model.optimizer.state.clear()
    assert refs and not [ref() for ref in refs if ref() is not None]
