"""Memory may be freed, shared or moved. No step reaches a stale address, and no threads race."""

import pytest
import torch
from torch import nn

from inertial.engine.step import stepper, tasks
from inertial.engine.step.guard.overlap import WrittenMemory
from tests.optim.cases import (
    ADAMW,
    NESTEROV,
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


@each("size", [0, 8])
@each("which", ["weight", "grad", "exp_avg_sq", "step"])
def test_freed_memory_is_never_touched(which, size, target):
    params = make_params(target, shapes=[(6, 6), (6, 6), (3,)])
    ours = train(ADAMW.ours(params, target), 2)
    tensors = {"weight": params[1], "grad": params[1].grad, **ours.state[params[1]]}
    first = params[0].detach().clone()
    tensors[which].untyped_storage().resize_(size if which != "step" else 0)
    try:
        with pytest.raises(RuntimeError, match=r"freed or resized|one number"):
            ours.step()
    finally:
        tensors[which].untyped_storage().resize_(6 * 6 * 4)
    assert_identical(params[0], first)


def test_lazy_gradients_are_read_by_value():
    params = make_params()
    ours = train(NESTEROV.ours(params), 2)
    give_grads(params, 2)
    for param in params:
        param.grad = torch._neg_view(-param.grad)
    ours.step()
    assert_close(params, params_of(train(NESTEROV.torchs(make_params()), 3)))


def test_gradients_are_not_kept_alive(target):
    params = make_params(target)
    ours = ADAMW.ours(params, target)
    for step in range(2):
        give_grads(params, step)
        storage = torch.multiprocessing.reductions.StorageWeakRef(params[0].grad.untyped_storage())
        ours.step()
        ours.zero_grad()
        assert storage.expired()


def test_a_parameter_listed_twice_is_updated_once(target):
    params = make_params(target)
    with pytest.warns(UserWarning):
        ours = ADAMW.ours([*params, params[0]], target)
        for step in range(2):
            give_grads(params, step)
            ours.step()
    ours.load_state_dict(ours.state_dict())
    assert_close(params, params_of(train(ADAMW.torchs(make_params()), 2)))


def test_parameters_on_one_storage_do_not_race(set_threads):
    def run(make):
        flat = noise((90_000,), 0)
        views = flat[:50_000], flat[10_000:60_000], flat[20_000:20_010], flat[60_000:]
        return flat, train(make([nn.Parameter(view) for view in views]), 3)

    set_threads(2)
    flat, ours = run(ADAMW.ours)
    assert_close(flat, run(ADAMW.torchs)[0])
    assert [x.backend for x in ours.backends().values()] == ["torch", "torch", "torch", "numba"]


def test_a_gradient_that_is_another_parameters_weight():
    def run(make):
        first, second = make_params(shapes=[(30_000,), (30_000,)])
        optimizer = train(make([first, second]), 2)
        second.grad = first.detach()
        optimizer.step()
        return first, second

    assert_close(run(NESTEROV.ours), run(NESTEROV.torchs))


def test_weights_that_move_at_every_step_stay_on_the_fast_path(monkeypatch):
    """As in sharpness-aware minimisation, which also keeps its own state with ours."""

    def run(optimizer):
        for step in range(4):
            for param in params_of(optimizer) if step else ():
                param.data = optimizer.state[param]["old"] = param.data.clamp(-1, 1)
            train(optimizer, 1, step)
            if step == 1:
                monkeypatch.setattr(tasks, "propose", None)  # its decisions still hold
        return params_of(optimizer)

    assert_close(run(ADAMW.ours(make_params(), backend="numba")), run(ADAMW.torchs(make_params())))


@each("extras", [{}, {"max_grad_norm": 1.0, "ema_decay": 0.9, "state_bits": 8}])
def test_weights_that_move_are_followed_without_a_new_plan(extras, target, monkeypatch):
    """Each gradient takes the memory that its weight has left, as an allocator might arrange."""
    moving, still = (train(ADAMW.ours(make_params(target), target, **extras), 1) for _ in range(2))
    monkeypatch.setattr(stepper, "Plan", None)
    for step in range(1, 4):
        for optimizer in (moving, still):
            give_grads(params_of(optimizer), step)
            params_of(optimizer)[step - 1].grad = None
        for param in params_of(moving):
            left, param.data = param.data, param.data.clone()
            if param.grad is not None:
                param.grad = left.copy_(param.grad)
        moving.step(), still.step()
    assert_identical(snapshot(moving), snapshot(still))


@each("onto", ["weight", "gradient", "state"])
def test_a_weight_that_moves_onto_other_memory_of_the_step_does_not_race(onto, set_threads):
    def run(make):
        first, second = make_params(shapes=[(30_000,), (30_000,)])
        optimizer = train(make([first, second]), 2)
        buffer = optimizer.state[second]["momentum_buffer"]
        first.data = {"weight": second.data, "gradient": second.grad, "state": buffer}[onto]
        optimizer.step()
        return first, second

    set_threads(2)
    assert_close(run(NESTEROV.ours), run(NESTEROV.torchs))


def test_a_move_that_is_interrupted_and_undone_leaves_no_stale_address(monkeypatch):
    ours = train(ADAMW.ours(params := make_params()), 2)
    home, params[0].data = params[0].data, params[0].data.clone()
    follow = WrittenMemory.remove

    def interrupted(*args):
        follow(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(WrittenMemory, "remove", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ours.step()
    params[0].data = home
    assert_close(params_of(train(ours, 1, 2)), params_of(train(ADAMW.torchs(make_params()), 3)))
