"""Which tokens are counted, and the models of text other than causal transformers."""

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import headstart
from headstart.integrations import lightning as lightning_integration
from headstart.integrations import transformers as transformers_integration
from headstart.torch.language import stage
from tests.language_models import (
    SEQUENCE_LENGTH,
    VOCAB_SIZE,
    NanoGPT,
    assert_classes_are_clustered,
    compute_repetition_losses,
    make_causal_batch,
    make_causal_model,
    make_config,
    make_corpus,
)
from tests.models import RecurrentClassifier

MASK_ID = 0


@pytest.fixture
def get_counted_pairs(monkeypatch):
    """Return a function that initializes a model and returns the adjacent pairs it counted."""
    results = []
    count_tokens = stage.count_tokens
    monkeypatch.setattr(stage, "count_tokens", lambda *a: results.append(count_tokens(*a)))

    def get_pairs(model, batch, **options):
        headstart.initialize(model, [batch], seed=0, overwrite=True, **options)
        first, second, _ = results[0].get_pairs(1)
        return set(zip(first.tolist(), second.tolist(), strict=True))

    return get_pairs


def mask_tokens(token_ids):
    is_masked = torch.rand(token_ids.shape) < 0.15
    return {
        "input_ids": token_ids.where(~is_masked, MASK_ID),
        "labels": token_ids.where(is_masked, -100),
    }


def assert_has_circuit(compute_logits):
    first_loss, repeated_loss = compute_repetition_losses(compute_logits)
    assert repeated_loss < first_loss - 2


@pytest.mark.parametrize("is_opaque", [False, True])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {(1, 2), (2, 3), (3, 4), (4, 5)}),
        ({"attention_mask": [1, 1, 1, 0, 0]}, {(1, 2), (2, 3)}),
        ({"labels": [-100, -100, 3, 4, 5]}, {(3, 4), (4, 5)}),
        ({"position_ids": [0, 1, 2, 0, 1]}, {(1, 2), (2, 3), (4, 5)}),
        ({"attention_mask": [1, 1, 2, 2, 2]}, {(1, 2), (3, 4), (4, 5)}),
    ],
    ids=["rows", "padding", "ignored-labels", "position-resets", "numbered-documents"],
)
def test_pairs_stay_within_labeled_documents(get_counted_pairs, fields, expected, is_opaque):
    fields = {"input_ids": [1, 2, 3, 4, 5], "labels": [1, 2, 3, 4, 5]} | fields
    batch = {name: torch.tensor([values] * 4) for name, values in fields.items()}
    options = {"compute_loss": lambda model, item: model(**item).loss} if is_opaque else {}
    assert get_counted_pairs(make_causal_model("llama"), batch, **options) == expected


def test_tokens_that_the_step_computes_are_counted_as_looked_up(get_counted_pairs):
    def compute_loss(model, token_ids):
        return model(**make_causal_batch(token_ids + 10)).loss

    batch = torch.tensor([[1, 2, 3]] * 4)
    pairs = get_counted_pairs(make_causal_model("llama"), batch, compute_loss=compute_loss)
    assert pairs == {(11, 12), (12, 13)}


def test_masked_tokens_are_restored_from_their_labels(get_counted_pairs):
    batch = {"input_ids": [1, 9, 3, 9], "labels": [-100, 2, -100, 4]}
    batch = {name: torch.tensor([values] * 4) for name, values in batch.items()}
    model = transformers.BertForMaskedLM(make_config("bert", intermediate_size=64))
    assert get_counted_pairs(model, batch) == {(1, 2), (2, 3), (3, 4)}


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert"])
def test_masked_model_gets_the_embedding_and_attends_to_both_neighbors(model_type):
    settings = {"pad_token_id": 1, "max_position_embeddings": SEQUENCE_LENGTH + 2}
    model = transformers.AutoModelForMaskedLM.from_config(
        make_config(model_type, attn_implementation="eager", **settings)
    ).eval()
    report = headstart.initialize(model, mask_tokens(make_corpus()), seed=0, strict=True)
    assert report.loss_after < report.loss_before - 0.15
    assert_classes_are_clustered(model.get_input_embeddings().weight)
    attention = model(make_corpus()[:4], output_attentions=True).attentions[0]
    assert attention[:, 0].diagonal(-1, -2, -1).mean() > 0.5
    assert attention[:, 1].diagonal(1, -2, -1).mean() > 0.5


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_encoder_decoder_gets_the_embedding_from_sources_and_labels(model_type):
    settings = {"pad_token_id": 0, "decoder_start_token_id": 0}
    if model_type == "bart":
        settings |= {"decoder_layers": 1, "decoder_attention_heads": 2}
        settings |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    model = transformers.AutoModelForSeq2SeqLM.from_config(make_config(model_type, **settings))
    # The sources use one half of the vocabulary, and the labels the other.
    source = make_corpus() % (VOCAB_SIZE // 2)
    batch = {"input_ids": source, "labels": source[:, :20] + VOCAB_SIZE // 2}
    headstart.initialize(model, batch, seed=0)
    for half in model.get_input_embeddings().weight.chunk(2):
        assert_classes_are_clustered(half)


def test_encoder_decoder_on_independent_tokens_is_unchanged():
    model = transformers.T5ForConditionalGeneration(
        make_config("t5", pad_token_id=0, decoder_start_token_id=0)
    )
    source = torch.randint(VOCAB_SIZE, (2000, 6))
    with pytest.warns(UserWarning, match="changed no layer"):
        report = headstart.initialize(model, {"input_ids": source, "labels": source.flip(1)})
    assert "adjacent tokens are independent" in report.layers[0].reason


def test_classifier_embedding_reflects_cooccurrence_that_the_labels_do_not_show():
    token_ids = make_corpus()
    model = RecurrentClassifier(nn.GRU, 32, 16, 2, vocabulary_size=VOCAB_SIZE)
    labels = (token_ids >= VOCAB_SIZE // 2).float().mean(1).round().long()
    headstart.initialize(model, token_ids, labels, seed=0, overwrite=True)
    embedding = next(module for module in model.modules() if isinstance(module, nn.Embedding))
    assert_classes_are_clustered(embedding.weight, min_gap=0.1)


def test_trainer_callback_writes_the_circuit(tmp_path):
    model = make_causal_model("llama")
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, report_to=[], use_cpu=True)
    samples = [make_causal_batch(row) for row in make_corpus()]
    callbacks = [transformers_integration.HeadstartCallback()]
    transformers.Trainer(model, arguments, train_dataset=samples, callbacks=callbacks).train()
    assert_has_circuit(lambda token_ids: model(token_ids).logits)


def test_lightning_callback_writes_the_circuit_when_the_step_shifts_the_tokens(tmp_path):
    class LanguageModule(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.gpt = NanoGPT()

        def training_step(self, token_ids):
            return self.gpt(token_ids[:, :-1], token_ids[:, 1:])[1]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-5)

    module = LanguageModule()
    lightning.Trainer(
        max_steps=1,
        callbacks=[lightning_integration.HeadstartCallback()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=tmp_path,
    ).fit(module, DataLoader(make_corpus(), 8))
    assert_has_circuit(lambda token_ids: module.gpt(token_ids, token_ids)[0])
