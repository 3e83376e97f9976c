"""Living in someone else's process."""

import gc
import os
import subprocess
import sys
from collections import UserList
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from inertial import optim
from tests.optim.cases import (
    ADAMW,
    assert_close,
    assert_identical,
    each,
    make_params,
    params_of,
    snapshot,
    train,
)

LARGE = [(300, 200), (50_000,)]


def run():
    return snapshot(train(ADAMW.ours(make_params(shapes=LARGE), max_grad_norm=1.0), 5))


def test_two_optimizers_in_two_threads(set_threads):
    set_threads(2)
    with ThreadPoolExecutor(2) as pool:
        results = [pool.submit(run) for _ in range(4)]
    for result in results:
        assert_identical(result.result(), run())


def test_floating_point_flags_are_left_as_found():
    run()
    assert sys.float_info.min / 4 > 0
    assert (torch.full((100_000,), 1e-38) / 4).all()


SCRIPT = """
import os, signal, time, torch
from inertial import optim

signal.alarm(200)
torch.set_num_threads(1)
count = lambda: time.sleep(0.2) or len(os.listdir("/proc/self/task"))  # a thread takes time to go
weight = torch.nn.Parameter(torch.zeros(200_000))
weight.grad = torch.ones_like(weight)
optimizer = optim.SGD([weight], lr=1)
before = count()
optimizer.step()
assert (count(), torch.get_num_threads()) == (before, 1), "one thread was asked for"

torch.set_num_threads(2)
weight.grad.mul_(1)
before = count()
optimizer.step()
assert (count(), torch.get_num_threads()) == (before, 2), "torch's own threads were there"

if (child := os.fork()) == 0:
    signal.alarm(60)
    optimizer.step()
    os._exit(0 if (weight.detach().numpy() == -3).all() else 1)
assert os.waitpid(child, 0)[1] == 0, "a step after fork"
assert list(torch.utils.data.DataLoader([5], num_workers=1)) == [5]
optimizer.step()
assert (weight == -3).all()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_threads_and_forks():
    python(SCRIPT)


def python(script, **environment):
    command, environment = [sys.executable, "-c", script], os.environ | environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=250)
    assert result.returncode == 0, result.stderr
    assert "Exception ignored" not in result.stderr
    return result.stdout


SIGNALS = """
import gc, os, random, signal, threading, time, torch
from inertial import optim

class Alarm(Exception):
    pass

def ring(*_):
    raise Alarm

def interrupted_steps(times, size):
    "Each signal must get through, and find the count and the weights in step with each other."
    weights = [torch.nn.Parameter(torch.zeros(size)) for _ in range(8)]
    gradients = [torch.ones(size) for _ in range(3)]
    optimizer = optim.Adam(weights, lr=1, betas=(0.0, 0.0), eps=0)
    gc.collect()  # Python drops what is raised in a finalizer, and compilers leave some behind
    signal.signal(signal.SIGALRM, ring)
    for attempt in range(times):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 2e-3))
            for turn in range(20_000):
                for weight in weights:
                    weight.grad = gradients[turn % 3]  # a new address is checked through Python
                optimizer.param_groups[0]["fused"] = attempt % 2 and turn % 2  # a new plan
                optimizer.step()
        except Alarm:
            for weight in weights:
                state = optimizer.state.get(weight, {})
                assert sorted(state) in (["exp_avg", "exp_avg_sq", "step"], [])
                assert (weight.detach().numpy() == -float(state.get("step", 0))).all()
        else:
            raise SystemExit("a signal was swallowed")

def one_step(size):
    weight = torch.nn.Parameter(torch.zeros(size))
    weight.grad = torch.ones(size)
    optimizer = optim.Adam([weight], lr=1, betas=(0.0, 0.0), eps=0)
    optimizer.step()
    return (weight.detach().numpy() == -1).all()

def after_the_main_thread():
    threading.main_thread().join()
    print("late:", one_step(500_000))

random.seed(0)
torch.set_num_threads(1)
assert one_step(10)
torch.set_default_device("cpu")
interrupted_steps(60, 10)
if (child := os.fork()) == 0:
    torch.set_num_threads(2)
    assert one_step(500_000)
    interrupted_steps(40, 30_000)
    threading.Thread(target=after_the_main_thread).start()
else:
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks and sets timers")
def test_signals_get_through_and_find_whole_state():
    assert python(SIGNALS) == "late: True\n"


SLOWER_ROUTES = """
import torch
{}
from tests.optim.cases import *

def run(make):
    optimizer = train(make(params := make_params()), 2)
    params[0].data = params[0].data.clone()
    optimizer.state[params[1]]["exp_avg"].data = torch.ones(5)
    params[2].grad = None
    optimizer.step()
    return train(optimizer, 1, 2)

ours = run(lambda params: ADAMW.ours(params, ema_decay=0.9, max_grad_norm=1e9))
assert_close(params_of(ours), params_of(run(ADAMW.torchs)))
print(*{{choice.backend for choice in ours.backends().values()}})
"""
NO_DESCRIBER = """
import ctypes
from inertial.engine import private
table, name = (ctypes.c_int64 * 8)(1), b"dlpack_exchange_api"
make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
capsule = make(("PyCapsule_New", ctypes.pythonapi))(table, name, None)
torch.Tensor.__dlpack_c_exchange_api__ = capsule
"""


def test_a_step_runs_without_numbas_compiler():
    assert python(SLOWER_ROUTES.format(""), NUMBA_DISABLE_JIT="1") == "torch\n"


def test_a_step_runs_where_dlpacks_function_is_null():
    assert python(SLOWER_ROUTES.format(NO_DESCRIBER)) == "numba\n"


DROPS = {
    "the optimizer": None,
    "all state": lambda optimizer: optimizer.state.clear(),
    "each state": lambda optimizer: [state.clear() for state in optimizer.state.values()],
}


@each("drop", DROPS)
@each("extras", [{}, {"max_grad_norm": 1.0, "ema_decay": 0.9, "state_bits": 8}])
def test_what_is_dropped_is_freed_without_the_cycle_collector(extras, drop, target):
    train(ADAMW.ours(make_params(target), target, **extras), 1)  # compilers do make cycles
    gc.disable()
    try:
        ours = train(ADAMW.ours(make_params(target), target, **extras), 2)
        tensors = [x for state in ours.state.values() for x in state.values() if torch.is_tensor(x)]
        tensors += [] if DROPS[drop] else params_of(ours)
        storages = [StorageWeakRef(x.untyped_storage()) for x in tensors]
        del tensors
        if DROPS[drop]:
            DROPS[drop](ours)
        else:
            del ours
        assert {storage.expired() for storage in storages} == {True}
    finally:
        gc.enable()


def test_options_may_be_any_sequence():
    ours = optim.AdamW(make_params(), lr=0.01)
    betas = ours.param_groups[0]["betas"] = UserList([0.5, 0.9])
    theirs = torch.optim.AdamW(make_params(), lr=0.01)
    for step in range(3):
        betas[0] += 0.1
        theirs.param_groups[0]["betas"] = tuple(betas)
        train(ours, 1, step), train(theirs, 1, step)
    assert_close(params_of(ours), params_of(theirs))
