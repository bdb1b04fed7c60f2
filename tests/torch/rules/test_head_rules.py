"""The defining property of each `auto` rule for the output layer."""

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch import nn
from torch.nn import functional

import headstart
from tests.torch.rules.measurements import initialize_model


def fit_head(X, y, out_features, depth=2, is_frozen=False):
    """Return a head fitted on `X` itself, through `depth - 1` identity layers that are kept."""
    backbone = nn.Sequential(*(nn.Linear(X.shape[1], X.shape[1]) for _ in range(depth - 1)))
    for layer in backbone:
        nn.init.eye_(layer.weight)
        nn.init.zeros_(layer.bias)
    head = nn.Linear(X.shape[1], out_features)
    model = nn.Sequential(backbone.requires_grad_(not is_frozen), head)
    initialize_model(model, X, y, keep=backbone)
    return head


def compute_row_norm(head, X):
    """Return the RMS norm of the head's rows on standardized features."""
    return (head.weight * X.std(0)).square().sum(1).mean().sqrt().item()


@pytest.mark.parametrize(("in_features", "expected_norm"), [(128, 2), (25, 4)])
def test_classifier_row_norm_is_capped_only_when_the_backbone_trains(in_features, expected_norm):
    X = 7 * torch.randn(4000, in_features)
    y = X[:, :3].argmax(1)
    assert compute_row_norm(fit_head(X, y, 3), X) == pytest.approx(expected_norm, rel=0.03)
    assert compute_row_norm(fit_head(X, y, 3, is_frozen=True), X) > 1.5 * expected_norm


@pytest.mark.parametrize(("depth", "max_norm"), [(2, 4), (6, 1.45), (16, 0.3)])
def test_regression_row_norm_cap_decreases_with_depth(depth, max_norm):
    X = torch.randn(2000, 1) + 0.05 * torch.randn(2000, 32)
    # The exact fit is a difference of nearly collinear columns, with a row norm of 14.
    y = X[:, :1] - X[:, 1:2]
    y = y / y.std() + X[:, 2:3]

    def compute_relative_norm(head):
        return compute_row_norm(head, X) / y.std()

    assert 0.4 * max_norm < compute_relative_norm(fit_head(X, y, 1, depth)) < 1.02 * max_norm
    assert compute_relative_norm(fit_head(X, y, 1, depth, is_frozen=True)) > 12


def test_ridge_penalty_prevents_overfitting_to_noise():
    X, y = torch.randn(120, 60), torch.randn(120, 1)
    head = fit_head(X, y, 1, is_frozen=True)
    least_squares_weight = torch.linalg.lstsq(X, y).solution
    assert head.weight.norm() < 0.3 * least_squares_weight.norm()


@pytest.mark.parametrize(("is_frozen", "max_loss_ratio"), [(True, 1.03), (False, 1.1)])
def test_classifier_reaches_the_cross_entropy_of_logistic_regression(is_frozen, max_loss_ratio):
    X = torch.randn(3000, 4)
    # The classes are ordered along one axis, so ridge regression masks the middle ones.
    y = torch.bucketize(X[:, 0] + 0.3 * torch.randn(3000), torch.tensor([-1.0, 0.0, 1.0]))
    loss = functional.cross_entropy(fit_head(X, y, 4, is_frozen=is_frozen)(X), y)
    reference = LogisticRegression().fit(X.double(), y)
    assert loss < max_loss_ratio * log_loss(y, reference.predict_proba(X.double()))


def test_logits_of_many_classes_are_temperature_calibrated():
    y = torch.arange(6000) % 300
    X = 0.4 * torch.randn(300, 32)[y] + torch.randn(6000, 32)
    logits = fit_head(X[:4500], y[:4500], 300)(X[4500:])
    losses = {scale: functional.cross_entropy(scale * logits, y[4500:]) for scale in (0.5, 1, 2)}
    assert losses[1] < min(losses[0.5], losses[2])


def test_wide_head_fits_a_target_outside_the_leading_principal_axes():
    # 200 columns share a scale of 1; the target is the sum of the 400 others, of scale 0.5.
    X = torch.randn(4000, 600) * torch.where(torch.arange(600) < 200, 1, 0.5)
    y = X[:, 200:].sum(1, keepdim=True)
    head = fit_head(X[:3000], y[:3000], 1)
    assert functional.mse_loss(head(X[3000:]), y[3000:]) < 0.4 * y.var()


def test_head_method_changes_only_the_output_layer():
    X = torch.randn(500, 8)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    hidden_weight = model[0].weight.clone()
    report = headstart.initialize(model, X, X[:, :1], method="head")
    assert torch.equal(model[0].weight, hidden_weight)
    assert report.loss_after < 0.05
