"""Equal here is to rounding: a matrix product's last bit depends on where its inputs lie."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing import assert_close

from inertial import optim
from inertial.rules import muon
from tests.distributed.cases import (
    BF16,
    Case,
    Net,
    assert_same_on_all_ranks,
    batch,
    snapshot,
    train,
    weights,
    world_mesh,
)
from tests.distributed.ranks import on_ranks, run
from tests.distributed.test_checkpoints import resumed, saved

MATRICES = 6  # that have a gradient on odd steps


def grouped(model):
    matrices = [model.wide.weight, model.head.weight, model.narrow, model.filters, model.unused]
    rest = [*model.norm.parameters(), model.head.bias]
    return [
        {"params": [*matrices, model.twin]},
        {"params": [model.experts], "stacked": True},
        {"params": rest, "use_muon": False},
    ]


class Experts(Net):
    def __init__(self):
        super().__init__()
        self.twin = nn.Parameter(torch.randn_like(self.wide.weight))
        self.experts = nn.Parameter(torch.randn(2, 5, 9))

    def forward(self, x):
        return super().forward(x) + self.twin.square().mean() + self.experts.square().mean()


@dataclass
class MuonCase(Case):
    def build(self, mesh=None, **more):
        model = Experts().to(self.dtype)
        if mesh is not None:
            fully_shard(model, mesh=mesh)
        return model, optim.Muon(grouped(model), lr=0.01, **(self.options | more))


CASES = {
    "fp32": MuonCase(options={"ema_decay": 0.9}),
    "narrow": MuonCase(dtype=BF16, options={"state_bits": 8}),
}


def by_itself(case, steps, **more):
    """With plain tensors and no `gradients=`, each rank does all the work itself."""
    model, optimizer = case.build(**more)
    train(model, optimizer, range(steps))
    return snapshot(model, optimizer)


@contextmanager
def each_matrix_on_one_rank():
    with mock.patch.object(muon, "orthogonalize", wraps=muon.orthogonalize) as spy:
        yield
    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, sum(len(call.args[0]) for call in spy.call_args_list))
    assert sum(counts) == MATRICES + 1 and max(counts) < sum(counts)  # the experts are two


@pytest.mark.parametrize(("name", "sharded"), [("fp32", True), ("narrow", True), ("fp32", False)])
@on_ranks(3)
def test_ranks_share_the_matrices_and_step_as_one_process_does(name, sharded):
    case = CASES[name]
    model, optimizer = case.build(world_mesh()) if sharded else case.build(gradients="replicated")
    train(model, optimizer, range(3))
    with each_matrix_on_one_rank():
        train(model, optimizer, [3])
    assert_close(snapshot(model, optimizer), by_itself(case, 4))


@on_ranks(2)
def test_ddp_with_clipping_trains_as_one_process_does():
    case = MuonCase(dtype=torch.float64, options={"max_grad_norm": 0.01})
    (model, optimizer), (single, plain) = (case.build(gradients="replicated") for _ in range(2))
    ddp = nn.parallel.DistributedDataParallel(model.eval(), find_unused_parameters=True)
    for step in range(3):
        batches = [batch(step, rank, torch.float64) for rank in range(2)]
        ddp(batches[dist.get_rank()]).square().mean().backward()
        single.eval()(torch.cat(batches)).square().mean().backward()
        for side in (optimizer, plain):
            side.step()
            side.zero_grad()
    assert_same_on_all_ranks(weights(model))
    assert_close(weights(model), weights(single))


@on_ranks(2)
def test_zero_steps_as_one_process_does():
    model = Experts()
    zero = ZeroRedundancyOptimizer(grouped(model), optim.Muon, lr=0.01)
    train(model, zero, range(3))
    with each_matrix_on_one_rank():
        train(model, zero, [3])
    assert_close(weights(model), by_itself(MuonCase(), 4)["weights"])


def resume(case, path):
    assert_close(resumed(case, path, plain=dist.get_world_size() == 1), by_itself(case, 5))


def test_a_checkpoint_resumes_on_another_number_of_ranks(tmp_path):
    run(3, saved, CASES["narrow"], tmp_path)
    for world in (1, 2):
        run(world, resume, CASES["narrow"], tmp_path)
