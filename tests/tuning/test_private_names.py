"""A private name that torch has dropped costs only the call that needs it."""

import pytest
import torch

from inertial import diagnose, tune
from tests.optim.test_private_names import remove  # noqa: F401

from .helpers import classify, labelled, mlp, sgd


@pytest.mark.parametrize("name", ["tree_map", "grad_hooks", "version"])
def test_the_call_says_what_it_lacks_and_leaves_the_model(name, remove):  # noqa: F811
    model = mlp()
    model.plain = torch.ones(1)
    remove(name)
    with pytest.raises(RuntimeError, match=r"needs torch\._no_longer_there"):
        tune(model, classify, labelled(), sgd(model), 10)
    torch.testing.assert_close(model.state_dict(), mlp().state_dict(), rtol=0, atol=0)


def test_only_diagnose_intercepts_operators(remove):  # noqa: F811
    model = mlp()
    usual = tune(model, classify, labelled(), sgd(model), 10)
    for name in ("DispatchMode", "Loss", "version"):
        remove(name)
    assert tune(model, classify, labelled(), sgd(model), 10) == usual
    with pytest.raises(RuntimeError, match=r"diagnose needs torch\._no_longer_there"):
        diagnose(model, classify, labelled(), sgd(model))
