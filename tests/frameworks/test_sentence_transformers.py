import pytest
import torch

from tests.recipes import recipe_in

st = pytest.importorskip("sentence_transformers")
datasets = pytest.importorskip("datasets")


def test_the_manuals_recipe_trains_as_the_stock_trainer_does(tmp_path):
    from sentence_transformers.sentence_transformer import losses, modules
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[UNK]", "a", "cat", "dog", "sits", "runs", "sleeps"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    pairs = {"anchor": ["a cat", "a dog", "sits", "runs"], "positive": words[3:]}

    def ingredients():
        torch.manual_seed(0)
        model = st.SentenceTransformer(
            modules=[modules.StaticEmbedding(tokenizer, embedding_dim=8)]
        )
        settings = {"learning_rate": 0.1, "max_grad_norm": 0.01, "adam_epsilon": 1e-4}
        args = st.SentenceTransformerTrainingArguments(
            str(tmp_path), **settings, use_cpu=True, report_to="none", disable_tqdm=True
        )
        loss = losses.MultipleNegativesRankingLoss(model)
        return {"model": model, "args": args, "loss": loss}

    table = datasets.table.InMemoryTable.from_pydict(pairs)
    data, ours = datasets.Dataset(table, fingerprint="pairs"), ingredients()
    exec(recipe_in("scaling.md", "SentenceTransformerTrainer"), names := ours | {"data": data})
    theirs = st.SentenceTransformerTrainer(**ingredients(), train_dataset=data)
    theirs.train()
    assert names["trainer"].fused_optimizer.grad_norm > 0.01
    torch.testing.assert_close(ours["model"].state_dict(), theirs.model.state_dict())
