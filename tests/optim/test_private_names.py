"""A name that torch has dropped costs the feature that needs it, and nothing else."""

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
