import pytest
import torch
from torch import nn

from inertial import optim
from inertial.optim import recipes
from tests.optim.cases import (
    make_params,
    through_disk,
)


def rates(optimizer, scheduler, steps):
    seen = []
    for _ in range(steps):
        seen.append(float(optimizer.param_groups[0]["lr"]))
        optimizer.step()
        scheduler.step()
    return seen


def test_image_classifier():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.LayerNorm((4, 4)))
    optimizer, scheduler = recipes.image_classifier(
        model, 9, batch_size=512, warmup=2, decay="step"
    )
    decayed, spared = optimizer.param_groups
    assert [id(x) for x in decayed["params"]] == [id(model[0].weight)]
    assert (len(spared["params"]), spared["weight_decay"], decayed["weight_decay"]) == (5, 0, 1e-4)
    assert (decayed["momentum"], decayed["nesterov"]) == (0.9, True)
    expected = [0.1, 0.2, 0.2, 0.02, 0.02, 0.02, 0.002, 0.002, 0.0002]
    assert rates(optimizer, scheduler, 9) == pytest.approx(expected)


def test_transformer_and_its_schedule_resume():
    optimizer, scheduler = recipes.transformer(nn.Linear(2, 2), 6, lr=1.0, warmup=2, state_bits=8)
    assert (optimizer.defaults["betas"], optimizer.defaults["state_bits"]) == ((0.9, 0.999), 8)
    assert rates(optimizer, scheduler, 3) == [0.5, 1.0, 1.0]
    other, other_scheduler = recipes.transformer(nn.Linear(2, 2), 6, lr=1.0, warmup=2)
    other.load_state_dict(through_disk(optimizer.state_dict()))
    other_scheduler.load_state_dict(through_disk(scheduler.state_dict()))
    assert rates(other, other_scheduler, 5) == pytest.approx(
        [0.85355, 0.5, 0.14645, 0, 0], abs=1e-5
    )


@pytest.mark.parametrize(
    ("decay", "floor", "expected"),
    [
        ("linear", 0.0, [1, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125, 0, 0]),
        ("linear", 0.2, [1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.2]),
        ("wsd", 0.2, [1, 1, 1, 1, 1, 1, 1, 0.6, 0.2, 0.2]),
        ("cosine", 0.5, [1, 0.981, 0.9268, 0.8457, 0.75, 0.6543, 0.5732, 0.519, 0.5, 0.5]),
        ("step", 0.05, [1, 1, 0.1, 0.1, 0.1, 0.05, 0.05, 0.05, 0.05, 0.05]),
    ],
)
def test_the_shapes_of_decay(decay, floor, expected):
    optimizer = torch.optim.SGD(make_params(), lr=1.0)
    scheduler = recipes.schedule(optimizer, 10, warmup=2, decay=decay, floor=floor)
    assert rates(optimizer, scheduler, 12) == pytest.approx([0.5, 1, *expected], abs=1e-4)


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize("order", ["load build resume", "build load resume", "build resume load"])
def test_a_schedule_resumes_exactly_in_any_order(order, kind):
    optimizer, other = (optim.SGD(make_params(), lr=kind(0.5)) for _ in range(2))
    scheduler = recipes.schedule(optimizer, 10, warmup=3)
    rates(optimizer, scheduler, 5)
    for action in order.split():
        if action == "load":
            other.load_state_dict(through_disk(optimizer.state_dict()))
        elif action == "build":
            other_scheduler = recipes.schedule(other, 10, warmup=3)
        else:
            other_scheduler.load_state_dict(through_disk(scheduler.state_dict()))
    assert type(other.param_groups[0]["lr"]) is type(kind(0.5))
    assert rates(other, other_scheduler, 4) == rates(optimizer, scheduler, 4)


def test_a_finished_schedule_in_a_chain_leaves_the_resumed_rate_alone():
    def build():
        optimizer = optim.SGD(make_params(), lr=1.0)
        parts = [recipes.schedule(optimizer, 3), optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
        return optimizer, optim.lr_scheduler.SequentialLR(optimizer, parts, [3])

    saved, resumed = build(), build()
    rates(*saved, 5)
    for old, new in zip(saved, resumed, strict=True):
        new.load_state_dict(through_disk(old.state_dict()))
    assert rates(*resumed, 2) == [0.25, 0.125]


def test_muon():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    optimizer, scheduler = recipes.muon(
        model, 5, lr=0.1, betas=(0.5, 0.6), warmup=1, floor=0.2, momentum=0.7, ema_decay=0.9
    )
    hidden, output, biases = optimizer.param_groups
    assert (hidden["momentum"], output["betas"], biases["betas"]) == (0.7, (0.5, 0.6), (0.5, 0.6))
    assert optimizer.ema_decay == 0.9
    assert rates(optimizer, scheduler, 6) == pytest.approx([0.1, 0.1, 0.08, 0.06, 0.04, 0.02])
    recipes.set_momentum(optimizer, 0.8)
    assert (hidden["momentum"], output["betas"]) == (0.8, (0.8, 0.6))


@pytest.mark.parametrize("shape", [(64, 64), (16, 200), (200, 16)])
def test_muons_rate_is_on_adamws_scale(shape):
    """AdamW's steps have a root mean square of about a fifth of its rate."""
    model = nn.Sequential(nn.Linear(*shape), nn.Linear(2, 2))
    weight = model[0].weight
    optimizer, _ = recipes.muon(model, 10, lr=1.0)
    nn.init.zeros_(weight)
    weight.grad = torch.randn_like(weight)
    optimizer.step()
    assert weight.square().mean().sqrt().item() == pytest.approx(0.2, rel=0.1)


@pytest.mark.parametrize(
    "options",
    [{"steps": 0}, {"steps": 5, "warmup": 5}, {"steps": 5, "decay": "x"}, {"steps": 5, "floor": 2}],
)
def test_bad_schedules(options):
    with pytest.raises(ValueError, match="it must be"):
        recipes.schedule(optim.SGD(make_params()), **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.5}),
        ("SGD", {"momentum": 0.5, "state_bits": 8}),
        ("QHM", {"momentum": 0.5}),
        ("Adam", {}),
    ],
)
def test_changing_momentum_keeps_the_steady_step(name, options):
    weight = nn.Parameter(torch.zeros(1, 40, dtype=torch.float64))
    weight.grad = torch.ones_like(weight)
    optimizer = getattr(optim, name)([weight], lr=0.1, **options)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)

    def stride(steps):
        before = weight[0, 0].item()
        rates(optimizer, scheduler, steps)
        return (before - weight[0, 0].item()) / steps

    stride(200)
    steady = stride(1)
    recipes.set_momentum(optimizer, 0.8, scheduler)
    group = optimizer.param_groups[0]
    assert group.get("momentum", group.get("betas", [0])[0]) == 0.8
    assert [stride(1), stride(50)] == pytest.approx([steady, steady], rel=1e-5)


def test_changing_momentum_refuses_to_be_undone():
    optimizer, _ = recipes.image_classifier(nn.Linear(2, 2), 10)
    with pytest.raises(ValueError, match="pass it as `scheduler`"):
        recipes.set_momentum(optimizer, 0.5)
    cycled = optim.Adam(make_params())
    with pytest.raises(ValueError, match="cycle_momentum=False"):
        recipes.set_momentum(cycled, 0.5, optim.lr_scheduler.OneCycleLR(cycled, 0.1, 10))
    with pytest.raises(TypeError, match="RMSprop"):
        recipes.set_momentum(optim.RMSprop(make_params()), 0.5)
