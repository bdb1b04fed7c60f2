"""Properties of every initializer, and each published rule against its definition."""

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from sklearn.datasets import load_wine

from headstart.core.activations import ACTIVATIONS
from headstart.core.targets import Targets
from headstart.methods import IDEAL, LSUV, METHODS, SWIM, Uniform, init_mlp
from headstart.methods.contexts import HeadContext, LinearContext
from headstart.methods.thresholds import compute_thresholds

X, y = load_wine(return_X_y=True)


def compute_logits(method, X, y, sizes, activation="relu", task="classification"):
    rng = np.random.default_rng(0)
    *hidden, head = init_mlp(method, X, y, sizes, activation=activation, task=task, rng=rng)
    for layer in hidden:
        X = ACTIVATIONS[activation](layer(X))
    return np.asarray(head(X))


def make_rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("method", METHODS)
def test_numpy_and_pytorch_agree(method):
    x = (X - X.mean(0)) / X.std(0)
    on_tensors = compute_logits(method, torch.tensor(x), torch.tensor(y), [13, 10, 3])
    np.testing.assert_allclose(
        compute_logits(method, x, y, [13, 10, 3]), on_tensors, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("method", ["auto", "ideal", IDEAL("median", "quadratic")])
@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
def test_unscaled_inputs_are_classified_at_step_zero(method, activation):
    assert np.mean(compute_logits(method, X, y, [13, 12, 12, 3], activation).argmax(1) == y) > 0.9


@pytest.mark.parametrize("method", METHODS)
def test_four_rows_give_bounded_weights(method):
    inputs, labels = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]], "f"), np.array([0, 1, 1, 0])
    options = {"activation": "relu", "task": "classification", "rng": make_rng()}
    layers = init_mlp(method, inputs, labels, [2, 64, 64, 1], **options)
    assert max(np.abs(layer.weight).max() for layer in layers) < 100


def compute_threshold(positive, negative, rule):
    mask = np.r_[np.ones(len(positive), bool), np.zeros(len(negative), bool)][:, None]
    return compute_thresholds(np.r_[positive, negative][:, None], mask, ~mask, rule)[0]


@pytest.mark.parametrize("rule", ["mean", "quadratic"])
def test_threshold_is_the_midpoint_of_a_gap(rule):
    assert compute_threshold([5.0, 9.0], [0.0, 1.0], rule) == 3


def test_the_mean_threshold_weighs_each_side_by_the_other():
    # In the overlap [2, 5] lie 2 and 4 of the class, and 3, 4 and 5 of the others.
    expected = (6 * 3 / 2 + 12 * 2 / 3) / 5
    assert compute_threshold([2.0, 4, 9], [0.0, 3, 4, 5], "mean") == pytest.approx(expected)


def test_the_quadratic_threshold_is_where_the_parabolas_cross():
    positive, negative = make_rng().gamma(4, size=300) + 1, make_rng().normal(2, 1.5, 500)
    levels = [0, 0.05, 0.5, 0.95, 1]
    upper, lower = (
        np.poly1d(np.polyfit(levels, np.quantile(p, levels), 2)) for p in (positive, negative)
    )
    expected = upper(brentq(lambda u: upper(u) - lower(1 - u), 0, 1))
    assert compute_threshold(positive, negative, "quadratic") == pytest.approx(expected)


@pytest.mark.parametrize(("rule", "compute_center"), [("mean", np.mean), ("median", np.median)])
def test_ideal_output_units_point_from_the_others_to_their_class(rule, compute_center):
    x = (X - X.mean(0)) / X.std(0)
    layer = IDEAL(rule).init_head(HeadContext(None, x, Targets("classification", y, 3)), make_rng())
    for label, weight in enumerate(layer.weight):
        direction = compute_center(x[y == label], axis=0) - compute_center(x[y != label], axis=0)
        np.testing.assert_allclose(weight, direction / np.linalg.norm(direction), atol=1e-8)


def test_lsuv_is_orthogonal_with_standard_outputs():
    layer = LSUV().init_linear(LinearContext(X, 5), make_rng())
    gram = layer.weight @ layer.weight.T
    np.testing.assert_allclose(gram / gram[0, 0], np.eye(5), atol=1e-6)
    np.testing.assert_allclose([layer(X).mean(), layer(X).std()], [0, 1], atol=1e-6)


def test_each_swim_unit_interpolates_between_two_rows_of_different_classes():
    values = SWIM().init_linear(
        LinearContext(X, 20, "relu", Targets("classification", y, 3)), make_rng()
    )(X)
    assert np.abs(values).min(0).max() < 1e-8 and np.abs(values - 1).min(0).max() < 1e-8
    assert (y[np.abs(values).argmin(0)] != y[np.abs(values - 1).argmin(0)]).all()


@pytest.mark.parametrize(
    ("method", "variance"),
    [(METHODS["he"], 2 / 13), (METHODS["xavier"], 2 / 513), (Uniform(0.3), 0.03)],
)
def test_random_initializer_variance(method, variance):
    assert method.init_linear(LinearContext(X, 500), make_rng()).weight.var() == pytest.approx(
        variance, rel=0.06
    )
