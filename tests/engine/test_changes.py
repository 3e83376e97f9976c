"""Between steps anything may change. A step uses what is there now, or raises and does nothing."""

import pytest
import torch
from torch import nn

from inertial import optim
from inertial.engine.backends.cpu import simd
from tests.optim.cases import (
    ADAMW,
    DAMPED,
    NADAM,
    NESTEROV,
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


def new_storage(optimizer, param):
    param.data = param.data * 2


def transposed_in_place(optimizer, param):
    param.data = param.data.t()
    param.grad = None


def replaced_in_group(optimizer, param):
    optimizer.param_groups[0]["params"][0] = nn.Parameter(param.detach() + 1)


def new_list(optimizer, param):
    optimizer.param_groups[0]["params"] = optimizer.param_groups[0]["params"][1:]


def new_group_dict(optimizer, param):
    optimizer.param_groups[0] = {**optimizer.param_groups[0], "lr": 0.5}


def added_group(optimizer, param):
    added = nn.Parameter(noise((6,), 9, torch.float64).to(param.device))
    optimizer.add_param_group({"params": [added], "lr": 0.2})


def moved_between_groups(optimizer, param):
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0.2})


def moved_across_the_boundary(optimizer, param):
    """The parameters stay in one order, and the groups keep their lists."""
    if len(optimizer.param_groups) == 1:
        moved_between_groups(optimizer, param)
        train(optimizer, 1)
    first, second = (group["params"] for group in optimizer.param_groups)
    second.insert(0, first.pop())


def first_buffer(optimizer, param):
    return next(key for key, value in optimizer.state[param].items() if value.dim())


def buffer_replaced(optimizer, param):
    optimizer.state[param][first_buffer(optimizer, param)] = torch.ones_like(param)


def buffer_given_new_storage(optimizer, param):
    optimizer.state[param][first_buffer(optimizer, param)].data = torch.ones_like(param)


def buffer_transposed(optimizer, param):
    optimizer.state[param][first_buffer(optimizer, param)].t_()


def count_edited(optimizer, param):
    optimizer.state[param].get("step", torch.zeros(())).fill_(50)


def state_deleted(optimizer, param):
    del optimizer.state[param]


def state_emptied(optimizer, param):
    optimizer.state[param].clear()


def all_state_replaced(optimizer, param):
    optimizer.state = type(optimizer.state)(dict)


def states_swapped(optimizer, param):
    state, other = optimizer.state, params_of(optimizer)[1]
    state[param], state[other] = state[other], state[param]


def cast_and_reloaded(optimizer, param):
    param.grad = None
    param.data = param.data.double()
    optimizer.load_state_dict(optimizer.state_dict())


def flag_flipped(optimizer, param):
    optimizer.param_groups[0]["maximize"] = True


def decay_switched(optimizer, param):
    group = optimizer.param_groups[0]
    group["weight_decay"] = 0 if group["weight_decay"] else 0.3


CHANGES = [
    *(new_storage, transposed_in_place, replaced_in_group, new_list, new_group_dict, added_group),
    *(moved_between_groups, buffer_replaced, buffer_given_new_storage, buffer_transposed),
    *(count_edited, state_deleted, state_emptied, all_state_replaced, states_swapped),
    *(moved_across_the_boundary, cast_and_reloaded, flag_flipped, decay_switched),
]
SQUARES = [(6, 6), (6, 6), (3,)]


@pytest.mark.parametrize("change", CHANGES)
@each("case", [DAMPED, ADAMW])
def test_a_step_uses_what_is_there_now(case, change, target):
    ours = case.ours(make_params(target, shapes=SQUARES), target)
    theirs = case.torchs(make_params(shapes=SQUARES))
    for optimizer in (ours, theirs):
        train(optimizer, 2)
        change(optimizer, params_of(optimizer)[0])
        train(optimizer, 2, start=2)
    assert_close(params_of(ours), params_of(theirs))


MISMATCHES = {
    "weight shrunk": (lambda p, s: setattr(p, "data", p.data[:2]), "gradient, of shape"),
    "gradient shrunk": (lambda p, s: setattr(p.grad, "data", p.grad[:2]), "gradient, of shape"),
    "buffer shrunk": (lambda p, s: s["exp_avg"].resize_(2, 6), "'exp_avg' has shape"),
    "buffer flattened": (lambda p, s: s.update(exp_avg=s["exp_avg"].flatten()), "has shape"),
    "weight cast": (lambda p, s: setattr(p, "data", p.data.double()), "After casting"),
    "buffer cast": (lambda p, s: s.update(exp_avg=s["exp_avg"].half()), "float16"),
    "buffer reinterpreted": (
        lambda p, s: setattr(s["exp_avg"], "data", s["exp_avg"].view(torch.int32)),
        "int32",
    ),
    "buffer elsewhere": (lambda p, s: s.update(exp_avg=s["exp_avg"].to("meta")), "on meta"),
    "count lost": (lambda p, s: s.pop("step"), "lacks 'step'"),
    "count widened": (lambda p, s: s.update(step=torch.ones(3)), "one number"),
    "weight expanded": (lambda p, s: setattr(p, "data", p.data[:1].expand(6, 6)), "one place"),
}


@each("name", MISMATCHES)
def test_a_mismatch_raises_before_anything_is_written(name, target):
    params = make_params(target, shapes=SQUARES)
    ours = train(ADAMW.ours(params, target), 2)
    spoil, message = MISMATCHES[name]
    spoil(params[1], ours.state[params[1]])
    ours.add_param_group({"params": make_params(target, shapes=[(2,)])})
    give_grads(params_of(ours)[-1:], 0)
    before = snapshot(ours)
    with pytest.raises(RuntimeError, match=f"parameter 1 of its group.*{message}"):
        ours.step()
    after = snapshot(ours)
    assert after.pop(1).keys() == before.pop(1).keys()
    assert_identical(after, before)


@each("default", [torch.bfloat16, torch.float64])
@pytest.mark.usefixtures("our_arithmetic")
def test_the_default_dtype_changes_nothing(default, target):
    expected = params_of(train(ADAMW.ours(make_params(target), target, max_grad_norm=1.0), 3))
    torch.set_default_dtype(default)
    try:
        ours = train(ADAMW.ours(make_params(target), target, max_grad_norm=1.0), 3)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_identical(params_of(ours), expected)


@each("late", [{"momentum": 0.95}, {"momentum": 0.95, "dampening": 0.5, "nesterov": True}])
@each("extras", [{}, {"state_bits": 32, "ema_decay": 0.5}])
def test_momentum_switched_on_off_and_on(late, extras, target):
    def run(optimizer):
        for step, options in enumerate([{}, late, {}, {"momentum": 0}, late, {"dampening": 0.2}]):
            optimizer.param_groups[0].update(options)
            train(optimizer, 1, step)
        return params_of(optimizer)

    case = TORCH_CASES[0]
    ours = case.ours(make_params(target), target, **extras)
    assert_close(run(ours), run(case.torchs(make_params())))


@each("case", [NESTEROV, ADAMW, NADAM])
def test_one_cycle_moves_rate_and_momentum_without_compiling(case, target):
    ours, theirs = case.ours(make_params(target), target), case.torchs(make_params())
    for optimizer in (theirs, ours):
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)
        for step in range(8):
            train(optimizer, 1, step)
            schedule.step()
            if step == 0:
                compiled = simd.compile_ops.cache_info().misses
    assert simd.compile_ops.cache_info().misses == compiled
    assert_close(params_of(ours), params_of(theirs))


def test_options_changed_in_place(target):
    lr, betas = torch.tensor(0.01, device=target.device), [0.9, 0.99]
    ours = optim.AdamW(make_params(target), lr, backend=target.backend)
    theirs = torch.optim.AdamW(make_params())
    ours.param_groups[0]["betas"] = betas
    for step in range(4):
        lr.fill_(0.01 * step)
        betas[0] -= 0.1
        theirs.param_groups[0].update(lr=0.01 * step, betas=tuple(betas))
        train(ours, 1, step)
        train(theirs, 1, step)
    assert_close(params_of(ours), params_of(theirs))


def test_a_step_between_forward_and_backward_raises(target):
    weight, idle = make_params(target, shapes=[(4,), (4,)])
    ours = train(ADAMW.ours([weight, idle], target), 2)
    loss, idle_loss = weight.square().sum(), idle.square().sum()
    idle.grad, grad_version = None, weight.grad._version
    ours.step()
    assert weight.grad._version == grad_version
    idle_loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_rate_replaced_by_an_equal_tensor_is_still_followed():
    def run(optimizer):
        train(optimizer, 1).param_groups[0]["lr"] = rate = torch.tensor(0.5)
        train(optimizer, 1, 1)
        rate.fill_(0.125)
        return params_of(train(optimizer, 1, 2))

    assert_close(run(optim.SGD(make_params(), 0.5)), run(torch.optim.SGD(make_params(), 0.5)))


@pytest.mark.parametrize(
    "clear", [lambda state: state.pop("momentum_buffer"), lambda x: x.update(momentum_buffer=None)]
)
@each("bits", [None, 16, 8])
def test_momentum_cleared_by_hand_starts_again(clear, bits):
    ours = train(DAMPED.ours(make_params(), state_bits=bits), 2)
    fresh = DAMPED.torchs(copies_of(params_of(ours)))
    for state in ours.state.values():
        clear(state)
    assert_close(params_of(train(ours, 1)), params_of(train(fresh, 1)))


def test_state_may_be_widened_while_gradients_are_clipped(target):
    def run(params, target):
        optimizer = train(ADAMW.ours(params, target, state_bits=8, max_grad_norm=1.0), 1)
        optimizer.param_groups[0]["state_bits"] = None
        return params_of(train(optimizer, 1, 1))

    assert_close(run(make_params(target), target), run(make_params(), None))


def test_a_sparse_gradient_with_weight_decay_acts_as_a_dense_one():
    params = make_params()
    give_grads(params, 0)
    params[2].grad = params[2].grad.to_sparse()
    optim.SGD(params, 0.1, weight_decay=0.5).step()
    assert_close(params, params_of(train(torch.optim.SGD(make_params(), 0.1, weight_decay=0.5), 1)))


def test_state_made_under_inference_mode_serves_outside_it(target):
    ours = ADAMW.ours(make_params(target), target, ema_decay=0.9)
    give_grads(params_of(ours), 0)
    with torch.inference_mode():
        ours.step()
    train(ours, 1, 1).ema_reset()
    assert_close(params_of(ours), params_of(train(ADAMW.torchs(make_params()), 2)))
