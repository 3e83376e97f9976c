"""Models, losses, batches and optimizers that keep state in unusual places."""

import random
from copy import deepcopy
from threading import Lock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, DataLoader, Dataset
from tqdm import tqdm

from inertial import diagnose, optim, tune

from ..helpers import Bowl, both, call, classify, labelled, mlp, sgd, train


@both
def test_a_network_outside_the_model_keeps_its_gradients(function):
    def loss_fn(model, batch):
        return F.cross_entropy(critic(model(batch[0])), batch[1])

    model, critic, fired = mlp(), nn.Linear(3, 3), []
    critic.weight.grad = torch.ones(3, 3)
    critic.bias.register_post_accumulate_grad_hook(fired.append)
    function(model, loss_fn, labelled(), sgd(model))
    assert torch.equal(critic.weight.grad, torch.ones(3, 3))
    assert critic.bias.grad is None
    assert not fired
    loss_fn(model, labelled()[0]).backward()
    assert len(fired) == 1


@both
@pytest.mark.parametrize("kind", [torch.optim.SGD, optim.SGD])
def test_a_layer_that_rebinds_its_weights(function, kind):
    def rebind(layer, _):
        layer.weight.data = layer.weight.data.clone()

    model, plain = mlp(), mlp()
    model[0].register_forward_pre_hook(rebind)
    address = model[0].weight.data_ptr()
    expected = function(plain, classify, labelled(), kind(plain.parameters()))
    assert function(model, classify, labelled(), kind(model.parameters())) == expected
    assert model[0].weight.data_ptr() == address


@both
def test_a_tensor_attribute_that_changes_in_place(function):
    def loss_fn(model, batch):
        model.seen += 1
        return classify(model, batch)

    model = mlp()
    model.seen = torch.zeros(())
    function(model, loss_fn, labelled(), sgd(model))
    assert model.seen == 0


@both
@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_generators_of_the_model_and_the_data(function, make):
    class Noise(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, _):
            return self.source.random()

    model, data = Bowl([1]), Noise()
    model.source, data.source = make(0), make(0)
    loader = DataLoader(ConcatDataset([data]), None)
    function(model, lambda m, b: m(b + m.source.random()), loader, sgd(model))
    assert model.source.random() == data.source.random() == make(0).random()


@both
@pytest.mark.filterwarnings("ignore:a step was skipped")
def test_averages_and_skipped_steps_are_as_found(function):
    def state():
        values = optimizer.ema_state_dict(model), optimizer.state_dict()["state"]
        return deepcopy((*values, optimizer.skipped_steps, optimizer.grad_norm))

    model = mlp(nn.BatchNorm1d(6))
    model[1].lock = Lock()  # which cannot be copied
    optimizer = optim.AdamW(model.parameters(), ema_decay=0.9, max_grad_norm=1.0)
    optimizer.ema_track_buffers(model)
    train(model, lambda m, b: classify(m, b) / 0, labelled(), optimizer, 1)
    train(model, classify, labelled(), optimizer, 3)
    before = state()
    function(model, classify, labelled(), optimizer)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("base", [torch.optim.AdamW, optim.AdamW])
def test_a_subclass_with_attributes_of_its_own(base):
    class Bare(base):
        def step(self):
            super().step()

    class Logged(base):
        def __init__(self, params):
            super().__init__(params)
            self.log = []

        def step(self):
            self.log.append("step")
            super().step()

    model = mlp()
    optimizer = Logged(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 5)
    alike = base if base is optim.AdamW else Bare  # any new `step` hides torch's rule, but not ours
    expected = tune(model, classify, labelled(), alike(model.parameters()), 40)
    assert tune(model, classify, labelled(), optimizer, 40) == expected
    assert optimizer.log == []


def test_a_schedule_that_is_a_method_of_the_trainer():
    class Trainer:
        def decay(self, step):
            return 1 - step / 40

    model, trainer = mlp(), Trainer()
    trainer.lock, optimizer = Lock(), sgd(model, lr=1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, trainer.decay)
    expected = tune(model, classify, labelled(), optimizer, 40, schedule=trainer.decay)
    assert tune(model, classify, labelled(), optimizer, 40, schedule=scheduler) == expected


def test_a_wrapped_generator_stays_open():
    class Stream:
        def __iter__(self):
            return source

    model, source = Bowl([1]), (factor for factor in [1, 2, 3, 4])
    diagnose(model, call, Stream(), sgd(model), max_batches=2)
    assert list(source) == [3, 4]


def test_an_iterable_that_can_be_read_only_once():
    def stream():
        return tqdm(iter(labelled()), disable=True)

    model = mlp()
    with pytest.raises(ValueError, match=r"pass iter\(batches\)"):
        tune(model, classify, stream(), sgd(model), 40)
    expected = tune(model, classify, labelled(), sgd(model), 40)
    assert tune(model, classify, iter(stream()), sgd(model), 40) == expected


def test_a_loss_that_takes_gradients_itself():
    def penalty(model, batch):
        inputs = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return (slope - 1).square().mean()

    def by_hand(model, _):
        return (model.weight - 1).square().mean()

    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    found, expected = (
        tune(model, loss_fn, labelled(), torch.optim.Adam(model.parameters()), 40).lr
        for loss_fn in (penalty, by_hand)
    )
    assert found == pytest.approx(expected, rel=0.01)
