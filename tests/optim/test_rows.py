import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from inertial import optim
from inertial.rules import Buffer, rule
from tests.optim.cases import (
    ADAMW,
    MODES,
    assert_identical,
    each,
    make_params,
    noise,
    params_of,
    snapshot,
    through_disk,
    train,
)


@each("mode", MODES)
def test_rows_are_selected_reset_and_appended_in_every_format(mode, target):
    (param,) = make_params(target, mode.dtype, [(5, 150)])
    ours = train(ADAMW.ours([param], target, ema_decay=0.9, **mode.options), 2)
    before, weights = ours.full_state(param), param.detach().clone()
    added = noise((2, 150), 5, mode.dtype).to(target.device)
    ours.edit_rows(param, keep=[4, 0, 2], reset=[2], append=added)
    assert_identical(param, torch.cat([weights[[4, 0, 2]], added]))
    after = ours.full_state(param)
    assert after.pop("step") == 2
    for key, values in after.items():
        assert_identical(values[:2], before[key][[4, 0]])
        fresh = param[2:].to(values) if key in ("ema", "master_weight") else 0 * values[2:]
        assert_identical(values[2:], fresh)
    assert train(ours, 1).state[param]["step"] == 3


def test_pruning_in_a_live_training_loop_matches_never_having_had_the_rows():
    def run(rows, prune):
        param = nn.Parameter(noise((4, 3), 0)[rows])
        ours = optim.Adam([param], lr=0.1)
        for step in range(4):
            ours.zero_grad()
            loss = param.sin().sum()  # outlives the edit, as in any loop
            loss.backward()
            ours.step()
            if prune and step == 1:
                ours.edit_rows(param, keep=torch.tensor([True, False, True, False]))
        return snapshot(ours)

    assert_identical(run([0, 1, 2, 3], True), run([0, 2], False))


def test_channels_last_is_kept():
    param = nn.Parameter(noise((3, 40, 2, 2), 0).contiguous(memory_format=torch.channels_last))
    ours = train(optim.Adam([param], state_bits=8), 2)
    before = ours.full_state(param)["exp_avg"]
    ours.edit_rows(param, keep=slice(1, None))
    assert param.is_contiguous(memory_format=torch.channels_last)
    assert_identical(ours.full_state(param)["exp_avg"], before[1:])


@pytest.mark.parametrize(
    ("edit", "error"), [({"keep": [7]}, IndexError), ({"append": torch.ones(150)}, ValueError)]
)
def test_a_bad_edit_changes_nothing(edit, error):
    ours = train(optim.Adam(make_params(), state_bits=8), 1)
    before = snapshot(ours)
    with pytest.raises(error):
        ours.edit_rows(params_of(ours)[0], **edit)
    assert_identical(snapshot(ours), before)


def test_editing_needs_no_float64():
    """Apple's GPUs have none."""

    class NoFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) != torch.float64, func
            return result

    ours = train(optim.Adam(make_params(), ema_decay=0.9), 1)
    with NoFloat64():
        ours.edit_rows(params_of(ours)[0], keep=[1], append=torch.ones(1, 150))
    assert train(ours, 1).full_state(params_of(ours)[0])["ema"].shape == (2, 150)


@pytest.mark.parametrize(
    "use", [lambda ours: train(ours, 1), lambda ours: ours.ema_weights().__enter__()]
)
def test_pruning_that_misses_the_average_is_pointed_to_edit_rows(use):
    ours = train(optim.Adam(make_params(), ema_decay=0.9), 1)
    state, pruned = ours.state.pop(params_of(ours)[0]), nn.Parameter(noise((2, 150), 0))
    state |= {key: state[key][:2].clone() for key in ("exp_avg", "exp_avg_sq")}
    ours.param_groups[0]["params"][0], ours.state[pruned] = pruned, state
    with pytest.raises(RuntimeError, match="edit_rows"):
        use(ours)


EDITS = {
    "mask": lambda x: x[torch.tensor([True, False, True])],
    "slice": lambda x: x[:2],
    "grow": lambda x: torch.cat([x, torch.zeros(1, 150)]),
}


@each("edit", EDITS)
@each("options", [{"ema_decay": 0.9}, {"state_bits": 8}, {"state_bits": 16}])
def test_code_that_edits_every_entry_by_hand_is_pointed_to_edit_rows(options, edit):
    ours = train(optim.Adam(make_params(shapes=[(3, 150)] * 2), **options), 1)
    for _ in range(2):
        for state in ours.state.values():
            key = "ema_primed" if "ema_decay" in options else "exp_avg"
            with pytest.raises((TypeError, IndexError, RuntimeError), match="edit_rows"):
                EDITS[edit](state[key])
        ours.load_state_dict(through_disk(ours.state_dict()))


@rule(anchor=Buffer(starts_at_weight=True), exact=Buffer(starts_at_weight=True, narrow=False))
def pulled(weight, grad, state, options):
    kept = {"anchor": state.anchor - grad, "exact": state.exact - grad}
    return weight - options.lr * (2 * weight - state.anchor - state.exact), kept


@each("bits", [None, 16, 8])
def test_a_buffer_that_starts_at_the_weight_does_so_in_new_rows(bits):
    (param,) = make_params(shapes=[(3, 150)])
    kind = type("Pulled", (optim.FusedOptimizer,), {"rule": pulled})
    ours = train(kind([param], {"lr": 0.1}, state_bits=bits), 2)
    before = ours.full_state(param)
    ours.edit_rows(param, reset=[2], append=noise((1, 150), 5))
    after, tolerance = ours.full_state(param), {None: 0, 16: 2**-7, 8: 2**-3}[bits]
    assert_identical(after["anchor"][:2], before["anchor"][:2])
    assert_identical(after["exact"][2:], param[2:])
    torch.testing.assert_close(after["anchor"][2:], param[2:], rtol=tolerance, atol=0)
