"""Hugging Face's Trainer, with one of our optimizers set up from its `TrainingArguments`."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import nn

from inertial.optim.base import FusedOptimizer
from inertial.optim.classes import AdamW
from inertial.optim.groups import muon_groups
from inertial.optim.muon import Muon
from inertial.optim.recipes import MUON_SETTINGS
from inertial.optim.schedule_free import ScheduleFree

# Each option that TrainingArguments sets, and its names there.
_FROM_ARGUMENTS = {
    "lr": "learning_rate",
    "betas": "adam_beta1 and adam_beta2",
    "eps": "adam_epsilon",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
}
_DEFAULT_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")  # which one depends on torch's version


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, whose gradients are clipped inside the optimizer's step.

    It combines with other subclasses: `class Mine(Trainer, trl.SFTTrainer): pass`.

    Args:
        optimizer_class: Gets its rate, betas, eps, decay and clipping from `TrainingArguments`.
            `Muon` also gets the groups and the settings of `recipes.muon`.
        optimizer_options: Its other keywords, such as `state_bits`, `ema_decay` or `momentum`.
        use_average: Evaluate the averaged weights that `ema_decay` keeps, and so choose the best
            checkpoint by them. `train()` then ends with the average in the model: that of the
            best checkpoint if `load_best_model_at_end` is set, and otherwise the last.
    """

    model: Any

    def __init__(
        self,
        *args: Any,
        optimizer_class: type[FusedOptimizer] = AdamW,
        optimizer_options: Mapping[str, Any] | None = None,
        use_average: bool = False,
        **kwargs: Any,
    ) -> None:
        if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, FusedOptimizer)):
            raise TypeError(
                f"optimizer_class must be one of inertial's own, and {optimizer_class} is not. "
                'Pass any other as optimizer_cls_and_kwargs=(class, {"lr": ...})'
            )
        self._use_average = use_average
        self._optimizer_class, self._options = optimizer_class, dict(optimizer_options or {})
        if twice := sorted(self._options.keys() & _FROM_ARGUMENTS.keys()):
            raise ValueError(
                f"{twice[0]} comes from TrainingArguments: set {_FROM_ARGUMENTS[twice[0]]} there"
            )
        self._limit_given: float | None = None  # to an optimizer that we made and that may clip
        super().__init__(*args, **kwargs)
        brings_its_own = self.optimizer is not None or self.optimizer_cls_and_kwargs is not None
        if brings_its_own and (self._options or optimizer_class is not AdamW):
            raise ValueError(
                "optimizer_class and optimizer_options cannot be combined with `optimizers` or "
                "`optimizer_cls_and_kwargs`"
            )
        if not brings_its_own and self.args.optim not in _DEFAULT_OPTIMIZERS:
            name = transformers.training_args.OptimizerNames(self.args.optim).value
            raise ValueError(
                f"optim={name!r} would be ignored: leave it out of TrainingArguments, and choose "
                "with optimizer_class and optimizer_options"
            )
        if use_average and self.args.load_best_model_at_end and self.args.save_only_model:
            raise ValueError(
                "use_average reads the best average from that checkpoint's optimizer state, "
                "which save_only_model leaves out"
            )

    @property
    def fused_optimizer(self) -> FusedOptimizer:
        """The optimizer without accelerate's wrapper, for `ema_weights` and the like."""
        optimizer = self._unwrapped()
        if not isinstance(optimizer, FusedOptimizer):
            raise RuntimeError("there is no inertial optimizer yet: train() creates it")
        return optimizer

    def get_optimizer_cls_and_kwargs(  # type: ignore[override]
        self, args: transformers.TrainingArguments, model: nn.Module | None = None
    ) -> tuple[Any, Any]:
        takes = inspect.signature(self._optimizer_class).parameters
        adam: dict[str, Any] = {
            "betas": (args.adam_beta1, args.adam_beta2),
            "eps": args.adam_epsilon,
        }
        if "betas" in takes and isinstance(default := takes["betas"].default, tuple):
            adam["betas"] += default[2:]  # AdEMAMix has a third
        options = {
            "lr": args.learning_rate,  # Trainer puts the weight decay in the groups
            **{name: value for name, value in adam.items() if name in takes},
            "max_grad_norm": None,  # LAMB would otherwise clip again after Trainer
            **self._options,
        }
        if issubclass(self._optimizer_class, Muon):
            groups = self._muon_groups(self.model if model is None else model, adam["betas"])
            options = MUON_SETTINGS | options | {"params": groups}
        if self._sees_true_gradients():
            options.setdefault("gradients", "replicated")
            self._limit_given = args.max_grad_norm
            options["max_grad_norm"] = args.max_grad_norm if args.max_grad_norm > 0 else None
        return self._optimizer_class, options

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        optimizer = super().create_optimizer(*args, **kwargs)
        if self._use_average:
            if getattr(self._unwrapped(), "ema_decay", None) is None:
                raise ValueError('use_average needs an average: add "ema_decay" to the options')
            self.fused_optimizer.ema_track_buffers(self.model)
        return optimizer

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._leave_train_mode()
        swaps = self._use_average and self.is_in_train  # afterwards the model holds the average
        with self.fused_optimizer.ema_weights() if swaps else nullcontext():
            return super().evaluation_loop(*args, **kwargs)

    def _muon_groups(self, model: nn.Module, betas: Any) -> list[dict[str, Any]]:
        """`muon_groups`, with weight decay on the parameters that Trainer would give it to."""
        named = dict(model.named_parameters(remove_duplicate=False))
        decayed = {named[name] for name in self.get_decay_parameter_names(model)}
        return [
            group
            | {"params": params, "weight_decay": self.args.weight_decay if decays else 0.0}
            | ({} if group["use_muon"] else {"betas": betas})
            for group in muon_groups(model, 0.0)
            for decays in (True, False)
            if (params := [param for param in group["params"] if (param in decayed) == decays])
        ]

    def _leave_train_mode(self) -> bool:
        """Put a schedule-free optimizer's average in the model. False if there was no need."""
        optimizer = self._unwrapped()
        if not (isinstance(optimizer, ScheduleFree) and optimizer.param_groups[0]["train_mode"]):
            return False
        optimizer.eval()
        return True

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        was_training = self._leave_train_mode()
        super()._save_checkpoint(*args, **kwargs)
        if was_training:  # a callback may have asked for this just before a step
            self._unwrapped().train()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._leave_train_mode()
        if self._use_average:
            self._adopt_average()
        return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_best_model(self) -> None:
        """A checkpoint's model has the live weights, which resuming needs."""
        super()._load_best_model()
        if self._use_average:
            self._load_optimizer_and_scheduler(self.state.best_model_checkpoint)
            self._adopt_average()

    @torch.no_grad()
    def _adopt_average(self) -> None:
        optimizer = self.fused_optimizer
        tensors = [param for group in optimizer.param_groups for param in group["params"]]
        tensors += self.model.buffers()
        with optimizer.ema_weights():
            averages = [tensor.clone() for tensor in tensors]
        for tensor, average in zip(tensors, averages, strict=True):
            tensor.copy_(average)

    def _sees_true_gradients(self) -> bool:
        """FSDP1, DeepSpeed and XLA shard or reduce in ways that only their own clipping knows."""
        kind = self.accelerator.distributed_type.name
        return bool(kind == "NO" or kind.startswith("MULTI_") or self.accelerator.is_fsdp2)

    def _unwrapped(self) -> Any:
        optimizer: Any = self.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        return optimizer

    def _optimizer_clips(self) -> bool:
        optimizer = self._unwrapped()
        return isinstance(optimizer, FusedOptimizer) and optimizer.max_grad_norm is not None

    def _follow_limit(self) -> None:
        """Trainer reads `args.max_grad_norm` at each step, so a callback may change it."""
        if self._limit_given not in (None, limit := self.args.max_grad_norm):
            self._limit_given = limit
            self.fused_optimizer.max_grad_norm = limit if limit > 0 else None

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        self._follow_limit()
        if self._optimizer_clips():
            return None
        return super()._clip_grad_norm(model)  # type: ignore[no-untyped-call]

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        self._follow_limit()
        if self._optimizer_clips():
            return None
        return super()._get_grad_norm(model, grad_norm)  # type: ignore[no-untyped-call]

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Trainer asks for the norm before the step, and the optimizer knows it only after."""
        if self._optimizer_clips():
            overflowed = self.accelerator.optimizer_step_was_skipped
            grad_norm = float("inf") if overflowed else self.fused_optimizer.grad_norm
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """As with Trainer's own clipping, this run's limit holds. So does its `ema_decay`."""
        optimizer = self._unwrapped()
        limit = getattr(optimizer, "max_grad_norm", None)
        super()._load_optimizer_and_scheduler(checkpoint)
        if isinstance(optimizer, FusedOptimizer):
            optimizer.max_grad_norm = limit
            if "ema_decay" in self._options:
                optimizer.ema_decay = self._options["ema_decay"]
