"""Linear algebra and linear models against scikit-learn, SciPy and slow obvious code."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import fractional_matrix_power
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model import Ridge as ReferenceRidge
from sklearn.metrics import log_loss

from headstart.core.arrays import compute_quantiles
from headstart.core.linalg import Affine, Standardizer, compute_principal_axes
from headstart.core.moments import Moments
from headstart.core.ridge import Ridge
from headstart.core.selection import select_features_forward
from headstart.core.targets import Targets
from headstart.core.whitening import Whitening
from headstart.methods.contexts import HeadContext
from headstart.methods.head import solve_head

seeds = st.integers(0, 2**32)


def make_regression_problem(seed, row_count=80, column_count=7):
    rng = np.random.default_rng(seed)
    x = (
        rng.normal(size=(row_count, column_count)) @ rng.normal(size=(column_count, column_count))
        + 3
    )
    return x, x[:, :3] @ rng.normal(size=(3, 2)) + rng.normal(size=(row_count, 2)), rng


@given(seeds, st.sets(st.integers(1, 79), max_size=4), st.sampled_from([3, 200]))
def test_moments_sum_over_any_split(seed, split_indices, class_count):
    x, _, rng = make_regression_problem(seed)
    targets = Targets("classification", rng.integers(class_count, size=80), class_count)
    parts = [
        Moments.from_batch(x[a:b], targets[a:b])
        for a, b in pairwise([0, *sorted(split_indices), 80])
    ]
    total = sum(parts[1:], parts[0])
    scatter = 80 * np.cov(x.T, np.eye(class_count)[targets.values].T, bias=True)
    np.testing.assert_allclose(total.xx, scatter[:7, :7], atol=1e-8)
    np.testing.assert_allclose(total.xy, scatter[:7, 7:], atol=1e-8)
    np.testing.assert_allclose(total.yy, np.diag(scatter)[7:], atol=1e-8)


@given(seeds, st.sampled_from([1e-4, 0.1, 10.0]))
def test_ridge_matches_scikit_learn(seed, penalty):
    x, y, _ = make_regression_problem(seed, row_count=60)
    ridge = Ridge(Moments.from_batch(x, Targets("regression", y, 2)))
    layer = ridge.to_affine(ridge.solve_coefficients(penalty), y.mean(0), x)
    reference = ReferenceRidge(60 * penalty).fit(x / x.std(0), y)
    np.testing.assert_allclose(layer(x), reference.predict(x / x.std(0)), atol=1e-6)


def test_cross_validation_matches_the_hat_matrix():
    x, y, _ = make_regression_problem(0, row_count=60)
    ridge = Ridge(Moments.from_batch(x, Targets("regression", y, 2)))
    x, y = (x - x.mean(0)) / x.std(0), y - y.mean(0)
    expected = []
    for penalty in ridge.penalties:
        hat = x @ np.linalg.solve(x.T @ x + 60 * penalty * np.eye(7), x.T)
        residual_fraction = np.sum((y - hat @ y) ** 2) / np.sum(y**2)
        expected.append(residual_fraction / (1 - (1 + 1.4 * np.trace(hat)) / 60) ** 2)
    np.testing.assert_allclose(ridge.compute_gcv_errors(np.ones(2)), expected, rtol=1e-6)


@pytest.mark.parametrize("class_count", [2, 5])
def test_conjugate_gradients_reach_the_loss_of_logistic_regression(class_count):
    x, _, rng = make_regression_problem(1, row_count=3000)
    labels = np.argmax(
        x @ rng.normal(size=(7, class_count)) / 4 + rng.gumbel(size=(3000, class_count)), 1
    )
    targets = Targets("classification", labels, class_count)
    layer = solve_head(HeadContext(Moments.from_batch(x, targets), x, targets), rng, step_count=30)
    expected = log_loss(labels, LogisticRegression(max_iter=500).fit(x, labels).predict_proba(x))
    assert targets.compute_loss(layer(x)) < 1.02 * expected


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_max_norm_bounds_the_head_row_norm(task):
    x, y, rng = make_regression_problem(2)
    y = np.argmax(y, 1) if task == "classification" else y / y.std(0)
    targets = Targets(task, y, 2)
    context = HeadContext(Moments.from_batch(x, targets), x, targets)
    norms = [
        np.linalg.norm(solve_head(context, rng, max_norm).weight * x.std(0))
        for max_norm in (0.2, 99)
    ]
    assert 0 < norms[0] / 2**0.5 < 0.2001 < norms[1] / 2**0.5


@pytest.mark.parametrize("class_count", [20, 300])
@pytest.mark.parametrize("step_count", [0, 8])
def test_head_beats_constant_baseline_on_imbalanced_classes(class_count, step_count):
    rng = np.random.default_rng(0)
    labels = np.minimum(rng.zipf(1.5, 4000), class_count) - 1
    x = rng.normal(size=(class_count, 16))[labels] / 2 + rng.normal(size=(4000, 16))
    targets = Targets("classification", labels, class_count)
    layer = solve_head(
        HeadContext(Moments.from_batch(x, targets), x, targets), rng, step_count=step_count
    )
    assert targets.compute_loss(layer(x)) < 0.85 * targets.compute_baseline_loss(x)


def test_wide_head_finds_informative_columns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 600))
    targets = Targets("classification", (x[:, 0] + x[:, 1] > 0).astype(int), 2)
    layer = solve_head(HeadContext(None, x[:3000], targets[:3000]), rng)
    assert targets[3000:].compute_error(layer(x[3000:])) < 0.2
    assert targets[3000:].compute_loss(layer(x[3000:])) < 0.42


@given(seeds)
def test_forward_selection_matches_exhaustive_search(seed):
    x, y, _ = make_regression_problem(seed)
    x, y, selected = (x - x.mean(0)) / x.std(0), y - y.mean(0), []

    def compute_objective(column):
        fit = ReferenceRidge(80 * 0.01).fit(x[:, [*selected, column]], y)
        return np.sum((y - fit.predict(x[:, [*selected, column]])) ** 2) + 0.8 * np.sum(
            fit.coef_**2
        )

    for _ in range(2):
        selected.append(min(set(range(7)) - set(selected), key=compute_objective))
    assert select_features_forward(x, y, 2, 0.01).tolist() == selected


def test_whitening_is_the_damped_inverse_square_root():
    x, _, rng = make_regression_problem(3)
    x = x - x.mean(0)
    covariance = x.T @ x / 80
    expected = fractional_matrix_power(np.eye(7) + covariance / (0.5 * np.mean(x * x)), -0.5)
    np.testing.assert_allclose(
        Whitening.fit(x, 0.5, 7, rng).transform(np.eye(7)), expected, atol=1e-8
    )


def test_principal_axes_of_wide_data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 300)) * np.r_[100, 50, 25, np.ones(297)]
    variances, axes = compute_principal_axes(x, 3, rng)
    _, singular, expected = np.linalg.svd(x, full_matrices=False)
    np.testing.assert_allclose(variances, singular[:3] ** 2 / 500, rtol=0.01)
    np.testing.assert_allclose(np.abs(axes @ expected[:3].T), np.eye(3), atol=0.02)


@given(seeds, st.booleans())
def test_folding_a_standardizer_preserves_the_function(seed, with_mean):
    x, _, rng = make_regression_problem(seed)
    x = x * 10.0 ** rng.integers(-30, 30, 7)
    standardizer, layer = (
        Standardizer.fit(x, with_mean),
        Affine(rng.normal(size=(4, 7)), rng.normal(size=4)),
    )
    np.testing.assert_allclose(
        standardizer.fold_into(layer)(x), layer(standardizer.transform(x)), atol=1e-8
    )


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_quantiles(convert):
    x, levels = make_regression_problem(0)[0], (0, 0.05, 0.5, 1)
    np.testing.assert_allclose(
        compute_quantiles(convert(x), levels), np.quantile(x, levels, axis=0)
    )
