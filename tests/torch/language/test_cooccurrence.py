"""Pair counts against loops, and token features against a dense decomposition."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import subspace_angles

from headstart.torch.language import config, cooccurrence
from headstart.torch.language.cooccurrence import SEPARATOR, Cooccurrence, CooccurrenceCounter
from headstart.torch.language.sampling import DeviceSampler
from headstart.torch.language.spectral import compute_token_features

documents_strategy = st.lists(st.lists(st.integers(0, 5), max_size=9), min_size=1, max_size=6)


def to_counter(counts, offset):
    first, second, values = (column.tolist() for column in counts.get_pairs(offset))
    return dict(zip(zip(first, second, strict=True), values, strict=True))


def compute_features(token_ids, vocab_size, feature_count):
    counts = Cooccurrence.from_tokens(token_ids, vocab_size, len(config.OFFSET_WEIGHTS))
    sampler = DeviceSampler(np.random.default_rng(0), torch.empty(0))
    return compute_token_features(counts, feature_count, sampler)


@settings(max_examples=30)
@given(documents_strategy, st.sampled_from([6, 150_000]))
def test_counts_match_a_loop_over_documents(documents, vocab_size):
    counter = CooccurrenceCounter(vocab_size, max_offset=2)
    for index, document in enumerate(documents):
        counter.add_tokens(torch.tensor([SEPARATOR, *document]))
        if index % 2:
            counter.flush_counts()
    counts = counter.flush_counts()
    for offset in (1, 2):
        pairs = (pair for ids in documents for pair in zip(ids, ids[offset:], strict=False))
        assert to_counter(counts, offset) == Counter(pairs)
    expected = Counter(token for document in documents for token in document)
    assert counts.token_counts[:6].tolist() == [expected[token] for token in range(6)]


def test_pruning_bounds_the_table_and_keeps_the_pairs_of_rare_tokens(monkeypatch):
    monkeypatch.setattr(cooccurrence, "_MAX_PAIRS", 50)
    frequent = Cooccurrence.from_tokens(torch.randint(20, (5000,)), 30, max_offset=1)
    rare_ids = [0, 25, 1, 26, 2]
    pairs = to_counter(frequent + Cooccurrence.from_tokens(torch.tensor(rare_ids), 30, 1), 1)
    assert len(pairs) == 50
    assert set(pairwise(rare_ids)) <= set(pairs)


def test_features_span_the_leading_subspace_of_the_dense_matrix(monkeypatch):
    monkeypatch.setattr(config, "FEATURE_NOISE", 0.0)
    monkeypatch.setattr(config, "FEATURE_PSEUDO_COUNT", 0.0)
    rng = np.random.default_rng(0)
    vocab_size = 40
    classes = rng.choice([0, 1, 2], 20_000, p=[0.1, 0.8, 0.1]).cumsum() % 5
    token_ids = 5 * rng.choice(8, 20_000, p=np.arange(1, 9) / 36) + classes

    frequencies = (np.bincount(token_ids) + 1) / (len(token_ids) + vocab_size)
    blocks = []
    for offset, weight in enumerate(config.OFFSET_WEIGHTS, 1):
        counts = np.zeros((vocab_size, vocab_size))
        np.add.at(counts, (token_ids[:-offset], token_ids[offset:]), 1)
        for matrix in (counts, counts.T):
            conditional = (matrix / matrix.sum(1, keepdims=True)) ** config.FREQUENCY_EXPONENT
            blocks.append(weight * conditional * frequencies**-config.NEIGHBOR_EXPONENT)
    rows = np.hstack(blocks)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    weights = frequencies**config.TOKEN_WEIGHT_EXPONENT
    rows = (rows - np.average(rows, axis=0, weights=weights**2)) * weights[:, None]
    left, singular_values, _ = np.linalg.svd(rows, full_matrices=False)
    expected = (left * singular_values**config.SINGULAR_VALUE_EXPONENT)[:, :4]
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)

    actual = compute_features(torch.from_numpy(token_ids), vocab_size, 4).double().numpy()
    assert subspace_angles(actual, expected).max() < 0.01
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=0.01)


@pytest.mark.parametrize("token_ids", [[3], [3, 3, 3], [0, 1, 0, 2, 0, 3, 0, 4] * 50])
def test_unseen_and_interchangeable_tokens_get_distinct_unit_features(token_ids):
    features = compute_features(torch.tensor(token_ids), vocab_size=20, feature_count=32)
    cosines = features @ features.T
    torch.testing.assert_close(cosines.diagonal(), torch.ones(20))
    assert cosines.triu(1).max() < 1 - config.FEATURE_NOISE**2 / 3
