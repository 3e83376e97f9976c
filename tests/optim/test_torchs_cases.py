"""torch's own table of optimizer options and errors, run against our classes."""

import copy
import warnings
from functools import partial
from importlib import import_module

import pytest
import torch

from inertial import optim
from tests.optim.cases import TORCH_CASES, make_params, snapshot, through_disk, train

pytest.importorskip("expecttest")
table = import_module("torch.testing._internal.common_optimizers")
INFOS = [x for x in table.optim_db if x.optim_cls.__name__ in {case.name for case in TORCH_CASES}]


def option_cases():
    for info in INFOS:
        name = info.optim_cls.__name__
        for case in info.optim_inputs_func(device="cpu"):
            yield pytest.param(info, case.kwargs, id=f"{name}-{case.desc}")


def error_cases():
    for info in INFOS:
        name = info.optim_cls.__name__
        for case in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
            yield pytest.param(name, case, id=f"{name}-{case.optimizer_error_input.desc}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize(("info", "options"), list(option_cases()))
def test_options(info, options, dtype):
    kinds = getattr(optim, info.optim_cls.__name__), info.optim_cls
    ours, theirs = (
        train(kind(make_params(None, dtype), **copy.deepcopy(options)), 4) for kind in kinds
    )
    ours.load_state_dict(through_disk(ours.state_dict()))
    mine, expected = snapshot(train(ours, 3, 4)), snapshot(train(theirs, 3, 4))
    for entry in mine:
        entry.pop("primed", None)
    torch.testing.assert_close(mine, expected)


@pytest.mark.parametrize(("name", "case"), list(error_cases()))
def test_errors(name, case):
    given = case.optimizer_error_input
    params = make_params() if given.params is None else given.params
    construct = partial(getattr(optim, name), params, **given.kwargs)
    action = (
        construct
        if case.error_on == table.OptimizerErrorEnum.CONSTRUCTION_ERROR
        else construct().step
    )
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(case.error_type, match=case.error_regex),
    ):
        action()
