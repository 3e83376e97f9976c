import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from inertial import optim
from tests.optim.cases import (
    ADAMW,
    FP32,
    LION,
    NESTEROV,
    Mode,
    assert_close,
    assert_identical,
    each,
    give_grads,
    make_params,
    noise,
    snapshot,
    through_disk,
    train,
)


def small_net(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 40), nn.BatchNorm1d(40), nn.Linear(40, 2)).to(device)


def fit(model, optimizer, step):
    optimizer.zero_grad()
    model(noise((6, 4), step).to(model[0].weight)).square().mean().backward()
    optimizer.step()


@each("case", [NESTEROV, LION])
def test_is_averaged_models_with_buffers_idle_weights_and_a_changing_decay(case, target):
    model = small_net(target.device)
    model[0].bias.requires_grad_(False)
    ours = case.ours(model.parameters(), target, ema_decay=0.5, ema_warmup=False)
    ours.ema_track_buffers(model)
    theirs = AveragedModel(model, use_buffers=True)
    for step, decay in enumerate([0.5, 0.9, 0.0, 0.7, 0.7]):
        ours.ema_decay, theirs.multi_avg_fn = decay, get_ema_multi_avg_fn(decay)
        model[2].weight.requires_grad_(step % 2 == 1)
        model[0].bias.data += 1
        fit(model, ours, step)
        theirs.update_parameters(model)
    exported, expected = ours.ema_state_dict(model), theirs.module.state_dict()
    assert exported.pop("1.num_batches_tracked") == 5
    del expected["1.num_batches_tracked"]
    assert_close(dict(exported), dict(expected))


@pytest.mark.usefixtures("our_arithmetic")
def test_bf16_weights_are_averaged_as_their_float32_masters(target):
    options = {"ema_decay": 0.99, "state_bits": 32}
    half = train(ADAMW.ours(make_params(target, torch.bfloat16), target, **options), 4)
    full = train(ADAMW.ours(make_params(target), target, **options), 4)
    assert_identical([x["ema"] for x in snapshot(half)], [x["ema"] for x in snapshot(full)])


@each("mode", [FP32, Mode(torch.bfloat16, 8, 24)])
def test_swapping_in_restores_exactly_even_on_an_exception(mode, target):
    params = make_params(target, mode.dtype)
    ours = train(ADAMW.ours(params, target, ema_decay=0.9, **mode.options), 3)
    before = snapshot(ours)
    with pytest.raises(KeyError), ours.ema_weights():
        assert_identical(params, [entry["ema"].to(mode.dtype) for entry in before])
        with pytest.raises(RuntimeError, match="step is not possible inside"):
            ours.step()
        with pytest.raises(RuntimeError, match="not possible inside"), ours.ema_weights():
            pass
        raise KeyError
    assert_identical(snapshot(ours), before)
    unbroken = ADAMW.ours(make_params(target, mode.dtype), target, ema_decay=0.9, **mode.options)
    assert_identical(snapshot(train(ours, 1, 3)), snapshot(train(unbroken, 4)))


def test_buffers_are_swapped_and_restored():
    model = small_net()
    ours = optim.SGD(model.parameters(), ema_decay=0.9)
    ours.ema_track_buffers(model)
    for step in range(3):
        fit(model, ours, step)
    before, averages = copy.deepcopy(model.state_dict()), ours.ema_state_dict(model)
    with ours.ema_weights():
        assert_identical(model.state_dict(), averages)
    assert_identical(model.state_dict(), before)
    assert not torch.equal(before["1.running_mean"], averages["1.running_mean"])


def test_before_the_first_step_and_after_a_reset_the_average_is_the_weights():
    params = make_params()
    ours = optim.AdamW(params, ema_decay=0.9)
    with ours.ema_weights():
        assert_identical(params, make_params())
    train(ours, 3).ema_reset()
    train(ours, 1)
    assert_identical([ours.state[param]["ema"] for param in params], params)


def test_without_an_average_it_says_so():
    with pytest.raises(RuntimeError, match="ema_decay"), optim.SGD(make_params()).ema_weights():
        pass


@each("track_first", [True, False])
def test_a_checkpoint_keeps_the_average_of_weights_and_buffers(track_first):
    model = small_net()
    ours = optim.AdamW(model.parameters(), ema_decay=0.9)
    ours.ema_track_buffers(model)
    for step in range(2):
        fit(model, ours, step)
    resumed_model = copy.deepcopy(model)
    resumed = optim.AdamW(resumed_model.parameters(), ema_decay=0.1 if track_first else None)
    if track_first:
        resumed.ema_track_buffers(resumed_model)
    resumed.load_state_dict(through_disk(ours.state_dict()))
    if not track_first:
        with pytest.raises(RuntimeError, match="ema_track_buffers"):
            fit(copy.deepcopy(model), resumed, 2)
        resumed.ema_track_buffers(resumed_model)
    fit(model, ours, 2)
    fit(resumed_model, resumed, 2)
    assert_identical(resumed.ema_state_dict(resumed_model), ours.ema_state_dict(model))


@pytest.mark.filterwarnings("ignore:a step was skipped")
def test_a_skipped_step_does_not_reach_the_buffers_average():
    model = small_net()
    ours = optim.SGD(model.parameters(), ema_decay=0.5, max_grad_norm=1.0)
    ours.ema_track_buffers(model)
    fit(model, ours, 0)
    before = ours.ema_state_dict(model)
    model[1].running_mean += 1
    model[0].weight.grad[0, 0] = torch.nan
    ours.step()
    assert_identical(ours.ema_state_dict(model), before)


def test_a_mask_of_infinities_stays_a_mask():
    model = small_net()
    model.register_buffer("mask", mask := nn.Transformer.generate_square_subsequent_mask(3))
    groups = [
        {"params": model[0].parameters()},
        {"params": model[2].parameters(), "ema_decay": 0.9},
    ]
    ours = optim.SGD(groups)
    ours.ema_track_buffers(model)
    assert_identical(train(ours, 3).ema_state_dict(model)["mask"], mask)


def test_a_pruned_buffer_stops_the_step_until_it_is_tracked_again():
    model = small_net()
    ours = optim.SGD(model.parameters(), ema_decay=0.9)
    ours.ema_track_buffers(model)
    before = snapshot(train(ours, 1))
    model[1].running_mean = torch.ones(7)
    with pytest.raises(RuntimeError, match=r"'1.running_mean' has changed shape"):
        ours.step()
    assert_identical(snapshot(ours), before)
    ours.ema_track_buffers(model)
    assert train(ours, 1).ema_state_dict(model)["1.running_mean"].tolist() == [1] * 7


def test_autocast_does_not_go_on_using_the_other_weights():
    model, inputs = nn.Linear(4, 4), torch.ones(4)
    ours = train(optim.SGD(model.parameters(), lr=1, ema_decay=1.0, ema_warmup=False), 2)
    with torch.autocast("cpu"):
        live = model(inputs)
        with ours.ema_weights():
            assert not torch.equal(model(inputs), live)
        assert_identical(model(inputs), live)


def test_lazy_and_integer_parameters_are_left_out():
    weight, codes = make_params()[0], nn.Parameter(torch.ones(3).char(), requires_grad=False)
    ours = optim.SGD([weight, codes, *nn.LazyLinear(2).parameters()], ema_decay=0.9)
    give_grads([weight], 0)
    ours.step()
    assert list(map(id, ours.state)) == [id(weight)]


def test_a_bad_decay_is_refused_when_set():
    with pytest.raises(ValueError, match=r"ema_decay value: 99\.9"):
        optim.SGD(make_params()).ema_decay = 99.9


def test_a_distributed_checkpoint_saves_the_average_before_the_first_step():
    """torch steps a fresh optimizer with lr=0, and would leave it so if that step raised."""
    model = nn.Linear(2, 2)
    optimizer = optim.AdamW(model.parameters(), lr=0.1, ema_decay=0.9)
    before = model.weight.detach().clone()
    with optimizer.ema_weights():
        weights, state = get_state_dict(model, optimizer)
        assert torch.equal(weights["weight"], before)
    assert state["state"]["weight"]["step"] == 0
    assert optimizer.param_groups[0]["lr"] == 0.1


def averages_by_hand(history, decay):
    average = history[0]
    for n, values in enumerate(history[1:], 2):
        kept = min(decay, (1 + n) / (10 + n))
        average = {name: kept * average[name] + (1 - kept) * x for name, x in values.items()}
    return average


def floats_of(state_dict):
    return {name: x.double() for name, x in state_dict.items() if x.is_floating_point()}


def test_by_default_the_decay_warms_up_also_across_a_checkpoint_and_after_a_reset(target):
    model, history = small_net(target.device), []

    def make():
        optimizer = NESTEROV.ours(model.parameters(), target, ema_decay=0.4)
        optimizer.ema_track_buffers(model)
        return optimizer

    ours = make()
    for step in range(10):
        if step == 2:
            saved, ours = through_disk(ours.state_dict()), make()
            ours.load_state_dict(saved)
        if step == 7:
            ours.ema_reset()
            history.clear()
        fit(model, ours, step)
        history.append(floats_of(model.state_dict()))
        assert_close(floats_of(ours.ema_state_dict(model)), averages_by_hand(history, 0.4))


def test_a_short_run_has_a_useful_average_at_a_high_decay():
    def distance(**options):
        weight = nn.Parameter(torch.ones(4))
        ours = optim.SGD([weight], lr=0.05, ema_decay=0.999, **options)
        for _ in range(150):
            weight.grad = weight.detach().clone()
            ours.step()
        return ours.full_state(weight)["ema"].max()

    assert distance() < 0.01 < 0.8 < distance(ema_warmup=False)


def test_ema_warmup_belongs_to_the_optimizer_and_says_how_an_average_starts():
    with pytest.raises(ValueError, match="ema_warmup= belongs to the optimizer"):
        optim.SGD([{"params": make_params(), "ema_warmup": False}], ema_decay=0.9)
    with pytest.raises(TypeError, match="True or False"):
        optim.SGD(make_params(), ema_warmup=100)
    plain, changed = (
        train(optim.SGD(make_params(), 0.1, ema_decay=0.9, ema_warmup=x), 2) for x in (False, True)
    )
    assert "ema_warmup" not in changed.state_dict()["param_groups"][0]
    changed.ema_warmup = False
    for optimizer in (plain, changed := copy.deepcopy(changed)):
        optimizer.ema_reset()
        train(optimizer, 3)
    assert_identical(snapshot(changed), snapshot(plain))
