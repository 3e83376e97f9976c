import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from inertial import optim
from tests.distributed.cases import (
    CASES,
    Net,
    alone,
    assert_norm,
    assert_same,
    assert_same_on_all_ranks,
    batch,
    counting_all_reduces,
    norm_of,
    set_grads,
    snapshot,
    train,
    weights,
    world_mesh,
)
from tests.distributed.ranks import on_ranks
from tests.recipes import recipe_in


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def placed(*places):
    """One parameter for each (mesh, placements), or plain for None."""
    torch.manual_seed(0)
    tensors = [torch.randn(5, 70) for _ in places]
    return nn.ParameterList(
        x if at is None else distribute_tensor(x, *at, src_data_rank=None)
        for x, at in zip(tensors, places, strict=True)
    )


@pytest.mark.parametrize("name", CASES)
@on_ranks(3)
def test_uneven_and_empty_shards_step_as_one_process_does(name):
    case = CASES[name]
    model, optimizer = case.build(world_mesh())
    train(model, optimizer, range(4))
    assert_same(snapshot(model, optimizer), alone(case, 4))
    backends = {choice.backend for choice in optimizer.backends().values()}
    assert backends == {case.options.get("backend", "numba")}


@on_ranks(4)
def test_hybrid_shards_step_as_one_process_does():
    case = CASES["bf16-24-state8"]
    model, optimizer = case.build(grid())
    train(model, optimizer, range(3))
    assert_same(snapshot(model, optimizer), alone(case, 3))


@pytest.mark.parametrize("state_bits", [32, 8])
@on_ranks(3)
def test_a_rank_holds_a_third_of_the_state(state_bits):
    def state_bytes(model):
        optimizer = optim.AdamW(model.parameters(), state_bits=state_bits, ema_decay=0.9)
        train(model, optimizer, range(1))
        tensors = [x for x in optimizer.state[model.weight].values() if torch.is_tensor(x)]
        shards = [x.to_local() if isinstance(x, DTensor) else x for x in tensors if x.dim()]
        return sum(x.untyped_storage().nbytes() for x in shards)

    sharded = fully_shard(nn.Linear(256, 30), mesh=world_mesh())
    assert 3 * state_bytes(sharded) == state_bytes(nn.Linear(256, 30))


def assert_trains_like_torch(make_model, rank):
    ours, theirs = make_model(), make_model()
    fused = optim.SGD(ours.parameters(), 0.1, 0.9, max_grad_norm=0.01)
    plain = torch.optim.SGD(theirs.parameters(), 0.1, 0.9)
    for step in range(3):
        for model in (ours, theirs):
            model.zero_grad()
            model(batch(step, rank)).square().mean().backward()
        norm = norm_of(theirs)
        for param in theirs.parameters():
            if param.grad is not None:
                param.grad.mul_(0.01 / (norm.item() + 1e-6))
        plain.step()
        with counting_all_reduces() as spy:
            fused.step()
        assert norm > 0.01 and spy.call_count == 1
        torch.testing.assert_close(fused.grad_norm, norm, rtol=1e-4, atol=0)
    torch.testing.assert_close(weights(ours), weights(theirs))


@on_ranks(3)
def test_fsdp2_trains_like_torch():
    mesh = world_mesh()
    assert_trains_like_torch(lambda: fully_shard(Net(), mesh=mesh), dist.get_rank())


@on_ranks(4)
def test_fsdp2_over_tensor_parallel_trains_like_torch():
    mesh = grid()

    def make_model():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 5), nn.LayerNorm(5))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return fully_shard(model, mesh=mesh["dp"])

    assert_trains_like_torch(make_model, mesh["dp"].get_local_rank())


@on_ranks(4)
def test_the_norm_counts_each_weight_once_on_any_mix_of_meshes():
    mesh, line = grid(), world_mesh()
    places = [
        (mesh, [Replicate(), Replicate()]),
        (mesh, [Replicate(), Shard(0)]),
        (mesh, [Shard(0), Shard(0)]),
        (mesh, [Shard(1), Shard(0)]),
        (mesh["tp"], [Shard(1)]),
        (mesh["dp"], [Shard(0)]),
        (line, [Shard(0)]),
        None,
    ]
    for chosen, all_reduces in ((places, 1), (places[4:5], 1), ([*places[4:6], None], 2)):
        models = placed(*chosen), placed(*[None] * len(chosen))
        for model in models:
            optimizer = optim.AdamW(model.parameters(), max_grad_norm=1.0, gradients="replicated")
            set_grads(model, 1)
            with counting_all_reduces() as spy:
                optimizer.step()
            assert spy.call_count == (all_reduces if model is models[0] else 0)
            assert_norm(optimizer, norm_of(model))
            assert_same_on_all_ranks(optimizer.grad_norm)
        torch.testing.assert_close(*map(weights, models))


@on_ranks(4)
def test_pipeline_stages_share_one_norm_once_they_say_so():
    mesh = grid()
    model = placed((mesh["tp"], [Shard(0)]), (mesh["tp"], [Replicate()]))
    stages = [placed(None, None) for _ in range(2)]
    for stage, reference in enumerate(stages):
        set_grads(reference, stage)
    set_grads(model, mesh["dp"].get_local_rank())
    with pytest.raises(ValueError, match="pipeline stages"):
        optim.AdamW(model.parameters(), max_grad_norm=1.0).step()
    optimizer = optim.AdamW(model.parameters(), max_grad_norm=1.0, gradients="partitioned")
    optimizer.step()
    assert_norm(optimizer, norm_of(nn.ModuleList(stages)))

    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
    with pytest.raises(ValueError, match="distribute_tensor"):
        optimizer.step()


@on_ranks(2)
def test_gradients_that_await_their_sum_are_summed():
    mesh = world_mesh()
    model = placed((mesh, [Replicate()]))
    before = weights(model)["0"]
    model[0].grad = DTensor.from_local(
        torch.full((5, 70), dist.get_rank() + 1.0), mesh, [Partial()]
    )
    optim.SGD(model.parameters(), lr=1.0).step()
    assert_same(weights(model)["0"], before - 3)


@on_ranks(2)
def test_rows_that_are_cut_keep_wider_state():
    model = placed((world_mesh(), [Shard(1)]))
    optimizer = optim.AdamW(model.parameters(), state_bits=8)
    train(model, optimizer, range(1))
    assert optimizer.state[model[0]]["exp_avg_bf16"].placements == (Shard(1),)


@on_ranks(4)
def test_all_ranks_skip_together_even_for_one_replicas_nan():
    model, optimizer = CASES["ema"].build(grid(), max_grad_norm=1.0)
    for step in range(4):
        before = snapshot(model, optimizer)
        set_grads(model, step)
        if step % 2 == 0 and dist.get_rank() == 3:
            model.wide.weight.grad.to_local()[0, 0] = torch.nan
        optimizer.step()
        if step % 2 == 0:
            assert_same(snapshot(model, optimizer), before)
    assert optimizer.skipped_steps == 2 and optimizer.state[model.wide.weight]["step"] == 2


@on_ranks(4)
def test_a_smaller_mesh_skips_together_for_a_nan_in_one_ranks_plain_tensor():
    model = placed((grid()["tp"], [Shard(0)]), None)
    optimizer = optim.AdamW(model.parameters(), max_grad_norm=1.0, gradients="replicated")
    set_grads(model, 1)
    if dist.get_rank() % 2:
        model[1].grad[0, 0] = torch.nan
    optimizer.step()
    assert optimizer.skipped_steps == 1


@on_ranks(2)
def test_stages_may_differ_in_dtype_and_in_which_gradients_they_have():
    rank = dist.get_rank()
    param = nn.Parameter(torch.ones(4, dtype=(torch.float32, torch.bfloat16)[rank]))
    optimizer = optim.AdamW([param], max_grad_norm=1.0, gradients="partitioned")
    for values, norm in (
        ((None, 4.0), 8),
        ((3.0, 4.0), 10),
        ((None, torch.inf), torch.inf),
        ((3.0, None), 6),
        ((None, None), 0),
    ):
        param.grad = values[rank] and torch.full_like(param, values[rank])
        optimizer.step()
        assert optimizer.grad_norm == norm


@on_ranks(3)
def test_ranks_may_plan_again_at_different_steps():
    model, optimizer = CASES["fp32"].build(world_mesh(), max_grad_norm=1.0)
    for step in range(4):
        if step == dist.get_rank():
            optimizer.load_state_dict(optimizer.state_dict())
        train(model, optimizer, [step])
    expected = alone(CASES["fp32"], 4, max_grad_norm=1.0)
    torch.testing.assert_close(snapshot(model, optimizer), expected)


@on_ranks(2)
def test_a_scaler_skips_on_all_ranks_and_then_unscales_before_clipping():
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.scale(torch.ones(()))  # which makes its scale
    model, optimizer = CASES["fp32"].build(world_mesh(), max_grad_norm=1.0)
    for overflows in (True, False):
        set_grads(model, 1)
        expected = norm_of(model) / scaler.get_scale()
        if overflows and dist.get_rank() == 1:
            model.wide.weight.grad.to_local()[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        assert bool(optimizer.state) != overflows
    assert_norm(optimizer, expected)


@on_ranks(2)
def test_fsdp2_computes_with_the_average_only_inside_ema_weights():
    pairs = CASES["ema"].build(world_mesh()), CASES["ema"].build()
    outputs = [], []
    for (model, optimizer), seen in zip(pairs, outputs, strict=True):
        train(model.eval(), optimizer, range(3))
        with torch.no_grad():
            seen.append(model(batch(0, 0)))
            with optimizer.ema_weights():
                seen.append(model(batch(0, 0)))
            seen.append(model(batch(0, 0)))
    assert_same(*outputs)
    assert not torch.equal(*outputs[0][:2])


@on_ranks(2)
def test_the_manuals_recipe_for_offloading():
    pairs = []
    for offloads in (True, False):
        model = Net()
        model.layers = [model.wide, model.head]
        if offloads:
            recipe = recipe_in("scaling.md", "CPUOffloadPolicy")
            names = {"model": model, "optim": optim, "torch": torch}
            exec(recipe, names)
            optimizer = names["optimizer"]
        else:
            for module in (*model.layers, model):
                fully_shard(module)
            optimizer = optim.AdamW(model.parameters(), state_bits=8, max_grad_norm=1.0)
        for step in range(2):
            model(batch(step, dist.get_rank())).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert {x.backend for x in optimizer.backends().values()} == {"numba"}
        pairs.append(snapshot(model, optimizer))
    assert_same(*pairs)
