"""Rules that take sums or keep values in their groups give one process's results on several."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from inertial import optim
from tests.distributed import test_checkpoints, test_zero
from tests.distributed.cases import (
    METHODS,
    assert_same,
    assert_same_on_all_ranks,
    batch,
    set_grads,
    snapshot,
    weights,
    world_mesh,
)
from tests.distributed.ranks import on_ranks, run

SUMMING = [METHODS[name] for name in ("prodigy", "lamb", "lars")]
SCHEDULE_FREE = METHODS["schedule-free"]


def train(model, optimizer, steps):
    """With the same gradients at every step, so that Prodigy's d rises."""
    for _ in range(steps):
        set_grads(model, 1)
        optimizer.step()
        model.zero_grad()
    return weights(model), optimizer.param_groups[0].get("d", 0)


def alone(case, steps):
    return train(*case.build(gradients="replicated"), steps)


def assert_close(actual, expected):
    """Sums over shards are added in another order, which moves a weight by its last bit at most."""
    torch.testing.assert_close(actual, expected, rtol=2e-7, atol=1e-8)


@on_ranks(3)
def test_fsdp2_and_zero_equal_one_process():
    for case in SUMMING:
        expected = alone(case, 5)
        assert case.kind is not optim.Prodigy or expected[1] > 2 * case.options["d0"]
        assert_close(train(*case.build(world_mesh()), 5), expected)
        assert_close(train(*test_zero.build(case, gradients="partitioned"), 5), expected)


@on_ranks(2)
def test_ddp_equals_one_process():
    for case in SUMMING:
        (model, ours), (twin, single) = (case.build(gradients="replicated") for _ in range(2))
        ddp = DistributedDataParallel(model.eval(), find_unused_parameters=True)
        for step in range(3):
            ddp(batch(step, dist.get_rank())).square().mean().backward()
            for rank in range(2):
                (twin.eval()(batch(step, rank)).square().mean() / 2).backward()
            for optimizer in (ours, single):
                optimizer.step()
                optimizer.zero_grad()
        assert_same_on_all_ranks(weights(model))
        assert_close(weights(model), weights(twin))


@on_ranks(2)
def test_prodigy_must_be_told_how_plain_gradients_lie():
    with pytest.raises((RuntimeError, ValueError), match="gradients="):
        train(*METHODS["prodigy"].build(), 1)


def save_with_dcp(case, mode, path):
    model, optimizer = case.build(world_mesh())
    switch(optimizer, "train")
    train(model, optimizer, 3)
    switch(optimizer, mode)
    test_checkpoints.save(model, optimizer, path)


def resume_with_dcp(case, mode, path):
    model, optimizer = case.build(world_mesh())
    test_checkpoints.load(model, optimizer, path)
    switch(optimizer, "train")
    train(model, optimizer, 2)
    switch(optimizer, "eval")
    assert_close(snapshot(model, optimizer), snapshot(*uninterrupted(case, mode)))


def uninterrupted(case, mode):
    model, optimizer = case.build(gradients="replicated")
    for steps, next_mode in ((3, mode), (2, "eval")):
        switch(optimizer, "train")
        train(model, optimizer, steps)
        switch(optimizer, next_mode)
    return model, optimizer


def switch(optimizer, mode):
    if hasattr(optimizer, mode):
        getattr(optimizer, mode)()


@pytest.mark.parametrize(
    ("name", "mode"), [("schedule-free", "train"), ("schedule-free", "eval"), ("prodigy", "train")]
)
def test_a_distributed_checkpoint_resumes_on_another_number_of_ranks(name, mode, tmp_path):
    run(3, save_with_dcp, METHODS[name], mode, tmp_path)
    run(2, resume_with_dcp, METHODS[name], mode, tmp_path)


@pytest.mark.parametrize("mode", ["train", "eval"])
@on_ranks(3)
def test_schedule_free_under_zero_changes_mode_and_resumes(mode):
    model, zero = test_zero.build(SCHEDULE_FREE)
    zero.optim.train()
    train(model, zero, 3)
    switch(zero.optim, mode)
    saved = weights(model), test_zero.consolidated(zero)

    model, zero = test_zero.build(SCHEDULE_FREE)
    model.load_state_dict(saved[0])
    zero.load_state_dict(saved[1])
    zero.optim.train()
    train(model, zero, 2)
    zero.optim.eval()
    assert_same(weights(model), weights(uninterrupted(SCHEDULE_FREE, mode)[0]))


@on_ranks(2)
def test_a_change_of_mode_reaches_the_weights_that_fsdp2_has_gathered():
    def outputs(model, optimizer):
        inputs = batch(0, 0, SCHEDULE_FREE.dtype)
        optimizer.train()
        train(model.eval(), optimizer, 3)
        with torch.no_grad():
            at_y = model(inputs)
            optimizer.eval()
            at_x = model(inputs)
        assert not torch.equal(at_x, at_y)
        return at_x

    assert_same(outputs(*SCHEDULE_FREE.build(world_mesh())), outputs(*SCHEDULE_FREE.build()))
