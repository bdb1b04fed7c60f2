"""The defining property of each `auto` rule for token, position and tied embeddings."""

import pytest
import torch
from torch import nn

from tests.models import LambdaModule
from tests.torch.rules.measurements import (
    compute_column_correlations,
    compute_principal_axes,
    compute_r_squared,
    initialize_model,
    make_correlated_data,
)

VOCABULARY_SIZE = 200
EMBEDDING_DIM = 32
TOKEN_COUNT = 16


def make_documents():
    """Return token indices below 100, and labels; 70% of tokens equal their label modulo 3."""
    y = torch.arange(1500) % 3
    shape = (1500, TOKEN_COUNT)
    class_tokens = 3 * torch.randint(33, shape) + y[:, None]
    return torch.where(torch.rand(shape) < 0.7, class_tokens, torch.randint(99, shape)), y


def make_classifier(embedding):
    def forward(module, tokens):
        vectors = module.embedding(tokens)
        return module.head(vectors.mean(1) if vectors.ndim == 3 else vectors)

    return LambdaModule(forward, embedding=embedding, head=nn.Linear(EMBEDDING_DIM, 3))


def make_positional_model(out_features):
    """Return a model that adds position embeddings to token embeddings and predicts per token."""
    return LambdaModule(
        lambda m, x: m.head(m.norm(m.tokens(x) + m.positions(torch.arange(x.shape[1])))),
        tokens=nn.Embedding(VOCABULARY_SIZE, EMBEDDING_DIM),
        positions=nn.Embedding(TOKEN_COUNT, EMBEDDING_DIM),
        norm=nn.LayerNorm(EMBEDDING_DIM),
        head=nn.Linear(EMBEDDING_DIM, out_features, bias=False),
    )


def compute_rms(values):
    return values.square().mean().sqrt().item()


@pytest.mark.parametrize("embedding_class", [nn.Embedding, nn.EmbeddingBag])
def test_token_vectors_are_noise_plus_the_mean_target(embedding_class):
    tokens, y = make_documents()
    embedding = embedding_class(VOCABULARY_SIZE, EMBEDDING_DIM)
    initialize_model(make_classifier(embedding), tokens, y)
    token_labels = nn.functional.one_hot(y).float()[:, None].expand(-1, TOKEN_COUNT, -1)
    mean_targets = torch.stack([token_labels[tokens == token].mean(0) for token in range(99)])

    assert 0.7 < compute_r_squared(mean_targets[:, :2], embedding.weight[:99]) < 0.95
    assert compute_rms(embedding.weight[tokens]) == pytest.approx(0.5, rel=0.01)


def test_mean_target_of_a_rare_token_is_shrunk():
    tokens, y = make_documents()
    # Token 100 occurs 200 times and tokens 101 to 150 once each, all in rows of class 0.
    class_rows = (y == 0).nonzero()[:, 0]
    tokens[class_rows[:200], 0] = 100
    tokens[class_rows[:50], 1] = torch.arange(101, 151)
    embedding = nn.Embedding(VOCABULARY_SIZE, EMBEDDING_DIM)
    initialize_model(make_classifier(embedding), tokens, y)
    frequent = embedding.weight[100]
    relative_signal = embedding.weight @ frequent / frequent.square().sum()
    assert relative_signal[101:151].mean() == pytest.approx(0.25, abs=0.07)
    assert relative_signal[151:].mean() == pytest.approx(0, abs=0.04)


def test_padding_vector_is_unchanged():
    embedding = nn.Embedding(VOCABULARY_SIZE, EMBEDDING_DIM, padding_idx=0)
    initialize_model(make_classifier(embedding), *make_documents())
    assert not embedding.weight[0].any()


def test_position_embedding_is_smaller_than_token_embedding():
    tokens, _ = make_documents()
    model = make_positional_model(out_features=3)
    initialize_model(model, tokens, tokens % 3)
    ratio = compute_rms(model.positions.weight) / compute_rms(model.tokens(tokens))
    assert ratio == pytest.approx(0.7, rel=0.12)


def test_position_parameter_is_smaller_than_projected_tokens():
    X, y = make_correlated_data(200, TOKEN_COUNT, 8)
    model = LambdaModule(
        lambda m, x: m.head((m.projection(x) + m.positions).tanh().mean(1)),
        projection=nn.Linear(8, EMBEDDING_DIM),
        positions=nn.Parameter(torch.zeros(1, TOKEN_COUNT, EMBEDDING_DIM)),
        head=nn.Linear(EMBEDDING_DIM, 3),
    )
    initialize_model(model, X, y)
    assert compute_rms(model.positions) == pytest.approx(0.7 * 0.5, rel=0.12)


def test_tied_embedding_has_log_frequencies_along_one_axis():
    zipf_weights = 1 / torch.arange(1.0, VOCABULARY_SIZE + 1)
    text = torch.multinomial(zipf_weights, 1000 * (TOKEN_COUNT + 1), replacement=True)
    tokens, next_tokens = text.view(1000, -1)[:, :-1], text.view(1000, -1)[:, 1:]
    model = make_positional_model(out_features=VOCABULARY_SIZE)
    model.head.weight = model.tokens.weight
    initialize_model(model, tokens, next_tokens)
    weight = model.tokens.weight
    log_counts = tokens.flatten().bincount(minlength=VOCABULARY_SIZE).log1p()

    assert model.head.weight is weight
    assert compute_r_squared(weight, log_counts[:, None]) > 0.5
    # Across that axis, tokens and positions are small noise, which keeps the logits small.
    assert compute_principal_axes(weight)[0][1:].mean().sqrt() == pytest.approx(0.02, rel=0.1)
    assert compute_rms(model.positions.weight) == pytest.approx(0.7 * 0.02, rel=0.12)
    mean_logits = model(tokens).mean((0, 1))
    assert compute_column_correlations(mean_logits[:, None], log_counts[:, None]) > 0.5
