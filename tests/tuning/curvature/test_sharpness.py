"""Sharpness against a dense Hessian, on ordinary and awkward models."""

import weakref
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from inertial import diagnose

from ..helpers import Bowl, call, classify, dense_hessian, labelled, mlp, sgd, top


def assert_matches_dense(model, batches, loss_fn=classify, plain=None, plain_loss=None):
    found = diagnose(model, loss_fn, batches, sgd(model))
    expected = top(dense_hessian(plain or deepcopy(model), plain_loss or loss_fn, batches))
    assert found.sharpness == pytest.approx(expected, rel=2e-3)
    return found


def cnn():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(27, 3)),
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, batch_first=True)

    def forward(self, inputs):
        return self.lstm(inputs)[0][:, -1]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 12)

    def forward(self, inputs):
        parts = self.project(inputs).unsqueeze(1).chunk(3, -1)
        return F.scaled_dot_product_attention(*parts).mean((1, 2))


class OpaqueCube(torch.autograd.Function):
    """Autograd cannot see through its backward, and does not notice."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = torch.from_numpy(3 * x.detach().numpy() ** 2)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.GELU, nn.ReLU6, nn.LeakyReLU])
def test_mlp(activation):
    found = assert_matches_dense(mlp(activation()), labelled())
    assert not found.by_differences
    assert found.product_error < 0.01


def test_batch_norm_is_measured_in_training_mode():
    model = cnn()
    assert_matches_dense(model.eval(), labelled(2, shape=(1, 8, 8)), plain=cnn())


def test_a_frozen_batch_norm_stays_frozen():
    model = cnn().to(memory_format=torch.channels_last)
    model[1].eval()
    assert_matches_dense(model, labelled(2, shape=(1, 8, 8)))


def test_kinks_do_not_spoil_the_check_of_a_deep_network():
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True)) for _ in range(8)]
    model = nn.Sequential(*sum(blocks, ()), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(64, 3))
    found = diagnose(model, classify, labelled(1, shape=(4, 16, 16)), sgd(model))
    assert found.product_error < 2e-3


def test_recurrent():
    torch.manual_seed(0)
    assert_matches_dense(Recurrent(), labelled(2, shape=(3, 2)))


def test_dropout_keeps_one_mask_for_each_batch():
    model, batches = mlp(nn.Tanh(), nn.Dropout(0.5)), labelled()
    found = assert_matches_dense(model, batches)  # the oracle draws the same masks next
    assert not found.by_differences


def test_a_buffer_does_not_drift_between_products():
    def loss_fn(model, batch):
        model.curvatures.mul_(2)
        return model(batch)

    model = Bowl([1, 2, 3])
    assert diagnose(model, loss_fn, [1.0, 1.0], sgd(model)).sharpness == pytest.approx(6)


def test_fused_attention():
    torch.manual_seed(0)
    model, batches = Attention(), labelled(2, shape=(5, 4))
    found = diagnose(model, classify, batches, sgd(model))
    with sdpa_kernel(SDPBackend.MATH):
        expected = top(dense_hessian(model, classify, batches))
    assert found.sharpness == pytest.approx(expected, rel=2e-3)


def test_compiled():
    model = mlp()
    assert_matches_dense(torch.compile(model, backend="aot_eager"), labelled(), plain=model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_with_kinks(reentrant):
    def loss_fn(model, batch):
        hidden = checkpoint(model[1:], model[0](batch[0]), use_reentrant=reentrant)
        return F.cross_entropy(hidden, batch[1])

    batches = labelled(2, size=128, shape=(1, 8, 8))
    found = assert_matches_dense(cnn(), batches, loss_fn, plain_loss=classify)
    assert found.by_differences == reentrant


def test_an_opaque_backward_is_caught():
    def loss_with(cube):
        return lambda model, batch: F.cross_entropy(model[2](cube(model[0](batch[0]))), batch[1])

    model, batches, opaque = mlp(), labelled(), loss_with(OpaqueCube.apply)
    found = assert_matches_dense(model, batches, opaque, plain_loss=loss_with(lambda x: x**3))
    assert found.by_differences
    assert top(dense_hessian(model, opaque, batches)) != pytest.approx(found.sharpness, rel=0.01)


def test_sparse_gradients():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Tanh(), nn.Linear(4, 3))
    plain = deepcopy(model)
    plain[0].sparse = False
    assert_matches_dense(model, [(torch.arange(5), torch.arange(5) % 3)], plain=plain)


def test_unused_and_frozen_parameters():
    model = mlp()
    model.unused = nn.Parameter(torch.ones(3))
    model.empty = nn.Parameter(torch.ones(0))
    model[0].bias.requires_grad_(False)
    assert assert_matches_dense(model, labelled()).sharpest["unused"] < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_are_measured_in_float32(dtype):
    model, batches = mlp(nn.BatchNorm1d(6), nn.ReLU()).to(dtype), labelled(dtype=dtype)
    found = diagnose(model, classify, batches, sgd(model))
    wide = [(inputs.float(), labels) for inputs, labels in batches]
    expected = top(dense_hessian(model.float(), classify, wide))
    assert found.sharpness == pytest.approx(expected, rel=1e-4)


def test_autocast_is_measured_in_float32():
    loss_fn = torch.autocast("cpu", torch.bfloat16)(classify)
    found = assert_matches_dense(mlp(), labelled(), loss_fn, plain_loss=classify)
    assert found.product_error < 0.01


@pytest.mark.parametrize(
    "curvatures",
    [[0] * 5, [1] * 5, [3], [7, 0, 0, 0], [-50, 2, 1], [-3, -2], [-1, 0], range(1, 2001)],
    ids=["zero", "identity", "one", "low rank", "indefinite", "concave", "semi", "crowded"],
)
@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_spectra(curvatures, scale):
    model = Bowl([scale * curvature for curvature in curvatures], torch.float32)
    found = diagnose(model, call, [1.0], sgd(model))
    assert found.sharpness == pytest.approx(scale * max(curvatures), rel=1e-3, abs=1e-6 * scale)
    assert found.verdict in " ".join(str(found).split())


def test_a_linear_loss_has_no_limit():
    model = Bowl([1, 2])
    found = diagnose(model, lambda model, _: model.theta.sum(), [None], sgd(model))
    assert (found.sharpness, found.max_lr) == (0, float("inf"))


def test_a_loss_that_holds_its_own_reference_to_the_weights():
    theta = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([theta], 0.1)
    found = diagnose(nn.Module(), lambda *_: (theta**4).sum(), [None], optimizer)
    assert found.sharpness == pytest.approx(12, rel=1e-4)


@pytest.mark.parametrize(("activations", "graphs"), [(1, 4), (2**23, 1)], ids=["small", "large"])
def test_reads_few_batches_and_holds_several_graphs_only_if_they_are_small(activations, graphs):
    read, alive, most = [], weakref.WeakSet(), []

    class Saved:
        def __init__(self, tensor):
            self.tensor, self.forward_pass = tensor.detach(), len(most)
            alive.add(self)

    def endless():
        while True:
            read.append(None)
            yield labelled(1)[0]

    def loss_fn(model, batch):
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            loss = classify(model, batch) + torch.zeros(activations)[0]
        most.append(len({saved.forward_pass for saved in alive}))
        return loss

    model = mlp()
    assert diagnose(model, loss_fn, endless(), sgd(model), max_batches=4).batches == len(read) == 4
    assert max(most) == graphs
