"""What the shared keywords and methods do, for each class of the table in turn."""

import pytest
import torch
from torch import nn

from inertial import diagnose, optim
from tests.optim.cases import (
    ADEMAMIX,
    CASES,
    assert_close,
    assert_identical,
    each,
    give_grads,
    make_params,
    noise,
    params_of,
    snapshot,
    train,
)

ONE_OF_EACH = list({case.name: case for case in CASES}.values())


@each("case", ONE_OF_EACH)
def test_narrow_formats_and_an_average_follow_float32(case):
    extras = {"state_bits": 8, "weight_bits": 24, "ema_decay": 0.5}
    narrow = train(case.ours(make_params(None, torch.bfloat16), **extras), 6)
    wide, starts = train(case.ours(make_params(), ema_decay=0.5), 6), make_params()
    for mine, other, start in zip(params_of(narrow), params_of(wide), starts, strict=True):
        state = narrow.full_state(mine)
        for actual, exact in (
            (state["master_weight"], other),
            (state["ema"], wide.full_state(other)["ema"]),
        ):
            assert (actual - exact).norm() < 0.15 * (exact - start).norm()
    held = [x for state in narrow.state.values() for x in state.values() if torch.is_tensor(x)]
    groups = case.grouped(params_of(narrow))
    report = optim.memory_report(groups, type(narrow), **case.options | extras)
    assert report.state == sum(x.nbytes for x in held)


@each("case", ONE_OF_EACH)
def test_backward_step_is_backward_and_then_step(case):
    ours, expected = case.ours(make_params()), case.ours(make_params())

    def loss(optimizer, step):
        return sum((x * noise(x.shape, step)).sum() for x in params_of(optimizer)[step % 2 :])

    if case.name == "Prodigy":
        with pytest.raises(RuntimeError, match=r"Call loss\.backward\(\) and then"):
            ours.backward_step(loss(ours, 0))
        return
    for step in range(4):
        ours.backward_step(loss(ours, step))
        loss(expected, step).backward()
        expected.step()
        expected.zero_grad()
    assert_identical(snapshot(ours), snapshot(expected))
    assert {**ours.param_groups[0], "params": 0} == {**expected.param_groups[0], "params": 0}


@each("case", ONE_OF_EACH)
def test_empty_and_gappy_tensors_beside_dense_ones(case):
    first, *rest = make_params()
    gappy = nn.Parameter(torch.stack([first.detach()] * 2, dim=-1)[..., 0])
    ours = train(case.ours([gappy, *rest, nn.Parameter(torch.zeros(0, 3))]), 4)
    assert_close(params_of(ours)[:-1], params_of(train(case.ours(make_params()), 4)))


def test_centred_rmsprop_stays_finite_on_a_steady_gradient():
    def run(kind):
        (weight,) = make_params(shapes=[(500,)])
        weight.grad = torch.randn(500)
        optimizer = kind([weight], alpha=0.5, centered=True)
        for _ in range(40):
            optimizer.step()
        return weight

    assert run(torch.optim.RMSprop).isnan().any()
    assert run(optim.RMSprop).isfinite().all()


@each("outlier", [1e5, 1e12])
def test_ademamix_at_8_bits_stays_bounded_beside_an_outlier(outlier):
    weight = nn.Parameter(torch.zeros(8, 128))
    ours = optim.AdEMAMix([weight], lr=1e-3, betas=ADEMAMIX.options["betas"], state_bits=8)
    for step in range(300):
        before = weight.detach().clone()
        give_grads([weight], step, scale=step % 2)
        weight.grad[:, 0] = outlier
        ours.step()
        assert (weight - before).abs().max() < 1e-2


@pytest.mark.parametrize(
    ("name", "options", "steps"),
    [
        ("RMSprop", {"momentum": 0.5, "weight_decay": 20, "eps": 1e4}, 1),
        ("RMSprop", {"centered": True, "eps": 1e4}, 1),
        ("RAdam", {"betas": (0.9, 0.5), "weight_decay": 20}, 100),  # never rectified
        ("RAdam", {"betas": (0.9, 0.8), "eps": 1e4}, 100),
    ],
)
def test_diagnose_finds_the_edge_of_stability(name, options, steps):
    """With a large eps and tiny weights, the scaling is frozen."""

    def loss_of(model, _):
        return (torch.tensor([10, 25]) * model[0] ** 2).sum()

    def run(model, optimizer, count):
        for _ in range(count):
            optimizer.zero_grad()
            loss_of(model, None).backward()
            optimizer.step()
        return loss_of(model, None)

    for factor in (0.98, 1.02):
        model = nn.ParameterList([torch.full((2,), 1e-100, dtype=torch.float64)])
        optimizer = getattr(optim, name)(model.parameters(), 1e-6, **options)
        start = run(model, optimizer, steps)
        limit = diagnose(model, loss_of, [1.0], optimizer).max_lr
        optimizer.param_groups[0]["lr"] = factor * limit
        assert (run(model, optimizer, 600) > start) == (factor > 1)
