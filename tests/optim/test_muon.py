"""Muon, against the exact answer that the SVD gives, and against torch's."""

import inspect
import math

import pytest
import torch
from torch import nn

from inertial import optim
from inertial.rules import newton_schulz
from inertial.rules.newton_schulz import POLAR_EXPRESS, orthogonalize
from tests.optim.cases import (
    MODES,
    MUON,
    assert_close,
    assert_identical,
    copies_of,
    each,
    give_grads,
    make_params,
    params_of,
    snapshot,
    through_disk,
    train,
)

TORCHS = ((3.4445, -4.7750, 2.0315),) * 5
MATRICES = [(6, 6), (4, 20), (20, 4), (4, 20), (1, 7)]


def oracle(matrix, triples=TORCHS, eps=1e-7):
    left, values, right = torch.linalg.svd(matrix.double().cpu(), full_matrices=False)
    values = values / max(values.norm(), eps)
    for a, b, c in triples:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def with_spectrum(shape, power):
    """A matrix whose singular values fall as i^-power."""
    left, right = (torch.linalg.qr(torch.randn(size, min(shape)))[0] for size in shape)
    return left * torch.arange(1.0, min(shape) + 1) ** -power @ right.T


def direction(grad, kind=optim.Muon, group=(), **options):
    """What one step at a rate of 1 takes from a weight of zeros."""
    weight = nn.Parameter(torch.zeros_like(grad))
    weight.grad = grad.clone()
    kind([{"params": [weight], **dict(group)}], lr=1.0, momentum=0.0, **options).step()
    return -weight.detach()


def error(actual, expected):
    return ((actual.cpu() - expected).norm() / expected.norm()).item()


def test_it_takes_torchs_arguments():
    ours, theirs = (inspect.signature(x).parameters for x in (optim.Muon, torch.optim.Muon))
    assert [(x.name, x.default) for x in ours.values()][:-1] == [
        (x.name, x.default) for x in theirs.values()
    ]
    assert issubclass(optim.Muon, torch.optim.Muon)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "weight_decay": 0.0, "ns_steps": 12},
        {"ns_coefficients": POLAR_EXPRESS, "adjust_lr_fn": "match_rms_adamw", "eps": 3.0},
    ],
    ids=["defaults", "plain", "polar"],
)
def test_steps_follow_the_equations(options, target):
    params = make_params(target, torch.float64, MATRICES)
    optimizer = optim.Muon(params, lr=0.1, momentum=0.8, backend=target.backend, **options)
    group = optimizer.param_groups[0]
    triples = options.get("ns_coefficients", TORCHS[:1] * group["ns_steps"])
    weights = [param.detach().cpu().clone() for param in params]
    means = [torch.zeros_like(weight) for weight in weights]
    for step in range(3):
        give_grads(params, step)
        optimizer.step()
        for weight, mean, param in zip(weights, means, params, strict=True):
            grad, (rows, columns) = param.grad.cpu(), param.shape
            mean.lerp_(grad, 0.2)
            ahead = grad.lerp(mean, 0.8) if group["nesterov"] else mean
            square = 0.04 * max(rows, columns) if group["adjust_lr_fn"] else max(1, rows / columns)
            weight *= 1 - 0.1 * group["weight_decay"]
            weight -= 0.1 * math.sqrt(square) * oracle(ahead, triples, group["eps"])
    torch.testing.assert_close(params, weights, rtol=0, atol=1e-10, check_device=False)


@each("power", [0.5, 1.5, 3])
@each("shape", [(48, 48), (32, 128), (400, 400), (200, 640)])
@each("onednn", {False, torch.backends.mkldnn.is_available()})
def test_it_is_closer_to_the_oracle_than_torch(shape, power, onednn, monkeypatch):
    monkeypatch.setattr(newton_schulz, "PREFERS_ONEDNN", onednn)
    grad = with_spectrum(shape, power)
    exact = oracle(grad)
    assert error(direction(grad), exact) < 5e-3
    if shape[0] < 100:  # float16 is CUDA's arithmetic, and slow on a CPU
        half = orthogonalize(grad[None].half(), TORCHS, 1e-7)[0]
        assert error(half, exact) < error(direction(grad, torch.optim.Muon), exact)


@each("dtype", [torch.float32, torch.float16])
@each("triples", [TORCHS, POLAR_EXPRESS, TORCHS * 4])
def test_rounding_errors_never_grow_past_the_largest_exact_value(triples, dtype):
    rank_one = [torch.ones(32, 128), torch.randn(32, 1) * torch.randn(128)]
    stack = torch.stack([*rank_one, with_spectrum((32, 128), 3), torch.randn(32, 128)])
    result = orthogonalize(stack.to(dtype), triples, 1e-7)
    assert torch.linalg.matrix_norm(result.float(), 2).max() < 1.25


def test_polar_express_takes_every_singular_value_near_to_one():
    values = torch.logspace(-3, 0, 500, dtype=torch.float64).view(-1, 1, 1)
    result = orthogonalize(values, POLAR_EXPRESS, eps=1.0)
    assert 0.83 < result.min() < result.max() < 1.15


@each("scale", [0.0, 1e-42, 1e-30, 1e-12, 1e12, 1e30, 1e37])
@each("eps", [0.0, 1e-7])
def test_gradients_of_any_size_give_finite_steps(scale, eps):
    grad = scale * torch.randn(8, 40)
    step = direction(grad, eps=eps)
    assert step.isfinite().all()
    if scale > 1e-38:
        assert error(step, oracle(grad, eps=eps)) < 1e-4
    assert scale or not step.any()


def test_autocast_and_cheap_products_do_not_spoil_it():
    grad = with_spectrum((32, 128), 3)
    with torch.autocast("cpu"):
        under_autocast = direction(grad)
    assert_identical(under_autocast, direction(grad))
    torch.set_float32_matmul_precision("medium")
    try:
        cheap = direction(grad)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert error(cheap, oracle(grad)) < error(direction(grad, torch.optim.Muon), oracle(grad))


@each("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_is_one_matrix(layout):
    grad = torch.randn(40, 2, 3, 3).contiguous(memory_format=layout)
    assert_close(direction(grad), direction(grad.flatten(1)).view(grad.shape))


def test_stacked_experts_are_separate_matrices():
    grad = torch.randn(3, 12, 5) * torch.tensor([1, 1e3, 1e-3]).view(3, 1, 1)
    assert_close(direction(grad, group={"stacked": True}), torch.stack([*map(direction, grad)]))


def test_empty_matrices_are_left_alone():
    params = make_params(shapes=[(0, 3), (3, 0), (3, 4)])
    alone = copies_of(params)[2]
    train(optim.Muon(params), 1)
    alone.grad = params[2].grad
    optim.Muon([alone]).step()
    assert_identical(params[2], alone)


@each("options", [{}, {"betas": (0.5, 0.7), "eps": 0.1, "amsgrad": True}])
def test_other_groups_get_adamw(options, target):
    groups = [{"params": make_params(target), "use_muon": False, **options}]
    ours = optim.Muon(groups, lr=0.1, backend=target.backend)
    theirs = torch.optim.AdamW(make_params(), 0.1, weight_decay=0.1, **{"eps": 1e-7, **options})
    assert_close(snapshot(train(ours, 3)), snapshot(train(theirs, 3)))


def test_one_bad_gradient_skips_the_step_of_both_rules():
    optimizer = train(MUON.ours(make_params(), max_grad_norm=1.0, ema_decay=0.5), 2)
    before = snapshot(optimizer)
    params_of(optimizer)[1].grad[0] = math.nan
    with pytest.warns(match="skip"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_the_average_covers_both_rules():
    model = nn.ParameterList(make_params())
    optimizer = MUON.ours(model, ema_decay=0.1)
    first = copies_of(params_of(train(optimizer, 1)))
    train(optimizer, 1, start=1)
    expected = [old.lerp(new, 0.9) for old, new in zip(first, model, strict=True)]
    assert_close(list(optimizer.ema_state_dict(model).values()), expected)


@each("mode", MODES)
def test_every_format_follows_float32_and_is_reported(mode):
    shapes = [(16, 150), (8, 4, 3, 3)]
    params, start = make_params(None, mode.dtype, shapes), make_params(shapes=shapes)
    report = optim.memory_report(params, optim.Muon, **mode.options)
    narrow = train(optim.Muon(params, lr=0.3, **mode.options), 3)
    exact = params_of(train(optim.Muon(copies_of(start), lr=0.3), 3))
    for param, expected, old in zip(params, exact, start, strict=True):
        assert error(param - old, expected - old) < 0.1
    tensors = [x for state in narrow.state.values() for x in state.values() if torch.is_tensor(x)]
    assert report.state == sum(x.nbytes for x in tensors)


def test_backward_step_is_backward_and_then_a_step():
    usual, fused = (MUON.ours(make_params()) for _ in range(2))
    for _ in range(2):
        losses = [sum(x.sin().sum() for x in params_of(side)) for side in (usual, fused)]
        losses[0].backward()
        usual.step()
        usual.zero_grad()
        fused.backward_step(losses[1])
    assert_close(snapshot(fused), snapshot(usual))


def test_edited_rows_keep_their_momentum_and_get_their_new_scale():
    (weight,) = make_params(shapes=[(6, 4)])
    optimizer = train(optim.Muon([weight], lr=0.1), 2)
    mean = optimizer.state[weight]["momentum_buffer"].clone()
    optimizer.edit_rows(weight, keep=[4, 1], append=torch.ones(7, 4))
    fresh = optim.Muon(copies_of([weight]), lr=0.1)
    fresh.state[params_of(fresh)[0]]["momentum_buffer"] = torch.cat(
        [mean[[4, 1]], torch.zeros(7, 4)]
    )
    assert_identical(params_of(train(optimizer, 1)), params_of(train(fresh, 1)))


@each("kinds", [(optim.Muon, torch.optim.Muon), (torch.optim.Muon, optim.Muon)])
def test_checkpoints_load_both_ways(kinds):
    saver = train(kinds[0](make_params(shapes=MATRICES), lr=0.01, momentum=0.8), 3)
    loader = kinds[1](copies_of(params_of(saver)))
    loader.load_state_dict(through_disk(saver.state_dict()))
    for ours, theirs in zip(*(snapshot(train(x, 1, 3)) for x in (saver, loader)), strict=True):
        assert_close(ours["momentum_buffer"], theirs["momentum_buffer"])
        torch.testing.assert_close(ours["weight"], theirs["weight"], rtol=0, atol=1e-3)  # bf16


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"params": torch.zeros(3)}, r"recipes\.muon_groups"),
        ({"params": torch.zeros(3, 3, dtype=torch.complex64)}, "complex"),
        ({"stacked": True}, "stacks of matrices"),
        ({"betas": (0.9, 0.99)}, "betas is only for groups"),
        ({"maximize": True}, "maximize"),
        ({"use_muon": False, "betas": (0.9, 1.0)}, "beta parameter at index 1"),
        ({"adjust_lr_fn": "rms"}, "rms is not supported"),
        ({"ns_steps": 100}, "ns_steps"),
        ({"ns_steps": 2.5}, "whole number"),
        ({"ns_coefficients": (1.0, 2.0)}, "exactly 3 values"),
        ({"ns_coefficients": (1.0, 2.0, math.nan)}, "exactly 3 values"),
        ({"ns_coefficients": POLAR_EXPRESS[:3]}, "each of the 5 passes"),
    ],
)
def test_a_bad_group_is_refused_and_not_added(group, message):
    optimizer = optim.Muon([torch.zeros(2, 2)])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": torch.zeros(3, 3), **group})
    assert len(optimizer.param_groups) == 1
