"""What a build of torch lacks costs the feature that needs it, and nothing else."""

import subprocess
import sys

import pytest

from inertial.engine import private
from tests.optim.cases import ADAMW, assert_close, each, make_params, params_of, train


@pytest.fixture
def remove(monkeypatch):
    def remove(name):
        monkeypatch.setitem(private.NAMES, name, "torch:_no_longer_there")
        private.find.cache_clear()

    yield remove
    private.find.cache_clear()


@each("name", list(private.NAMES))
def test_a_plain_step_needs_none_of_them(name, remove):
    remove(name)
    ours, theirs = train(ADAMW.ours(make_params()), 3), train(ADAMW.torchs(make_params()), 3)
    assert_close(params_of(ours), params_of(theirs))


def test_the_feature_says_what_it_lacks(remove):
    ours = train(ADAMW.ours(make_params()), 1)
    remove("version")
    with pytest.raises(RuntimeError, match=r"state dict needs torch\._no_longer_there"):
        ours.load_state_dict(ours.state_dict())


BARE_TORCH = """
import sys, torch, torch._dynamo, torch.distributed as dist

# As in a build with USE_DISTRIBUTED=0.
dist.is_available = lambda: False
for name in [name for name in vars(dist) if name[0] != "_" and name != "is_available"]:
    delattr(dist, name)
for name in [*sys.modules, "torch.distributed.tensor", "torch.distributed.checkpoint"]:
    if name.startswith("torch.distributed."):
        sys.modules[name] = None

import pkgutil
looked_up, resolve_name = [], pkgutil.resolve_name
pkgutil.resolve_name = lambda name: looked_up.append(name) or resolve_name(name)
from inertial import optim
assert not looked_up, "the import has needed private names"

model = torch.nn.Linear(1, 1, bias=False)
model.weight.data.fill_(1)
ours = optim.SGD(model.parameters(), 0.25, 0.5, max_grad_norm=2.0, ema_decay=0.5)
for _ in range(2):
    model.weight.grad = torch.ones(1, 1)
    ours.step()
    ours.load_state_dict(ours.state_dict())
with ours.ema_weights():
    assert model.weight.item() == 0.25 * 0.75 + 0.75 * 0.375
assert model.weight.item() == 0.375
"""


def test_a_torch_without_distributed_imports_and_trains():
    result = subprocess.run([sys.executable, "-c", BARE_TORCH], capture_output=True, timeout=90)
    assert result.returncode == 0, result.stderr.decode()
