"""Seeded walks of user actions. A plan that is kept must do just what a new one would."""

import copy
import math
import random
import weakref

import pytest
import torch
from torch import nn

from tests.optim.cases import (
    CASES,
    assert_close,
    assert_identical,
    make_params,
    noise,
    params_of,
    through_disk,
)

pytestmark = pytest.mark.filterwarnings("ignore:a step was skipped")
SHAPES = [(4, 40), (4, 40), (6, 6), (5,), (5,), (), (0, 3), (2, 4, 3, 3)]
WALKERS = [case for case in CASES if case.name in ("AdamW", "Prodigy", "LAMB", "Muon")]


def act(optimizer, dice):
    params, group = params_of(optimizer), dice.choice(optimizer.param_groups)
    param = dice.choice(params)
    match dice.randrange(11):
        case 0:
            param.data = param.data.clone()
        case 1:
            params[0].data, params[1].data = params[1].data, params[0].data
        case 2 if param.dim() == 2:
            param.data = param.data.t().contiguous().t()
        case 3:
            param.data = torch.stack([param.data, param.data], -1)[..., 0]
        case 4:
            optimizer.state.pop(param, None)
        case 5:
            optimizer.state[param] = copy.deepcopy(optimizer.state[param])
        case 6:
            optimizer.load_state_dict(through_disk(optimizer.state_dict()))
        case 7:
            optimizer.add_param_group({"params": [nn.Parameter(noise((3, 33), 0))]})
        case 8:
            group["lr"] *= 0.5
        case 9:
            group["ema_decay"] = None if group["ema_decay"] else 0.9
        case 10:
            group["state_bits"] = None if group["state_bits"] else 8


def give_odd_grads(params, dice):
    for at, param in enumerate(params):
        grad = noise(param.shape, dice.randrange(1000))
        match dice.randrange(30):
            case 0 | 1 | 2 | 3:
                param.grad = None
            case 4 if at == 1:
                param.grad = params[0].grad
            case 5 if param.dim() == 2:
                param.grad = grad.t().contiguous().t()
            case 6:
                param.grad = param.detach()
            case 7 if at == 3:
                param.grad = grad * math.nan
            case _:
                param.grad = torch.empty_like(param).copy_(grad)


def walk(case, seed, backend=None, reloads=False):
    dice = random.Random(seed)
    optimizer = case.ours(make_params(shapes=SHAPES), backend=backend, max_grad_norm=5.0)
    for _ in range(20):
        act(optimizer, dice)
        if reloads:
            optimizer.load_state_dict(optimizer.state_dict())
        give_odd_grads(params_of(optimizer), dice)
        with torch.inference_mode(dice.random() < 0.2):
            optimizer.step()
    return optimizer


@pytest.mark.parametrize(("seed", "case"), [*enumerate(WALKERS)], ids=str)
def test_a_walk_ends_alike_with_new_plans_and_on_another_backend(case, seed):
    ours = walk(case, seed)
    assert_identical(params_of(ours), params_of(walk(case, seed, reloads=True)))
    assert_close(params_of(ours), params_of(walk(case, seed, backend="torch")))

    held = [x for state in ours.state.values() for x in state.values() if torch.is_tensor(x)]
    held = [*map(weakref.ref, held)]
    ours.state.clear()
    assert held
    assert not any(reference() is not None for reference in held)
