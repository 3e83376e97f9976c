"""`diagnose` beside a dense Hessian, hessian-eigenthings and SciPy's `eigsh`."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import inertial
from benchmarks.advice import tasks
from benchmarks.timing import print_table

LossFn = Callable[[nn.Module, Any], Tensor]

TEXT = "A heavy ball rolls down a narrow valley, and swings from wall to wall as it goes on down."
HEADER = [
    *("Model", "Weights", "Sharpness", "Peer's", "Gap", "`diagnose`, s"),
    *("Peer converged, s (products)", "Speed-up", "Peer within 1%, s (products)", "Speed-up"),
]


def run(data: Path | None) -> None:
    header = ["Model", "Weights", "Dense", "`diagnose`", "Error"]
    print_table("Sharpness against a dense Hessian", header, against_dense())
    if not find_spec("hessian_eigenthings"):
        print("Left out the timings: they need hessian-eigenthings.")
        return
    print_table("Beside hessian-eigenthings", [*HEADER, "`eigsh`, s"], small_models(data))
    try:
        print_table("distilgpt2", HEADER, [distilgpt2()])
    except (OSError, ImportError) as error:
        print(f"Left out distilgpt2: {error}")


def against_dense() -> Iterator[list[object]]:
    torch.manual_seed(0)
    batches = tasks.digits(steps=40, size=32)
    layer = nn.TransformerEncoderLayer(10, 2, 10, 0.0, batch_first=True)
    features = {
        "MLP": [nn.Flatten(), nn.Linear(100, 10), nn.ReLU()],
        "CNN, batch norm": [nn.Conv2d(1, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)],
        "Transformer": [nn.Flatten(1, 2), layer, nn.AvgPool1d(5)],
    }
    for name, layers in features.items():
        model = nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(10))
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        for batch in batches:
            optimizer.zero_grad()
            _classify(model, batch).backward()
            optimizer.step()
        found = inertial.diagnose(model, _classify, batches[:2], optimizer).sharpness
        dense = _dense_sharpness(model, batches[:2])
        yield [name, _size(model), f"{dense:.6g}", f"{found:.6g}", f"{abs(found / dense - 1):.1e}"]


def small_models(data: Path | None) -> Iterator[list[object]]:
    for build in (tasks.mlp, tasks.cnn, tasks.gpt):
        torch.manual_seed(0)
        try:
            task = build(data)
        except OSError as error:
            print(f"Left out {build.__name__}: {error}")
            continue
        problem = task.model, task.loss, task.batches[:8]
        row = _compare(build.__name__, *problem, products=60, rounds=3)
        yield [*row, _eigsh_seconds(*problem)]


def distilgpt2() -> list[object]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # Without dropout, which the peer would draw afresh in every product.
    name, no_dropout = "distilbert/distilgpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    model = AutoModelForCausalLM.from_pretrained(name, use_cache=False, **no_dropout)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")["input_ids"]
    batches = [{"input_ids": tokens, "labels": tokens}]
    return _compare("distilgpt2", model, lambda m, b: m(**b).loss, batches, products=10, rounds=1)


def _compare(
    name: str, model: nn.Module, loss_fn: LossFn, batches: list[Any], products: int, rounds: int
) -> list[object]:
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9)
    ours, theirs = [], []
    for _ in range(rounds):
        start = perf_counter()
        found = inertial.diagnose(model, loss_fn, batches, optimizer).sharpness
        ours.append(perf_counter() - start)
        values, residuals, clock = _peer(model, loss_fn, batches, products)
        theirs.append(clock)
    seconds, clock = median(ours), np.median(theirs, axis=0)

    # The peer runs a fixed number of products. It is given, in hindsight, the fewest that would do.
    row = [name, _size(model), f"{found:.5g}", f"{values[-1]:.5g}"]
    row += [f"{abs(found / values[-1] - 1):.1e}", seconds]
    errors = residuals / np.abs(values)  # rounding may stop them short of the tolerance
    for enough in (errors <= max(1e-3, errors.min()), values > 0.99 * values[-1]):
        first = np.flatnonzero(enough)[0]
        row += [f"{clock[first]:.3g} ({first + 1})", f"{clock[first] / seconds:.2f}"]
    return row


def _peer(
    model: nn.Module, loss_fn: LossFn, batches: list[Any], products: int
) -> tuple[np.ndarray, np.ndarray, list[float]]:
    """Its estimate, residual and elapsed time after each product, at its fastest setting."""
    from hessian_eigenthings import HessianOperator
    from hessian_eigenthings.algorithms.lanczos import lanczos_tridiagonal

    class Timed(HessianOperator):
        def matvec(self, v: Tensor) -> Tensor:
            clock.append(perf_counter() - start)
            return super().matvec(v)

    clock: list[float] = []
    start = perf_counter()
    operator = Timed(model, batches, loss_fn)
    vector = torch.randn(operator.size, generator=torch.Generator().manual_seed(0))
    with sdpa_kernel(SDPBackend.MATH):
        result = lanczos_tridiagonal(operator, vector, products, reorthogonalize=False)
    clock.append(perf_counter() - start)
    diagonal, below = result.alphas.numpy(), np.append(result.betas.numpy(), result.last_beta)
    ritz = [eigh_tridiagonal(diagonal[: k + 1], below[:k]) for k in range(products)]
    residuals = below * np.array([abs(vectors[-1, -1]) for _, vectors in ritz])
    return np.array([values[-1] for values, _ in ritz]), residuals, clock[1:]


def _eigsh_seconds(model: nn.Module, loss_fn: LossFn, batches: list[Any]) -> float:
    """SciPy's ARPACK over the peer's products, to the same tolerance."""
    from hessian_eigenthings import HessianOperator

    operator = HessianOperator(model, batches, loss_fn)
    shape = (operator.size, operator.size)
    matrix = LinearOperator(shape, lambda v: operator.matvec(torch.tensor(v)).numpy(), dtype="f4")
    start = perf_counter()
    with sdpa_kernel(SDPBackend.MATH):
        eigsh(matrix, 1, which="LA", tol=1e-3)
    return perf_counter() - start


def _dense_sharpness(model: nn.Module, batches: list[tasks.Batch]) -> float:
    params = list(model.parameters())

    def gradient(value: Tensor, **options: bool) -> Tensor:
        return torch.cat([g.flatten() for g in torch.autograd.grad(value, params, **options)])

    with sdpa_kernel(SDPBackend.MATH):
        loss = torch.stack([_classify(model, batch) for batch in batches]).mean()
    options = {"retain_graph": True, "materialize_grads": True}
    rows = [gradient(entry, **options) for entry in gradient(loss, create_graph=True)]
    return torch.linalg.eigvalsh(torch.stack(rows).double())[-1].item()


def _classify(model: nn.Module, batch: tasks.Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def _size(model: nn.Module) -> str:
    return f"{sum(param.numel() for param in model.parameters()):,}"
