"""Parameters may start late, rest and come back."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

from inertial import optim
from inertial.engine.step import tasks
from tests.optim.cases import (
    ADAMW,
    TORCH_CASES,
    assert_close,
    assert_identical,
    copies_of,
    each,
    give_grads,
    make_params,
    noise,
    params_of,
    snapshot,
    train,
)


@each("case", TORCH_CASES)
def test_late_and_missing_gradients_with_mixed_dtypes(case, target):
    def run(make, device):
        dtypes = torch.float32, torch.float64, torch.float32
        params = [nn.Parameter(noise((20,), 0, dtype).to(device)) for dtype in dtypes]
        optimizer = make(params)
        for step, present in enumerate(["100", "110", "010", "000", "111", "101", "111"]):
            give_grads(params, step)
            for param, flag in zip(params, present, strict=True):
                param.grad = param.grad if flag == "1" else None
            optimizer.step()
        return params, [float(optimizer.state[param].get("step", 0)) for param in params]

    assert_close(run(lambda x: case.ours(x, target), target.device), run(case.torchs, "cpu"))


def test_sparse_momentum_stays_sparse_while_its_gradient_is_missing():
    tables = [nn.Embedding(9, 4, sparse=True) for _ in range(2)]
    ours = optim.SGD([table.weight for table in tables], momentum=0.9)
    for table in tables * 2:
        ours.zero_grad()
        table(torch.tensor([1])).sum().backward()
        ours.step()
    assert [state["momentum_buffer"].is_sparse for state in ours.state.values()] == [True, True]


def test_state_that_was_let_go_is_not_made_again_without_a_gradient():
    ours = train(ADAMW.ours(params := make_params()), 2)
    params[0].grad = None
    del ours.state[params[0]]
    ours.step()
    assert len(ours.state) == 2


def test_parameters_that_start_one_at_a_time_take_linear_work_to_plan(monkeypatch):
    """As with a latent code for each example, or many experts."""

    def epoch(optimizer):
        for step, param in enumerate(params_of(optimizer)):
            optimizer.zero_grad()
            give_grads([param], step)
            optimizer.step()

    ours, theirs = (make(make_params(shapes=[(3,)] * 100)) for make in (ADAMW.ours, ADAMW.torchs))
    planned = Mock(wraps=tasks.Task)
    monkeypatch.setattr(tasks, "Task", planned)
    for optimizer in (ours, theirs) * 3:
        epoch(optimizer)
    assert planned.call_count == 100
    planned.reset_mock()
    epoch(ours), epoch(theirs)
    assert planned.call_count == 0
    assert_close(params_of(ours), params_of(theirs))


@each("extras", [{}, {"ema_decay": 0.9}])
def test_memory_freed_while_a_gradient_is_missing_is_never_touched(extras, target):
    ours = train(ADAMW.ours(params := make_params(target), target, **extras), 2)
    grad, params[0].grad = params[0].grad, None
    params[0].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or resized"):
        ours.step()  # only an average needs the weight
        params[0].grad = grad
        ours.step()


@each("offload", ["freed", "emptied"])
def test_a_resting_parameter_may_be_offloaded_while_others_start(offload, target):
    def run(optimizer):
        resting, *others = params_of(optimizer)
        give_grads([resting], 0)
        optimizer.step()
        values = resting.detach().clone()
        if offload == "freed":
            resting.untyped_storage().resize_(0)
        else:
            resting.data = values.new_empty(0)
        try:
            for step, param in enumerate(others * 3):
                optimizer.zero_grad()
                give_grads([param], step)
                optimizer.step()
        finally:
            resting.data = values
        return params_of(train(optimizer, 1))

    ours, theirs = (make_params(target, shapes=[(3,)] * 4) for _ in range(2))
    assert_close(run(ADAMW.ours(ours, target)), run(ADAMW.torchs(theirs)))


@each("extras", [{}, {"ema_decay": 0.9}, {"state_bits": 8}])
def test_the_order_in_which_parameters_started_leaves_no_trace(extras, target):
    """A resumed run plans for them all at once, and must give the same bits."""
    shapes = [(3, 150), (40,), (2, 33), (9,)]
    ours = ADAMW.ours(
        params := make_params(target, shapes=shapes), target, max_grad_norm=0.3, **extras
    )
    for step, param in enumerate(reversed(params)):
        ours.zero_grad()
        give_grads([param], step)
        ours.step()
    resumed = ADAMW.ours(copies_of(params), target, max_grad_norm=0.3, **extras)
    resumed.load_state_dict(ours.state_dict())
    for optimizer in (ours, resumed):
        for step, param in enumerate(params_of(optimizer)):
            param.grad = torch.sin(torch.arange(param.numel()) + step).view_as(param).to(param)
        optimizer.step()
    assert_identical(snapshot(resumed), snapshot(ours))
    assert resumed.grad_norm == ours.grad_norm


def test_a_parameter_that_starts_on_anothers_memory_does_not_race(set_threads):
    def run(make):
        flat = noise((60_000,), 0)
        optimizer = make(params := [nn.Parameter(flat[:50_000]), nn.Parameter(flat[10_000:])])
        give_grads(params[:1], 0)
        optimizer.step()
        train(optimizer, 2, 1)
        return flat

    set_threads(2)
    assert_close(run(ADAMW.ours), run(ADAMW.torchs))
