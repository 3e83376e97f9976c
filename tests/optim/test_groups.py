"""Which parameters `recipes.muon_groups` gives to Muon."""

import pytest
import torch
from torch import nn

from inertial.optim import recipes


def sorted_names(model):
    """The names in the Muon group, in the stacked one, and in AdamW's with decay."""
    names = {param: name for name, param in model.named_parameters() if param.requires_grad}
    found = {"muon": [], "stacked": [], "adamw": [], "spared": []}
    for group in recipes.muon_groups(model, 0.3):
        kind = "stacked" if group.get("stacked") else "muon" if group["use_muon"] else "adamw"
        assert group["weight_decay"] == 0.3 or not group["use_muon"]
        found[kind if group["weight_decay"] else "spared"] += map(names.pop, group["params"])
    assert not names
    return found


def test_a_plain_model():
    model = nn.Sequential(
        nn.Embedding(8, 8), nn.Conv1d(8, 8, 3), nn.LSTM(8, 8), nn.LayerNorm((2, 8)), nn.Linear(8, 8)
    )
    model.class_token = nn.Parameter(torch.zeros(1, 1, 8))
    assert sorted_names(model) == {
        "muon": ["1.weight", "2.weight_ih_l0", "2.weight_hh_l0"],
        "stacked": [],
        "adamw": ["class_token", "0.weight", "4.weight"],
        "spared": ["1.bias", "2.bias_ih_l0", "2.bias_hh_l0", "3.weight", "3.bias", "4.bias"],
    }


def test_a_tied_or_named_output_layer_need_not_come_last():
    tied = nn.ModuleDict({"out": nn.Linear(4, 9), "a": nn.Embedding(9, 4), "b": nn.Linear(4, 4)})
    tied.out.weight = tied.a.weight
    assert sorted_names(tied)["muon"] == ["b.weight"]
    classifier = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    named = nn.ModuleDict({"classifier": classifier, "body": nn.Linear(4, 4)})
    assert sorted_names(named)["muon"] == ["classifier.0.weight", "body.weight"]


def test_a_frozen_output_layer_is_still_the_output_layer():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2).requires_grad_(False))
    assert sorted_names(model)["muon"] == ["0.weight"]


def test_a_weight_with_a_separate_length():
    normed = nn.utils.parametrizations.weight_norm
    model = nn.Sequential(normed(nn.Linear(4, 4)), normed(nn.Linear(4, 2)))
    assert sorted_names(model)["muon"] == ["0.parametrizations.weight.original1"]


def test_a_model_with_nothing_for_muon_is_refused():
    with pytest.raises(ValueError, match="no trainable hidden matrix"):
        recipes.muon_groups(nn.Linear(4, 2), 0.1)


SIZES = {
    "vocab_size": 20,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


@pytest.mark.parametrize(
    ("family", "task", "more", "adamw", "matrices"),
    [
        ("GPT2", "LMHeadModel", {}, "wte wpe", 4),
        ("Llama", "ForCausalLM", {"tie_word_embeddings": False}, "embed_tokens lm_head", 7),
        ("Llama", "ForCausalLM", {"tie_word_embeddings": True}, "embed_tokens", 7),
        ("Llama", "ForSequenceClassification", {}, "embed_tokens score", 7),
        ("DistilBert", "ForMaskedLM", {}, "word_embeddings position_embeddings", 7),
        (
            "ViT",
            "ForImageClassification",
            {},
            "cls_token position_embeddings projection classifier",
            6,
        ),
    ],
)
def test_hugging_face_models(family, task, more, adamw, matrices):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(**SIZES, **more)
    found = sorted_names(getattr(transformers, family + task)(config))
    layers = [name.removesuffix(".weight").rpartition(".")[2] for name in found["adamw"]]
    assert (layers, len(found["muon"])) == (adamw.split(), matrices)


def test_experts_are_stacked():
    transformers = pytest.importorskip("transformers")
    found = sorted_names(transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES)))
    assert [name.rpartition(".")[2] for name in found["stacked"]] == ["gate_up_proj", "down_proj"]
