"""Rules that look across weights give one process's results, however the weights are spread."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.distributed.cases import assert_same_on_all_ranks, train, weights, world_mesh
from tests.distributed.ranks import on_ranks
from tests.engine.staged import Staged, Written

SHAPES = [(7, 5), (2, 40), (7, 5), (4, 3, 2, 2), (7, 5), (1, 6)]


def model_on(mesh=None, placements=None):
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in SHAPES]
    return nn.ParameterList(
        x if mesh is None else distribute_tensor(x, mesh, placements, src_data_rank=None)
        for x in tensors
    )


def assert_trains_as_one_process(model, optimizer):
    """Returns the number of tensors that this rank mapped as a whole."""
    with mock.patch.object(torch, "flip", wraps=torch.flip) as flips:
        train(model, optimizer, range(2))
    train(expected := model_on(), reference := Written(expected.parameters(), 2.0), range(2))
    torch.testing.assert_close(weights(model), weights(expected))
    assert optimizer.param_groups[0]["seen"] == pytest.approx(reference.param_groups[0]["seen"])
    assert_same_on_all_ranks(weights(model))
    return sum(len(call.args[0]) for call in flips.call_args_list)


def assert_the_work_was_shared(mapped):
    dist.all_reduce(total := torch.tensor(mapped))
    assert total == 2 * len(SHAPES) > mapped


@on_ranks(3)
def test_replicas():
    optimizer = Staged(
        (model := model_on()).parameters(), max_grad_norm=2.0, gradients="replicated"
    )
    assert_the_work_was_shared(assert_trains_as_one_process(model, optimizer))


@on_ranks(3)
def test_uneven_and_empty_shards():
    optimizer = Staged(
        (model := model_on(world_mesh(), [Shard(0)])).parameters(), max_grad_norm=2.0
    )
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges:
        assert_the_work_was_shared(assert_trains_as_one_process(model, optimizer))
    assert exchanges.call_count == 2 * 2


@pytest.mark.parametrize("placements", [(Replicate(), Shard(0)), (Shard(0), Shard(1))], ids=str)
@on_ranks(4)
def test_two_dimensional_meshes(placements):
    model = model_on(init_device_mesh("cpu", (2, 2)), placements)
    assert_trains_as_one_process(model, Staged(model.parameters(), max_grad_norm=2.0))


@on_ranks(3)
def test_zero():
    options = {"max_grad_norm": 2.0, "gradients": "partitioned"}
    optimizer = ZeroRedundancyOptimizer((model := model_on()).parameters(), Staged, **options)
    assert_the_work_was_shared(assert_trains_as_one_process(model, optimizer))
