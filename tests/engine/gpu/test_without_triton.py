"""What CUDA tensors get from the "torch" backend, shown on tensors that only claim to be there."""

import copy
import math
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from inertial import optim
from inertial.engine.backends.fallback import twins
from inertial.engine.backends.triton import check
from inertial.engine.step import ranks
from tests.engine.gpu.pretender import Pretender, pretenders, ways
from tests.optim.cases import (
    ADAMW,
    DAMPED,
    EIGHT_BIT,
    FP32,
    LION,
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
FUSED = [x for x in TORCH_CASES if x.name in ("SGD", "Adam", "AdamW") and x is not DAMPED]
ALIKE = [(3, 150), (5,), (3, 150), (), (5,), (3, 150), (), (0,)]
BF16 = Mode(torch.bfloat16)


@pytest.fixture(autouse=True)
def _triton_is_missing(request, monkeypatch):
    if "triton" not in request.node.name:
        monkeypatch.setattr(check, "_import_failure", lambda: "Triton cannot be imported")


needs_interpreter = pytest.mark.skipif(Target("triton") not in TARGETS, reason="no interpreter")


@each("case", FUSED)
def test_a_plain_float32_step_is_torchs_fused_one_with_no_warning(case):
    with warnings.catch_warnings(action="error"):
        ours = train(case.ours(pretenders()), 4)
    assert ways(ours) == {"FusedSweep"}
    assert_close(snapshot(ours), snapshot(train(case.ours(make_params()), 4)))


@pytest.mark.parametrize(
    ("case", "way"), [(Case("NAdam", {"lr": 0.01}), "TwinSweep"), (DAMPED, "InterpretedSweep")]
)
def test_torchs_other_steps_serve_where_they_give_the_same(case, way):
    with pytest.warns(RuntimeWarning, match="because Triton cannot be imported"):
        ours = train(case.ours(pretenders()), 4)
    assert ways(ours) == {way}
    assert_close(snapshot(ours), snapshot(train(case.ours(make_params()), 4)))


@each("case", [ADAMW, DAMPED])
def test_bfloat16_keeps_its_extra_bits_as_on_a_cpu(case):
    ours, expected = (
        train(case.ours(x), 3)
        for x in (pretenders(torch.bfloat16), make_params(None, torch.bfloat16))
    )
    assert_identical(snapshot(ours), snapshot(expected))
    assert "residual_bf16_32" in snapshot(ours)[0]


@each("case", FUSED)
def test_clipping_and_averaging_keep_the_fused_kernel(case, monkeypatch):
    monkeypatch.setattr(twins, "CLIPPED_AT_ONCE", 500)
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
        ours = run(pretenders(shapes=ALIKE))
    assert ways(ours) == {"FusedSweep"}
    assert_close(snapshot(ours), snapshot(expected))
    assert_close(ours.grad_norm, expected.grad_norm)


@pytest.mark.parametrize(
    ("case", "steps", "change"),
    [
        (Case("SGD", {"max_grad_norm": 1.0}), 0, {}),
        (Case("SGD", {"weight_bits": 16}), 1, {"weight_bits": 32}),
    ],
    ids=["stateless", "widened"],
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


def test_the_norm_is_kept_where_a_replay_writes_it():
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
def test_joined_tensors_get_numbas_bits(case, mode):
    def run(params, backend):
        options = {"ema_decay": 0.9, "max_grad_norm": math.inf, **mode.options}
        optimizer = case.ours(params, backend=backend, **options)
        for step in range(4):
            give_grads(params, step)
            params[step].grad = None  # so that counts differ among them
            optimizer.step()
        return snapshot(optimizer)

    expected = run(make_params(None, mode.dtype, ALIKE), "numba")
    assert_identical(run(pretenders(mode.dtype, ALIKE), "torch"), expected)


def test_parameters_on_one_storage_are_not_joined():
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
            # These would wait for a number on the CPU, or take its reciprocal.
            strict = any(word in str(function) for word in ("copy", "where", "stack", "div"))
            assert not any(x.is_cpu and (strict or x.dim()) for x in tensors), function
        return result


def launches_on_meta(make, count, dtype):
    shapes = [(rows, 150) for rows in range(1, count + 1)]
    params = [Pretender(torch.empty(shape, dtype=dtype, device="meta")) for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer = make(params)
    optimizer._clipping.note = lambda *_: None  # nothing can be copied out of "meta"
    optimizer.step()
    with Launches() as seen:
        optimizer.step()
    return seen.count


@each("mode", [FP32, Mode(torch.float16, 8, 24)])
def test_the_interpreter_never_waits_and_tensors_share_launches(mode):
    def make(params):
        return optim.NAdam(params, capturable=True, ema_decay=0.9, max_grad_norm=1, **mode.options)

    assert launches_on_meta(make, 2, mode.dtype) == launches_on_meta(make, 20, mode.dtype) > 0


def test_the_interpreter_divides_on_the_device():
    assert launches_on_meta(partial(optim.AdEMAMix, alpha_warmup=49), 2, torch.float32) > 0


def test_partitioned_gradients_are_summed_on_the_weights_own_card(monkeypatch):
    """NCCL refuses two ranks on one card, and a script need not make its own the current one."""
    devices = []
    monkeypatch.setattr(dist, "all_reduce", lambda total, group: devices.append(total.device.type))
    monkeypatch.setattr(dist, "get_backend_config", lambda _: "cuda:nccl")
    monkeypatch.setattr(ranks, "world_size", lambda: 2)
    launches_on_meta(
        partial(optim.Lion, max_grad_norm=1, gradients="partitioned"), 2, torch.float32
    )
    assert devices == ["meta", "meta"]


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
