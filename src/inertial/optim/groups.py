"""Sorting a model's parameters into an optimizer's groups."""

from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

_HEADS = ("head", "lm_head", "classifier")  # what output layers are usually called


def decay_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Groups of trainable parameters in which biases and norms' scales have no weight decay."""
    decayed: list[Tensor] = []
    spared: list[Tensor] = []
    for name, param in model.named_parameters():
        if param.requires_grad:
            (spared if _is_bias_or_norm(model, name, param) else decayed).append(param)
    groups = (decayed, weight_decay), (spared, 0.0)
    return [{"params": params, "weight_decay": decay} for params, decay in groups if params]


def muon_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Groups of trainable parameters for `Muon`, in which only hidden layers' weights get Muon.

    Embeddings, the output layer and parameters that are no layer's weight, such as a class token,
    get AdamW. So do biases and norms' scales, which have no weight decay.
    """
    layers = {name: module for name, module in model.named_modules() if _weights(module)}
    ends = {weight for layer in _ends(model, layers) for weight in _weights(layer)}
    hidden = {weight for layer in layers.values() for weight in _weights(layer)} - ends
    kinds = defaultdict(list)
    for name, param in model.named_parameters():
        if _is_bias_or_norm(model, name, param):
            kind = "spared"
        elif _is_stack(*_place(model, name), param):
            kind = "stacked"
        else:
            kind = "hidden" if param in hidden and 1 < len(param) < param.numel() else "other"
        if param.requires_grad:
            kinds[kind].append(param)
    if kinds.keys().isdisjoint(("hidden", "stacked")):
        raise ValueError(
            "this model has no trainable hidden matrix for Muon (under FSDP1 they are flattened): "
            "use AdamW, or make the groups yourself"
        )
    options: dict[str, dict[str, Any]] = {
        "hidden": {"use_muon": True},
        "stacked": {"use_muon": True, "stacked": True},
        "other": {"use_muon": False},
        "spared": {"use_muon": False, "weight_decay": 0.0},
    }
    return [
        {"params": kinds[kind], "weight_decay": weight_decay, **options[kind]}
        for kind in options
        if kind in kinds
    ]


def _place(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds the parameter of this name, and its attribute there."""
    owner, _, attribute = name.rpartition(".")
    return model.get_submodule(owner), attribute


def _is_bias_or_norm(model: nn.Module, name: str, param: Tensor) -> bool:
    owner, attribute = _place(model, name)
    return param.dim() < 2 or _is_norm(owner) or attribute == "bias"


def _is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Norm")  # its scale may have several dimensions


def _is_stack(owner: nn.Module, attribute: str, param: Tensor) -> bool:
    """Mixtures of experts keep one matrix for each expert in a parameter of three dimensions."""
    is_named_so = "expert" in f"{type(owner).__name__} {attribute}".lower()
    return param.dim() == 3 and min(param.shape[1:]) > 1 and is_named_so


def _weights(module: nn.Module) -> list[Tensor]:
    """The matrices and kernels that a module itself holds, going by torch's names for them."""
    if _is_norm(module):
        return []
    return [
        param
        for name, param in module.named_parameters(recurse=False)
        if param.dim() >= 2 and ("weight" in name or isinstance(module, ParametrizationList))
    ]


def _ends(model: nn.Module, layers: dict[str, nn.Module]) -> list[nn.Module]:
    """The embeddings and the output layers. If nothing marks the latter, it is the last layer."""
    tables = [
        layer
        for name, layer in layers.items()
        if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) or "patch_embed" in name
    ]
    others = [layer for layer in layers.values() if layer not in tables]
    embedded = {weight for table in tables for weight in _weights(table)}
    outputs = [x for x in others if not embedded.isdisjoint(_weights(x))]
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in _HEADS:
            outputs += [x for x in module.modules() if _weights(x)][-1:]
    return [*tables, *(outputs or others[-1:])]
