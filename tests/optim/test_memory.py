import tracemalloc

import pytest
import torch
from torch import nn

from inertial import optim
from tests.optim.cases import (
    ADAMW,
    MODES,
    TORCH_CASES,
    each,
    give_grads,
    make_params,
    train,
)


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({}, 10.001),
        ({"weight_bits": 24, "state_bits": 8}, 7.1),
        ({"weight_bits": 16, "state_bits": 8}, 6.1),
        ({"weight_bits": 16, "state_bits": 8, "backward_step": True}, 4.1 + 2 / 40),
    ],
)
def test_bytes_for_each_bf16_weight(options, most):
    model = nn.Sequential(*(nn.Linear(4096, 4096, device="meta") for _ in range(40)))
    report = optim.memory_report(model, dtype=torch.bfloat16, **options)
    assert most - 0.1 < report.bytes_per_weight <= most
    assert f"{report.bytes_per_weight:.2f} bytes each" in str(report)


@each("mode", MODES)
@each("case", [TORCH_CASES[0], ADAMW])
def test_the_report_is_what_gets_allocated(case, mode):
    params, options = make_params(None, mode.dtype), {"ema_decay": 0.9, **mode.options}
    report = optim.memory_report(params, getattr(optim, case.name), **options)
    states = train(case.ours(params, **options), 1).state.values()
    assert report.state == sum(x.nbytes for s in states for x in s.values() if torch.is_tensor(x))
    assert report.weights == report.gradients == sum(param.nbytes for param in params)


def test_a_step_allocates_nothing_the_size_of_the_model():
    params = make_params(None, torch.bfloat16, [(1000, 1000)])
    ours = train(optim.AdamW(params, max_grad_norm=1.0, ema_decay=0.9, state_bits=8), 2)
    with torch.profiler.profile(profile_memory=True) as profile:
        ours.step()
    tracemalloc.start()
    ours.step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + sum(max(0, event.cpu_memory_usage) for event in profile.events()) < 20_000


def test_the_report_counts_groups_and_the_averages_of_frozen_weights():
    frozen, trained = make_params(None, torch.bfloat16, [(50, 50), (4,)])
    groups = [{"params": [frozen.requires_grad_(False)]}, {"params": [trained], "state_bits": 32}]
    report = optim.memory_report(groups, ema_decay=0.9)
    ours = optim.AdamW(groups, ema_decay=0.9)
    give_grads([trained], 0)
    ours.step()
    assert ours.state[frozen].keys() == {"ema", "ema_primed"}
    states = ours.state.values()
    assert report.state == sum(x.nbytes for s in states for x in s.values() if torch.is_tensor(x))
    assert report.gradients == trained.nbytes


@each("name", ["SGD", "AdamW", "Adagrad", "RMSprop"])
def test_the_report_on_one_of_torchs_classes(name):
    kind, params = getattr(torch.optim, name), make_params(None, torch.bfloat16)
    options = {"SGD": {"momentum": 0.9}, "AdamW": {"fused": True}}.get(name, {})
    report = optim.memory_report(make_params(), kind, dtype=torch.bfloat16, **options)
    states = train(kind(params, **options), 1).state.values()
    assert report.state == sum(x.nbytes for s in states for x in s.values() if torch.is_tensor(x))


def test_a_class_that_cannot_be_counted_says_so():
    with pytest.raises(TypeError, match="cannot follow LBFGS"):
        optim.memory_report(make_params(), torch.optim.LBFGS)
