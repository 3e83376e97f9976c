"""What a CUDA tensor gets by default, and the check that a kernel must pass first."""

import sys
import warnings

import pytest
import torch

from inertial.engine.backends.triton import check, sweep
from tests.engine.gpu.pretender import pretenders, ways
from tests.optim.cases import (
    ADAMW,
    DAMPED,
    LION,
    Case,
    assert_close,
    assert_identical,
    each,
    make_params,
    snapshot,
    train,
)
from tests.optim.targets import TARGETS

pytest.importorskip("triton")
TRITON = next(target for target in TARGETS if target.backend == "triton")
SMALL = [(2, 40), (3,)]


def on_card(dtype=torch.float32):
    return pretenders(dtype, SMALL, TRITON)


@pytest.mark.parametrize(
    ("case", "dtype", "extras"),
    [
        (ADAMW, torch.bfloat16, {}),
        (ADAMW, torch.float32, {"max_grad_norm": 1.0}),
        (ADAMW, torch.float32, {"ema_decay": 0.9}),
        (Case("NAdam", {"lr": 0.01}), torch.float32, {}),
        (DAMPED, torch.float32, {}),
        (LION, torch.float32, {}),
    ],
    ids=str,
)
def test_triton_serves_all_that_torchs_fused_kernel_does_not(case, dtype, extras):
    with warnings.catch_warnings(action="error"):
        ours = train(case.ours(on_card(dtype), **extras), 2)
    assert ways(ours) == {"TritonSweep"}
    expected = train(case.ours(make_params(None, dtype, SMALL), **extras), 2)
    assert_identical(snapshot(ours), snapshot(expected))


# What is planted in the kernel's text, and what the check must then name.
FAULTS = {
    "arithmetic": (" - v", " + v", "wrong '(weight|exp_avg|ema)"),
    "a write past a ragged tail": ("lane < count // 1 * 1", "lane <= count", "wrong"),
    "a dropped vector": ("lane < count // 4 * 4", "lane < count - 4", "wrong"),
    "an average moved twice": ("(grad == 0) & ", "", "wrong 'ema"),
    "the norm": ("norm = tl.sqrt(total)", "norm = total", "wrong '(norm|totals)'"),
    "no compiler": ("def sweep(", "def sweep(]", "cannot compile or run its kernel .SyntaxError"),
}


@each("fault", FAULTS)
def test_a_wrong_kernel_never_touches_real_weights(fault, untried, monkeypatch):
    right, wrong, message = FAULTS[fault]
    load, extras = sweep.compiler().load, {"max_grad_norm": 1.0, "ema_decay": 0.9}

    def planted(source, device):
        return load(source._replace(text=source.text.replace(right, wrong)), device)

    monkeypatch.setattr(sweep.compiler(), "load", planted)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        lion, adamw = (train(case.ours(on_card(), **extras), 2) for case in (LION, ADAMW))
    assert len(caught) == 1
    assert (ways(lion), ways(adamw)) == ({"InterpretedSweep"}, {"FusedSweep"})
    for ours, case in (lion, LION), (adamw, ADAMW):
        assert_close(
            snapshot(ours), snapshot(train(case.ours(make_params(shapes=SMALL), **extras), 2))
        )
    with pytest.raises(RuntimeError, match="backend='triton' cannot serve it, because Triton"):
        train(LION.ours(on_card(), backend="triton", **extras), 1)


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "inertial.engine.backends.triton.compiler", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(check, "compiler", sweep.compiler.__wrapped__)
    monkeypatch.setattr(check, "_import_failure", check._import_failure.__wrapped__)
    with pytest.warns(RuntimeWarning, match="Triton cannot be imported"):
        assert ways(train(LION.ours(on_card()), 1)) == {"InterpretedSweep"}


def test_the_check_leaves_random_state_alone(untried):
    before = torch.get_rng_state()
    assert ways(train(LION.ours(on_card()), 1)) == {"TritonSweep"}
    assert torch.equal(torch.get_rng_state(), before)


def test_the_check_never_runs_during_a_capture(untried, monkeypatch):
    ours = LION.ours(on_card())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="while a CUDA graph is being captured"):
        ours.backends()
