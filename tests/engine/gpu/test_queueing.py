"""Memory must outlast the work that is queued on it, and every graph that has captured it."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from inertial.engine.backends.queueing import Keeper
from tests.engine.gpu.pretender import pretenders
from tests.optim.cases import LION, MUON, each, params_of, train

MATRICES = [(2, 40)] * 3


@pytest.fixture
def start_capture(monkeypatch):
    def start():
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)

    return start


def test_torch_is_told_once_of_each_stream_that_uses_a_table(monkeypatch):
    class Table(torch.Tensor):
        def record_stream(self, stream):
            told.append(stream.stream_id)

    told, table, keeper = [], Table(), Keeper(torch.device("cuda", 0))
    keeper.add(table)
    for number in (0, 0, 3, 0, 3):
        stream = torch.Stream(stream_id=number, device_index=0, device_type=1)
        monkeypatch.setattr(torch.accelerator, "current_stream", lambda _, now=stream: now)
        keeper()
    assert told == [0, 3]


def storages_of(tree):
    """Not those of single numbers: options stay on the CPU, and a graph takes their values."""
    tensors = (x for x in tree_leaves(tree) if isinstance(x, torch.Tensor))
    return {tensor.untyped_storage() for tensor in tensors if tensor.dim()}


class Touched(TorchDispatchMode):
    """Notes the storages that operations use and did not make. A graph's pool holds the rest."""

    def __init__(self):
        super().__init__()
        self.storages, self._made = [], weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        used, returned = map(storages_of, ((args, kwargs), result))
        self.storages += [weakref.ref(x) for x in used if x not in self._made]
        self._made |= returned - used
        return result


@each("case", [LION, MUON])
def test_a_captured_steps_scratch_memory_outlives_its_plan(case, start_capture):
    ours = train(case.ours(pretenders(shapes=MATRICES), backend="torch"), 1)
    start_capture()
    with Touched() as touched:
        ours.step()
    storages = [x for x in touched.storages if x() is not None]
    ours.ema_warmup = False  # which drops the plan
    gc.collect()
    assert storages
    assert all(storage() is not None for storage in storages)


@each("case", [LION, MUON])
def test_tables_for_other_gradients_are_not_made_during_a_capture(case, start_capture):
    ours = train(case.ours(pretenders(shapes=MATRICES), backend="torch"), 1)
    start_capture()
    first = params_of(ours)[0]
    first.data = first.data.clone()  # which needs no new tables
    ours.step()
    first.grad = None
    with pytest.raises(RuntimeError, match="with gradients for the same parameters"):
        ours.step()
