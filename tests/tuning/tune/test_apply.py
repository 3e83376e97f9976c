"""Putting advice into effect, with and without a scheduler."""

from dataclasses import replace

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from inertial.tuning import Advice

from ..helpers import mlp, sgd

ADVICE = Advice(
    0.5, 0.8, (0.5, 0.5), None, steps=20, passes=0, trials=(), evidence=(), cycles_momentum=False
)
SCHEDULERS = {
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 3 * min(step, 20 - step)),
    "step": lambda o: schedulers.StepLR(o, 5),
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 20, eta_min=1e-3),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 7),
    "one cycle": lambda o: schedulers.OneCycleLR(o, [0.1, 0.4], total_steps=20),
    "cyclic": lambda o: schedulers.CyclicLR(o, [0.01, 0.04], [0.1, 0.4], 5),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.1, total_iters=5), schedulers.CosineAnnealingLR(o, 15)], [5]
    ),
    "chained": lambda o: schedulers.ChainedScheduler(
        [schedulers.LinearLR(o, 0.1), schedulers.ExponentialLR(o, 0.9)]
    ),
}


def two_groups(kind=torch.optim.SGD, number=float):
    model = mlp()
    groups = [
        {"params": model[0].parameters(), "lr": number(0.01)},
        {"params": model[2].parameters()},
    ]
    return kind(groups, number(0.04))


def course(optimizer, scheduler, key="lr"):
    values = []
    for _ in range(20):
        values.append([float(group[key]) for group in optimizer.param_groups])
        optimizer.step()
        scheduler.step()
    return torch.tensor(values, dtype=torch.float64)


def test_keeps_the_ratios():
    optimizer = two_groups()
    ADVICE.apply(optimizer)
    ADVICE.apply(optimizer)
    assert [(g["lr"], g["momentum"]) for g in optimizer.param_groups] == [(0.125, 0.8), (0.5, 0.8)]


def test_fills_a_tensor_rate_in_place_and_keeps_the_second_beta():
    optimizer = two_groups(torch.optim.AdamW, torch.tensor)
    rate = optimizer.param_groups[1]["lr"]
    ADVICE.apply(optimizer)
    assert (rate.item(), optimizer.param_groups[1]["betas"]) == (0.5, (0.8, 0.999))


def test_refuses_without_the_scheduler():
    optimizer = two_groups()
    schedulers.StepLR(optimizer, 5)
    with pytest.raises(ValueError, match=r"apply\(optimizer, scheduler\)"):
        ADVICE.apply(optimizer)
    assert [(g["lr"], g["momentum"]) for g in optimizer.param_groups] == [(0.01, 0), (0.04, 0)]


def test_refuses_the_scheduler_of_another_optimizer():
    with pytest.raises(ValueError, match="another optimizer"):
        ADVICE.apply(two_groups(), schedulers.StepLR(two_groups(), 5))


@pytest.mark.parametrize("number", [float, torch.tensor])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_keeps_its_shape_and_peaks_at_the_advice(name, number):
    original, optimizer = two_groups(number=number), two_groups(number=number)
    shape = course(original, SCHEDULERS[name](original))
    scheduler = SCHEDULERS[name](optimizer)
    ADVICE.apply(optimizer, scheduler)
    assert scheduler.get_last_lr() == [group["lr"] for group in optimizer.param_groups]
    torch.testing.assert_close(
        course(optimizer, scheduler), 0.5 * shape / shape.max(), rtol=1e-5, atol=1e-9
    )
    assert [group["momentum"] for group in optimizer.param_groups] == [0.8, 0.8]


def test_momentum_that_was_cycled_in_the_trials_goes_on_cycling():
    original, optimizer = two_groups(), two_groups()
    scheduler = SCHEDULERS["one cycle"](optimizer)
    replace(ADVICE, cycles_momentum=True).apply(optimizer, scheduler)
    expected = course(original, SCHEDULERS["one cycle"](original), "momentum")
    assert torch.equal(course(optimizer, scheduler, "momentum"), expected)


def test_plateau_scheduler():
    optimizer = sgd(mlp())
    scheduler = schedulers.ReduceLROnPlateau(optimizer, patience=0)
    ADVICE.apply(optimizer, scheduler)
    scheduler.step(1.0)
    scheduler.step(2.0)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.05)


def test_several_optimizers_keep_their_ratio_under_their_schedulers():
    model = mlp()
    both = [sgd(model[0], 0.01), torch.optim.Adam(model[2].parameters(), 0.04)]
    warm_ups = [schedulers.LinearLR(optimizer, 0.5) for optimizer in both]
    with pytest.raises(ValueError, match="one scheduler for each"):
        ADVICE.apply(both, warm_ups[0])
    ADVICE.apply(both, warm_ups)
    peaks = [course(*pair).max().item() for pair in zip(both, warm_ups, strict=True)]
    assert peaks == pytest.approx([0.125, 0.5])
    assert both[0].param_groups[0]["momentum"] == both[1].param_groups[0]["betas"][0] == 0.8
