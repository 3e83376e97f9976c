"""FullyShardedDataParallel gives the optimizer 1-D slices of the weights, as plain tensors."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from inertial import optim
from tests.distributed.cases import assert_same, batch
from tests.distributed.ranks import on_ranks

pytestmark = pytest.mark.parametrize("original", [False, True], ids=["flat", "use_orig_params"])


def plain(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 50), nn.Tanh(), nn.Linear(50, 3)).to(dtype)


def build(original, dtype=torch.float32, kind=optim.AdamW, **options):
    model = FSDP(plain(dtype), device_id=torch.device("cpu"), use_orig_params=original)
    # Offloading from the CPU to the CPU would leave all of torch's gathered tensors in one place.
    config = FullOptimStateDictConfig(offload_to_cpu=False)
    FSDP.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, optim_state_dict_config=config)
    return model, kind(model.parameters(), lr=0.01, **options)


def train(model, optimizer, steps, rank=None):
    for step in steps:
        inputs = batch(step, dist.get_rank() if rank is None else rank)
        model(inputs.to(next(model.parameters()).dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def whole_weights(model):
    with FSDP.summon_full_params(model):
        return [param.detach().clone() for param in model.parameters()]


@on_ranks(2)
def test_it_trains_and_clips_as_one_process_does(original):
    model, optimizer = build(original, max_grad_norm=0.1, gradients="partitioned")
    alone = plain()
    its = optim.AdamW(alone.parameters(), lr=0.01, max_grad_norm=0.1, gradients="replicated")
    train(model, optimizer, range(3), rank=0)
    train(alone, its, range(3), rank=0)
    torch.testing.assert_close(optimizer.grad_norm, its.grad_norm, rtol=1e-6, atol=0)
    torch.testing.assert_close(whole_weights(model), list(alone.parameters()))


@on_ranks(2)
def test_narrow_weights_and_state_are_saved_and_resume_bit_for_bit(original):
    for dtype, options in [
        (torch.bfloat16, {}),
        (torch.bfloat16, {"state_bits": 32}),
        (torch.bfloat16, {"weight_bits": 24}),
        (torch.bfloat16, {"kind": optim.SGD}),
        (torch.float16, {}),
        (torch.float32, {"state_bits": 16}),
    ]:
        first, second = build(original, dtype, **options), build(original, dtype, **options)
        train(*first, range(3))
        second[0].load_state_dict(first[0].state_dict())
        second[1].load_state_dict(
            FSDP.optim_state_dict_to_load(*second, FSDP.optim_state_dict(*first))
        )
        states = []
        for model, optimizer in (first, second):
            train(model, optimizer, range(3, 5))
            states.append([optimizer.full_state(x) for x in model.parameters() if x.numel()])
        assert_same(*states)


@on_ranks(2)
def test_what_would_be_wrong_is_refused_at_the_first_step(original):
    for options, message in [
        ({"ema_decay": 0.9}, "ema_decay"),
        ({"kind": optim.LARS, "weight_decay": 0.1}, "this optimizer"),
        ({"kind": optim.AdamWScheduleFree}, "a schedule-free optimizer"),
        ({"state_bits": 8}, "state_bits=8"),
        ({"max_grad_norm": 1.0, "gradients": "replicated"}, "gradients='replicated'"),
    ]:
        model, optimizer = build(original, **options)
        with pytest.raises(ValueError, match=f"{message} is not possible under FSDP1"):
            train(model, optimizer, [0])
        assert not optimizer.state
