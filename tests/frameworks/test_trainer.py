import subprocess
import sys
from unittest import mock

import pytest
import torch

from benchmarks.references import reference
from inertial import optim

transformers = pytest.importorskip("transformers")

from inertial.optim.trainer import Trainer  # noqa: E402


@pytest.fixture
def make_trainer(make_model, sequences, tmp_path):
    def make(kind=Trainer, folder="run", settings=None, model=None, **keywords):
        # No value is a default. This eps hides the gradients that are only rounding error.
        defaults = {"learning_rate": 0.01, "adam_beta1": 0.8, "adam_beta2": 0.95}
        defaults |= {"adam_epsilon": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5}
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            **(defaults | (settings or {})),
            max_steps=6,
            warmup_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            save_steps=3,
            logging_steps=1,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        return kind(model or make_model(), arguments, train_dataset=sequences, **keywords)

    return make


def trained(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return trainer.model.state_dict()


def logged_norms(trainer):
    return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


@pytest.mark.parametrize("limit", [0.5, 0])
def test_it_trains_logs_and_resumes_as_with_torch(make_trainer, tmp_path, limit):
    settings = {"max_grad_norm": limit}
    ours = make_trainer(Trainer, "ours", settings)
    theirs = make_trainer(transformers.Trainer, "theirs", settings)
    weights, expected = trained(ours), trained(theirs)
    torch.testing.assert_close(weights, expected)
    assert min(logged_norms(theirs)) > 0.5
    assert logged_norms(ours) == pytest.approx(logged_norms(theirs), rel=1e-4)

    resumed = trained(make_trainer(settings=settings), tmp_path / "ours" / "checkpoint-3")
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)
    for kind, folder in ((Trainer, "theirs"), (transformers.Trainer, "ours")):
        switched = make_trainer(kind, settings=settings)
        torch.testing.assert_close(trained(switched, tmp_path / folder / "checkpoint-3"), expected)


def test_only_the_optimizer_reads_the_gradients(make_trainer):
    trainer = make_trainer()
    with mock.patch.object(trainer.accelerator, "clip_grad_norm_") as clip:
        trainer.train()
    assert not clip.called and trainer.fused_optimizer.max_grad_norm == 0.5


def test_our_options_are_reachable_and_resume(make_trainer, make_model, tmp_path):
    options = {"state_bits": 8, "ema_decay": 0.5}
    first, second = (
        make_trainer(model=make_model().bfloat16(), optimizer_options=options) for _ in range(2)
    )
    weights = trained(first)
    resumed = trained(second, tmp_path / "run" / "checkpoint-3")
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)
    averages = [x.fused_optimizer.ema_state_dict(x.model) for x in (first, second)]
    torch.testing.assert_close(*averages, rtol=0, atol=0)
    assert "exp_avg_q8" in first.fused_optimizer.state[first.model.lm_head.weight]


def test_a_resumed_run_keeps_its_own_limit_and_average(make_trainer, tmp_path):
    trained(make_trainer())
    trainer = make_trainer(settings={"max_grad_norm": 2.0}, optimizer_options={"ema_decay": 0.5})
    trained(trainer, tmp_path / "run" / "checkpoint-3")
    assert trainer.fused_optimizer.max_grad_norm == 2.0
    assert "ema" in trainer.fused_optimizer.full_state(trainer.model.lm_head.weight)


def test_a_callback_may_change_the_limit(make_trainer):
    class Limits(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            args.max_grad_norm = (0.5, 0.01, 0)[state.global_step % 3]

    runs = [make_trainer(kind, callbacks=[Limits()]) for kind in (Trainer, transformers.Trainer)]
    torch.testing.assert_close(*map(trained, runs))
    assert logged_norms(runs[0]) == pytest.approx(logged_norms(runs[1]), rel=1e-4)


def test_other_optimizers_get_the_arguments_that_they_take(make_trainer):
    ours = make_trainer(optimizer_class=optim.SGD, optimizer_options={"momentum": 0.9})
    theirs = make_trainer(
        transformers.Trainer,
        optimizer_cls_and_kwargs=(torch.optim.SGD, {"lr": 0.01, "momentum": 0.9}),
    )
    torch.testing.assert_close(trained(ours), trained(theirs))
    assert make_trainer(optimizer_class=optim.Lion).create_optimizer().defaults["betas"][1] == 0.95


def test_muon_gets_the_recipes_groups_and_resumes(make_trainer, make_model, tmp_path):
    model = make_model()
    optimizer, _ = optim.recipes.muon(model, 1, lr=0.01, betas=(0.8, 0.95), eps=1e-4)
    by_hand = make_trainer(
        transformers.Trainer, "theirs", model=model, optimizers=(optimizer, None)
    )
    weights = trained(make_trainer(optimizer_class=optim.Muon))
    torch.testing.assert_close(weights, trained(by_hand), rtol=0, atol=1e-4)
    resumed = trained(make_trainer(optimizer_class=optim.Muon), tmp_path / "run" / "checkpoint-3")
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


@pytest.mark.parametrize("best", [3, 6, None])
def test_the_average_is_evaluated_chosen_and_left_in_the_model(make_trainer, sequences, best):
    averages, options = {}, {"ema_decay": 0.9}

    class Averages(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            averages[state.global_step] = plain.fused_optimizer.ema_state_dict(model)

    plain = make_trainer(folder="plain", optimizer_options=options, callbacks=[Averages()])
    plain.train()
    settings = {"eval_strategy": "steps", "eval_steps": 3, "eval_on_start": True}
    if best:  # the loss falls, so the greatest is the first
        settings |= {"load_best_model_at_end": True, "greater_is_better": best == 3}
    trainer = make_trainer(
        settings=settings, optimizer_options=options, use_average=True, eval_dataset=sequences
    )
    torch.testing.assert_close(trained(trainer), averages[best or 6], rtol=0, atol=0)

    losses = {x["step"]: x["eval_loss"] for x in trainer.state.log_history if "eval_loss" in x}
    assert trainer.evaluate()["eval_loss"] == losses[best or 6]
    for step, average in averages.items():
        plain.model.load_state_dict(average)
        assert plain.evaluate(sequences)["eval_loss"] == losses[step]


def test_an_average_that_cannot_be_had_is_refused(make_trainer, sequences):
    with pytest.raises(ValueError, match="ema_decay"):
        make_trainer(use_average=True).train()
    settings = {"eval_strategy": "steps", "load_best_model_at_end": True, "save_only_model": True}
    with pytest.raises(ValueError, match="save_only_model"):
        make_trainer(settings=settings, use_average=True, eval_dataset=sequences)


@pytest.mark.parametrize("eval_strategy", ["no", "steps"])
def test_schedule_free_saves_its_average_and_resumes(
    make_trainer, make_model, sequences, tmp_path, eval_strategy
):
    settings = {"eval_strategy": eval_strategy, "eval_steps": 2, "lr_scheduler_type": "constant"}
    keywords = {"settings": settings, "eval_dataset": sequences}
    options = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-4}
    stock, resumed_stock = (
        make_trainer(
            transformers.Trainer,
            "stock",
            optimizer_cls_and_kwargs=(kind, options),
            **keywords,
        )
        for kind in (reference("AdamWScheduleFree"), optim.AdamWScheduleFree)
    )
    stock.train()  # which saves step 3 in train mode
    resumed_stock.train(str(tmp_path / "stock" / "checkpoint-3"))
    for trainer in (stock, resumed_stock):
        trainer.optimizer.eval()
    expected = stock.model.state_dict()
    torch.testing.assert_close(resumed_stock.model.state_dict(), expected)

    keywords["optimizer_class"] = optim.AdamWScheduleFree
    weights = trained(make_trainer(**keywords))
    torch.testing.assert_close(weights, expected)
    saved = type(make_model()).from_pretrained(tmp_path / "run" / "checkpoint-6")
    torch.testing.assert_close(saved.state_dict(), expected)
    resumed = trained(make_trainer(**keywords), tmp_path / "run" / "checkpoint-3")
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


def test_schedule_free_can_be_evaluated_on_a_moving_average(make_trainer, sequences):
    trainer = make_trainer(
        settings={"eval_strategy": "steps", "eval_steps": 2},
        optimizer_class=optim.SGDScheduleFree,
        optimizer_options={"ema_decay": 0.5},
        use_average=True,
        eval_dataset=sequences,
    )
    trainer.train()
    losses = [x["eval_loss"] for x in trainer.state.log_history if "eval_loss" in x]
    assert trainer.evaluate()["eval_loss"] == losses[-1] < losses[0]


def test_ademamix_keeps_its_third_beta(make_trainer):
    optimizer = make_trainer(optimizer_class=optim.AdEMAMix).create_optimizer()
    assert optimizer.defaults["betas"] == (0.8, 0.95, 0.9999)


def test_a_class_that_is_not_ours_is_refused(make_trainer):
    with pytest.raises(TypeError, match=r"Adagrad.*optimizer_cls_and_kwargs"):
        make_trainer(optimizer_class=optim.Adagrad)


def test_the_stock_trainer_takes_our_optimizer_too(make_trainer):
    runs = [
        make_trainer(transformers.Trainer, optimizer_cls_and_kwargs=(kind, {"eps": 1e-4}))
        for kind in (optim.AdamW, torch.optim.AdamW)
    ]
    torch.testing.assert_close(*map(trained, runs))


def test_a_setting_given_in_two_places_is_refused(make_trainer):
    with pytest.raises(ValueError, match="set learning_rate there"):
        make_trainer(optimizer_options={"lr": 0.1})
    with pytest.raises(ValueError, match="optim='adafactor' would be ignored"):
        make_trainer(settings={"optim": "adafactor"})
    with pytest.raises(ValueError, match="cannot be combined"):
        make_trainer(optimizer_options={"state_bits": 8}, optimizer_cls_and_kwargs=(optim.SGD, {}))


def test_the_optimizers_do_not_import_transformers():
    code = "import sys, inertial.optim; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=90).returncode == 0
