"""Whole runs saved by each released format go on to the bits that their own release gave.

The files are never rewritten. A new format adds a folder, made by `make_checkpoints.py`.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from inertial import optim
from tests.distributed.cases import assert_same, snapshot, train, world_mesh
from tests.distributed.ranks import on_ranks

RUNS = Path(__file__).parent / "runs"
pytestmark = pytest.mark.parametrize("folder", sorted(RUNS.glob("v*")), ids=lambda path: path.name)


def build(mesh=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(40, 5), nn.BatchNorm1d(5)).bfloat16()
    model[0].bias.requires_grad_(False)
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    optimizer = optim.AdamW(model.parameters(), lr=0.01, ema_decay=0.9, state_bits=8)
    optimizer.ema_track_buffers(model)
    return model, optimizer


def ending(model, optimizer):
    train(model, optimizer, range(3, 6))
    return snapshot(model, optimizer)


def save_run(folder):
    """On two ranks."""
    sharded, (model, optimizer) = build(world_mesh()), build()
    for pair in (sharded, (model, optimizer)):
        train(*pair, range(3))
    weights, state = get_state_dict(*sharded)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / "sharded")
    zero = ZeroRedundancyOptimizer(nn.Linear(2, 2).parameters(), optim.AdamW, lr=0.01)
    if dist.get_rank() == 0:
        torch.save((model.state_dict(), optimizer.state_dict()), folder / "state_dicts.pt")
        torch.save((model, optimizer), folder / "objects.pt")
        torch.save(torch.optim.lr_scheduler.StepLR(zero, 1), folder / "zeros_scheduler.pt")
        torch.save(ending(model, optimizer), folder / "ending.pt")


def test_state_dicts(folder):
    pair = build()
    for receiver, saved in zip(pair, torch.load(folder / "state_dicts.pt"), strict=True):
        receiver.load_state_dict(saved)
    assert_same(ending(*pair), torch.load(folder / "ending.pt"))


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_pickled_objects(folder):
    pair = torch.load(folder / "objects.pt", weights_only=False)
    assert_same(ending(*pair), torch.load(folder / "ending.pt"))
    zero = torch.load(folder / "zeros_scheduler.pt", weights_only=False).optimizer
    assert isinstance(zero, ZeroRedundancyOptimizer) and zero.param_groups[0]["lr"] == 0.01


@on_ranks(3)
def test_a_distributed_checkpoint(folder):
    model, optimizer = build(world_mesh())
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder / "sharded")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert_same(ending(model, optimizer), torch.load(folder / "ending.pt"))
