"""Hugging Face models, and this library's own optimizers."""

from copy import deepcopy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from inertial import diagnose, optim, tune

from ..helpers import classify, dense_hessian, labelled, mlp, top, train


def language_loss(model, batch):
    return model(**batch).loss


@pytest.fixture
def gpt2():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        **{"vocab_size": 7, "n_positions": 6, "n_embd": 4, "n_layer": 1, "n_head": 2, "n_inner": 4},
        **{"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3, "use_cache": False},
    )
    tokens = (torch.randint(7, (2, 4, 1)) + torch.arange(6)) % 7
    batches = [transformers.BatchEncoding({"input_ids": ids, "labels": ids}) for ids in tokens]
    return transformers.GPT2LMHeadModel(config), batches


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_hugging_face_sharpness(gpt2):
    model, batches = gpt2
    checkpointed = deepcopy(model).eval()  # as `from_pretrained` leaves it
    checkpointed.gradient_checkpointing_enable({"use_reentrant": True})
    found = [
        diagnose(each, language_loss, batches, torch.optim.AdamW(each.parameters())).sharpness
        for each in (model, checkpointed)
    ]
    with sdpa_kernel(SDPBackend.MATH):
        expected = top(dense_hessian(model, language_loss, batches))
    assert found == pytest.approx([expected] * 2, rel=2e-3)


def test_hugging_face_tuning_with_its_scheduler(gpt2):
    from transformers import get_cosine_schedule_with_warmup

    model, batches = gpt2
    optimizer = torch.optim.AdamW(model.parameters(), 1e-7)
    scheduler = get_cosine_schedule_with_warmup(optimizer, 10, 100)
    advice = tune(model, language_loss, batches, optimizer, 100, schedule=scheduler)
    advice.apply(optimizer, scheduler)
    assert optimizer.param_groups[0]["initial_lr"] == pytest.approx(advice.lr)
    losses = train(model, language_loss, batches, optimizer, 100, scheduler)
    assert losses[-1] < losses[0] / 2


def test_hooks_that_a_forward_pass_installs_do_not_pile_up(gpt2):
    def loss_fn(model, batch):
        output = model(**batch, output_hidden_states=True)
        lengths.add(len(output.hidden_states))
        return output.loss

    (model, batches), lengths = gpt2, set()
    diagnose(model, loss_fn, batches, torch.optim.SGD(model.parameters()))
    loss_fn(model, batches[0])
    assert lengths == {2}


def test_forgetting_to_take_the_loss_from_the_output(gpt2):
    model, batches = gpt2
    with pytest.raises(TypeError, match=r"return its \.loss"):
        diagnose(model, lambda m, b: m(**b), batches, torch.optim.AdamW(model.parameters()))


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "NAdam", "RAdam", "RMSprop"])
def test_our_optimizers_get_the_same_results_as_torchs(name):
    results, batches = [], labelled(8)
    for kind in (getattr(optim, name), getattr(torch.optim, name)):
        model = mlp()
        optimizer = kind(model.parameters(), 0.01, **{"momentum": 0.5} if "prop" in name else {})
        train(model, classify, batches, optimizer, 7)
        found = diagnose(model, classify, batches, optimizer)
        results.append((found.max_lr, tune(model, classify, batches, optimizer, 60).lr))
    assert results[0] == pytest.approx(results[1], rel=0.01)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"state_bits": 8}),
        (torch.bfloat16, {"state_bits": 16}),
        (torch.float32, {"max_grad_norm": 0.1, "ema_decay": 0.9}),
    ],
)
def test_our_options_are_read_and_the_run_goes_on_unchanged(dtype, options):
    def started():
        torch.manual_seed(0)
        model = mlp(torch.nn.Tanh(), torch.nn.Linear(128, 128), width=128).to(dtype)
        optimizer = optim.AdamW(model.parameters(), 1e-3, **options)
        train(model, classify, batches, optimizer, 5)
        return model, optimizer

    def limit(model, optimizer):
        return diagnose(model, classify, batches, optimizer).max_lr

    batches = labelled(4, dtype=dtype)
    (model, optimizer), (twin, twin_optimizer) = started(), started()
    decoded = torch.optim.AdamW(model.parameters(), 1e-3)
    decoded.state.update({param: optimizer.full_state(param) for param in model.parameters()})
    assert limit(model, optimizer) == pytest.approx(limit(model, decoded))
    advice = tune(model, classify, batches, optimizer, 60)
    assert min(trial.loss for trial in advice.trials) < advice.trials[0].losses[0]

    train(model, classify, batches, optimizer, 3)
    train(twin, classify, batches, twin_optimizer, 3)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    states = optimizer.state_dict()["state"], twin_optimizer.state_dict()["state"]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_our_clipping_acts_in_the_trials():
    model, batches = mlp(), labelled(8)
    inside = tune(model, classify, batches, optim.SGD(model.parameters(), max_grad_norm=0.1), 60)
    outside = tune(model, classify, batches, optim.SGD(model.parameters()), 60, max_grad_norm=0.1)
    assert inside.trials[0].losses == pytest.approx(outside.trials[0].losses, rel=1e-4)
