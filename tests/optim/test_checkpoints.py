import copy
import io
import itertools
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from inertial import optim
from tests.optim.cases import (
    ADAMW,
    CASES,
    DAMPED,
    EIGHT_BIT,
    FP32,
    MODES,
    NADAM,
    NESTEROV,
    SHAPES,
    TORCH_CASES,
    Case,
    Mode,
    MuonCase,
    assert_close,
    assert_identical,
    copies_of,
    each,
    give_grads,
    make_params,
    noise,
    params_of,
    snapshot,
    through_disk,
    train,
)

FIXTURES = Path(__file__).parent / "checkpoints"


def resumed(optimizer, make):
    other = make(copies_of(params_of(optimizer)))
    other.load_state_dict(through_disk(optimizer.state_dict()))
    return other


def assert_resumes(make, params, saved_at):
    ours = train(make(params), saved_at)
    others = [resumed(ours, make), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    expected = snapshot(train(ours, 2, saved_at))
    for other in others:
        assert_identical(snapshot(train(other, 2, saved_at)), expected)


@each("saved_at", [0, 2])
@each("case", CASES)
def test_every_optimizer_resumes_bit_for_bit(case, saved_at, target):
    assert_resumes(lambda params: case.ours(params, target), make_params(target), saved_at)


@each("mode", MODES)
@each("case", [DAMPED, ADAMW])
def test_every_mode_resumes_bit_for_bit(case, mode, target):
    options = {"ema_decay": 0.9, "max_grad_norm": 1.0, **mode.options}
    assert_resumes(lambda x: case.ours(x, target, **options), make_params(target, mode.dtype), 2)


@each("case", TORCH_CASES)
def test_to_torch_and_back_in_mid_run(case, target):
    ours = train(case.ours(make_params(target), target), 2)
    theirs = train(resumed(ours, case.torchs), 2, 2)
    back = train(resumed(theirs, lambda params: case.ours(params, target)), 2, 4)
    from_torch = train(resumed(train(case.torchs(make_params()), 3), case.ours), 3, 3)
    expected = params_of(train(case.torchs(make_params()), 6))
    assert_close(params_of(back), expected)
    assert_close(params_of(from_torch), expected)


def test_default_bf16_state_passes_through_torchs_class():
    ours = train(ADAMW.ours(make_params(None, torch.bfloat16)), 2)
    back = resumed(resumed(ours, ADAMW.torchs), ADAMW.ours)
    for mine, expected in zip(snapshot(back), snapshot(ours), strict=True):
        del expected["residual_bf16_32"]
        assert_identical(mine, expected)


@each("bits", [16, 8])
@each("case", [NESTEROV, ADAMW])
def test_torchs_class_never_runs_on_narrow_state(case, bits):
    theirs = resumed(train(case.ours(make_params(), state_bits=bits), 2), case.torchs)
    with pytest.raises((AttributeError, TypeError)):
        train(theirs, 1)


@each("source", MODES)
@each("receiver", [FP32, EIGHT_BIT, Mode(torch.float64), Mode(torch.bfloat16, 16, 24)])
def test_any_mode_loads_into_any_other(source, receiver):
    sender = train(ADAMW.ours(make_params(None, source.dtype), ema_decay=0.9, **source.options), 3)
    params = [nn.Parameter(param.detach().to(receiver.dtype)) for param in params_of(sender)]
    ours = optim.AdamW(params, lr=7.0, backend="numba", **receiver.options)
    ours.load_state_dict(through_disk(sender.state_dict()))
    expected = {**sender.param_groups[0], **receiver.options, "backend": "numba", "params": 0}
    assert {**ours.param_groups[0], "params": 0} == expected
    tolerance = {8: 0.125, 16: 2**-7, None: 2**-23}[receiver.state_bits]
    for param, original in zip(params, params_of(sender), strict=True):
        got, sent = ours.full_state(param), sender.full_state(original)
        for key in ("step", "exp_avg", "exp_avg_sq", "ema"):
            floor = 2**-18 * sent[key].abs().max().item() if receiver.state_bits == 8 else 0
            torch.testing.assert_close(
                got[key], sent[key], rtol=tolerance, atol=floor, check_dtype=False
            )
    assert train(ours, 1).state[params[0]]["step"] == 4


@each("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("sent", "received"), [(32, 24), (24, 32)])
def test_residuals_convert(dtype, sent, received):
    sender = train(ADAMW.ours(make_params(None, dtype), weight_bits=sent), 3)
    ours = resumed(sender, lambda params: ADAMW.ours(params, weight_bits=received))
    masters = [x.full_state(params_of(x)[0])["master_weight"] for x in (ours, sender)]
    torch.testing.assert_close(*masters, rtol=torch.finfo(dtype).eps / 256, atol=1e-9)


def test_8_bit_state_moves_between_memory_layouts():
    values = noise((2, 40, 3, 3), 0)
    sender = train(optim.Adam([nn.Parameter(values.clone())], state_bits=8), 1)
    params_of(sender)[0].grad[:, :, 0, 0] *= 1000  # so that blocks have very different scales
    sender.step()
    param = nn.Parameter(values.contiguous(memory_format=torch.channels_last))
    ours = optim.Adam([param], state_bits=8)
    ours.load_state_dict(sender.state_dict())
    sent = sender.full_state(params_of(sender)[0])["exp_avg_sq"]
    torch.testing.assert_close(ours.full_state(param)["exp_avg_sq"], sent, rtol=0.125, atol=1e-6)


def test_torchs_checkpoint_leaves_our_options_alone():
    ours = optim.AdamW(make_params(), max_grad_norm=2.0, ema_decay=0.9)
    ours.load_state_dict(train(torch.optim.Adam(make_params(), lr=0.3), 1).state_dict())
    group = ours.param_groups[0]
    assert (group["lr"], group["max_grad_norm"], group["ema_decay"]) == (0.3, 2.0, 0.9)
    assert group["decoupled_weight_decay"]


@each("mode", [FP32, Mode(torch.bfloat16, 8, 24)])
def test_loaded_state_is_owned(mode):
    def make(params):
        return ADAMW.ours(params, ema_decay=0.9, **mode.options)

    sender = train(make(make_params(None, mode.dtype)), 2)
    before, ours = snapshot(sender), make(copies_of(params_of(sender)))
    ours.load_state_dict(sender.state_dict())
    train(ours, 1)
    assert_identical(snapshot(sender), before)


def from_the_future():
    saved = train(optim.AdamW(make_params()), 1).state_dict()
    saved["state"][2]["format_version"] += 1
    return saved


def trained(kind, steps=1, shapes=SHAPES):
    return lambda: train(kind(make_params(shapes=shapes)), steps).state_dict()


@pytest.mark.parametrize(
    ("kind", "saved", "message"),
    [
        (optim.AdamW, trained(optim.AdamW, shapes=[(3, 150), (5,), (9,)]), "parameter 2 .*shape"),
        (optim.AdamW, trained(optim.AdamW, shapes=[(3, 150)]), "1 parameters, not 3"),
        (optim.AdamW, trained(torch.optim.SGD), "not AdamW's.*like SGD's"),
        (optim.AdamW, trained(optim.NAdam), "not AdamW's.*like NAdam's"),
        (optim.AdamW, trained(torch.optim.RAdam), "not AdamW's.*amsgrad"),
        (optim.AdamW, trained(optim.Lion), "not AdamW's"),
        (optim.Lion, trained(optim.AdamW, steps=0), "not Lion's.*like Adam"),
        (optim.SGD, trained(optim.QHM), "not SGD's"),
        (optim.QHM, trained(torch.optim.RMSprop), "not QHM's.*like RMSprop's"),
        (optim.AdamW, lambda: nn.Linear(2, 2).state_dict(), "not an optimizer's"),
        (optim.AdamW, from_the_future, "format version 3.*upgrade"),
    ],
)
def test_the_wrong_checkpoint_is_refused_by_name_and_changes_nothing(kind, saved, message):
    ours = train(kind(make_params(), lr=0.123), 2)
    before = snapshot(ours)
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(saved())
    assert ours.param_groups[0]["lr"] == 0.123
    assert_identical(snapshot(ours), before)


def test_state_dict_hooks():
    ours, events = train(optim.AdamW(make_params()), 1), []
    ours.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    ours.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    ours.register_load_state_dict_post_hook(events.append)
    saved = ours.state_dict()
    assert saved["wrapped"]["state"][0]["format_version"] == 2
    ours.load_state_dict(saved)
    assert events == [ours]


@each("case", [DAMPED, ADAMW, NADAM])
def test_distributed_checkpoints_dummy_step_does_not_change_the_run(case, target):
    def make():
        return case.ours(make_params(target), target, ema_decay=0.9, max_grad_norm=1.0)

    ours = make()
    saved = get_optimizer_state_dict(nn.ParameterList(params_of(ours)), ours)
    assert len(saved["state"]) == 3
    assert_identical(snapshot(train(ours, 2)), snapshot(train(make(), 2)))


def test_a_warm_up_from_zero_is_a_real_step():
    ours = train(optim.AdamW(make_params(), lr=0.0), 1)
    assert_close(snapshot(ours), snapshot(train(torch.optim.AdamW(make_params(), lr=0.0), 1)))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.pt")), ids=lambda path: path.stem)
def test_released_checkpoints_open_whole(path):
    """These files are never rewritten. A new format adds files, made by `make_checkpoints.py`."""
    for record in torch.load(path, weights_only=True):
        params = [nn.Parameter(weight) for weight in record["weights"]]
        kind = MuonCase if record["optimizer"] == "Muon" else Case
        ours = kind(record["optimizer"], record["widths"]).ours(params, max_grad_norm=None)
        ours.load_state_dict(record["state_dict"])
        assert_identical([ours.full_state(param) for param in params], record["decoded"])
        for param, grad in zip(params, record["grads"], strict=True):
            param.grad = grad
        ours.step()
        # The order of a long sum or of a matrix product depends on the processor.
        sums = record["optimizer"] in ("Muon", "LAMB", "LARS", "Prodigy")
        (assert_close if sums else assert_identical)(params, record["next_weights"])


def test_a_group_may_carry_another_algorithms_keys():
    ours = train(
        optim.SGD([{"params": make_params(), "betas": (0.9, 0.99), "eps": 1e-8}], 1, 0.9), 1
    )
    before = snapshot(ours)
    ours.load_state_dict(through_disk(ours.state_dict()))
    assert_identical(snapshot(ours), before)


@each("bits", [None, 8])
def test_a_checkpoint_loads_before_a_lazy_module_has_its_shapes(bits):
    model, lazy = nn.Linear(40, 2), nn.LazyLinear(2)
    sender = train(optim.AdamW(model.parameters(), state_bits=bits), 2)
    ours = optim.AdamW(lazy.parameters(), state_bits=bits)
    ours.load_state_dict(sender.state_dict())
    lazy.load_state_dict(model.state_dict())
    assert_identical(snapshot(train(ours, 1)), snapshot(train(sender, 1)))


@pytest.mark.filterwarnings("ignore:a step was skipped")
def test_a_saved_none_turns_nothing_off():
    sender = train(optim.AdamW(make_params()), 2)
    ours = resumed(sender, lambda params: optim.AdamW(params, max_grad_norm=1.0, ema_decay=0.99))
    assert (ours.max_grad_norm, ours.ema_decay) == (1.0, 0.99)
    give_grads(params_of(ours), 0, torch.nan)
    ours.step()
    assert_identical(params_of(ours), params_of(sender))
    assert_identical([x["ema"] for x in snapshot(train(ours, 1))], params_of(ours))


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (torch.optim.AdamW, ["exp_avg_sq"]),
        (optim.AdamW, ["exp_avg_sq"]),
        (optim.AdamW, ["exp_avg"]),
        (optim.AdamW, ["exp_avg", "exp_avg_sq"]),
        (partial(optim.AdamW, amsgrad=True), ["max_exp_avg_sq"]),
        (partial(optim.AdamW, ema_decay=0.9), ["ema"]),
        (partial(optim.AdamW, state_bits=16), ["exp_avg_sq", "exp_avg_sq_bf16"]),
    ],
)
def test_a_state_that_is_only_partly_there_is_refused(make, keys):
    saved, ours = (
        through_disk(train(make(make_params()), 2).state_dict()),
        ADAMW.ours(make_params()),
    )
    for key in keys:
        del saved["state"][1][key]
    with pytest.raises(ValueError, match=f"parameter 1 .*only partly there: it lacks .'{keys[0]}'"):
        ours.load_state_dict(saved)
    assert not ours.state


def test_momentum_that_was_cleared_before_saving_loads_but_a_bare_mean_never_does():
    sender = train(ADAMW.ours(make_params()), 2)
    del sender.state[params_of(sender)[0]]["exp_avg"]
    sender.param_groups[0]["amsgrad"] = True
    ours = resumed(sender, ADAMW.ours)
    assert_identical(snapshot(train(ours, 1)), snapshot(train(sender, 1)))
    sender = train(ADAMW.ours(make_params()), 2)
    del sender.state[params_of(sender)[0]]["exp_avg_sq"]
    with pytest.raises(ValueError, match="only partly there"):
        resumed(sender, ADAMW.ours)


@pytest.mark.parametrize(
    ("bits", "change", "message"),
    [
        (None, {"exp_avg": {}}, "no tensor for 'exp_avg'"),  # as a flattened load leaves it
        (16, {"exp_avg_bf16": None}, "'exp_avg' was saved in a narrow format"),
    ],
)
def test_a_missing_buffer_is_blamed_on_the_right_cause(bits, change, message):
    saved = train(ADAMW.ours(make_params(), state_bits=bits), 1).state_dict()
    changed = saved["state"][0] | change
    saved["state"][0] = {key: x for key, x in changed.items() if x is not None}
    with pytest.raises(ValueError, match=message):
        ADAMW.ours(make_params()).load_state_dict(saved)


def test_another_packages_checkpoint_is_not_taken_for_one_of_torchs():
    """These are the options of bitsandbytes' AdamW, and also those of torch's Adamax."""
    group = {"params": [0, 1, 2], "lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0}
    with pytest.raises(ValueError, match=r"not AdamW's: its groups lack \['amsgrad'\]$"):
        ADAMW.ours(make_params()).load_state_dict({"state": {}, "param_groups": [group]})


@each("case", CASES)
def test_a_wrapper_may_add_to_the_defaults(case):
    ours = train(case.ours(make_params()), 1)
    ours.defaults |= {"lookahead": {"k": 5}, "momentum": ours.defaults.get("momentum", 0.9)}
    for each_one in (ours, copy.deepcopy(ours)):
        each_one.load_state_dict(through_disk(each_one.state_dict()))
        each_one.add_param_group({"params": make_params(shapes=[(2, 3)])})
        assert_identical(
            snapshot(train(each_one, 1, 1))[:3], snapshot(train(case.ours(make_params()), 2))
        )


def test_keys_need_not_be_strings():
    ours = train(ADAMW.ours(make_params(None, torch.bfloat16), ema_decay=0.9, state_bits=8), 1)
    param, extra = params_of(ours)[0], {0: torch.ones(3, 150), ("a", 1): 5}
    ours.state[param].update(extra)
    train(ours, 1).load_state_dict(through_disk(ours.state_dict()))
    ours.edit_rows(param, reset=[])
    assert ours.full_state(param)["step"] == 2
    assert_identical({key: train(ours, 1).state[param][key] for key in extra}, extra)


def test_a_checkpoint_that_nobody_keeps_is_freed_while_it_is_copied():
    file, shapes = io.BytesIO(), [(100, 100)] * 10
    torch.save(train(ADAMW.ours(make_params(None, torch.bfloat16, shapes)), 1).state_dict(), file)
    ours, size = ADAMW.ours(make_params(None, torch.bfloat16, shapes)), 6 * 100 * 100 * 10
    with torch.profiler.profile(profile_memory=True) as profile:
        ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    changes = [x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]
    assert size <= max(itertools.accumulate(changes)) < 1.3 * size
