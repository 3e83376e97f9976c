from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from inertial import optim
from tests.distributed.cases import (
    CASES,
    Case,
    alone,
    assert_same,
    set_grads,
    snapshot,
    train,
    world_mesh,
)
from tests.distributed.cases import weights as weights_of
from tests.distributed.ranks import on_ranks, run

MODES = {
    "sharded": StateDictOptions(),
    "flat": StateDictOptions(flatten_optimizer_state_dict=True),
    "full": StateDictOptions(full_state_dict=True),
    "broadcast": StateDictOptions(
        full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True
    ),
}


def save(model, optimizer, path, mode="sharded"):
    weights, state = get_state_dict(model, optimizer, options=MODES[mode])
    if not MODES[mode].full_state_dict:
        dcp.save({"weights": weights, "state": state}, checkpoint_id=path)
    elif dist.get_rank() == 0:
        torch.save((weights, state), path)
    dist.barrier()


def load(model, optimizer, path, mode="sharded", planner=None):
    options = MODES[mode]
    if not options.full_state_dict:
        weights, state = get_state_dict(model, optimizer, options=options)
        dcp.load({"weights": weights, "state": state}, checkpoint_id=path, planner=planner)
    elif options.broadcast_from_rank0 and dist.get_rank():
        weights, state = {}, {}
    else:
        weights, state = torch.load(path, weights_only=True)
    set_optimizer_state_dict(model, optimizer, state, options=options)
    set_model_state_dict(model, weights, options=options)


def saved(case, path, mode="sharded", **more):
    model, optimizer = case.build(world_mesh(), **more)
    train(model, optimizer, range(3))
    save(model, optimizer, path, mode)


def resumed(case, path, mode="sharded", plain=False, **more):
    model, optimizer = case.build(None if plain else world_mesh(), **more)
    load(model, optimizer, path, mode)
    train(model, optimizer, range(3, 5))
    return snapshot(model, optimizer)


def save_all(folder):
    for name, case in CASES.items():
        saved(case, folder / name)


def resume_all(folder):
    for name, case in CASES.items():
        result = resumed(case, folder / name, plain=dist.get_world_size() == 1)
        assert_same({name: result}, {name: alone(case, 5)})


@pytest.mark.parametrize(("savers", "loaders"), [(3, (1, 2)), (1, (3,))])
def test_every_format_resumes_bit_for_bit_on_another_number_of_ranks(savers, loaders, tmp_path):
    run(savers, save_all, tmp_path)
    for world in loaders:
        run(world, resume_all, tmp_path)


@pytest.mark.parametrize("mode", ["flat", "full", "broadcast"])
@on_ranks(3)
def test_the_other_kinds_of_state_dict_resume_bit_for_bit(mode, tmp_path):
    for name in ("lion-ema", "sgd-damped"):
        saved(CASES[name], tmp_path / name, mode)
        assert_same(resumed(CASES[name], tmp_path / name, mode), alone(CASES[name], 5))


def resume_clipped(path):
    expected = alone(CASES["fp32"], 5, max_grad_norm=1.0)
    torch.testing.assert_close(resumed(CASES["fp32"], path), expected)


def test_a_clipped_run_resumes_to_rounding(tmp_path):
    run(3, saved, CASES["fp32"], tmp_path, max_grad_norm=1.0)
    run(2, resume_clipped, tmp_path)


@on_ranks(3)
def test_a_state_dict_before_the_first_step_changes_nothing(tmp_path):
    for name in ("fp32", "bf16-24-state8", "fp16-nadam", "sgd-damped", "lion-ema"):
        case = CASES[name]
        first, second = case.build(world_mesh()), case.build(world_mesh())
        save(*first, tmp_path / name)
        load(*second, tmp_path / name)
        for pair in (first, second):
            train(*pair, range(2))
            assert_same({name: snapshot(*pair)}, {name: alone(case, 2)})


@pytest.mark.parametrize("mode", MODES)
@on_ranks(2)
def test_a_receiver_may_have_trained_or_hold_gradients(mode, tmp_path):
    """With gradients present, torch makes no state to load into. After one step, some lacks."""
    case = CASES["lion-ema"]
    saved(case, tmp_path / "saved", mode)
    for steps in (0, 1, 4):
        model, optimizer = case.build(world_mesh())
        model.frozen.weight.add_(1)  # its average must not outlive the load
        train(model, optimizer, range(steps))
        set_grads(model, 0)
        load(model, optimizer, tmp_path / "saved", mode)
        train(model, optimizer, range(3, 5))
        assert_same({steps: snapshot(model, optimizer)}, {steps: alone(case, 5)})


@on_ranks(2)
def test_the_optimizer_itself_may_be_given_to_save_and_load(tmp_path):
    """A fresh optimizer of torch's would load no state, and say nothing."""
    for name in ("bf16-24-state8", "lion-ema", "sgd-stateless"):
        model, optimizer = CASES[name].build(world_mesh())
        for step in range(3):
            path = tmp_path / f"{name}{step}"
            dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=path)
            model, optimizer = CASES[name].build(world_mesh())
            dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=path)
            train(model, optimizer, [step])
        assert_same(snapshot(model, optimizer), alone(CASES[name], 3))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_one_process_without_a_group_saves_unused_parameters_too(tmp_path):
    case = CASES["fp32"]
    first, second = case.build(), case.build()
    train(*first, range(1))
    weights, state = get_state_dict(*first)
    dcp.save({"weights": weights, "state": state}, checkpoint_id=tmp_path)
    load(*second, tmp_path)
    for pair in (first, second):
        train(*pair, range(1, 3))
        assert_same(snapshot(*pair), alone(case, 3))


def test_torchs_dummy_step_is_recognised():
    """It is told by what is on the stack. If this fails after an upgrade, see `optim.hosts`."""
    model, optimizer = CASES["fp32"].build()
    get_state_dict(model, optimizer)
    assert optimizer.state[model.wide.weight]["step"] == 0


@on_ranks(2)
def test_a_plain_file_of_shards_loads_only_on_the_rank_that_saved_it(tmp_path):
    model, optimizer = CASES["state8"].build(world_mesh())
    train(model, optimizer, range(2))
    rank = dist.get_rank()
    torch.save(optimizer.state_dict(), tmp_path / str(rank))
    dist.barrier()
    optimizer.load_state_dict(torch.load(tmp_path / str(rank)))
    with pytest.raises(
        ValueError, match=f"shard {1 - rank} of 2, and this rank holds shard {rank}"
    ):
        optimizer.load_state_dict(torch.load(tmp_path / str(1 - rank)))
    train(model, optimizer, range(2, 4))
    assert_same(snapshot(model, optimizer), alone(CASES["state8"], 4))


@on_ranks(2)
def test_a_parameter_frozen_in_mid_run_keeps_its_average(tmp_path):
    first, second = CASES["ema"].build(world_mesh()), CASES["ema"].build(world_mesh())
    train(*first, range(3))
    for model, _ in (first, second):
        model.wide.requires_grad_(False)
    save(*first, tmp_path)
    load(*second, tmp_path)
    assert_same(snapshot(*second), snapshot(*first))


AMSGRAD = Case(options={"amsgrad": True})
MISMATCHES = [
    (CASES[saver], CASES[receiver])
    for saver, receivers in {
        "fp32": ["state16", "state8", "bf16", "bf16-16", "ema"],
        "state16": ["fp32", "state8"],
        "state8": ["fp32", "state16"],
        "bf16": ["fp32", "bf16-16"],
        "ema": ["fp32"],
    }.items()
    for receiver in receivers
] + [(AMSGRAD, CASES["fp32"]), (Case(optim.SGD, options={"momentum": 0.9}), Case(optim.SGD))]


@pytest.mark.parametrize("mode", ["sharded", "flat"])
@on_ranks(2)
def test_shards_of_another_format_are_refused(mode, tmp_path):
    for number, (saver, receiver) in enumerate(MISMATCHES):
        saved(saver, tmp_path / str(number), mode)
        with pytest.raises((dcp.CheckpointException, ValueError), match=r"Missing key|built as"):
            load(*receiver.build(world_mesh()), tmp_path / str(number), mode)


@on_ranks(2)
def test_shards_pass_from_torchs_optimizer_to_ours_and_back(tmp_path):
    theirs, _ = CASES["fp32"].build(world_mesh())
    plain = torch.optim.AdamW(theirs.parameters(), lr=0.02)
    theirs.unused.requires_grad_(False)
    train(theirs, plain, range(3))
    save(theirs, plain, tmp_path)
    model, optimizer = CASES["fp32"].build(world_mesh())
    load(model, optimizer, tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    save(model, optimizer, tmp_path / "ours")
    plain = torch.optim.AdamW(theirs.parameters())
    load(theirs, plain, tmp_path / "ours")
    for pair in ((theirs, plain), (model, optimizer)):
        train(*pair, range(3, 5))
    torch.testing.assert_close(snapshot(model, optimizer)["weights"], weights_of(theirs))


@on_ranks(2)
def test_averaged_buffers_are_not_dropped(tmp_path):
    saved(CASES["ema"], tmp_path)
    model, _ = CASES["ema"].build(world_mesh())
    with pytest.raises(ValueError, match="ema_track_buffers"):
        load(model, optim.AdamW(model.parameters(), ema_decay=0.9), tmp_path)


@on_ranks(2)
def test_a_full_state_dict_is_converted_as_in_one_process(tmp_path):
    for number, (saver, receiver) in enumerate(MISMATCHES[:-1]):
        if saver is CASES["ema"]:  # torch itself refuses a scalar that the receiver lacks
            continue
        saver = replace(saver, dtype=receiver.dtype)
        saved(saver, tmp_path / str(number), "full")
        source, target = saver.build(), receiver.build()
        train(*source, range(3))
        for theirs, ours in zip(source, target, strict=True):
            ours.load_state_dict(theirs.state_dict())
        model, optimizer = receiver.build(world_mesh())
        load(model, optimizer, tmp_path / str(number), "full")
        for pair in (target, (model, optimizer)):
            if pair[1].ema_decay:
                pair[1].ema_track_buffers(pair[0])
            train(*pair, range(3, 5))
        assert_same({number: snapshot(model, optimizer)}, {number: snapshot(*target)})


@pytest.mark.parametrize("mode", MODES)
@on_ranks(2)
def test_momentum_that_a_frozen_parameter_has_lost_stops_its_thaw(mode, tmp_path):
    for name in ("fp32", "ema"):
        case, path = CASES[name], tmp_path / name
        model, optimizer = case.build(world_mesh())
        train(model, optimizer, range(3))
        model.wide.requires_grad_(False)
        save(model, optimizer, path, mode)
        assert_same(resumed(case, path, mode), alone(case, 5))  # loaded as the message says
        model, optimizer = case.build(world_mesh())
        model.wide.requires_grad_(False)
        load(model, optimizer, path, mode)
        train(model, optimizer, [3])
        model.wide.requires_grad_(True)
        before = weights_of(model)["head.weight"]
        with pytest.raises(RuntimeError, match=r"\(40, 300\): it was frozen.*requires_grad=True"):
            train(model, optimizer, [4])
        assert_same(weights_of(model)["head.weight"], before)
        optimizer.load_state_dict(optimizer.state_dict())  # the way to go on without it
        train(model, optimizer, [4])
        assert optimizer.state[model.wide.weight]["step"] == 1


@on_ranks(2)
def test_a_parameter_that_never_trained_may_thaw_after_a_load(tmp_path):
    first, second = CASES["fp32"].build(world_mesh()), CASES["fp32"].build(world_mesh())
    train(*first, range(2))
    save(*first, tmp_path)
    load(*second, tmp_path)
    for pair in (first, second):
        pair[0].frozen.requires_grad_(True)
        train(*pair, range(2, 4))
    assert_same(snapshot(*second), snapshot(*first))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_loading_into_a_state_dict_that_has_no_state_yet_is_refused(tmp_path):
    model, optimizer = CASES["fp32"].build()
    train(model, optimizer, range(2))
    dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
    _, fresh = CASES["fp32"].build()
    fresh.load_state_dict(blank := fresh.state_dict())  # as accelerate does
    dcp.load(blank, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="before the optimizer had any state"):
        fresh.load_state_dict(blank)
