"""The Newton-Schulz iteration, which moves a matrix's singular values towards 1.

A pass with the triple (a, b, c) is X ← ZX, where Z = aI + bR + cR² and R = XXᵀ. It keeps the
singular vectors, and turns each singular value σ into aσ + bσ³ + cσ⁵.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import linear

Triple: TypeAlias = tuple[float, float, float]

# Polar Express (arXiv 2505.16932): a triple for each pass, which together take [0.001, 1] to
# [0.85, 1.14]. The first is for σ / 1.02, so that rounding cannot push σ out of that range.
POLAR_EXPRESS: tuple[Triple, ...] = (
    (8.156554524902461 / 1.02, -22.48329292557795 / 1.02**3, 15.878769915207462 / 1.02**5),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
_LARGE = 192  # rows, from which a product on a CPU is worth a call for each matrix
_STRIP = 192  # rows of a symmetric product that are computed at once
# On AMD's processors the MKL behind `bmm` leaves AVX-512 unused, and oneDNN is twice as fast.
# Without AVX-512, oneDNN is the slower.
PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def orthogonalize(matrices: Tensor, triples: Sequence[Triple], eps: float) -> Tensor:
    """Divide each of a stack of matrices by max(its norm, `eps`), and make a pass for each triple.

    It overwrites `matrices`. On CUDA, float32 is multiplied, and returned, in float16.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, triples, eps).mT
    x = _normalize(matrices, eps)
    if x.is_cuda and x.dtype == torch.float32:
        x = x.half()
    for run in _runs(triples, _largest_gain(x)):
        x.copy_(_product(_multiplier(_symmetric_product(x, x), run), x.mT))  # to hold one X
    return x


def _normalize(x: Tensor, eps: float) -> Tensor:
    """In two divisions, because the squares of huge or tiny entries would leave float32's range."""
    x.div_(x.abs().amax((1, 2), keepdim=True).clamp_(min=max(eps, torch.finfo(x.dtype).tiny)))
    return x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=1))


def _multiplier(gram: Tensor, triples: Sequence[Triple]) -> Tensor:
    """The matrix that these passes multiply X by, found from R = XXᵀ alone (the Gram form)."""
    z = total = _polynomial(gram, triples[0])
    for triple in triples[1:]:
        gram = _symmetric_product(_product(z, gram), z)
        z = _polynomial(gram, triple)
        total = _product(z, total.mT)
    return total


def _polynomial(gram: Tensor, triple: Triple) -> Tensor:
    a, b, c = triple
    z = _symmetric_product(gram, gram).mul_(c).add_(gram, alpha=b)
    z.diagonal(dim1=1, dim2=2).add_(a)
    return z


def _runs(triples: Sequence[Triple], largest_gain: float) -> Iterator[list[Triple]]:
    """Split the passes into runs, each of which magnifies a small σ by at most `largest_gain`."""
    run: list[Triple] = []
    gain = 1.0
    for triple in triples:
        gain *= abs(triple[0])
        if run and gain > largest_gain:
            yield run
            run, gain = [], abs(triple[0])
        run.append(triple)
    if run:
        yield run


def _largest_gain(x: Tensor) -> float:
    """How far to go in the Gram form before R is formed afresh. 0 forms it at every pass.

    A run magnifies R's rounding errors by the square of its gain, and diverges once they near 1.
    """
    if 2 * x.shape[2] <= 3 * x.shape[1]:  # so near to square, the Gram form is more work
        return 0
    if x.dtype == torch.float16:
        return 35
    # Other devices, and a CPU that is told it may, multiply float32 with fewer bits.
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    exact = x.is_cpu and precision in ("none", "ieee")
    return 1000 if exact or x.dtype == torch.float64 else 0


def _is_large_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and x.shape[1] >= _LARGE


def _product(left: Tensor, right: Tensor) -> Tensor:
    """left @ rightᵀ."""
    if not (PREFERS_ONEDNN and _is_large_on_cpu(left)):
        return torch.bmm(left, right.mT)
    products = [linear(a.to_mkldnn(), b).to_dense() for a, b in zip(left, right, strict=True)]
    return torch.stack(products)


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ rightᵀ where that is symmetric, so that a large one needs only its upper half."""
    count, rows, _ = left.shape
    if not _is_large_on_cpu(left) or rows < 2 * _STRIP:
        return _product(left, right)
    result = left.new_empty(count, rows, rows)
    for top in range(0, rows, _STRIP):
        end = top + _STRIP
        strip = result[:, top:end, top:] = _product(left[:, top:end], right[:, top:])
        result[:, end:, top:end] = strip[:, :, _STRIP:].mT
    return result
