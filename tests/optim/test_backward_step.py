import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from inertial import optim
from tests.optim.cases import (
    ADAMW,
    DAMPED,
    FP32,
    Mode,
    assert_close,
    assert_identical,
    each,
    noise,
    snapshot,
)


class Net(nn.Module):
    """With a layer that is used twice, one that is used sometimes, and a frozen bias."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.twice, self.sometimes = (nn.Linear(40, 40) for _ in range(3))
        self.first.bias.requires_grad_(False)

    def forward(self, step, call=lambda layer, x: layer(x)):
        x = self.first(noise((3, 40), step).to(self.first.weight))
        x = call(self.twice, call(self.twice, x).tanh())
        return (self.sometimes(x) if step % 2 else x).square().mean()


@each("mode", [FP32, Mode(torch.bfloat16, 8, 16)])
@each("case", [DAMPED, ADAMW])
def test_is_backward_then_step_with_accumulation_and_a_scheduler(case, mode, target):
    def run(fused):
        model = Net().to(target.device, mode.dtype)
        optimizer = case.ours(model.parameters(), target, ema_decay=0.9, **mode.options)
        schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
        for step in range(4):
            if step == 2:
                model(11).backward()
            if fused:
                optimizer.backward_step(model(step))
                assert all(param.grad is None for param in model.parameters())
            else:
                model(step).backward()
                optimizer.step()
                optimizer.zero_grad()
            with warnings.catch_warnings(action="error"):
                schedule.step()
        return snapshot(optimizer)

    assert_identical(run(True), run(False))


def test_only_one_gradient_is_held_at_a_time():
    model, held = Net(), []
    for param in filter(lambda param: param.requires_grad, model.parameters()):
        param.register_post_accumulate_grad_hook(
            lambda _: held.append(sum(x.grad is not None for x in model.parameters()))
        )
    optim.AdamW(model.parameters()).backward_step(model(1))
    assert held == [1] * 5


def test_step_hooks_fire_once():
    model, events = Net(), []
    ours = optim.SGD(model.parameters())
    ours.register_step_post_hook(lambda *_: events.append("post"))
    ours.backward_step(model(0))
    assert events == ["post"]


def test_a_gradient_that_arrives_twice_raises_and_leaves_no_hooks():
    model = Net()
    ours = optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="use_reentrant=True"):
        ours.backward_step(model(0, lambda layer, x: checkpoint(layer, x, use_reentrant=True)))
    before = snapshot(ours)
    model(1).backward()
    assert_identical(snapshot(ours), before)


def test_non_reentrant_checkpoints_work():
    models = Net(), Net()
    optim.SGD(models[0].parameters(), lr=1).backward_step(models[0](0))
    loss = models[1](0, lambda layer, x: checkpoint(layer, x, use_reentrant=False))
    optim.SGD(models[1].parameters(), lr=1).backward_step(loss)
    assert_identical(models[1].state_dict(), models[0].state_dict())


def test_a_global_norm_is_refused():
    model = Net()
    with pytest.raises(RuntimeError, match="needs every gradient"):
        optim.SGD(model.parameters(), max_grad_norm=1.0).backward_step(model(0))
    assert_identical(model.state_dict(), Net().state_dict())


def test_parameters_on_one_storage_wait_for_the_end():
    models = Net(), Net()
    for model in models:
        model.sometimes.weight.data = model.twice.weight.data
    optim.SGD(models[0].parameters(), lr=1).backward_step(models[0](1))
    models[1](1).backward()
    optim.SGD(models[1].parameters(), lr=1).step()
    assert_identical(models[0].state_dict(), models[1].state_dict())


def test_code_that_expects_the_gradients_before_the_step_is_refused():
    class Clipping(optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            super().step()

    model = Net()
    hooked = optim.SGD(model.parameters())
    hooked.register_step_pre_hook(lambda *_: None)
    for optimizer in (hooked, Clipping(model.parameters())):
        with pytest.raises(RuntimeError, match="expect to see all the gradients"):
            optimizer.backward_step(model(0))


def test_inside_a_compiled_function():
    models = Net(), Net()
    eager, other = (optim.SGD(model.parameters(), lr=1) for model in models)
    eager.backward_step(models[0].twice.bias.sin().sum())
    torch.compile(lambda x: other.backward_step(x.sin().sum()), backend="aot_eager")(
        models[1].twice.bias
    )
    assert_close(models[1].state_dict(), models[0].state_dict())


def under_no_grad(x, weight):
    with torch.no_grad():
        doubled = 2 * weight
    return x @ doubled


class Remembers(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, holder):
        ctx.weight = holder[0]
        return x @ ctx.weight

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.weight.T, None


def stepped(make_loss, fused):
    weight, scale = (nn.Parameter(noise((4, 4), seed)) for seed in (0, 1))
    optimizer = optim.SGD([weight, scale], lr=0.1)
    if fused:
        optimizer.backward_step(make_loss(scale, weight))
    else:
        make_loss(scale, weight).backward()
        optimizer.step()
    return weight, scale


def then_tracked(read):
    return lambda x, weight: (read(x, weight).tanh() @ weight).square().sum()


def recomputed(function, reentrant=False):
    return lambda x, w: checkpoint(lambda x: function(x, w), x, use_reentrant=reentrant)


@pytest.mark.parametrize(
    "make_loss",
    [
        then_tracked(lambda x, weight: x @ weight.data),
        then_tracked(lambda x, weight: x @ weight.detach().T),
        then_tracked(lambda x, weight: Remembers.apply(x, [weight.data])),
        then_tracked(lambda x, weight: recomputed(torch.matmul)(x, weight.data)),
        then_tracked(recomputed(lambda x, weight: x.to(weight).sin() * weight.shape[0])),
        recomputed(then_tracked(lambda x, weight: x @ weight.detach())),
        recomputed(then_tracked(under_no_grad)),
    ],
)
def test_a_weight_that_was_read_untracked_earlier_is_updated_last(make_loss):
    assert_identical(stepped(make_loss, True), stepped(make_loss, False))


@pytest.mark.parametrize(
    "read",
    [
        recomputed(lambda x, weight: x @ weight.detach()),
        recomputed(lambda x, weight: x @ weight.data),
        recomputed(under_no_grad),
        recomputed(under_no_grad, reentrant=True),
        lambda x, weight: Remembers.apply(x, [weight]),
    ],
)
def test_reading_an_updated_weight_raises(read):
    with pytest.raises(RuntimeError, match="already updated"):
        stepped(then_tracked(read), True)


def test_a_checkpoint_may_end_in_a_bias_and_still_holds_one_gradient():
    """torch adds the bias apart for such an input, so it is updated before the recomputation."""
    models, held = (Net(), Net()), []

    def compute_loss(model):
        inputs = noise((2, 3, 40), 0).transpose(0, 1)
        block = nn.Sequential(model.twice, nn.Tanh(), model.sometimes)
        return checkpoint(block, inputs, use_reentrant=False).sum()

    for param in (*models[0].twice.parameters(), *models[0].sometimes.parameters()):
        param.register_post_accumulate_grad_hook(
            lambda _: held.append(sum(x.grad is not None for x in models[0].parameters()))
        )
    optim.SGD(models[0].parameters(), lr=1).backward_step(compute_loss(models[0]))
    compute_loss(models[1]).backward()
    optim.SGD(models[1].parameters(), lr=1).step()
    assert_identical(models[0].state_dict(), models[1].state_dict())
    assert held == [1] * 4


def test_it_says_when_a_kept_state_dict_costs_the_saving():
    model = Net()
    kept = model.state_dict()
    with pytest.warns(UserWarning, match="state_dict"):
        optim.SGD(model.parameters()).backward_step(model(1))
    assert_identical(kept, model.state_dict())
