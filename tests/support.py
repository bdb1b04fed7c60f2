"""Small data sets and assertions shared by the PyTorch tests."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn


def make_blobs(row_count=300, feature_count=6, class_count=3, seed=0):
    """Return `(X, y)` with well-separated Gaussian classes; row `i` has class `i % class_count`."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(row_count) % class_count
    noise = torch.randn(max(feature_count, class_count), feature_count, generator=generator)
    centers = 5 * torch.linalg.qr(noise)[0]
    return centers[y] + torch.randn(row_count, feature_count, generator=generator), y


def make_sequences(row_count=200, step_count=7, feature_count=6, class_count=3):
    """Return `(X, y)` with `X` of shape `(row_count, step_count, feature_count)`."""
    X, y = make_blobs(row_count, feature_count, class_count)
    return X[:, None] / 2 + torch.randn(row_count, step_count, feature_count), y


@cache
def load_digit_tensors():
    """Return 900 flattened 8×8 digits scaled to [0, 1], and their labels."""
    X, y = load_digits(return_X_y=True)
    return torch.tensor(X[:900], dtype=torch.float32) / 16, torch.tensor(y[:900])


def compute_accuracy(logits, y):
    return (logits.argmax(-1) == y).float().mean().item()


def clone_state(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_state_equal(model, expected_state):
    """Assert that `model.state_dict()` equals `expected_state` exactly, NaN included."""
    state = dict(model.state_dict())
    torch.testing.assert_close(state, expected_state, rtol=0, atol=0, equal_nan=True)


def get_layer_statuses(report):
    return {layer.name: layer.status for layer in report.layers}


def train_classifier(model, X, y, step_count=200, lr=1e-2):
    """Train `model` in place with full-batch Adam on cross-entropy, and return it."""
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for _ in range(step_count):
        nn.functional.cross_entropy(model(X), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model
