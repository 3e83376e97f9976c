"""Rules that look across weights: sums, whole tensors, group values, and a rule for each group."""

import math

import numpy as np
import pytest
import torch

from inertial import optim
from inertial.engine.step import stacks
from inertial.rules import GroupValue, global_sum, rule, tensor_sum, whole
from tests.engine.staged import Staged, Written, turned
from tests.optim.cases import (
    LION,
    assert_close,
    assert_identical,
    each,
    give_grads,
    make_params,
    params_of,
    snapshot,
    train,
)

SHAPES = [(3, 150), (5,), (3, 150), (2, 4, 3, 3), (3, 150), (9, 1100)]


def grouped(params):
    params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
    return [{"params": params[:4]}, {"params": params[4:], "mix": -1.0, "lr": 0.25}]


def run(optimizer, steps=3):
    for step in range(steps):
        give_grads(params_of(optimizer), step)
        params_of(optimizer)[step].grad = None
        optimizer.step()
    return optimizer


def group_values(optimizer):
    return [
        (group["steps"], pytest.approx(group["seen"], rel=1e-5)) for group in optimizer.param_groups
    ]


@each("limit", [None, 2.0])
def test_every_kind_of_stage_gives_the_plain_arithmetic(limit, target, monkeypatch):
    monkeypatch.setattr(stacks, "SMALLEST_BATCH", 1000)
    ours = run(
        Staged(
            grouped(make_params(target, shapes=SHAPES)), backend=target.backend, max_grad_norm=limit
        )
    )
    theirs = run(Written(grouped(make_params(shapes=SHAPES)), limit))
    assert_close(params_of(ours), params_of(theirs))
    assert [(x["steps"], x["seen"]) for x in ours.param_groups] == group_values(theirs)
    assert type(ours.param_groups[0]["steps"]) is int


def test_narrow_formats_give_the_same_stages_on_every_backend(target):
    def make(where, backend):
        params = make_params(where, torch.bfloat16, SHAPES[:4])
        return run(Staged(params, backend=backend, state_bits=8, ema_decay=0.9), 2)

    ours, expected = make(target, target.backend), make(None, "numba")
    decoded = [[x.full_state(param) for param in params_of(x)] for x in (ours, expected)]
    assert_close(*decoded)
    assert_identical(decoded[0][0]["home"], make_params(shapes=SHAPES)[0].detach())
    assert ours.state[params_of(ours)[0]]["home_fp32"].dtype == torch.float32


@each("backend", ["numba", "torch"])
def test_sums_do_not_depend_on_the_number_of_threads(backend, set_threads):
    def with_threads(count):
        set_threads(count)
        params = make_params(None, torch.float64, [(300, 333), (70, 1001)])
        return snapshot(train(Staged(params, backend=backend, max_grad_norm=1.0), 2))

    assert_identical(with_threads(3), with_threads(1))


def test_a_skipped_step_advances_no_group_value(target):
    ours = train(Staged(make_params(target), backend=target.backend, max_grad_norm=1.0), 1)
    before, seen = snapshot(ours), ours.param_groups[0]["seen"]
    params_of(ours)[1].grad[0] = math.inf
    with pytest.warns(RuntimeWarning, match="skipped"):
        ours.step()
    assert_identical(snapshot(ours), before)
    assert (ours.param_groups[0]["steps"], ours.param_groups[0]["seen"]) == (1, seen)


def test_a_group_chooses_its_rule():
    params = make_params()
    other = {"params": params[1:], "plain": True, "betas": (0.9, 0.99), **LION.options}
    train(Staged([{"params": params[:1]}, other]), 2)
    assert_close(params[0], params_of(train(Written(make_params()[:1]), 2))[0])
    assert_identical(params[1:], params_of(train(LION.ours(make_params()), 2))[1:])


def optimizer_for(update, **state):
    class Custom(optim.FusedOptimizer):
        pass

    Custom.rule = rule(**state)(update)
    return Custom(make_params(), {"mix": 1.0, "count": 0})


def test_backward_step_advances_a_group_value_once():
    ours = optimizer_for(
        lambda w, g, s, o: (w - o.count * g / tensor_sum(g), {"count": o.count + 1}),
        count=GroupValue(int),
    )
    for _ in range(3):
        ours.backward_step(sum(x.sum() for x in params_of(ours)))
    assert ours.param_groups[0]["count"] == 3
    assert_close(params_of(ours), [x - 3 / x.numel() for x in make_params()])


def test_backward_step_refuses_a_global_sum():
    ours = Staged(make_params())
    with pytest.raises(RuntimeError, match="sums over all the gradients"):
        ours.backward_step(sum(x.sum() for x in params_of(ours)))
    assert_identical(params_of(ours), make_params())


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda w, g, s, o: (w * tensor_sum(o.mix), {}), "differs from weight to weight"),
        (lambda w, g, s, o: (w * global_sum(whole(turned, g, o)), {}), "global_sum of what"),
        (lambda w, g, s, o: (w, {"count": tensor_sum(g)}), "only on options and global sums"),
        (lambda w, g, s, o: (w, {"count": s.step}), "only on options and global sums"),
    ],
)
def test_what_cannot_be_staged_is_refused(update, message):
    with pytest.raises(TypeError, match=message):
        train(optimizer_for(update, count=GroupValue()), 1)


def test_the_same_primitives_run_on_numpy_arrays():
    values = np.arange(6.0).reshape(2, 3)
    assert tensor_sum(values) == global_sum(values) == 15
    assert whole(turned, values, type("Options", (), {"mix": 3})).tolist() == [
        [3, 7, 12],
        [0, 1, 3],
    ]


def test_a_step_that_advances_group_values_cannot_be_captured(monkeypatch):
    ours = train(Staged(make_params()), 1)
    before = snapshot(ours)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        ours.step()
    assert_identical(snapshot(ours), before)
