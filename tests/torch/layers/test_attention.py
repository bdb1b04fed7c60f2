"""Models with attention and embedding layers, including Hugging Face architectures."""

import copy
import resource

import pytest
import torch
import transformers
from torch import nn

import headstart
from headstart.methods import METHODS
from tests.models import LambdaModule, VisionTransformer
from tests.support import (
    assert_state_equal,
    clone_state,
    compute_accuracy,
    get_layer_statuses,
    load_digit_tensors,
    make_sequences,
)


def make_documents(row_count=300, length=8, vocabulary_size=60):
    """Return token indices, padded with 0, and labels. Most tokens equal their label modulo 3."""
    y = torch.arange(row_count) % 3
    tokens = 3 * torch.randint(1, vocabulary_size // 3, (row_count, length)) + y[:, None]
    tokens = torch.where(
        torch.rand(row_count, length) < 0.3,
        torch.randint(1, vocabulary_size, (row_count, length)),
        tokens,
    )
    return tokens * (
        torch.arange(length) < torch.randint(length - 3, length + 1, (row_count, 1))
    ), y


@pytest.mark.parametrize("method", METHODS)
def test_vision_transformer_is_initialized(method):
    X, y = load_digit_tensors()
    X, model = nn.functional.interpolate(X.view(-1, 1, 8, 8), size=28), VisionTransformer(depth=2)
    report = headstart.initialize(model, X, y, method=method, strict=True)
    assert model(X).isfinite().all()
    statuses = get_layer_statuses(report)
    assert statuses["blocks.0.self_attn"] == ("kept" if method == "head" else "fitted")
    if method == "auto":
        # The root module, whose name is empty, owns the position parameter.
        assert statuses[""] == "fitted"
        assert compute_accuracy(model(X), y) > 0.6


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("method", ["auto", "lsuv"])
@pytest.mark.filterwarnings("ignore:.*nested")
def test_masked_positions_are_excluded_from_statistics(batch_first, method):
    def forward(m, x, mask):
        hidden = m.stem(x) if batch_first else m.stem(x).transpose(0, 1)
        return m.head(m.backbone(hidden, src_key_padding_mask=mask).select(int(batch_first), 0))

    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    first = LambdaModule(
        forward,
        stem=nn.Linear(6, 16),
        backbone=nn.TransformerEncoder(block, 2),
        head=nn.Linear(16, 3),
    )
    second, (X, y) = copy.deepcopy(first), make_sequences()
    mask = torch.arange(7) >= torch.randint(3, 8, (200, 1))
    for model, padding_value in ((first, 0.0), (second, 50.0)):
        padded = X.masked_fill(mask[..., None], padding_value)
        report = headstart.initialize(model, (padded, mask), y, method=method, seed=0)
        assert get_layer_statuses(report)["backbone.layers.1.self_attn"] == "fitted"
    assert_state_equal(second, clone_state(first))


def test_cross_attention_with_kdim_and_vdim():
    def forward(m, x):
        return m.head(m.attention(m.stem(x.mean(1, keepdim=True)), x, x[..., :5])[0][:, 0])

    attention = nn.MultiheadAttention(8, 2, kdim=6, vdim=5, bias=False, batch_first=True)
    model = LambdaModule(forward, stem=nn.Linear(6, 8), attention=attention, head=nn.Linear(8, 3))
    X, y = make_sequences()
    headstart.initialize(model, X, y, strict=True)
    assert compute_accuracy(model(X), y) > 0.9


def test_encoder_decoder_with_shared_causal_mask():
    def forward(m, x, mask):
        return m.head(m.backbone(m.stem(x), m.stem(x), tgt_mask=mask).mean(1))

    backbone = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
    model = LambdaModule(forward, stem=nn.Linear(6, 16), backbone=backbone, head=nn.Linear(16, 3))
    X, y = make_sequences()
    mask = nn.Transformer.generate_square_subsequent_mask(7)
    headstart.initialize(model, (X, mask), y, strict=True)
    assert compute_accuracy(model.eval()(X, mask), y) > 0.9


@pytest.mark.parametrize("uses_offsets", [False, True])
def test_embedding_bag(uses_offsets):
    (tokens, y), bag = make_documents(), nn.EmbeddingBag(60, 8, padding_idx=0)
    model = LambdaModule(lambda m, *x: m.head(m.bag(*x)), bag=bag, head=nn.Linear(8, 3))
    X = (tokens.flatten(), torch.arange(300) * 8) if uses_offsets else (tokens,)
    headstart.initialize(model, X, y)
    assert compute_accuracy(model(*X), y) > 0.9
    assert not bag.weight[0].any()


SMALL_CONFIG = {
    "vocab_size": 60,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("model_type", ["bert", "gpt2", "llama", "gpt_neox"])
def test_hugging_face_classifiers(model_type, implementation):
    config = transformers.AutoConfig.for_model(model_type, num_labels=3, **SMALL_CONFIG)
    model = transformers.AutoModelForSequenceClassification.from_config(
        config, attn_implementation=implementation
    )
    tokens, y = make_documents()
    inputs = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    report = headstart.initialize(model, [{**inputs, "labels": y}], strict=True)
    reasons = " ".join(layer.reason for layer in report.layers)
    for role in ("query", "key", "value", "attention output"):
        assert reasons.count(role) == config.num_hidden_layers
    assert compute_accuracy(model.eval()(**inputs).logits, y) > 0.6


@pytest.mark.parametrize("is_tied", [False, True])
def test_causal_lm_labels_are_shifted(is_tied):
    tokens = torch.randint(10, (100, 1)) + torch.arange(12)
    config = transformers.AutoConfig.for_model("gpt2", tie_word_embeddings=is_tied, **SMALL_CONFIG)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    report = headstart.initialize(model, [{"input_ids": tokens, "labels": tokens}])
    assert report.loss_after == pytest.approx(
        model(tokens, labels=tokens).loss.item(), rel=0.1, abs=0.005
    )
    assert report.loss_after < report.loss_before
    assert (model.lm_head.weight is model.transformer.wte.weight) == is_tied
    if not is_tied:
        assert compute_accuracy(model(tokens).logits[:, :-1], tokens[:, 1:]) > 0.8


def test_explicit_targets_and_masked_lm_labels_are_not_shifted():
    tokens = torch.randint(1, 20, (100, 12))
    for model_type, auto_class, data in (
        ("gpt2", transformers.AutoModelForCausalLM, (tokens, tokens)),
        ("bert", transformers.AutoModelForMaskedLM, ([{"input_ids": tokens, "labels": tokens}],)),
    ):
        model = auto_class.from_config(
            transformers.AutoConfig.for_model(model_type, tie_word_embeddings=False, **SMALL_CONFIG)
        )
        headstart.initialize(model.eval(), *data)
        assert compute_accuracy(model(tokens).logits, tokens) > 0.8


def test_large_vocabulary_allocates_no_one_hot_matrix():
    tokens = torch.randint(50, (2000, 32)) * 1000
    model = nn.Sequential(nn.Embedding(50_000, 32), nn.Linear(32, 50_000))
    previous_peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    headstart.initialize(model, tokens, tokens + 1)
    # One-hot targets would take 12 GB.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - previous_peak_rss < 1_500_000
    assert compute_accuracy(model(tokens[:4]), tokens[:4] + 1) > 0.9


def test_detects_attention_on_direct_outputs_of_chunk():
    def attend(module, x):
        query, key, value = module.qkv(module.embed(x)).chunk(3, dim=-1)
        attention = (query @ key.mT).softmax(-1)
        return module.head(module.out(attention @ value).mean(1))

    sizes = {"embed": (6, 8), "qkv": (8, 24), "out": (8, 8), "head": (8, 3)}
    model = LambdaModule(attend, **{name: nn.Linear(*size) for name, size in sizes.items()})
    report = headstart.initialize(model, torch.randn(90, 5, 6), torch.arange(90) % 3)
    reasons = {layer.name: layer.reason for layer in report.layers}
    assert all(role in reasons["qkv"] for role in ("query", "key", "value"))
