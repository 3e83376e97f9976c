"""Fixtures for the tests of the optimizers and of the engine."""

import pytest
import torch

from inertial.engine.backends import choice
from tests.optim.targets import TARGETS, thin_out_interpreted


def pytest_collection_modifyitems(config, items):
    thin_out_interpreted(config, items)


@pytest.fixture
def our_arithmetic(monkeypatch):
    """On a card, the "torch" backend would leave float32 to torch, which rounds otherwise."""
    monkeypatch.setattr(choice, "_twin", lambda *args, **kwargs: None)


@pytest.fixture(params=TARGETS, ids=str, scope="session")
def target(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
