import pytest

from inertial.engine.backends import choice
from inertial.engine.backends.triton import check


@pytest.fixture(autouse=True)
def _unwarned(monkeypatch):
    monkeypatch.setattr(choice, "_warnings_given", [])


@pytest.fixture
def untried(monkeypatch):
    """No kernel has been checked yet, and no verdict outlasts the test."""
    monkeypatch.setattr(check, "_verdicts", {})
