"""Random architectures on degenerate, imbalanced and badly scaled data."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import headstart
from headstart.methods import METHODS
from tests.models import make_mlp, make_residual_block
from tests.support import compute_accuracy, load_digit_tensors, make_blobs


@st.composite
def draw_mlps(draw):
    layers, in_features = [], 6
    for out_features in draw(st.lists(st.sampled_from([1, 2, 6, 17, 80]), max_size=4)):
        norm = draw(st.sampled_from([nn.Identity, nn.BatchNorm1d, nn.LayerNorm]))
        activation = draw(st.sampled_from([nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.Identity]))
        block = nn.Sequential(
            nn.Linear(in_features, out_features, draw(st.booleans())),
            norm(out_features),
            activation(),
        )
        is_residual = out_features == in_features and draw(st.booleans())
        layers.append(make_residual_block(*block) if is_residual else block)
        in_features = out_features
    return nn.Sequential(*layers, nn.Linear(in_features, 3, draw(st.booleans())))


X, y = make_blobs(2002)
DEGENERATE_DATASETS = {
    "two rows": (X[:2], y[:2]),
    "duplicates": (X[:3].repeat(20, 1), y[:3].repeat(20)),
    "identical rows": (torch.ones(30, 6), y[:30]),
    "zeros": (torch.zeros(30, 6), y[:30]),
    "singleton class": (X[:50], torch.cat([y[:49] % 2, torch.tensor([2])])),
    "1000:1 imbalance": (X, (torch.arange(2002) < 2).long()),
    "constant and equal columns": (
        torch.cat([X[:99, :2], X[:99, :2], torch.full((99, 2), 0.1)], 1),
        y[:99],
    ),
    "inputs of 1e30": (X[:99] * 1e30, y[:99]),
    "inputs of 1e-30": (X[:99] * 1e-30, y[:99]),
    "constant targets": (X[:99], torch.full((99, 3), 2.5)),
    "targets of 1e30": (X[:99], X[:99, :3] * 1e30),
    "targets of 1e-30": (X[:99], X[:99, :3] * 1e-30),
}


@pytest.mark.parametrize("name", DEGENERATE_DATASETS)
@settings(max_examples=25)
@given(model=draw_mlps(), method=st.sampled_from(["auto", "auto", "auto", "ideal", "swim", "lsuv"]))
def test_weights_stay_finite_and_auto_never_increases_loss(name, model, method):
    parameters = [(p, p.shape, p.dtype) for p in model.parameters()]
    report = headstart.initialize(model, *DEGENERATE_DATASETS[name], method=method, seed=0)
    for parameter, (original, shape, dtype) in zip(model.parameters(), parameters, strict=True):
        assert parameter is original
        assert (parameter.shape, parameter.dtype) == (shape, dtype)
        assert parameter.isfinite().all()
    assert method != "auto" or not report.loss_after > report.loss_before


def test_normalized_residual_block_on_large_inputs():
    block = make_residual_block(nn.Linear(6, 6), nn.LayerNorm(6), nn.ReLU())
    model = nn.Sequential(block, nn.Linear(6, 3))
    headstart.initialize(model, *DEGENERATE_DATASETS["inputs of 1e30"], seed=0)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("method", ["auto", "ideal"])
@settings(max_examples=5)
@given(exponents=st.lists(st.integers(-30, 30), min_size=64, max_size=64))
def test_accuracy_is_invariant_to_column_scale(method, exponents):
    inputs, labels = load_digit_tensors()
    accuracies = []
    for scaled in (inputs, (inputs + 1) * 10.0 ** torch.tensor(exponents)):
        model = make_mlp(64, 100, 32, 10)
        headstart.initialize(model, scaled[::2], labels[::2], method=method, seed=0)
        accuracies.append(compute_accuracy(model(scaled[1::2]), labels[1::2]))
    assert accuracies[1] == pytest.approx(accuracies[0], abs=0.025)


def test_rare_class_is_detected_and_not_overpredicted():
    inputs, labels = torch.randn(20_020, 6), (torch.arange(20_020) < 20).long()
    inputs[:20, 0] += 8
    model = make_mlp(6, 32, 2)
    headstart.initialize(model, inputs, labels)
    probabilities = model(inputs).softmax(1)[:, 1]
    assert probabilities[:20].median() > probabilities[20:].quantile(0.99)
    assert probabilities.mean() < 0.005


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_every_method_supports_non_default_dtypes(method, dtype):
    model = make_mlp(6, 16, 16, 3).to(dtype)
    headstart.initialize(model, X, y, method=method)
    assert all(p.dtype == dtype and p.isfinite().all() for p in model.parameters())
    if METHODS[method].solves_head:
        assert compute_accuracy(model(X.to(dtype)), y) > 0.85
