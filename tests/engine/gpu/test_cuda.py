"""What only a card can show: streams, graphs, a host that runs ahead, and several devices."""

import gc
import math
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from inertial import optim
from tests.optim.cases import (
    ADAMW,
    DAMPED,
    LION,
    MODES,
    NESTEROV,
    Case,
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
from tests.optim.targets import Target

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA card"),
    pytest.mark.filterwarnings("ignore:inertial is not using", "ignore:a step was skipped"),
]
CUDA = "cuda"
TRITON, DEFAULT = Target("triton", CUDA), Target(None, CUDA)
ON_CARD = [TRITON, Target("torch", CUDA), DEFAULT]
EXTRAS = [{}, {"max_grad_norm": 1.0}, {"max_grad_norm": 1.0, "ema_decay": 0.9, "state_bits": 8}]


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_the_card_busy():
    torch.cuda._sleep(400_000_000)  # clock cycles


def gradients(params, steps):
    return [
        [noise(x.shape, 100 * step + i, x.dtype).to(x.device) for i, x in enumerate(params)]
        for step in range(steps)
    ]


def step_with(optimizer, grads):
    for param, grad in zip(params_of(optimizer), grads, strict=True):
        param.grad = grad
    optimizer.step()


@each("dtype", [torch.float32, torch.bfloat16])
@each("extras", EXTRAS)
@each("case", [NESTEROV, ADAMW, LION])
@each("where", ON_CARD)
def test_a_step_never_waits(where, case, extras, dtype):
    ours = case.ours(make_params(where, dtype), where, **extras)
    first, second, bad = gradients(params_of(ours), 3)
    bad[0][0, 0] = math.nan
    step_with(ours, first)
    with never_waiting():
        step_with(ours, second)
        step_with(ours, bad)
    assert ours.skipped_steps == ("max_grad_norm" in extras)


@each("extras", EXTRAS)
def test_the_host_may_run_far_ahead_on_a_side_stream(extras):
    def run(waits):
        ours = ADAMW.ours(make_params(TRITON), TRITON, **extras)
        first, *later = gradients(params_of(ours), 40)
        step_with(ours, first)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_the_card_busy()
            for step, grads in enumerate(later):
                for grad in grads:
                    grad.mul_(2)  # a step on another stream would miss this
                ours.param_groups[0]["lr"] = 0.01 / (1 + step)
                step_with(ours, grads)
                if waits:
                    torch.cuda.synchronize()
        torch.cuda.synchronize()
        return snapshot(ours)

    assert_identical(run(waits=False), run(waits=True))


@each("extras", EXTRAS)
@each("case", [Case("AdamW", {"capturable": True}), Case("NAdam", {"capturable": True}), LION])
@each("where", ON_CARD)
def test_a_graph_replays_the_step(where, case, extras):
    def run(captured):
        rate = torch.tensor(0.01, device=CUDA)
        ours = case.ours(make_params(where), where, lr=rate, **extras)
        first, static, *later = gradients(params_of(ours), 7)
        later[1][0][0, 0] = math.nan if extras else 0
        step_with(ours, first)
        if captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step_with(ours, static)
        for step, grads in enumerate(later):
            rate.mul_(0.5)
            if captured and step != 2:  # an ordinary step may come between replays
                torch._foreach_copy_(static, grads)
                graph.replay()
            else:
                step_with(ours, grads)
        assert ours.skipped_steps == bool(extras)
        return [*snapshot(ours), {"norm": ours.grad_norm}]

    assert_identical(run(captured=True), run(captured=False))


@each("where", ON_CARD)
def test_dampening_is_captured_after_one_step(where):
    ours, expected = (train(DAMPED.ours(make_params(where), where), 1) for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for _ in range(2):
        graph.replay()
        expected.step()
    assert_identical(snapshot(ours), snapshot(expected))


def test_a_graph_outlives_its_plan():
    weight = nn.Parameter(torch.zeros(5000, device=CUDA))
    weight.grad = torch.ones_like(weight)
    ours, graph = optim.SGD([weight], lr=1, backend="triton"), torch.cuda.CUDAGraph()
    ours.step()
    with torch.cuda.graph(graph):
        ours.step()
    del ours
    gc.collect()
    litter = [torch.full((64,), -1, device=CUDA) for _ in range(1000)]
    graph.replay()
    assert weight.unique().tolist() == [-2]
    assert torch.cat(litter).unique().tolist() == [-1]


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@each("where", ON_CARD)
def test_the_first_step_cannot_be_captured(where):
    ours = ADAMW.ours(make_params(where), where)
    give_grads(params_of(ours), 0)
    with pytest.raises(RuntimeError, match="Take a step first"):  # noqa: SIM117
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            ours.step()
    assert not ours.state


@each("mode", MODES)
@each("where", ON_CARD[:2])
def test_checkpoints_move_between_cpu_and_card(where, mode):
    def moved(source, target):
        params = [nn.Parameter(x.detach().to(target.device, copy=True)) for x in params_of(source)]
        receiver = ADAMW.ours(params, target, ema_decay=0.9, **mode.options)
        receiver.load_state_dict(through_disk(source.state_dict()))
        assert_identical(snapshot(receiver), snapshot(source))
        return receiver

    home = train(ADAMW.ours(make_params(None, mode.dtype), ema_decay=0.9, **mode.options), 2)
    back = moved(train(moved(home, where), 2, 2), Target("numba"))
    assert_close(params_of(train(back, 1, 4)), params_of(train(home, 3, 2)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two cards")
@each("where", ON_CARD)
def test_each_tensor_is_stepped_on_its_own_card(where):
    params = [nn.Parameter(x.detach().to(f"cuda:{i % 2}")) for i, x in enumerate(make_params())]
    rate = torch.tensor(0.01, device="cuda:0")
    train(ADAMW.ours(params, where, lr=rate, max_grad_norm=1.0), 3)
    assert torch.cuda.current_device() == 0
    assert_close(params, params_of(train(ADAMW.ours(make_params(), max_grad_norm=1.0), 3)))


@each("where", ON_CARD)
def test_cpu_and_card_share_one_norm(where):
    params = make_params()
    params[0] = nn.Parameter(params[0].detach().to(CUDA))
    groups = [{"params": params[:1], "backend": where.backend}, {"params": params[1:]}]
    ours = train(ADAMW.ours(groups, max_grad_norm=1.0), 3)
    assert_close(params, params_of(train(ADAMW.ours(make_params(), max_grad_norm=1.0), 3)))
    assert ours.grad_norm > 1
