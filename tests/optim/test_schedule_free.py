"""The two modes of the schedule-free optimizers."""

import pytest
import torch
from torch import nn

from benchmarks.references import reference
from inertial import optim
from tests.optim.cases import (
    FP32,
    SCHEDULE_FREE,
    Case,
    Mode,
    assert_close,
    assert_identical,
    copies_of,
    each,
    give_grads,
    make_params,
    noise,
    params_of,
    snapshot,
    started,
    through_disk,
    train,
)

BOTH = [SCHEDULE_FREE, Case("SGDScheduleFree", {"lr": 0.05})]
HALVES = [Mode(torch.bfloat16, 32), Mode(torch.float16, 32)]


def masters(optimizer):
    return [
        optimizer.full_state(param).get("master_weight", param.detach()).clone()
        for param in params_of(optimizer)
    ]


def test_eval_gives_the_mean_of_the_plain_steps():
    (param,) = make_params(None, torch.float64, [(5,)])
    ours, path = started(optim.SGDScheduleFree([param], lr=0.1)), [param.detach().clone()]
    for step in range(6):
        train(ours, 1, step)
        path.append(path[-1] - 0.1 * param.grad)
    ours.eval()
    torch.testing.assert_close(param.detach(), torch.stack(path[1:]).mean(0), rtol=0, atol=1e-14)


@each("case", BOTH)
def test_modes_and_checkpoints_pass_to_the_reference_and_back(case):
    def passed(sender, kind):
        sender.eval()
        receiver = kind(copies_of(params_of(sender)))
        receiver.load_state_dict(through_disk(sender.state_dict()))
        return started(receiver)

    ours, theirs = getattr(optim, case.name), reference(case.name)
    there = train(passed(train(case.ours(make_params()), 3), theirs), 2, 3)
    back = train(passed(there, ours), 2, 5)
    expected = train(started(theirs(make_params(), **case.options)), 7)
    for optimizer in (back, expected) * 2:  # a second call changes nothing
        optimizer.eval()
    assert_close(params_of(back), params_of(expected))


@each("mode", HALVES)
def test_16_bit_weights_lose_nothing_to_a_change_of_mode(mode):
    half = train(SCHEDULE_FREE.ours(make_params(None, mode.dtype), **mode.options), 4)
    full = train(SCHEDULE_FREE.ours(make_params()), 4)
    for change in ("eval", "train") * 3:
        for optimizer in (half, full):
            getattr(optimizer, change)()
        assert_close(masters(half), params_of(full))


@each("saved_in", ["train", "eval"])
@each("mode", [FP32, Mode(torch.bfloat16), Mode(torch.float16, 8, 24), Mode(torch.bfloat16, 8, 16)])
def test_it_resumes_bit_for_bit_from_either_mode(mode, saved_in):
    options = {"ema_decay": 0.9, **mode.options}
    ours = train(SCHEDULE_FREE.ours(make_params(None, mode.dtype), **options), 3)
    getattr(ours, saved_in)()
    resumed = SCHEDULE_FREE.ours(copies_of(params_of(ours)), **options)
    resumed.load_state_dict(through_disk(ours.state_dict()))
    assert_identical(*(snapshot(train(started(x), 2, 3)) for x in (resumed, ours)))


def test_a_step_in_eval_mode_is_refused_and_changes_nothing():
    ours = train(SCHEDULE_FREE.ours(make_params()), 2)
    ours.eval()
    before = snapshot(ours)
    for step in (ours.step, lambda: ours.backward_step(params_of(ours)[0].sum())):
        with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\)"):
            step()
    assert_identical(snapshot(ours), before)
    assert ours.param_groups[0]["k"] == 2


def test_the_mode_cannot_change_while_the_average_is_swapped_in():
    ours = train(SCHEDULE_FREE.ours(make_params(), ema_decay=0.5), 3)
    with ours.ema_weights(), pytest.raises(RuntimeError, match=r"eval\(\) is not possible inside"):
        ours.eval()
    ours.eval()
    before = snapshot(ours)
    with ours.ema_weights():
        ours.eval()
    assert_identical(snapshot(ours), before)


def test_a_late_group_takes_the_mode_and_starts_its_own_average():
    first, *rest = make_params()
    ours, alone = train(SCHEDULE_FREE.ours([first]), 3), SCHEDULE_FREE.ours(copies_of(rest))
    ours.add_param_group({"params": rest})
    for step in range(3):
        for optimizer, params in ((ours, rest), (alone, params_of(alone))):
            give_grads(params, step)
            optimizer.step()
    ours.eval()
    alone.eval()
    assert_identical(rest, params_of(alone))


def test_a_skipped_step_is_not_counted():
    ours = train(SCHEDULE_FREE.ours(make_params(), max_grad_norm=1e9), 2)
    before = dict(ours.param_groups[0])
    params_of(ours)[0].grad.fill_(torch.nan)
    with pytest.warns(RuntimeWarning):
        ours.step()
    assert {**ours.param_groups[0], "params": 0} == {**before, "params": 0}


def test_a_model_of_another_shape_is_refused_before_any_weight_moves():
    ours = train(SCHEDULE_FREE.ours(make_params()), 3)
    params_of(ours)[-1].data = torch.zeros(7)
    before = snapshot(ours)
    with pytest.raises(ValueError, match=r"parameter 2 .* 'z' has shape"):
        ours.eval()
    assert_identical(snapshot(ours), before)


@pytest.mark.parametrize(("case", "key"), [(SCHEDULE_FREE, "z"), (Case("Prodigy", {}), "p0")])
class TestCopiesOfTheWeights:
    def test_new_rows_start_at_their_weights(self, case, key):
        (param,) = make_params(None, torch.bfloat16, [(4, 40)])
        ours = train(case.ours([param], state_bits=8), 2)
        before = ours.full_state(param)[key]
        ours.edit_rows(param, reset=[3], append=noise((2, 40), 5))
        assert_identical(ours.full_state(param)[key], torch.cat([before[:3], param[3:].float()]))

    def test_weights_may_be_loaded_after_a_distributed_checkpoint_made_the_state(self, case, key):
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        model = nn.ParameterList(nn.Parameter(torch.ones_like(x)) for x in make_params())
        ours = getattr(optim, case.name)(model.parameters(), **case.options)
        assert key in get_optimizer_state_dict(model, ours)["state"]["0"]
        model.load_state_dict(nn.ParameterList(make_params()).state_dict())
        expected = train(case.ours(make_params()), 3)
        assert_identical(snapshot(train(started(ours), 3)), snapshot(expected))
