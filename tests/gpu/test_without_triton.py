"""What CUDA tensors get from the "torch" backend, shown on tensors that only claim to be there."""

import copy
import math
import sys
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from inertial import optim
from inertial.engine import choice, torch_backend, triton_backend
from tests.gpu.pretender import Pretender
from tests.optim.cases import (
    ADAMW,
    DAMPED,
    EIGHT_BIT,
    FP32,
    LION,
    SHAPES,
    TORCH_CASES,
    Case,
    Mode,
    assert_close,
    assert_identical,
    each,
    give_grads,
    make_params,
    params_of,
    snapshot,
    train,
)
from tests.optim.targets import TARGETS, Target

pytestmark = pytest.mark.filterwarnings("ignore:inertial is not using")
FUSED = [case for case in TORCH_CASES if case.name in ("SGD", "Adam", "AdamW")]
ALIKE = [(3, 150), (5,), (3, 150), (), (5,), (3, 150), (), (0,)]
BF16 = Mode(torch.bfloat16)


def pretenders(dtype=torch.float32, shapes=SHAPES):
    return [Pretender(param.detach()) for param in make_params(None, dtype, shapes)]


def choices(optimizer):
    return {(x.backend, x.twin) for x in optimizer.backends().values()}


@pytest.fixture(autouse=True)
def _not_by_default(monkeypatch):
    monkeypatch.setattr(choice, "TRITON_BY_DEFAULT", False)


@pytest.fixture
def by_default(monkeypatch):
    """Triton is the default, and has not been tried yet."""
    monkeypatch.setattr(choice, "TRITON_BY_DEFAULT", True)
    caches = triton_backend._compiler, triton_backend._compile_failure
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


needs_interpreter = pytest.mark.skipif(Target("triton") not in TARGETS, reason="no interpreter")


@needs_interpreter
def test_one_constant_makes_triton_the_default(by_default):
    with warnings.catch_warnings(action="error"):
        ours = train(ADAMW.ours(pretenders()), 2)
    assert choices(ours) == {("triton", None)}
    assert_identical(snapshot(ours), snapshot(train(ADAMW.ours(make_params()), 2)))


@pytest.mark.parametrize("fault", ["imported", pytest.param("compile", marks=needs_interpreter)])
def test_torch_takes_over_with_one_warning(fault, by_default, monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    if fault == "imported":
        monkeypatch.delitem(sys.modules, "inertial.engine.triton_compile", raising=False)
        monkeypatch.setitem(sys.modules, "triton", None)
    else:
        monkeypatch.setattr(triton_backend._compiler(), "load", fail)
    with pytest.warns(RuntimeWarning, match=f"Triton cannot (be )?{fault}") as caught:
        adamw, lion = (train(case.ours(pretenders()), 3) for case in (ADAMW, LION))
    assert len(caught) == 1
    assert (choices(adamw), choices(lion)) == ({("torch", "fused")}, {("torch", None)})
    assert_close(snapshot(adamw), snapshot(train(ADAMW.torchs(make_params()), 3)))
    assert_identical(snapshot(lion), snapshot(train(LION.ours(make_params()), 3)))
    with pytest.raises(RuntimeError, match="backend='triton' cannot serve it, because Triton"):
        train(ADAMW.ours(pretenders(), backend="triton"), 1)


@each("case", TORCH_CASES)
def test_float32_gets_torchs_own_step_and_no_warning(case):
    with warnings.catch_warnings(action="error"):
        ours = train(case.ours(pretenders()), 4)
    assert choices(ours) == {("torch", "fused" if case in FUSED else "default")}
    assert_close(snapshot(ours), snapshot(train(case.ours(make_params()), 4)))


@each("case", [ADAMW, Case("NAdam", {"lr": 0.01})])
def test_bfloat16_is_torchs_until_our_formats_are_asked_for(case):
    with pytest.warns(RuntimeWarning, match="rounds bfloat16 weights as torch does"):
        ours = train(case.ours(pretenders(torch.bfloat16)), 3)
    fused = {"fused": True} if case is ADAMW else {}
    theirs = Case(case.name, case.options | fused).torchs(make_params(None, torch.bfloat16))
    assert_identical(snapshot(ours), snapshot(train(theirs, 3)))

    exact = train(case.ours(make_params(None, torch.bfloat16)), 3)
    asked = train(case.ours(pretenders(torch.bfloat16), weight_bits=32), 3)
    assert_identical(snapshot(asked), snapshot(exact))
    resumed = case.ours([Pretender(x.detach().clone()) for x in params_of(exact)])
    resumed.load_state_dict(exact.state_dict())  # its extra bits are never thrown away
    assert_identical(snapshot(train(resumed, 1, 3)), snapshot(train(exact, 1, 3)))


def test_bfloat16_with_dampening_reaches_the_fused_kernel():
    assert choices(train(DAMPED.ours(pretenders(torch.bfloat16)), 1)) == {("torch", "fused")}


@each("on_device", [False, True])
@each("case", FUSED)
def test_clipping_and_averaging_keep_the_fused_kernel(case, on_device, request, monkeypatch):
    monkeypatch.setattr(torch_backend, "CLIPPED_AT_ONCE", 500)
    options = {"max_grad_norm": 0.5, "ema_decay": 0.9}

    def run(params):
        optimizer = case.ours(params, **options)
        for step in range(6):
            give_grads(params, step)
            if step in (0, 3):
                params[1].grad[0] = math.inf
            if step == 4:
                params[2].grad = None
            grads = copy.deepcopy([param.grad for param in params])
            optimizer.step()
            assert_identical([param.grad for param in params], grads)
        assert optimizer.skipped_steps == 2
        return optimizer

    with pytest.warns(RuntimeWarning, match="skipped"):
        expected = run(make_params(shapes=ALIKE))
        if on_device:
            request.getfixturevalue("norm_stays_a_tensor")
        ours = run(pretenders(shapes=ALIKE))
    assert choices(ours) == {("torch", "fused")}
    assert_close(snapshot(ours), snapshot(expected))
    assert_close(ours.grad_norm, expected.grad_norm)


@pytest.mark.parametrize(
    ("case", "steps", "change"),
    [
        (Case("SGD", {"max_grad_norm": 1.0}), 0, {}),
        (DAMPED, 1, {}),
        (Case("SGD", {"weight_bits": 16}), 1, {"weight_bits": 32}),
    ],
    ids=["stateless", "damped", "widened"],
)
def test_nothing_is_set_up_during_a_capture(case, steps, change, monkeypatch):
    """Each replay would set it up again."""
    ours = train(case.ours(pretenders(torch.bfloat16)), steps)
    ours.param_groups[0].update(change)
    give_grads(params_of(ours), steps)
    before, capturing = snapshot(ours), True
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    with pytest.raises(RuntimeError, match="Take a step first"):
        ours.step()
    assert_identical(snapshot(ours), before)
    capturing = False
    ours.step()
    capturing = True
    ours.step()


def test_the_norm_is_kept_where_a_replay_writes_it(norm_stays_a_tensor):
    ours = train(ADAMW.ours(pretenders(), max_grad_norm=1.0), 1)
    captured, first = ours._clipping._norm, ours.grad_norm
    value = first.item()
    train(ours, 1, 1)
    captured.fill_(7)  # as a replay does
    assert (ours.grad_norm.item(), first.item()) == (7, value)


def test_autograd_notices_a_fused_step():
    (weight,) = pretenders(shapes=[(3,)])
    loss = (weight * weight).sum()
    train(ADAMW.ours([weight]), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each("mode", [FP32, EIGHT_BIT, BF16, Mode(torch.float16, 8, 24)])
@each("case", [Case("NAdam", {"lr": 0.01}), LION])
def test_stacked_tensors_get_numbas_bits(case, mode):
    def run(params, backend):
        options = {"ema_decay": 0.9, "max_grad_norm": math.inf, **mode.options}
        optimizer = case.ours(params, backend=backend, **options)
        for step in range(4):
            give_grads(params, step)
            params[step].grad = None  # so that counts differ within a stack
            optimizer.step()
        return snapshot(optimizer)

    expected = run(make_params(None, mode.dtype, ALIKE), "numba")
    assert_identical(run(pretenders(mode.dtype, ALIKE), "torch"), expected)


def test_parameters_on_one_storage_are_not_stacked():
    memory = torch.zeros(4)
    params = [Pretender(memory), Pretender(memory)]
    for param in params:
        param.grad = torch.ones(4)
    optim.Lion(params, lr=1).step()
    assert memory.tolist() == [-2] * 4


class Launches(TorchDispatchMode):
    """Counts work on the "meta" device, and fails on what would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        if any(x.is_meta for x in tensors):
            self.count += not function.is_view
            copies = any(word in str(function) for word in ("copy", "where", "stack"))
            assert not any(x.is_cpu and (copies or x.dim()) for x in tensors), function
        return result


def launches_on_meta(make, count, dtype):
    params = [Pretender(torch.empty(3, 150, dtype=dtype, device="meta")) for _ in range(count)]
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer = make(params)
    optimizer._clipping.note = lambda norm: None  # nothing can be copied out of "meta"
    optimizer.step()
    with Launches() as seen:
        optimizer.step()
    return seen.count


@each("mode", [FP32, Mode(torch.float16, 8, 24)])
def test_the_interpreter_never_waits_and_tensors_share_launches(mode, norm_stays_a_tensor):
    def make(params):
        return optim.NAdam(params, capturable=True, ema_decay=0.9, max_grad_norm=1, **mode.options)

    assert launches_on_meta(make, 2, mode.dtype) == launches_on_meta(make, 20, mode.dtype) > 0


def test_counts_on_the_host_make_no_device_wait_either():
    assert launches_on_meta(partial(optim.Lion, ema_decay=0.9), 2, torch.bfloat16) > 0


@pytest.mark.parametrize(
    "backend", [None, "torch", pytest.param("triton", marks=needs_interpreter)]
)
def test_a_rate_on_the_device_is_read_at_each_step(backend):
    rate = Pretender(torch.tensor(0.5), requires_grad=False)
    (weight,) = pretenders(shapes=[(3,)])
    weight.data.zero_()
    weight.grad = torch.ones(3)
    ours = optim.SGD([weight], lr=rate, backend=backend)
    ours.step()
    rate.fill_(0.25)
    ours.step()
    ours.param_groups[0]["lr"] = 1.0
    ours.step()
    assert weight.tolist() == [-1.75] * 3


def test_numba_is_not_given_a_rate_that_it_cannot_read():
    weight = nn.Parameter(torch.zeros(3))
    weight.grad = torch.ones(3)
    optim.SGD([weight], lr=Pretender(torch.tensor(0.5), requires_grad=False)).step()
    assert weight.tolist() == [-0.5] * 3
