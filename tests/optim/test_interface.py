"""What scripts written for torch.optim rely on."""

import inspect
import math
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from inertial import optim
from inertial.rules import Buffer, Scalar, maximum, minimum, rule, sign, sqrt, where
from tests.optim.cases import (
    ADAMW,
    DAMPED,
    TORCH_CASES,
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

TWINNED = ["SGD", "Adam", "AdamW", "NAdam", "RMSprop", "RAdam"]


@each("name", TWINNED)
def test_arguments_and_defaults_are_torchs(name):
    ours, theirs = getattr(optim, name), getattr(torch.optim, name)
    mine = [(x.name, x.kind, x.default) for x in inspect.signature(ours).parameters.values()]
    expected = [(x.name, x.kind, x.default) for x in inspect.signature(theirs).parameters.values()]
    assert mine[: len(expected)] == expected
    assert issubclass(ours, theirs)
    assert theirs(make_params()).defaults.items() <= ours(make_params()).defaults.items()


def test_every_other_name_is_torchs():
    from inertial.optim.lr_scheduler import StepLR
    from inertial.optim.swa_utils import AveragedModel

    from inertial.optim import Adagrad

    assert (Adagrad, StepLR) == (torch.optim.Adagrad, torch.optim.lr_scheduler.StepLR)
    assert AveragedModel is torch.optim.swa_utils.AveragedModel
    for name in set(torch.optim.__all__) - {*TWINNED, "Muon"}:
        assert getattr(optim, name) is getattr(torch.optim, name)
    with pytest.raises(AttributeError, match="Adamm"):
        _ = optim.Adamm


@each("flag", ["foreach", "fused"])
@each("case", TORCH_CASES)
def test_foreach_and_fused_change_nothing(case, flag):
    flagged = train(case.ours(make_params(), **{flag: True}), 2)
    assert_identical(snapshot(flagged), snapshot(train(case.ours(make_params()), 2)))
    assert not hasattr(flagged, "_step_supports_amp_scaling")


BAD_OPTIONS = [
    ("SGD", {"lr": -1}, r"learning rate: -1; it must be in \[0, inf\)"),
    ("SGD", {"lr": math.nan}, "learning rate: nan"),
    ("SGD", {"lr": torch.ones(2)}, "1-element"),
    ("SGD", {"dampening": 2}, r"dampening value: 2; it must be in \[0, 1\]"),
    ("SGD", {"nesterov": True}, "Nesterov momentum requires"),
    ("Adam", {"betas": (0.9, 1.0)}, r"index 1: 1.0; it must be in \[0, 1\)"),
    ("Adam", {"betas": 0.9}, "must be a pair"),
    ("Lion", {"betas": (0.9, 0.9, 0.9)}, "must be a pair"),
    ("AdamW", {"eps": -1e-8}, "epsilon value: -1e-08"),
    ("NAdam", {"momentum_decay": -1}, "momentum_decay value: -1"),
    ("Lion", {"weight_decay": -0.1}, "weight_decay value: -0.1"),
    ("RMSprop", {"alpha": 1.5}, r"alpha value: 1.5; it must be in \[0, 1\]"),
    ("AdEMAMix", {"betas": (0.9, 0.99)}, "needs three numbers"),
    ("AdEMAMix", {"betas": (0.9, 0.99, 1)}, r"betas\[2\] value: 1"),
    ("AdEMAMix", {"alpha_warmup": -1}, "alpha_warmup value: -1"),
    ("AdEMAMix", {"cautious": True}, "does not support cautious=True"),
    ("AdamWScheduleFree", {"betas": (0.0, 0.9)}, r"index 0: 0.0; it must be in \(0, 1\)"),
    ("SGDScheduleFree", {"momentum": 0}, r"momentum value: 0; it must be in \(0, 1\)"),
    ("Prodigy", {"d0": 0}, r"d0 value: 0; it must be in \(0, inf\)"),
    ("Prodigy", {"slice_p": 11}, "does not support slice_p=11"),
    ("LAMB", {"caution": True}, "does not support caution=True"),
    ("LARS", {"nesterov": True}, "Nesterov momentum requires"),
    ("QHM", {"nu": 1.5}, "nu value: 1.5"),
    ("QHM", {"momentum": 1}, r"momentum value: 1; it must be in \[0, 1\)"),
    ("AdamW", {"max_grad_norm": 0}, "Use None"),
    ("AdamW", {"max_grad_norm": -1}, r"-1; it must be in \(0, inf\]"),
    ("AdamW", {"ema_decay": 1.1}, "ema_decay value: 1.1"),
    ("AdamW", {"state_bits": 4}, r"state_bits: 4.*\(32, 16, 8\)"),
    ("AdamW", {"weight_bits": 8}, r"weight_bits: 8.*\(32, 24, 16\)"),
    ("AdamW", {"backend": "cuda"}, "backend: 'cuda'"),
    ("AdamW", {"gradients": "sharded"}, "gradients"),
    ("AdamW", {"differentiable": True, "state_bits": 8}, "has no state_bits"),
]


@pytest.mark.parametrize(("name", "options", "message"), BAD_OPTIONS)
def test_bad_options_raise_at_construction(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(optim, name)(make_params(), **options)
    if "nesterov" not in options:  # like torch, a group may wait for a scheduler's momentum
        with pytest.raises(ValueError, match=message):
            getattr(optim, name)([{"params": make_params(), **options}])


def test_wrong_kinds_of_argument():
    with pytest.raises(TypeError, match="lr must be a number"):
        optim.AdamW(make_params(), lr="1e-3")
    with pytest.raises(TypeError, match="unexpected keyword argument 'statebits'"):
        optim.AdamW(make_params(), statebits=8)


def test_each_parameters_backend_and_the_reason():
    dense, gappy = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(8)[::2])
    ours = optim.SGD([("dense", dense), ("gappy", gappy)])
    choices = ours.backends()
    assert (choices[dense].backend, choices[gappy].backend) == ("numba", "torch")
    assert "not packed" in choices[gappy].reason
    assert not ours.state
    ours.param_groups[0]["backend"] = "numba"
    give_grads([dense, gappy], 0)
    with pytest.raises(RuntimeError, match=r"'gappy'.*backend='numba' cannot serve it.*not packed"):
        ours.step()
    assert dense.tolist() == [1] * 4


def test_the_kernel_can_be_printed_and_computes_in_float32():
    params = make_params()
    sweep = optim.AdamW(params).kernel(params[0]).partition("for each weight")[2]
    assert "sqrt" in sweep
    assert "store(exp_avg_sq" in sweep
    assert "float64" not in sweep


class Logged(optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@each("kind", [optim.AdamW, Logged])
def test_hooks_fire_once_around_the_closure(kind):
    params, events = make_params(), []
    ours = kind(params)

    def closure():
        events.append("closure")
        loss = sum(param.sum() for param in params)
        loss.backward()
        return loss

    ours.register_step_pre_hook(lambda _, args, kwargs: events.append(("pre", args[1:], kwargs)))
    ours.register_step_post_hook(lambda *_: events.append("post"))
    with torch.no_grad():
        loss = ours.step(closure)
        ours.step(closure=closure)
    assert events[:3] == [("pre", (closure,), {}), "closure", "post"]
    assert events[3:] == [("pre", (), {"closure": closure}), "closure", "post"]
    assert loss == sum(param.sum() for param in make_params())
    assert ours.state[params[0]]["step"] == 2


def test_global_hooks_and_the_profiler_see_the_step():
    from torch.optim.optimizer import register_optimizer_step_post_hook

    ours, seen = optim.Lion(make_params()), []
    with register_optimizer_step_post_hook(lambda optimizer, *_: seen.append(optimizer)):
        train(ours, 1)
    with torch.profiler.profile() as profile:
        train(ours, 1)
        ours.zero_grad()
    assert seen == [ours]
    names = {event.name for event in profile.events()}
    assert {"Optimizer.step#Lion.step", "Optimizer.zero_grad#Lion.zero_grad"} <= names


def test_zero_grad():
    ours = train(optim.AdamW(make_params()), 1)
    ours.zero_grad(set_to_none=False)
    assert not any(param.grad.any() for param in params_of(ours))
    ours.zero_grad()
    assert [param.grad for param in params_of(ours)] == [None] * 3


@each("unscale", [False, True])
@each("case", [DAMPED, ADAMW])
def test_an_overflow_under_grad_scaler_leaves_no_trace(case, unscale):
    def run(make, overflow_first):
        params = make_params()
        optimizer, scaler = make(params), torch.amp.GradScaler("cpu", init_scale=4.0)
        for factor in [math.inf] * overflow_first + [1.0, 2.0]:
            optimizer.zero_grad()
            scaler.scale(sum((factor * param.square()).sum() for param in params)).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return optimizer

    assert_identical(snapshot(run(case.ours, True)), snapshot(run(case.ours, False)))
    assert_close(params_of(run(case.ours, True)), params_of(run(case.torchs, False)))


@each("compiled", ["model", "step"])
def test_torch_compile(compiled):
    def run(make, compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        optimizer, data = make(model.parameters()), torch.randn(5, 4)
        schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        forward = compile(model) if compiled == "model" else model

        def iteration():
            optimizer.zero_grad()
            forward(data).square().mean().backward()
            optimizer.step()
            return model(data)  # must see the new weights

        iteration = compile(iteration) if compiled == "step" else iteration
        return [(iteration().detach(), schedule.step())[0] for _ in range(4)]

    ours = run(ADAMW.ours, lambda function: torch.compile(function, backend="aot_eager"))
    assert_close(ours, run(ADAMW.torchs, lambda function: function))


def optimizer_for(update, params, backend=None, **state):
    kind = type("Custom", (optim.FusedOptimizer,), {"rule": rule(**state)(update)})
    return kind(params, {"lr": 0.5}, backend=backend)


def test_a_rule_may_keep_the_old_weight_and_a_scalar(target):
    def polyak(weight, grad, state, options):
        change = where(state.step > 1, weight - state.previous, 0)
        kept = {"previous": weight, "count": state.count + 2}
        return weight - options.lr * grad + 0.9 * change, kept

    state = {"previous": Buffer(), "count": Scalar(start=1)}
    ours = train(optimizer_for(polyak, make_params(target), target.backend, **state), 4)
    assert_close(params_of(ours), params_of(train(torch.optim.SGD(make_params(), 0.5, 0.9), 4)))
    assert ours.state[params_of(ours)[0]]["count"] == 9


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda w, g, s, o: (w if g > 0 else g, {}), "use where"),
        (lambda w, g, s, o: (w if o.lr > 1 else g, {}), "use where"),
        (lambda w, g, s, o: (w, {"typo": g}), "does not declare.*typo"),
        (lambda w, g, s, o: (w - g**0.3, {}), "only to the powers"),
        (lambda w, g, s, o: (w, {"count": g}), "declared a Scalar"),
    ],
)
def test_a_rule_that_cannot_be_traced_says_why(update, message):
    with pytest.raises(TypeError, match=message):
        train(optimizer_for(update, make_params(), count=Scalar()), 1)


def test_a_rule_cannot_take_a_name_that_kernels_use():
    params = make_params(None, torch.bfloat16)
    ours = optim.Adam(params, state_bits=8, ema_decay=0.9, max_grad_norm=1.0)
    taken = {
        *re.findall(r"(?:load|store)\((\w+)\[", ours.kernel(params[0])),
        *("size", "row_length", "key", "first", "sums", "stack_0"),
        *train(ours, 1).state_dict()["state"][0],
    }
    for name in taken - ours.rule.state.keys():
        with pytest.raises(ValueError, match=name):
            rule(**{name: Buffer()})


@pytest.mark.parametrize(
    "expression",
    [
        lambda w, g, s, o: ((g > 0) > (w > 0)) * 1.0,
        lambda w, g, s, o: maximum(g > 0, w > 0) * 1.0,
        lambda w, g, s, o: where((g > 0) & o.flag | ~(w < 0), w, -g),
        lambda w, g, s, o: where(sqrt(0.5) < g, minimum(w, o.lr), sign(w) * abs(g) ** -0.5),
        lambda w, g, s, o: w * s.fixed + g**3 * o.betas[2] ** s.step,
    ],
)
def test_a_rule_gives_what_numpy_does(expression, target):
    update = rule(fixed=Scalar(start=3))(lambda *args: (expression(*args), {}))
    (param,) = make_params(target, torch.float64, [(40,)])
    options = {"lr": 0.5, "flag": True, "betas": (0.1, 0.2, 0.3)}
    ours = type("Custom", (optim.FusedOptimizer,), {"rule": update})(
        [param], options, backend=target.backend
    )
    weight, grad = param.detach().cpu().numpy().copy(), noise((40,), 1000, torch.float64).numpy()
    expected = expression(
        weight, grad, SimpleNamespace(fixed=3, step=1), SimpleNamespace(**options)
    )
    assert params_of(train(ours, 1))[0].tolist() == pytest.approx(expected, rel=1e-12)


def test_a_flag_of_torchs_that_a_rule_lacks_is_refused():
    with pytest.raises(ValueError, match="Lion does not support maximize"):
        optim.Lion([{"params": make_params(), "maximize": True}])


def test_classes_import_from_modules_named_as_torchs():
    from inertial.optim.adagrad import Adagrad
    from inertial.optim.adamw import AdamW, adamw
    from inertial.optim.sgd import SGD

    assert (AdamW, SGD, Adagrad) == (optim.AdamW, optim.SGD, torch.optim.Adagrad)
    assert adamw.__module__ == "torch.optim.adamw"


@each("flag", ["foreach", "fused"])
def test_classes_that_torch_lacks_take_its_hints_too(flag):
    flagged = train(optim.Lion(make_params(), **{flag: True}), 2)
    assert_identical(snapshot(flagged), snapshot(train(optim.Lion(make_params()), 2)))


@each("name", ["AdamW", "NAdam", "Lion"])
def test_betas_may_be_any_sequence(name):
    kind, betas = getattr(optim, name), pytest.importorskip("omegaconf").ListConfig([0.8, 0.9])
    expected = snapshot(train(kind(make_params(), betas=(0.8, 0.9)), 2))
    for ours in kind(make_params(), betas=betas), kind([{"params": make_params(), "betas": betas}]):
        train(ours, 1).load_state_dict(through_disk(ours.state_dict()))
        assert_identical(snapshot(train(ours, 1, 1)), expected)
    with pytest.raises(ValueError, match="beta parameter at index 1"):
        kind(make_params(), betas=type(betas)([0.8, 1.5]))


@each("way", ["given", "assigned", "appended"])
@each("case", TORCH_CASES)
def test_groups_may_be_taken_over_from_torchs_optimizer(case, way):
    theirs, expected = train(case.torchs(make_params()), 2), train(case.torchs(make_params()), 4)
    groups = theirs.param_groups if way == "given" else make_params(shapes=[(1,)])
    ours = getattr(optim, case.name)(groups, ema_decay=0.9)
    if way == "assigned":
        ours.param_groups = theirs.param_groups
    elif way == "appended":
        ours.param_groups.insert(0, theirs.param_groups[0])
    ours.state = theirs.state
    assert ours.ema_decay == 0.9
    train(ours, 1, 2).load_state_dict(through_disk(ours.state_dict()))
    assert_close(params_of(train(ours, 1, 3))[:3], params_of(expected))


@each("name", ["ema_decay", "max_grad_norm", "lr", "weight_decay"])
def test_a_pair_in_place_of_a_number_is_refused_at_once(name):
    with pytest.raises(TypeError, match=f"{name} must be a number"):
        optim.Lion(make_params(), **{name: (0.9, 0.99)})
    with pytest.raises(TypeError, match=f"{name} must be a number"):
        optim.AdamW([{"params": make_params(), name: [0.9]}])
