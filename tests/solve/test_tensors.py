"""Torch tensors, collections of them and modules as unknowns."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import rosen_hess
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from inertial import minimize, prox
from tests.solve.functions import SETTINGS, bowl

CENTRE = torch.tensor([[1.0, -2.0, 3.0], [0.5, 0.0, -1.0]], dtype=torch.float64)


def rosen(x):
    return torch.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def tensor_bowl(centre):
    curvature = torch.from_numpy(bowl(centre.numpy()).curvature)
    return lambda x: 0.5 * torch.sum(curvature * (x - centre).abs() ** 2)


def regression(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    features, target = torch.randn(40, 4, generator=generator, dtype=dtype).split([3, 1], dim=1)
    model = torch.nn.Linear(3, 1, dtype=dtype)
    torch.nn.init.ones_(model.weight), torch.nn.init.zeros_(model.bias)
    solution = torch.linalg.lstsq(torch.nn.functional.pad(features, (0, 1), value=1), target)
    return model, lambda net: (net(features) - target).square().sum(), solution.solution[:, 0]


@pytest.mark.parametrize(("method", "options"), SETTINGS)
@pytest.mark.parametrize("extra", [{}, {"bounds": (-0.5, 2)}, {"prox": prox.L1(0.7)}])
def test_tensors_take_the_steps_that_arrays_do(method, options, extra):
    arguments = {"method": method, "options": options | {"maxiter": 5, "history": True}, **extra}
    x0 = torch.full_like(CENTRE, 1.5)
    result = minimize(tensor_bowl(CENTRE), x0, **arguments)
    expected = minimize(bowl(CENTRE.numpy()), x0.numpy(), jac=True, **arguments)
    assert_close(result.history.x, torch.from_numpy(expected.history.x))
    assert_close(result.jac, torch.from_numpy(expected.jac))
    assert (x0 == 1.5).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("repeats", [1, 100])
def test_shape_and_dtype_are_kept(dtype, repeats):
    centre = (CENTRE * (1 + 1j) if dtype.is_complex else CENTRE).to(dtype).repeat(repeats, 1)
    x0 = torch.zeros_like(centre).T.contiguous().T.requires_grad_()
    with torch.no_grad():
        result = minimize(tensor_bowl(centre), x0)
    assert result.success
    assert_close(result.x, centre, atol=1e-4, rtol=0)
    assert not result.x.requires_grad and x0.grad is None


@pytest.mark.parametrize(
    "extra",
    [
        {"bounds": (0, 1)},
        {"prox": prox.L1([0, 1, 2])},
        {"prox": prox.GroupL1(3, [0, 1, 1])},
        {"prox": prox.Simplex(2)},
        {"prox": prox.L1Ball(2)},
    ],
)
def test_bounds_and_penalties(extra):
    result = minimize(tensor_bowl(CENTRE), torch.zeros_like(CENTRE), **extra)
    expected = minimize(bowl(CENTRE.numpy()), np.zeros((2, 3)), jac=True, **extra)
    assert result.success
    assert_allclose(result.x, expected.x, atol=1e-6)
    assert ((result.x == 0).numpy() == (expected.x == 0)).all()


@pytest.mark.parametrize("form", [list, tuple, lambda parts: dict(zip("abc", parts, strict=True))])
def test_collections_keep_their_form(form):
    def parts_of(x):
        return list(x.values() if isinstance(x, dict) else x)

    def fun(x):
        matrix, number, _unused = parts_of(x)
        return (matrix - CENTRE).square().sum() + (number - matrix.sum()) ** 2

    x0 = form([torch.zeros_like(CENTRE), CENTRE.new_ones(()), CENTRE.new_ones(2)])
    result = minimize(fun, x0, options={"history": True})
    assert result.success
    assert type(result.x) is type(result.jac) is type(result.history.x) is type(x0)
    assert_close(parts_of(result.x), [CENTRE, CENTRE.sum(), CENTRE.new_ones(2)])
    assert parts_of(result.history.x)[0].shape == (result.nit + 1, 2, 3)


@pytest.mark.parametrize("jac", [None, True, "3-point", torch.func.grad(rosen)])
def test_every_kind_of_gradient_and_hess_inv(jac):
    fun = (lambda x: torch.func.grad_and_value(rosen)(x)[::-1]) if jac is True else rosen
    result = minimize(fun, CENTRE.new_zeros(3), jac=jac)
    assert result.success
    assert_allclose(result.x, 1, atol=1e-7)
    assert_allclose(result.hess_inv.todense(), np.linalg.inv(rosen_hess(np.ones(3))), rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_module_is_updated_in_place(dtype):
    model, loss, solution = regression(dtype)
    weight, address = model.weight, model.weight.data_ptr()
    result = minimize(loss, model)
    result.hess_inv.todense()
    assert result.success and result.x is model
    assert model.weight is weight and weight.data_ptr() == address and weight.grad is None
    assert_close(torch.cat([weight[0], model.bias]).detach(), solution, atol=1e-5, rtol=0)
    assert result.fun == loss(model).item()
    assert set(result.jac) == {"weight", "bias"}


def test_frozen_parameters_stay_and_names_select_bounds_and_weights():
    model, loss, _ = regression()
    assert minimize(loss, model, prox=prox.L1({"weight": 1e3})).success
    assert not model.weight.any() and model.bias.all()
    assert minimize(loss, model, bounds={"bias": (5, None)}).success
    assert model.bias.item() == 5 and model.weight.max() < 5
    model.bias.requires_grad_(False)
    assert set(minimize(loss, model).jac) == {"weight"}
    assert model.bias.item() == 5


@pytest.mark.parametrize("calls", [1, 2, 4])
def test_an_interrupted_module_is_left_at_the_best_point(calls):
    model, loss, _ = regression()
    values = []

    def fun(net):
        if len(values) == calls:
            raise KeyboardInterrupt
        values.append(loss(net))
        return values[-1]

    with pytest.raises(KeyboardInterrupt):
        minimize(fun, model)
    assert loss(model) == min(values)


@pytest.mark.parametrize("maxcor", [5, 50])
def test_a_step_waits_for_the_device_a_few_times_and_moves_no_vector(maxcor):
    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "numpy", "cpu", "__float__", "__bool__"):
                sizes.append(args[0].numel())
            return function(*args, **kwargs or {})

    sizes = []
    with Reads():
        result = minimize(
            rosen, CENTRE.new_zeros(20_000), options={"maxiter": 40, "maxcor": maxcor}
        )
    assert len(sizes) < 6 * result.nfev
    assert max(sizes) < 2000


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"x0": torch.ones(2, dtype=torch.bfloat16)}, TypeError, "must hold float32"),
        ({"x0": [torch.ones(2), torch.ones(2).double()]}, TypeError, "share a dtype and a device"),
        ({"x0": [torch.ones(2), 1.0]}, TypeError, "mixes tensors with a float"),
        ({"x0": [CENTRE, CENTRE]}, ValueError, "same tensor twice"),
        ({"x0": torch.nn.ReLU()}, ValueError, "no parameter"),
        ({"x0": torch.tensor([torch.nan])}, ValueError, "x0 holds NaN"),
        ({"fun": lambda x: rosen(x).item()}, TypeError, "for autograd"),
        ({"fun": lambda x: x}, TypeError, "one number"),
        ({"jac": lambda x: torch.ones(3)}, ValueError, r"shapes \[\(3,\)\]"),
        ({"jac": "cs"}, ValueError, "NumPy array"),
        ({"prox": prox.TV(1)}, TypeError, "not tensors"),
        ({"x0": {"a": CENTRE}, "bounds": {"b": (0, 1)}}, ValueError, r"names \['b'\]"),
    ],
)
def test_bad_input_names_its_cause(change, error, cause):
    with pytest.raises(error, match=cause):
        minimize(**{"fun": rosen, "x0": torch.zeros(2)} | change)
