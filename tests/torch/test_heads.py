"""Output layers with the activations, containers and target formats that users write."""

from types import SimpleNamespace

import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn
from torch.nn import functional

import headstart
from tests.models import LambdaModule, make_mlp
from tests.support import (
    compute_accuracy,
    get_layer_statuses,
    load_digit_tensors,
    make_blobs,
    make_sequences,
)

X, y = make_blobs()


@pytest.mark.parametrize("method", ["auto", "ideal", "swim", "head"])
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda logits: logits.softmax(1), lambda output: output),
        (lambda logits: functional.log_softmax(logits, 1), lambda output: output),
        (lambda logits: -logits / 3, lambda output: output),
        (lambda logits: (logits, logits.sum()), lambda output: output[0]),
        (lambda logits: {"loss": logits.sum(), "logits": logits}, lambda output: output["logits"]),
        (lambda logits: {"scores": logits}, lambda output: output["scores"]),
        (lambda logits: SimpleNamespace(logits=logits), lambda output: output.logits),
    ],
)
def test_output_transformations_and_containers(wrap, unwrap, method):
    model = LambdaModule(lambda m, x: wrap(m.backbone(x)), backbone=make_mlp(6, 32, 3))
    headstart.initialize(model, X, y, method=method)
    assert compute_accuracy(unwrap(model(X)), y) > 0.9


def test_features_returned_before_logits():
    model = LambdaModule(
        lambda m, x: (features := m.hidden(x).relu(), m.head(features)),
        hidden=nn.Linear(6, 16),
        head=nn.Linear(16, 3),
    )
    headstart.initialize(model, X, y)
    assert compute_accuracy(model(X)[1], y) > 0.95


@pytest.mark.parametrize("labels", [y == 1, (y == 1).long(), (y == 1).float()[:, None]])
@pytest.mark.parametrize("output_fn", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
def test_single_logit(labels, output_fn):
    backbone = make_mlp(6, 16, 1)
    report = headstart.initialize(nn.Sequential(backbone, output_fn), X, labels)
    assert report.task == "classification"
    assert functional.binary_cross_entropy_with_logits(backbone(X)[:, 0], (y == 1).float()) < 0.15


def test_multilabel():
    model, labels = make_mlp(6, 64, 6), (X > 0.5).float()
    assert headstart.initialize(model, X, labels).task == "multilabel"
    assert ((model(X) > 0) == labels).float().mean() > 0.9


@pytest.mark.parametrize("method", ["auto", "ideal", "swim"])
def test_multi_output_regression_is_scale_invariant(method):
    model = make_mlp(6, 32, 32, 2)
    targets = X[:, :2] * torch.tensor([1e4, 1e-3]) + torch.tensor([1e5, 0])
    assert headstart.initialize(model, X, targets, method=method).task == "regression"
    assert ((model(X) - targets).square().mean(0) / targets.var(0)).max() < 0.15


@pytest.mark.parametrize("output_fn", [torch.exp, torch.sigmoid, torch.tanh, functional.softplus])
def test_regression_with_output_activation(output_fn):
    model = LambdaModule(lambda m, x: output_fn(m.backbone(x)), backbone=make_mlp(6, 32, 1))
    targets = output_fn(X[:, :1] / 4)
    headstart.initialize(model, X, targets)
    assert functional.mse_loss(model(X), targets) < 0.05 * targets.var()


def test_regression_with_skip_connection_around_head():
    model = LambdaModule(lambda m, x: x[:, :1] + 10 * m.backbone(x), backbone=make_mlp(6, 32, 1))
    headstart.initialize(model, X, X[:, :1] + X[:, 1:2])
    assert functional.mse_loss(model(X), X[:, :1] + X[:, 1:2]) < 0.05 * X[:, 1].var()


def test_model_without_biases():
    model = nn.Sequential(nn.Linear(6, 32, bias=False), nn.ReLU(), nn.Linear(32, 3, bias=False))
    headstart.initialize(model, X + 3, y)
    assert compute_accuracy(model(X + 3), y) > 0.95


def test_absent_class_has_small_probability_and_finite_logit():
    model = make_mlp(6, 16, 5)
    headstart.initialize(model, X, y)
    assert model(X).isfinite().all()
    assert model(X).softmax(1)[:, 3:].mean() < 0.02


def test_integer_targets_for_one_output_are_ambiguous():
    with pytest.raises(ValueError, match="task="):
        headstart.initialize(make_mlp(6, 8, 1), X, y)
    assert headstart.initialize(make_mlp(6, 8, 1), X, y, task="regression").task == "regression"
    assert headstart.initialize(make_mlp(6, 8, 1), X, (100 * X[:, 0]).long()).task == "regression"


@pytest.mark.parametrize(
    "reshape_logits",
    [lambda logits: logits, lambda logits: logits.mT, lambda logits: logits.flatten(0, 1)],
)
def test_per_token_labels_with_ignore_index(reshape_logits):
    backbone, labels = make_mlp(6, 16, 3), y.view(30, 10).clone()
    tokens = X.view(30, 10, 6).clone()
    labels[:, 7:], tokens[:, 7:] = -100, 1e3
    headstart.initialize(
        LambdaModule(lambda m, x: reshape_logits(m.backbone(x)), backbone=backbone), tokens, labels
    )
    assert compute_accuracy(backbone(tokens[:, :7]), labels[:, :7]) > 0.95


@pytest.mark.parametrize(
    "pool",
    [
        lambda logits: logits.mean(1),
        lambda logits: logits[:, -1],
        lambda logits: logits.sum(1).softmax(1),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pooling_after_head(pool, dtype):
    model = LambdaModule(lambda m, x: pool(m.backbone(x)), backbone=make_mlp(6, 32, 3))
    inputs, labels = make_sequences()
    headstart.initialize(model.to(dtype), inputs, labels)
    assert compute_accuracy(model(inputs.to(dtype)), labels) > 0.85


def test_head_argument_selects_among_outputs():
    model = LambdaModule(
        lambda m, x: (m.deep(x), m.shallow(x)), deep=make_mlp(6, 8, 3), shallow=make_mlp(6, 3)
    )
    report = headstart.initialize(model, X, y, head="shallow")
    assert get_layer_statuses(report) == {"deep.0": "kept", "deep.2": "kept", "shallow.0": "fitted"}
    assert compute_accuracy(model(X)[1], y) > 0.95


def test_single_layer_matches_least_squares():
    model, targets = nn.Linear(6, 2), X[:, :2] - X[:, 2:4] + 0.1 * torch.randn(300, 2)
    headstart.initialize(model, X, targets)
    expected = torch.tensor(LinearRegression().fit(X, targets).coef_)
    torch.testing.assert_close(model.weight.data, expected.float(), atol=0.01, rtol=0)


def test_head_on_frozen_backbone_matches_logistic_regression():
    inputs, labels = load_digit_tensors()
    model = make_mlp(64, 128, 10)
    features = model[:2].requires_grad_(False)(inputs)
    headstart.initialize(model, inputs[::2], labels[::2])
    reference = LogisticRegression(C=10, max_iter=500).fit(features[::2], labels[::2])
    expected_accuracy = reference.score(features[1::2], labels[1::2])
    assert compute_accuracy(model(inputs[1::2]), labels[1::2]) > expected_accuracy - 0.01


def test_head_wider_than_gram_matrix_limit():
    inputs, labels = load_digit_tensors()
    model = make_mlp(64, 1500, 10)
    headstart.initialize(model, inputs[::2], labels[::2])
    assert compute_accuracy(model(inputs[1::2]), labels[1::2]) > 0.89
