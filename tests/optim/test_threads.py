"""Calls on one optimizer take turns."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from inertial import optim
from tests.optim.cases import assert_identical, give_grads, make_params, params_of, snapshot, train


def fresh():
    params = make_params(shapes=[(300, 300)] * 4)
    give_grads(params, 0)
    return optim.Adam(params, ema_decay=0.9)


@pytest.mark.parametrize(
    "get", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_three_threads_step_one_fresh_optimizer(get):
    ours, alone, start = get(fresh()), fresh(), threading.Barrier(3)
    give_grads(params_of(ours), 0)

    def work():
        start.wait()
        for _ in range(10):
            ours.step()

    with ThreadPoolExecutor(3) as pool:
        for job in [pool.submit(work) for _ in range(3)]:
            job.result()
    for _ in range(30):
        alone.step()
    assert_identical(snapshot(ours), snapshot(alone))


def test_every_call_waits_for_a_backward_step_in_another_thread():
    model = nn.Linear(4, 4)
    ours = train(optim.Adam(model.parameters(), ema_decay=0.9), 1)
    saved = copy.deepcopy(ours.state_dict())

    def evaluate():
        with ours.ema_weights():
            pass

    calls = [
        ours.step,
        ours.zero_grad,
        ours.state_dict,
        ours.ema_reset,
        ours.backends,
        evaluate,
        lambda: ours.load_state_dict(saved),
        lambda: ours.edit_rows(model.bias, reset=[0]),
        lambda: ours.full_state(model.bias),
        lambda: ours.ema_state_dict(model),
        lambda: ours.add_param_group({"params": make_params()}),
    ]
    jobs, early = [], []

    def in_mid_backward(_):
        ours.full_state(model.bias)  # this thread's own calls do not wait
        jobs.extend(pool.submit(call) for call in calls)
        threading.Event().wait(0.2)
        early.extend(call for call, job in zip(calls, jobs, strict=True) if job.done())

    loss = model(torch.ones(4)).sum()
    loss.register_hook(in_mid_backward)
    with ThreadPoolExecutor(len(calls)) as pool:
        ours.backward_step(loss)
    assert len(jobs) == len(calls) and not early
