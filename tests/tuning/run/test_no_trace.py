"""Both calls leave everything as they found it, and refuse bad input by name."""

import random
from copy import deepcopy
from itertools import count

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, TensorDataset

from inertial import diagnose, tune

from ..helpers import Bowl, both, call, classify, labelled, mlp, sgd, train


class Restless(nn.Module):
    """Rebinds a buffer, counts its calls and draws from every generator."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(1).expand(3))
        self.calls = 0

    def forward(self, inputs):
        self.seen, self.calls = self.seen + 1, self.calls + 1
        return inputs + 0.01 * (random.random() + np.random.rand())  # noqa: NPY002


def mid_training():
    model = mlp(nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(0.2), Restless())
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    train(model, classify, labelled(), optimizer, 3, scheduler)
    model[0].bias.grad = None
    model.eval()[3].train()
    data = TensorDataset(*labelled(1, 48)[0])
    return model, optimizer, DataLoader(data, 16, True, generator=torch.Generator().manual_seed(0))


def everything(model, optimizer, loader):
    tensors = [*model.parameters(), *model.buffers()]
    values = {
        "model": model.state_dict(),
        "grads": [param.grad for param in model.parameters()],
        "optimizer": optimizer.state_dict(),
        "identity": [(id(t), t.data_ptr(), t._version) for t in tensors],
        "modes": [module.training for module in model.modules()],
        "calls": model[4].calls,
        "random": [torch.get_rng_state(), loader.generator.get_state(), random.getstate()[1]],
        "numpy": np.random.get_state()[1:],  # noqa: NPY002
    }
    return deepcopy(values)


@both
@pytest.mark.parametrize("error", [None, KeyboardInterrupt, RuntimeError, ZeroDivisionError])
@pytest.mark.parametrize("when", [0, 3, 5, 8])
def test_state_is_as_found(function, error, when):
    model, optimizer, loader = mid_training()
    before, calls = everything(model, optimizer, loader), count()

    def loss_fn(model, batch):
        loss = classify(model, batch)
        if next(calls) == when and error:
            raise error("stop")
        return loss

    if error:
        with pytest.raises(error, match="stop"):
            function(model, loss_fn, loader, optimizer)
    else:
        function(model, loss_fn, loader, optimizer)
    torch.testing.assert_close(everything(model, optimizer, loader), before, rtol=0, atol=0)


@both
def test_a_second_ctrl_c_cannot_cut_the_restoring_short(function, monkeypatch):
    model, optimizer, loader = mid_training()
    before, calls, copy_ = everything(model, optimizer, loader), count(), torch.Tensor.copy_

    def interrupted_once(*_):
        monkeypatch.setattr(torch.Tensor, "copy_", copy_)
        raise KeyboardInterrupt

    def loss_fn(model, batch):
        if next(calls) == 5:
            monkeypatch.setattr(torch.Tensor, "copy_", interrupted_once)
            raise KeyboardInterrupt
        return classify(model, batch)

    with pytest.raises(KeyboardInterrupt):
        function(model, loss_fn, loader, optimizer)
    torch.testing.assert_close(everything(model, optimizer, loader), before, rtol=0, atol=0)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_call_between_forward_and_backward(function, dtype):
    model, twin, batches = mlp().to(dtype), mlp().to(dtype), labelled(dtype=dtype)
    loss = classify(model, batches[0])
    function(model, classify, batches, sgd(model))
    loss.backward()
    classify(twin, batches[0]).backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)


@both
def test_hooks_that_step_do_not_fire(function):
    model, fired = mlp(), []
    optimizer = sgd(model)
    optimizer.register_step_post_hook(lambda *_: fired.append("step"))
    model[0].weight.register_post_accumulate_grad_hook(lambda _: fired.append("grad"))
    function(model, classify, labelled(), optimizer)
    assert not fired
    train(model, classify, labelled(), optimizer, 1)
    assert fired == ["grad", "step"]


@both
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inside_a_validation_block(function, mode):
    model, batches = mlp(), labelled()
    expected = function(model, classify, batches, sgd(model))
    with mode():
        assert function(model, classify, batches, sgd(model)) == expected


@both
def test_a_loss_may_change_its_batch(function):
    def loss_fn(model, batch):
        return classify(model, (batch["inputs"].mul_(2), batch.pop("labels")))

    model = mlp()
    batches = [{"inputs": inputs / 2, "labels": labels} for inputs, labels in labelled()]
    expected = function(model, classify, labelled(), sgd(model))
    assert function(model, loss_fn, batches, sgd(model)) == expected
    assert torch.equal(batches[0]["inputs"], labelled()[0][0] / 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_epoch_of_persistent_workers_goes_on():
    model = Bowl([1])
    loader = DataLoader(range(5), None, num_workers=1, persistent_workers=True)
    epoch = iter(loader)
    next(epoch)
    diagnose(model, call, loader, sgd(model), max_batches=2)
    assert list(epoch) == [1, 2, 3, 4]


@both
@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"batches": []}, ValueError, "empty"),
        ({"batches": iter([])}, ValueError, "empty"),
        ({"batches": {"x": 1}}, TypeError, r"pass \[batch\]"),
        ({"batches": 3}, TypeError, "iterable of batches"),
        ({"loss_fn": lambda m, b: m(b[0])}, ValueError, r"scalar.*\(16, 3\)"),
        ({"loss_fn": nn.CrossEntropyLoss()}, TypeError, r"function of \(model, batch\)"),
        ({"loss_fn": labelled()}, TypeError, r"function of \(model, batch\), not list"),
        ({"loss_fn": lambda m, b: 1.0}, TypeError, "scalar tensor, not float"),
        ({"loss_fn": lambda m, b: classify(m, b) / 0}, ValueError, "batch 0 is not finite"),
        ({"loss_fn": lambda m, b: (0 * classify(m, b)).sqrt()}, ValueError, "gradient.*not finite"),
        ({"loss_fn": lambda m, b: classify(m, b).detach()}, ValueError, "detached"),
        ({"optimizer": sgd(mlp())}, ValueError, "does not depend"),
        ({"optimizer": sgd(mlp().requires_grad_(False))}, ValueError, "requires a gradient"),
        ({"optimizer": torch.optim.LBFGS(mlp().parameters())}, TypeError, "LBFGS is not"),
        ({"optimizer": [mlp()]}, TypeError, "optimizer or a list, not Sequential"),
        ({"model": nn.LazyLinear(3)}, ValueError, "lazy"),
        ({"accumulate": 0}, ValueError, "accumulate must be"),
    ],
)
def test_bad_input(function, change, error, words):
    model = mlp()
    arguments = {"model": model, "loss_fn": classify, "batches": labelled()}
    with pytest.raises(error, match=words):
        function(**arguments | {"optimizer": sgd(model)} | change)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"steps": 2.5}, "steps must be"),
        ({"steps": 9}, "pass budget=30"),
        ({"max_grad_norm": 0}, "must be positive"),
        ({"schedule": lambda _: 0}, "not all 0"),
        ({"batches": [0.0]}, "gradient is zero"),
        ({"batches": [1.0, float("nan")]}, "batch 1 is not finite"),
    ],
)
def test_bad_input_to_tune(change, words):
    model = Bowl([1])
    with pytest.raises(ValueError, match=words):
        tune(model, call, **{"batches": [1.0], "optimizer": sgd(model), "steps": 50} | change)


@both
def test_distributed_models_are_refused(function, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        sharded = fully_shard(mlp(), mesh=distributed.init_device_mesh("cpu", (1,)))
        with pytest.raises(ValueError, match="sharded"):
            function(sharded, classify, labelled(), sgd(sharded))
        replicated = nn.parallel.DistributedDataParallel(mlp())
        with pytest.raises(ValueError, match=r"model\.module"):
            function(replicated, classify, labelled(), sgd(replicated))
        plain = mlp()
        expected = function(plain, classify, labelled(), sgd(plain))
        assert function(replicated.module, classify, labelled(), sgd(replicated)) == expected
    finally:
        distributed.destroy_process_group()
