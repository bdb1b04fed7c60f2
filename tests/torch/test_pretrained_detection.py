"""Trained layers are detected and kept; randomly initialized layers are fitted."""

import pytest
import torch
from torch import nn

import headstart
from headstart.methods import Auto
from tests.models import LambdaModule, make_mlp
from tests.support import (
    assert_state_equal,
    clone_state,
    get_layer_statuses,
    load_digit_tensors,
    make_blobs,
    train_classifier,
)


@pytest.mark.parametrize("hidden", [(8,), (16, 12), (128, 128)])
def test_trained_backbone_under_new_head_is_kept(hidden):
    X, y = load_digit_tensors()
    model = train_classifier(make_mlp(64, *hidden, 10), X, y, step_count=100)
    model[-1] = nn.Linear(hidden[-1], 2)
    initial_state = clone_state(model[:-1])
    report = headstart.initialize(model, X, y % 2)
    assert_state_equal(model[:-1], initial_state)
    assert [layer.status for layer in report.layers] == ["kept"] * len(hidden) + ["fitted"]
    assert report.layers[0].reason.startswith("trained")


def test_small_backbone_is_detected_by_permutation_test():
    X, y = make_blobs()
    model = train_classifier(make_mlp(6, 4, 3), X, y)
    model[-1] = nn.Linear(4, 3)
    report = headstart.initialize(model, X, y)
    assert "shuffled" in report.layers[0].reason
    assert report.layers[1].status == "fitted"


def test_trained_model_is_kept_unless_overwritten():
    X, y = make_blobs()
    model = train_classifier(make_mlp(6, 8, 8, 3), X, y)
    initial_state = clone_state(model)
    report = headstart.initialize(model, X, y)
    assert_state_equal(model, initial_state)
    assert report.loss_after == report.loss_before
    report = headstart.initialize(model, X, y, overwrite=["2", "4"])
    assert get_layer_statuses(report) == {"0": "kept", "2": "fitted", "4": "fitted"}
    report = headstart.initialize(model, X, y, overwrite=True)
    assert set(get_layer_statuses(report).values()) == {"fitted"}


def test_new_hidden_layers_on_trained_backbone_are_fitted():
    X, y = load_digit_tensors()
    backbone = train_classifier(make_mlp(64, 64, 10), X, y, step_count=100)[:2]
    report = headstart.initialize(nn.Sequential(backbone, make_mlp(64, 32, 10)), X, y)
    assert get_layer_statuses(report) == {"0.0": "kept", "1.0": "fitted", "1.2": "fitted"}


@pytest.mark.parametrize(
    "init_fn",
    [
        nn.init.kaiming_normal_,
        nn.init.xavier_uniform_,
        nn.init.orthogonal_,
        nn.init.uniform_,
        nn.init.zeros_,
    ],
)
@pytest.mark.parametrize("hidden", [4, 64])
def test_random_initialization_is_not_detected_as_trained(init_fn, hidden):
    for _ in range(5):
        model = make_mlp(6, hidden, hidden, 3)
        for layer in model[::2]:
            init_fn(layer.weight)
        report = headstart.initialize(model, *make_blobs(), method=Auto(stable=False))
        assert set(get_layer_statuses(report).values()) == {"fitted"}


def test_half_precision_default_initialization_is_not_detected_as_trained():
    for _ in range(20):
        report = headstart.initialize(make_mlp(6, 7, 3).bfloat16(), *make_blobs())
        assert set(get_layer_statuses(report).values()) == {"fitted"}


def test_overwrite_false_keeps_trained_layers_for_any_method():
    X, y = make_blobs()
    model = train_classifier(make_mlp(6, 8, 3), X, y)
    initial_state = clone_state(model)
    headstart.initialize(model, X, y, method="he", overwrite=False)
    assert_state_equal(model, initial_state)


def test_higher_loss_is_rolled_back():
    # The weights are PyTorch's defaults, but the loss on their own outputs is already zero.
    X = torch.randn(300, 6)
    model = make_mlp(6, 4, 1)
    y, initial_state = model(X).detach(), clone_state(model)
    report = headstart.initialize(model, X, y)
    assert_state_equal(model, initial_state)
    assert set(get_layer_statuses(report).values()) == {"kept"}
    assert report.loss_after == report.loss_before


@pytest.mark.parametrize("is_frozen", [False, True])
def test_head_on_trained_backbone_is_robust_to_dropout(is_frozen):
    X, y = make_blobs()
    # Like a pretrained encoder's, these features have a large mean and a small variance.
    backbone = train_classifier(make_mlp(6, 64, 3), X, y)[:2].requires_grad_(not is_frozen)
    rescale = LambdaModule(lambda _, x: 1 + 0.1 * x)
    model = nn.Sequential(backbone, rescale, nn.Dropout(0.1), nn.Linear(64, 3))
    report = headstart.initialize(model, X, y)
    assert report.loss_after < 0.7
    assert nn.functional.cross_entropy(model.train()(X), y) < (1.2 if is_frozen else 0.9)
