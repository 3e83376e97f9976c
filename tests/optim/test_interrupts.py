"""Ctrl-C at any moment leaves the optimizer as it was before the call, or as after it."""

import copy
import inspect
import itertools
import signal
import sys

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from inertial import optim
from tests.optim.cases import assert_identical, give_grads, params_of, snapshot, train

FOLDERS = ("/inertial/optim/", "/torch/optim/")


def interrupted(action, moment):
    """Send SIGINT at the n-th place where Python looks for signals. False if it ends before."""
    places = itertools.count()

    def profile(frame, event, _):
        is_ours = any(folder in frame.f_code.co_filename for folder in FOLDERS)
        # Closing a generator is reported as a call too, but runs no code.
        is_call = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_ours and (is_call or event == "c_return") and next(places) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    with torch.enable_grad(), torch.inference_mode(False):  # torch's own blocks are not our test
        sys.setprofile(profile)
        try:
            action()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
    assert next(places) <= moment, "the interrupt was swallowed"
    return False


def build(steps=2):
    torch.manual_seed(0)
    model = nn.BatchNorm1d(3).bfloat16()
    groups = [{"params": [param]} for param in model.parameters()]
    optimizer = optim.Lion(groups, lr=0.1, ema_decay=0.5)
    optimizer.ema_track_buffers(model)
    model.running_mean += steps
    return model, train(optimizer, steps)


def by_key(optimizer):
    return [sorted(entry.items()) for entry in snapshot(optimizer)]


def outcome(model, optimizer):
    """All that can be seen, now and after one more step."""
    seen = by_key(optimizer), optimizer.ema_state_dict(model), model.state_dict()
    options = [(x["lr"], x["max_grad_norm"] or 0) for x in optimizer.param_groups]
    return repr((seen, options)) + repr(by_key(train(optimizer, 1, 7)))


def evaluate(model, optimizer):
    with optimizer.ema_weights():
        pass


SAVED = build(5)[1].state_dict()
SAVED["param_groups"][1]["lr"] = 0.5
ACTIONS = {
    "load_state_dict": lambda _, ours: ours.load_state_dict(SAVED),
    "edit_rows": lambda model, ours: ours.edit_rows(model.bias, keep=[2, 0], reset=[0]),
    "ema_weights": evaluate,
    "ema_reset": lambda _, ours: ours.ema_reset(),
    "ema_track_buffers": lambda model, ours: ours.ema_track_buffers(model),
    "max_grad_norm": lambda _, ours: setattr(ours, "max_grad_norm", 0.1),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_a_change_is_made_whole_or_not_at_all(name):
    done = build()
    ACTIONS[name](*done)
    allowed = outcome(*build()), outcome(*done)
    for moment in itertools.count(0, 3 if name == "load_state_dict" else 1):
        pair = build()
        if not interrupted(lambda pair=pair: ACTIONS[name](*pair), moment):
            break
        assert outcome(*pair) in allowed, moment
    assert moment > 3


def test_saving_loses_nothing_and_the_next_save_is_right():
    def partly_started():
        torch.manual_seed(0)
        model = nn.Linear(2, 2).bfloat16()
        ours = optim.Lion(model.parameters(), ema_decay=0.5)
        give_grads([model.weight], 0)
        ours.step()
        return model, ours

    expected = get_optimizer_state_dict(*partly_started())["state"]
    for moment in itertools.count(0, 2):
        pair = partly_started()
        if not interrupted(lambda pair=pair: get_optimizer_state_dict(*pair), moment):
            break
        assert_identical(get_optimizer_state_dict(*pair)["state"], expected)
    assert moment > 20


def test_backward_step_leaves_ordinary_parameters_that_backward_does_not_move():
    model = nn.Linear(2, 2)
    ours = optim.SGD(model.parameters(), momentum=0.9)
    ours.backward_step(model(torch.ones(2)).sum())
    for moment in itertools.count():
        loss = model(torch.ones(2)).sum()
        if not interrupted(lambda loss=loss: ours.backward_step(loss), moment):
            break
        assert [type(param) for param in params_of(ours)] == [nn.Parameter] * 2
        before = copy.deepcopy(model.state_dict())
        model(torch.ones(2)).sum().backward()
        assert_identical(model.state_dict(), before)
    assert moment > 20
