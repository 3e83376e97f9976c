"""The methods that torch lacks give the results of the packages that they follow."""

import copy
import inspect

import pytest
import torch
from torch import nn

from benchmarks.references import reference
from inertial import optim
from tests.optim.cases import (
    Case,
    assert_identical,
    copies_of,
    each,
    make_params,
    noise,
    params_of,
    snapshot,
    started,
    through_disk,
)

DECAY = {"lr": 0.05, "weight_decay": 0.1}
WARM = {**DECAY, "warmup_steps": 3, "r": 0.5, "weight_lr_power": 1.5}
SOON = {"d0": 1e-3, "betas": (0.5, 0.9)}  # so that d rises within a few steps
MIX = {**DECAY, "betas": (0.8, 0.9, 0.99), "alpha": 3.0}
COMPARED = [
    Case("AdEMAMix", {**MIX, "alpha_warmup": 6, "beta3_warmup": 6}),
    Case("AdEMAMix", {**MIX, "decoupled_weight_decay": False}),
    Case("SGDScheduleFree", {"lr": 0.05}),
    Case("SGDScheduleFree", {**WARM, "momentum": 0.6}),
    Case("AdamWScheduleFree", {"lr": 0.05}),
    Case("AdamWScheduleFree", {**WARM, "betas": (0.6, 0.9), "eps": 0.1}),
    Case("Prodigy", {"weight_decay": 0.1}),
    Case("Prodigy", {**SOON, "use_bias_correction": True, "d_coef": 2.0, "growth_rate": 1.1}),
    Case("Prodigy", {**SOON, "lr": 0.5, "safeguard_warmup": True, "beta3": 0.7, "eps": 0.1}),
    Case("Prodigy", {**SOON, "betas": (0.0, 0.9), "weight_decay": 0.1, "decouple": False}),
    Case("LAMB", {"lr": 0.05, "max_grad_norm": None}),
    Case("LAMB", {**DECAY, "max_grad_norm": None, "decoupled_decay": True, "trust_clip": True}),
    Case("LAMB", {"bias_correction": False, "grad_averaging": False, "always_adapt": True}),
    Case("LARS", {**DECAY, "momentum": 0.9, "nesterov": True, "trust_coeff": 0.5, "eps": 0.1}),
    Case("LARS", {"lr": 0.02, "always_adapt": True, "trust_clip": True, "trust_coeff": 0.02}),
    Case("LARS", {**DECAY, "momentum": 0.9, "dampening": 0.3}),
]
ONE_OF_EACH = list({case.name: case for case in reversed(COMPARED)}.values())


def theirs_for(case, params):
    options = dict(case.options)
    if case.name == "AdEMAMix":
        options["t_alpha_beta3"] = options.pop("alpha_warmup", None)
        options["weight_decouple"] = options.pop("decoupled_weight_decay", True)
        options.pop("beta3_warmup", None)
    return started(reference(case.name)(params, **options))


def two_groups(params):
    return [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0}]


def with_a_zero_bias(target=None):
    params = make_params(target, torch.float64)
    params[1].detach().zero_()
    return params


def descend(optimizer, steps, start=0):
    """On a noisy quadratic, since Prodigy learns nothing from pure noise."""
    for step in range(start, start + steps):
        for index, param in enumerate(params_of(optimizer)):
            jitter = noise(param.shape, 100 * step + index).to(param)
            param.grad = param.detach() - 1 + 0.25 * jitter
        optimizer.step()
    return optimizer


def assert_agree(ours, theirs):
    # Like `clip_grad_norm_`, and unlike timm, our clipping adds 1e-6 to the norm.
    tolerance = 1e-8 if ours.max_grad_norm else 1e-11
    actual, expected = params_of(ours), params_of(theirs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_device=False)
    for mine, other in zip(ours.param_groups, theirs.param_groups, strict=True):
        for name in ours.rule.group_values:
            assert mine[name] == pytest.approx(other[name], rel=1e-9), name


@each("case", COMPARED)
def test_the_weights_and_group_values_are_the_references(case, target):
    ours = descend(case.ours(two_groups(with_a_zero_bias(target)), target), 10)
    theirs = descend(theirs_for(case, two_groups(with_a_zero_bias())), 10)
    assert_agree(ours, theirs)
    if case.name == "Prodigy":
        assert ours.param_groups[0]["d"] > 1.5 * ours.defaults["d0"]


@each("saved_at", [0, 4])
@each("case", ONE_OF_EACH)
def test_the_references_checkpoint_loads(case, saved_at):
    theirs = descend(theirs_for(case, two_groups(with_a_zero_bias())), saved_at)
    ours = getattr(optim, case.name)(two_groups(copies_of(params_of(theirs))))
    saved = through_disk(theirs.state_dict())
    untouched = copy.deepcopy(saved)
    ours.load_state_dict(saved)
    assert_identical(saved["state"], untouched["state"])
    assert [x.keys() for x in saved["param_groups"]] == [
        x.keys() for x in untouched["param_groups"]
    ]
    ours.max_grad_norm = case.options.get("max_grad_norm")
    assert_agree(descend(ours, 4, saved_at), descend(theirs, 4, saved_at))


@each("name", [case.name for case in ONE_OF_EACH if case.name != "AdEMAMix"])
def test_every_option_of_the_reference_is_taken_at_its_default(name):
    defaults = {x.name: x.default for x in inspect.signature(reference(name)).parameters.values()}
    del defaults["params"]
    ours = getattr(optim, name)
    assert ours(make_params(), **defaults).defaults == ours(make_params()).defaults
    own = inspect.signature(ours).parameters.values()
    positional = [x.name for x in own if x.kind == x.POSITIONAL_OR_KEYWORD][1:]
    assert positional == list(defaults)[: len(positional)]


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [("Prodigy", "slice_p", 11), ("LAMB", "caution", True), ("AdEMAMix", "fixed_decay", True)],
)
def test_a_checkpoint_with_an_option_that_we_lack_is_refused(name, option, value):
    theirs = descend(reference(name)(make_params(), **{option: value}), 1)
    ours = descend(getattr(optim, name)(make_params()), 1)
    before = snapshot(ours)
    with pytest.raises(ValueError, match=f"does not support {option}={value}"):
        ours.load_state_dict(theirs.state_dict())
    assert_identical(snapshot(ours), before)


def test_no_class_loads_anothers_checkpoint():
    names = "SGD", "AdamW", "Lion", "RMSprop", "RAdam", *(case.name for case in ONE_OF_EACH)
    for saver in names:
        saved = getattr(optim, saver)(make_params()).state_dict()
        for receiver in set(names) - {saver}:
            with pytest.raises(ValueError, match=f"is not {receiver}'s"):
                getattr(optim, receiver)(make_params()).load_state_dict(saved)


def test_prodigy_waits_through_a_rate_of_zero_and_through_zero_gradients():
    def run(kind):
        optimizer = kind(make_params(None, torch.float64), weight_decay=0.1, **SOON)
        for param in params_of(optimizer):
            param.grad = torch.zeros_like(param)
        optimizer.step()
        for step, lr in enumerate([0.0, 0.5, 1.0, 1.0, 0.0, 1.0, 1.0]):
            optimizer.param_groups[0]["lr"] = lr
            descend(optimizer, 1, step)
        return optimizer

    assert_agree(run(optim.Prodigy), run(reference("Prodigy")))


def test_a_prodigy_group_at_a_rate_of_zero_is_frozen_and_left_out_of_the_estimate():
    params, frozen = make_params(), nn.Parameter(noise((9,), 7))
    groups = [{"params": params}, {"params": [frozen], "lr": 0.0}]
    ours = descend(optim.Prodigy(groups, weight_decay=0.1, **SOON), 6)
    alone = descend(optim.Prodigy(make_params(), weight_decay=0.1, **SOON), 6)
    assert_identical(params_of(ours), [*params_of(alone), noise((9,), 7)])


def test_a_late_prodigy_group_joins_the_estimate():
    def run(kind):
        first, *rest = make_params(None, torch.float64)
        optimizer = descend(kind([first], **SOON), 5)
        optimizer.add_param_group({"params": rest})
        return descend(optimizer, 4, 5)

    ours, theirs = run(optim.Prodigy), run(reference("Prodigy"))
    theirs.param_groups[1]["k"] = 9  # which it never reads
    assert_agree(ours, theirs)
    with pytest.raises(ValueError, match=r"share one estimate of d, so d_coef cannot be 1\.0"):
        ours.add_param_group({"params": make_params(), "d_coef": 2})


@each("name", ["LAMB", "LARS"])
def test_zero_weights_and_zero_gradients_have_a_ratio_of_one(name):
    def run(kind):
        params = [nn.Parameter(torch.full((3,), x, dtype=torch.float64)) for x in (0, 0, 2)]
        for param, grad in zip(params, (0, 0.25, 0), strict=True):
            param.grad = torch.full_like(param, grad)
        optimizer = kind(params, **DECAY)
        optimizer.step()
        return optimizer

    assert_agree(run(getattr(optim, name)), run(reference(name)))
