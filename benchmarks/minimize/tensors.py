"""`minimize` on torch modules and tensors against `torch.optim.LBFGS` with its Wolfe search.

It runs on CUDA if there is one. The target is the value that LBFGS, with its default memory of 100
steps, has reached after a set number of evaluations. Both sides read the value at every evaluation.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from math import inf, pi
from pathlib import Path
from time import perf_counter

import torch
from sklearn import datasets
from torch import Tensor, nn

import inertial
from benchmarks.minimize.race import Finished, cell, mean_ratio, time_quick
from benchmarks.timing import print_table

Loss = Callable[[nn.Module], Tensor]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run(data: Path | None) -> None:
    print_table(
        f"Tensors on {DEVICE}: evaluations / ms to the same loss",
        [
            "Problem",
            "Unknowns",
            "minimize",
            "LBFGS",
            "LBFGS, 10 steps",
            "Speed-up",
            "Evaluations ÷ the fewest",
        ],
        _rows(),
    )


def _rows() -> Iterator[list[object]]:
    speedups, shares = [], []
    for name, build, dtype, budget in [
        ("Physics-informed network, oscillator", _oscillator, torch.float64, 300),
        ("Physics-informed network, Burgers", _burgers, torch.float32, 200),
        ("Classifier, digits", _classifier, torch.float32, 100),
        ("Inpainting", _inpainting, torch.float32, 40),
    ]:
        torch.manual_seed(0)
        model, loss = build(partial(torch.Tensor.to, device=DEVICE, dtype=dtype))
        model.to(DEVICE, dtype)
        target = min(_values(_lbfgs, model, loss, -inf, budget))
        sides, counts = {}, []
        for label, solver in enumerate([inertial.minimize, _lbfgs, partial(_lbfgs, memory=10)]):
            side = partial(_values, solver, model, loss, target, 3 * budget)
            start, values = perf_counter(), side()
            has_arrived = values[-1] <= target
            sides[str(label)] = side, perf_counter() - start if has_arrived else inf
            counts.append(len(values) if has_arrived else inf)
        seconds = list(
            ({label: side[1] for label, side in sides.items()} | time_quick(sides)).values()
        )
        speedups.append(min(seconds[1:]) / seconds[0])
        shares.append(counts[0] / min(counts[1:]))
        size = sum(parameter.numel() for parameter in model.parameters())
        yield [name, f"{size:,}", *map(cell, counts, seconds), speedups[-1], shares[-1]]
    yield ["**Geometric mean**", "", "", "", "", mean_ratio(speedups), mean_ratio(shares)]


def _values(
    solver: Callable[..., object], model: nn.Module, loss: Loss, target: float, most: int
) -> list[float]:
    values = []

    def watched(net: nn.Module) -> Tensor:
        value = loss(net)
        values.append(value.item())
        if values[-1] <= target or len(values) == most:
            raise Finished
        return value

    with suppress(Finished):
        solver(watched, deepcopy(model))
    return values


def _lbfgs(loss: Loss, model: nn.Module, memory: int = 100) -> None:
    optimizer = torch.optim.LBFGS(
        model.parameters(),
        max_iter=10_000,
        tolerance_grad=0,
        tolerance_change=0,
        history_size=memory,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = loss(model)
        value.backward()
        return value.detach()

    optimizer.step(closure)


def _network(inputs: int, width: int, outputs: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.Tanh(),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, outputs),
    )


def _slope(values: Tensor, places: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), places, create_graph=True)[0]


def _oscillator(placed: Callable[[Tensor], Tensor]) -> tuple[nn.Module, Loss]:
    """u'' + u' + 9u = 0, from u = 1 at rest."""
    times = placed(torch.linspace(0, 2, 100)[:, None]).requires_grad_()

    def loss(net: nn.Module) -> Tensor:
        place = net(times)
        speed = _slope(place, times)
        residual = _slope(speed, times) + speed + 9 * place
        return residual.square().mean() / 10 + (place[0, 0] - 1) ** 2 + speed[0, 0] ** 2

    return _network(1, 24), loss


def _burgers(placed: Callable[[Tensor], Tensor]) -> tuple[nn.Module, Loss]:
    """uₜ + u·uₓ = 0.1·uₓₓ on [−1, 1], from u = −sin πx, with both ends held at 0."""
    points = placed(
        torch.rand(500, 2) * torch.tensor([2, 1]) - torch.tensor([1, 0])
    ).requires_grad_()
    edge = points.detach()[:150].clone()
    edge[:90, 1], edge[90:, 0] = 0, edge[90:, 0].sign()

    def loss(net: nn.Module) -> Tensor:
        height = net(points)[:, 0]
        along, ahead = _slope(height, points).T
        residual = ahead + height * along - 0.1 * _slope(along, points)[:, 0]
        misfit = net(edge)[:, 0] + torch.sin(pi * edge[:, 0])
        return residual.square().mean() + misfit.square().mean()

    return _network(2, 32), loss


def _classifier(placed: Callable[[Tensor], Tensor]) -> tuple[nn.Module, Loss]:
    features, labels = map(torch.as_tensor, datasets.load_digits(return_X_y=True))
    features, labels = placed(features / 16), labels.to(DEVICE)

    def loss(net: nn.Module) -> Tensor:
        ridge = sum(parameter.square().sum() for parameter in net.parameters())
        return nn.functional.cross_entropy(net(features), labels) + 1e-4 * ridge

    return _network(64, 64, 10), loss


def _inpainting(placed: Callable[[Tensor], Tensor]) -> tuple[nn.Module, Loss]:
    image = placed(torch.tensor(datasets.load_sample_image("flower.jpg")) / 255)
    is_seen = placed(torch.rand(image.shape) < 0.2)

    def loss(parts: nn.ParameterList) -> Tensor:
        x = parts[0]
        roughness = x.diff(dim=0).square().sum() + x.diff(dim=1).square().sum()
        return (is_seen * (x - image)).square().sum() + 0.1 * roughness

    return nn.ParameterList([torch.zeros(image.shape)]), loss
