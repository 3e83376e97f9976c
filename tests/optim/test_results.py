"""The same numbers as torch.optim and as a plain loop, whatever the options, shapes and layouts."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from inertial import optim
from inertial.rules.adam import adam
from tests.optim.cases import (
    ADAMW,
    DAMPED,
    EIGHT_BIT,
    FP32,
    LION,
    MODES,
    NESTEROV,
    TORCH_CASES,
    Case,
    Mode,
    assert_close,
    assert_identical,
    each,
    give_grads,
    make_params,
    noise,
    params_of,
    snapshot,
    through_disk,
    train,
)
from tests.optim.reference import PlainLoop

BETAS = st.tuples(st.sampled_from([0.0, 0.5, 0.9]), st.sampled_from([0.0, 0.9, 0.999]))
COMMON = {"lr": st.floats(1e-4, 0.1), "weight_decay": st.sampled_from([0, 0.01, 3.0])}
ADAMS = {**COMMON, "betas": BETAS, "eps": st.sampled_from([1e-8, 0.5]), "maximize": st.booleans()}
OPTIONS = {
    "SGD": st.fixed_dictionaries(
        {**COMMON, "momentum": st.sampled_from([0, 0.9]), "dampening": st.sampled_from([0, 0.3])}
    )
    | st.fixed_dictionaries(
        {**COMMON, "momentum": st.just(0.8), "nesterov": st.just(True), "maximize": st.booleans()}
    ),
    "Adam": st.fixed_dictionaries({**ADAMS, "amsgrad": st.booleans()}),
    "AdamW": st.fixed_dictionaries(ADAMS),
    "NAdam": st.fixed_dictionaries(
        {**ADAMS, "decoupled_weight_decay": st.booleans(), "momentum_decay": st.floats(0, 0.5)}
    ),
    "Lion": st.fixed_dictionaries({**COMMON, "betas": st.just((0.87, 0.99))}),
    "QHM": st.fixed_dictionaries({**COMMON, "momentum": st.floats(0, 0.99), "nu": st.floats(0, 1)}),
    "RMSprop": st.fixed_dictionaries(
        {
            **COMMON,
            "alpha": st.sampled_from([0.5, 0.9]),
            "momentum": st.sampled_from([0, 0.9]),
            "centered": st.booleans(),
        }
    ),
    "RAdam": st.fixed_dictionaries({**ADAMS, "decoupled_weight_decay": st.booleans()}),
    "AdEMAMix": st.fixed_dictionaries(
        {
            **COMMON,
            "betas": BETAS.map(lambda pair: (*pair, 0.99)),
            "alpha_warmup": st.sampled_from([None, 3]),
            "beta3_warmup": st.sampled_from([None, 3]),
        }
    ),
}
SHAPE_LISTS = st.lists(st.lists(st.integers(0, 5), max_size=3).map(tuple), min_size=1, max_size=3)


def reversed_dims(tensor):
    dims = tuple(reversed(range(tensor.dim())))
    return tensor.permute(dims).contiguous().permute(dims)


def at_odd_offset(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def with_gaps(tensor):
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], dim=-1)[..., 0]


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


LAYOUTS = [torch.clone, reversed_dims, at_odd_offset, with_gaps, channels_last]
ANY_LAYOUT = st.sampled_from(LAYOUTS)


@each("name", OPTIONS)
@given(data=st.data(), shapes=SHAPE_LISTS)
def test_agrees_with_a_plain_loop_and_with_torch(name, target, data, shapes):
    case = Case(name, data.draw(OPTIONS[name]))
    layout = data.draw(st.sampled_from([torch.clone, reversed_dims, at_odd_offset]))
    params = [nn.Parameter(layout(x.detach())) for x in make_params(target, torch.float64, shapes)]
    twins = make_params(None, torch.float64, shapes)
    ours = case.ours(params, target)
    theirs = case.torchs(twins) if hasattr(torch.optim, name) else None
    loop = PlainLoop(ours)
    for step in range(4):
        give_grads(params, step)
        give_grads(twins, step)
        for param, twin in zip(params, twins, strict=True):
            if data.draw(st.integers(0, 3)) == 0:
                param.grad = twin.grad = None
        for optimizer in filter(None, (loop, ours, theirs)):
            optimizer.step()
    # Like torch, NAdam keeps its running product in float32.
    tolerance = 1e-6 if name == "NAdam" else 1e-12
    for param, twin in zip(params, twins, strict=True):
        assert param.flatten().tolist() == pytest.approx(loop.weights[param], abs=tolerance)
        if theirs:
            torch.testing.assert_close(param.cpu(), twin, rtol=0, atol=tolerance)


@each("case", TORCH_CASES)
def test_float32_weights_and_state_are_torchs(case, target):
    ours = train(case.ours(make_params(target), target), 8)
    mine, theirs = snapshot(ours), snapshot(train(case.torchs(make_params()), 8))
    for entry in mine:
        entry.pop("primed", None)
    assert_close(mine, theirs)


def test_lion_is_lion_pytorchs(target):
    theirs = pytest.importorskip("lion_pytorch").Lion(make_params(), **LION.options)
    ours = LION.ours(make_params(target), target)
    assert_close(snapshot(train(ours, 8)), snapshot(train(theirs, 8)))


def test_qhm_at_nu_one_is_heavy_ball_at_a_scaled_rate():
    averaged = train(optim.QHM(make_params(), lr=0.1, momentum=0.9, nu=1.0), 8)
    heavy_ball = train(optim.SGD(make_params(), lr=0.01, momentum=0.9), 8)
    assert_close(params_of(averaged), params_of(heavy_ball))


def test_the_worked_example(target):
    weight = nn.Parameter(torch.ones((), dtype=torch.float64, device=target.device))
    optimizer, path = optim.SGD([weight], lr=0.1, momentum=0.9, backend=target.backend), []
    for _ in range(5):
        weight.grad = weight.detach().clone()
        optimizer.step()
        path.append(weight.item())
    assert path == pytest.approx([0.9, 0.72, 0.486, 0.2268, -0.02916], abs=1e-14)


def test_a_rule_runs_as_it_is_on_numpy_arrays():
    (param,) = make_params(None, torch.float64, [(7,)])
    weight, optimizer = param.detach().numpy().copy(), torch.optim.AdamW([param])
    state = {"exp_avg": np.zeros(7), "exp_avg_sq": np.zeros(7)}
    for step in (1, 2, 3):
        train(optimizer, 1, step)
        known = SimpleNamespace(**state, step=step), SimpleNamespace(**optimizer.defaults)
        weight, state = adam(weight, param.grad.numpy(), *known)
    np.testing.assert_allclose(weight, param.detach(), rtol=1e-13)


@each("mode", MODES)
@each("case", [DAMPED, ADAMW])
@pytest.mark.usefixtures("our_arithmetic")
def test_backends_agree_to_the_bit_in_every_mode(case, mode, target):
    options = {**mode.options, "ema_decay": 0.9, "max_grad_norm": 1e9}
    ours = case.ours(make_params(target, mode.dtype), target, **options)
    other = "torch" if target.backend == "numba" else "numba"
    expected = case.ours(make_params(None, mode.dtype), backend=other, **options)
    exact = target.backend != "triton" and target.device == "cpu"  # others have their own `pow`
    check = assert_identical if exact or mode.dtype != torch.float64 else assert_close
    check(params_of(train(ours, 3)), params_of(train(expected, 3)))
    if exact:
        assert_identical(snapshot(ours), snapshot(expected))


@given(weights=ANY_LAYOUT, grads=ANY_LAYOUT, state=ANY_LAYOUT, loaded=st.booleans())
def test_elements_pair_by_logical_index(weights, grads, state, loaded):
    params = [nn.Parameter(weights(param.detach())) for param in make_params()]
    ours, theirs = train(ADAMW.ours(params), 1), train(ADAMW.torchs(make_params()), 3)
    saved = ours.state_dict()
    for entry in saved["state"].values() if loaded else ours.state.values():
        entry["exp_avg"] = state(entry["exp_avg"])
    if loaded:
        ours.load_state_dict(saved)
    for step in (1, 2):
        give_grads(params, step)
        for param in params:
            param.grad = grads(param.grad.contiguous())
        ours.step()
    assert_close(snapshot(ours), snapshot(theirs))


def test_expanded_gradients_and_state():
    params, twins = make_params(), make_params()
    ours, theirs = train(NESTEROV.ours(params), 1), train(NESTEROV.torchs(twins), 1)
    for param, twin in zip(params, twins, strict=True):
        param.grad, twin.grad = torch.tensor(0.5).expand_as(param), torch.full_like(twin, 0.5)
        ours.state[param]["momentum_buffer"] = torch.tensor(2.0).expand_as(param)
        theirs.state[twin]["momentum_buffer"].fill_(2.0)
    ours.step()
    theirs.step()
    assert_close(snapshot(ours), snapshot(theirs))


@each("mode", [FP32, EIGHT_BIT, Mode(torch.bfloat16)])
def test_channels_last_stays_on_the_fast_path(mode):
    params = [nn.Parameter(channels_last(x.detach())) for x in make_params(None, mode.dtype)]
    ours = train(ADAMW.ours(params, **mode.options), 3)
    assert {choice.backend for choice in ours.backends().values()} == {"numba"}
    expected = params_of(train(ADAMW.torchs(make_params()), 3))
    for param, twin in zip(params, expected, strict=True):
        actual = ours.full_state(param).get("master_weight", param)
        torch.testing.assert_close(actual, twin, rtol=0, atol=1e-6 if mode is FP32 else 4e-3)


@each("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_gradient_of_another_dtype(dtype, target):
    params = make_params(target)
    ours = train(ADAMW.ours(params, target), 1)
    give_grads(params, 1)
    for param in params:
        grad, param.grad, param.grad_dtype = param.grad, None, dtype
        param.grad = grad.to(dtype)
    ours.step()
    assert_close(params, params_of(train(ADAMW.torchs(make_params()), 2)))


@each("threads", [1, 2, 3])
@each("mode", [FP32, EIGHT_BIT])
def test_every_element_is_updated_exactly_once(mode, threads, target, set_threads):
    set_threads(threads)
    sizes = [1, 15, 16, 17, 127, 128, 129, 8191, 8192, 8193]
    shapes = [(0,), (), (3, 0), *((2, n) for n in sizes), (0, 40), (40_000,), (2, 0, 2)]
    room = [torch.zeros(int(np.prod(shape)) + 2, device=target.device) for shape in shapes]
    params = [nn.Parameter(x[1:-1].view(shape)) for x, shape in zip(room, shapes, strict=True)]
    for param in params:
        param.grad = torch.ones_like(param)
    ours = optim.SGD(params, 1, 0.5, max_grad_norm=1e9, backend=target.backend, **mode.options)
    ours.step()
    assert ours.grad_norm.item() ** 2 == pytest.approx(sum(x.numel() for x in params), rel=1e-12)
    for padded in room:
        assert padded.tolist() == [0] + [-1] * (len(padded) - 2) + [0]


@pytest.mark.huge
def test_more_than_two_to_the_31_elements(target):
    weight = nn.Parameter(torch.zeros(2**31 + 17, dtype=torch.bfloat16, device=target.device))
    weight.grad = torch.ones_like(weight)
    optim.SGD([weight], lr=1, weight_bits=16, backend=target.backend).step()
    assert [x.item() for x in weight.aminmax()] == [-1, -1]


@each("case", TORCH_CASES)
def test_complex_parameters(case):
    def run(make):
        torch.manual_seed(0)
        param = nn.Parameter(torch.randn(3, 4, dtype=torch.complex64))
        optimizer = make([param])
        for _ in range(3):
            param.grad = torch.randn_like(param)
            optimizer.step()
        optimizer.load_state_dict(through_disk(optimizer.state_dict()))
        optimizer.step()
        return param

    assert_close(run(case.ours), run(case.torchs))


@each("extras", [{}, {"max_grad_norm": 1e9}])
@each("case", TORCH_CASES[:3])
def test_sparse_gradients(case, extras):
    def run(make):
        torch.manual_seed(0)
        table = nn.Embedding(9, 4, sparse=True)
        optimizer = make(table.parameters())
        optimizer.param_groups[0]["weight_decay"] = 0
        for rows in ([1, 1, 3], [3, 4], [0], [8, 1]):
            optimizer.zero_grad()
            table(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
            if rows == [0]:
                optimizer.load_state_dict(optimizer.state_dict())
        return table.weight

    assert_close(run(lambda params: case.ours(params, **extras)), run(case.torchs))


def test_adam_refuses_sparse_gradients_before_any_update():
    params = make_params()
    give_grads(params, 0)
    params[-1].grad = params[-1].grad.to_sparse()
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        optim.Adam(params).step()
    assert_identical(params, make_params())


@each("name", ["SGD", "Adam", "AdamW", "NAdam", "RMSprop", "RAdam"])
def test_differentiable_steps(name):
    def meta_gradient(package):
        start = noise((4,), 0, torch.float64).requires_grad_()
        grad = noise((4,), 1, torch.float64).requires_grad_()
        weight = start.clone()
        weight.grad = grad.clone()
        options = {"momentum": 0.9} if name == "SGD" else {}
        optimizer = getattr(package, name)([weight], lr=0.1, differentiable=True, **options)
        optimizer.step()
        if name == "SGD":  # torch detaches the first buffer
            optimizer.step()
        assert optimizer.state[weight]
        return torch.autograd.grad(weight.square().sum(), (start, grad))

    assert_identical(meta_gradient(optim), meta_gradient(torch.optim))


def test_a_tensor_subclass_gets_state_of_its_kind():
    from torch.testing._internal.two_tensor import TwoTensor

    def run(make):
        weight = nn.Parameter(TwoTensor(noise((5,), 0), noise((5,), 1)))
        optimizer = make([weight])
        for step in range(3):
            weight.grad = TwoTensor(noise((5,), 2 + step), noise((5,), 9 + step))
            optimizer.step()
        return weight.a, weight.b

    assert_close(run(ADAMW.ours), run(ADAMW.torchs))
