"""The Triton backend's own loop, on a card if there is one and otherwise interpreted."""

import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from inertial import optim
from inertial.engine.backends.triton import sweep, uploads
from inertial.rules import Buffer, Scalar, maximum, minimum, rule, sign, sqrt, where
from tests.engine.gpu.pretender import Pretender, pretenders
from tests.optim.cases import (
    ADAMW,
    DAMPED,
    EIGHT_BIT,
    FP32,
    NESTEROV,
    Mode,
    assert_identical,
    each,
    give_grads,
    make_params,
    noise,
    params_of,
    snapshot,
    train,
)
from tests.optim.targets import TARGETS

pytest.importorskip("triton")
TRITON = next(target for target in TARGETS if target.backend == "triton")


def beside_numba(case, mode, shapes, **extras):
    options = {**mode.options, **extras}
    return (
        case.ours(make_params(TRITON, mode.dtype, shapes), TRITON, **options),
        case.ours(make_params(None, mode.dtype, shapes), backend="numba", **options),
    )


@each("mode", [FP32, EIGHT_BIT, Mode(torch.bfloat16, 8, 24), Mode(torch.float16, 16, 16)])
def test_whole_and_ragged_tiles_have_numbas_bits(mode):
    shapes = [(1024,), (0,), (1025,), (2040,), (9, 136), (0, 40), (3, 129), (2, 32)]
    ours, expected = (train(x, 2) for x in beside_numba(ADAMW, mode, shapes))
    assert_identical(snapshot(ours), snapshot(expected))


def test_more_tensors_than_a_warp_each_keep_their_own_count():
    pair = beside_numba(ADAMW, FP32, [(4,)] * 35)
    for optimizer in pair:
        for step in range(3):
            give_grads(params_of(optimizer), step)
            for param in params_of(optimizer)[step :: step + 2] if step else []:
                param.grad = None
            optimizer.step()
    assert_identical(*map(snapshot, pair))


def test_a_gradient_may_lose_its_alignment_between_steps():
    pair = beside_numba(NESTEROV, FP32, [(1100,)], max_grad_norm=1e9)
    for optimizer in pair:
        (param,) = params_of(optimizer)
        room = noise((1104,), 5).to(param.device)
        for offset in (0, 1, 4, 2):
            param.grad = room[offset : offset + 1100]
            optimizer.step()
    assert_identical(*map(snapshot, pair))
    assert pair[0].grad_norm.item() == pytest.approx(pair[1].grad_norm.item(), rel=1e-14)


class Work(TorchDispatchMode):
    """Counts Triton's launches, and the torch operations that a card would also have to run."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.launches, self.operations, self.uploads = 0, [], 0
        launch, upload = sweep.TritonSweep._launch, uploads.Staging.upload

        def count_launches(sweep, launches):
            self.launches += len(launches)
            with _disable_current_modes():  # the interpreter copies its arguments
                launch(sweep, launches)

        def count_uploads(*args):
            self.uploads += 1
            with _disable_current_modes():
                upload(*args)

        monkeypatch.setattr(sweep.TritonSweep, "_launch", count_launches)
        monkeypatch.setattr(uploads.Staging, "upload", count_uploads)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations += [] if function.is_view else [str(function)]
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("extras", "launches", "operations"),
    [({}, 2, []), ({"max_grad_norm": 1.0}, 4, ["aten.copy_.default"])],  # the count of skips
)
def test_a_step_takes_a_few_launches_however_many_tensors(
    extras, launches, operations, monkeypatch
):
    params = pretenders(shapes=[(n,) for n in range(1, 7)], target=TRITON)
    groups = [{"params": params[i : i + 2], "lr": 0.01 * (i + 1)} for i in (0, 2, 4)]
    ours = train(ADAMW.ours(groups, TRITON, **extras), 1)
    with Work(monkeypatch) as work:
        ours.step()
    assert (work.launches, work.operations, work.uploads) == (launches, operations, 0)
    give_grads(params, 1)
    params[0].data = params[0].data.clone()
    ours.param_groups[1]["lr"] = 0.5
    with Work(monkeypatch) as work:
        ours.step()
    assert (work.launches, work.operations, work.uploads) == (launches, operations, 1)


@each("mode", [FP32, EIGHT_BIT])
def test_the_device_skips_a_step_by_itself(mode):
    def make():
        params = pretenders(mode.dtype, [(2, 40), (3,)], TRITON)
        return DAMPED.ours(params, TRITON, max_grad_norm=1.0, ema_decay=0.9, **mode.options)

    ours = make()
    with pytest.warns(RuntimeWarning, match="skipped"):
        for step, bad in enumerate([math.nan, math.inf]):
            give_grads(params_of(ours), 9)
            params_of(ours)[0].grad[1, 3] = bad
            params_of(ours)[1].grad = None if step else params_of(ours)[1].grad
            ours.step()
            assert ours.skipped_steps == step + 1
            train(ours, 1, step)
    on_cpu = DAMPED.ours(
        make_params(shapes=[(2, 40), (3,)]), max_grad_norm=1.0, ema_decay=0.9, **mode.options
    )
    assert_identical(snapshot(ours), snapshot(train(on_cpu, 2)))
    assert ours.grad_norm.item() == pytest.approx(on_cpu.grad_norm.item(), rel=1e-14)


def test_a_captured_step_may_overwrite_the_options_at_any_time(monkeypatch):
    if TRITON.device == "cuda":
        pytest.skip("test_cuda.py captures real graphs")
    weight = nn.Parameter(torch.zeros(3))
    weight.grad = torch.ones(3)
    ours = optim.SGD([weight], lr=1, backend="triton")
    ours.step()
    copies, upload = [], uploads.Staging.upload
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        patch.setattr(uploads.Staging, "upload", lambda *args: copies.append(args))
        ours.step()
    ours.param_groups[0]["lr"] = 10.0
    ours.step()
    upload(*copies[0])  # as a replay does
    ours.step()
    assert weight.tolist() == [-22] * 3


def test_a_rate_on_the_device_needs_no_upload(monkeypatch):
    rate = Pretender(torch.tensor(0.5, device=TRITON.device), requires_grad=False)
    weight = nn.Parameter(torch.zeros(3, device=TRITON.device))
    weight.grad = torch.ones_like(weight)
    ours = optim.SGD([weight], lr=rate, backend="triton")
    ours.step()
    rate.fill_(0.25)
    with Work(monkeypatch) as work:
        ours.step()
    assert (work.uploads, weight.tolist()) == (0, [-0.75] * 3)


def test_a_pinned_buffer_is_used_again_only_once_its_copy_has_run(monkeypatch):
    class Event:
        has_run = False

        def __init__(self, device):
            events.append(self)

        def query(self):
            return self.has_run

        def record(self, stream):
            self.has_run = False

    events, target = [], torch.zeros(1, dtype=torch.int64, device=TRITON.device)
    monkeypatch.setattr(torch, "Event", Event)
    staging = uploads.Staging(target)
    for word in (1, 2):
        staging.upload(word.to_bytes(8, "little"), capturing=False)
    assert len(events) == 2
    events[0].has_run = True
    staging.upload((3).to_bytes(8, "little"), capturing=False)
    assert (len(events), target.item()) == (2, 3)


@rule(trace=Buffer(), fixed=Buffer(), heat=Scalar(start=2.0))
def every_primitive(weight, grad, state, options):
    trace = minimum(maximum(options.lr, state.trace + grad), math.inf)
    warm = (state.heat > 2) & (grad != 0)
    change = where(warm, sign(grad) * sqrt(abs(trace)), grad**2 / state.step**0.3)
    return weight - options.lr * change, {"trace": trace, "fixed": 0.5, "heat": state.heat * 1.5}


class EveryPrimitive(optim.FusedOptimizer):
    rule = every_primitive

    def __init__(self, params, **extras):
        super().__init__(params, {"lr": 0.25}, **extras)


@each("bits", [32, 8])
def test_a_rule_of_ones_own(bits):
    ours = EveryPrimitive(make_params(TRITON), backend="triton", state_bits=bits)
    expected = EveryPrimitive(make_params(), backend="torch", state_bits=bits)
    assert_identical(snapshot(train(ours, 2)), snapshot(train(expected, 2)))


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    weight = nn.Parameter(torch.ones(3))
    with pytest.raises(RuntimeError, match="only under TRITON_INTERPRET=1"):
        train(optim.SGD([weight], backend="triton"), 1)
    assert weight.tolist() == [1, 1, 1]
