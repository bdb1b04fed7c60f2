"""The defining property of each `auto` rule for attention and its feed-forward block."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.models import LambdaModule, make_mlp, make_residual_block
from tests.torch.rules.measurements import (
    assert_centered,
    assert_orthogonal,
    capture_activations,
    compute_cosines,
    compute_pooled_std,
    initialize_model,
    make_correlated_data,
)

EMBED_DIM = 32


class BuiltinAttention(nn.Module):
    def __init__(self, head_count):
        super().__init__()
        self.attention = nn.MultiheadAttention(EMBED_DIM, head_count, batch_first=True)

    def project(self, x):
        """Return the query, key and value, each of shape `(batch, heads, tokens, head_dim)`."""
        fused = functional.linear(x, self.attention.in_proj_weight, self.attention.in_proj_bias)
        return fused.unflatten(-1, (3, self.attention.num_heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        return self.attention(x, x, x)[0]


class SeparateAttention(nn.Module):
    """Three linear projections and an explicit softmax."""

    def __init__(self, head_count):
        super().__init__()
        self.head_count = head_count
        self.projections = nn.ModuleList(nn.Linear(EMBED_DIM, EMBED_DIM) for _ in range(3))
        self.output = nn.Linear(EMBED_DIM, EMBED_DIM)

    def project(self, x):
        outputs = [projection(x) for projection in self.projections]
        return [output.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for output in outputs]

    def forward(self, x):
        query, key, value = self.project(x)
        weights = (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1)
        return self.output((weights @ value).transpose(1, 2).flatten(2))


class FusedAttention(nn.Module):
    """One linear projection whose rows are all queries, then all keys, then all values."""

    def __init__(self, head_count):
        super().__init__()
        self.head_count = head_count
        self.fused = nn.Linear(EMBED_DIM, 3 * EMBED_DIM)
        self.output = nn.Linear(EMBED_DIM, EMBED_DIM)

    def project(self, x):
        fused = self.fused(x).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        return fused[0], fused[1], fused[2]

    def forward(self, x):
        context = functional.scaled_dot_product_attention(*self.project(x))
        return self.output(context.transpose(1, 2).flatten(2))


class InterleavedAttention(FusedAttention):
    """One linear projection whose rows are the query, key and value of each head in turn."""

    def project(self, x):
        fused = self.fused(x).unflatten(-1, (self.head_count, 3, -1)).permute(3, 0, 2, 1, 4)
        return fused[0], fused[1], fused[2]


class UnboundAttention(FusedAttention):
    """The query, key and value are the outputs of a single `unbind` call."""

    def project(self, x):
        return self.fused(x).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4).unbind()


parametrize_attention = pytest.mark.parametrize(
    "attention_class", [BuiltinAttention, SeparateAttention, FusedAttention, InterleavedAttention]
)


def initialize_branches(branches):
    """Initialize a model with one residual block per branch; return it and its inputs."""
    X, y = make_correlated_data(200, 8, EMBED_DIM)
    model = LambdaModule(
        lambda m, x: m.head(m.blocks(m.stem(x)).mean(1)),
        stem=nn.Linear(EMBED_DIM, EMBED_DIM),
        blocks=nn.Sequential(*map(make_residual_block, branches)),
        head=nn.Linear(EMBED_DIM, 3),
    )
    initialize_model(model, X, y)
    return model, X


@parametrize_attention
@pytest.mark.parametrize("head_count", [1, 4])
def test_queries_equal_keys_with_a_self_score_independent_of_head_dim(attention_class, head_count):
    attention = attention_class(head_count)
    model, X = initialize_branches([attention])
    query, key, _ = attention.project(model.stem(X))
    torch.testing.assert_close(query, key, atol=1e-4, rtol=0)
    self_scores = (query * key).sum(-1) / math.sqrt(EMBED_DIM / head_count)
    assert self_scores.mean() == pytest.approx(6, rel=0.1)
    assert_centered(query.transpose(1, 2).flatten(2))


def test_queries_equal_keys_after_unbind():
    attention = UnboundAttention(head_count=4)
    model, X = initialize_branches([attention])
    query, key, _ = attention.project(model.stem(X))
    torch.testing.assert_close(query, key, atol=1e-4, rtol=0)


@parametrize_attention
def test_value_projection_is_orthogonal_with_unit_std_and_differs_from_the_query(attention_class):
    attention = attention_class(head_count=4)
    model, X = initialize_branches([attention])

    def project_tokens(x):
        return [part.transpose(1, 2).flatten(2) for part in attention.project(x)]

    value = project_tokens(model.stem(X))[2]
    assert_centered(value)
    assert compute_pooled_std(value) == pytest.approx(1, rel=0.01)

    basis = torch.eye(EMBED_DIM)[None]
    query_weight, _, value_weight = (
        (output - bias)[0]
        for output, bias in zip(project_tokens(basis), project_tokens(0 * basis), strict=True)
    )
    for weight in (query_weight, value_weight):
        assert_orthogonal(weight, gain=weight[0].norm().item())
    assert compute_cosines(query_weight, value_weight).diagonal().abs().mean() < 0.3


@parametrize_attention
def test_blocks_get_different_query_projections(attention_class):
    first, second = attention_class(head_count=1), attention_class(head_count=1)
    initialize_branches([first, second])
    x = torch.randn(1, 100, EMBED_DIM)
    cosines = functional.cosine_similarity(first.project(x)[0], second.project(x)[0], dim=-1)
    assert cosines.mean().abs() < 0.3


@pytest.mark.parametrize(
    ("attention_class", "depth"),
    [(BuiltinAttention, 8), (SeparateAttention, 14), (FusedAttention, 14)],
)
def test_attention_output_is_scaled_to_the_skip_path(attention_class, depth):
    branches = [attention_class(head_count=4) for _ in range(6)]
    model, X = initialize_branches(branches)
    for branch in branches:
        skip, output = capture_activations(model, branch, X)
        assert_centered(output)
        assert output.std() / skip.std() == pytest.approx(1.8 / math.sqrt(depth), rel=0.05)


@pytest.mark.parametrize(("block_count", "expected_ratio"), [(1, 0.8), (7, 1.8 / 4)])
def test_feed_forward_block_is_centered_and_scaled_to_the_skip_path(block_count, expected_ratio):
    branches = [make_mlp(EMBED_DIM, 96, EMBED_DIM) for _ in range(block_count)]
    model, X = initialize_branches(branches)
    for branch in branches:
        skip, output = capture_activations(model, branch, X)
        assert output.std() / skip.std() == pytest.approx(expected_ratio, rel=0.05)
        assert_centered(branch[0](skip))
        assert compute_pooled_std(branch[0](skip)) == pytest.approx(0.7, rel=0.01)
