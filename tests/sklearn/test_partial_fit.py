"""Incremental training."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import make_friedman1

from headstart.sklearn import MLPClassifier, MLPRegressor

X, y = make_friedman1(4000, n_features=5, random_state=0)
labels = np.where(y > np.median(y), "high", "low")
CLASSES = ["high", "low"]


def fit_batches(estimator, inputs, targets, batch_size, row_count=3000, **options):
    for start in range(0, row_count, batch_size):
        estimator.partial_fit(
            inputs[start : start + batch_size], targets[start : start + batch_size], **options
        )
    return estimator


@pytest.mark.parametrize("early_stopping", ["auto", True])
@pytest.mark.parametrize(("batch_size", "row_count"), [(1, 600), (20, 3000), (500, 3000)])
def test_any_batch_size_converges(batch_size, row_count, early_stopping):
    estimator = MLPRegressor(32, early_stopping=early_stopping, random_state=0)
    assert (
        fit_batches(estimator, 1e4 * X, 1e-4 * y, batch_size, row_count).score(
            1e4 * X[3000:], 1e-4 * y[3000:]
        )
        > 0.75
    )


@pytest.mark.parametrize("table_type", [np.asarray, pd.DataFrame, sparse.csr_array])
def test_first_batch_may_lack_classes(table_type):
    estimator = fit_batches(
        MLPClassifier(random_state=0), table_type(X), labels, 1, row_count=3, classes=CLASSES
    )
    assert (
        fit_batches(estimator, table_type(X), labels, 100).score(
            table_type(X[3000:]), labels[3000:]
        )
        > 0.85
    )


def test_category_first_seen_in_later_batch_is_learned():
    rng = np.random.default_rng(0)
    estimator = MLPRegressor(random_state=0)
    for call in range(80):
        table = pd.DataFrame({"shop": rng.choice(["a", "b", "c", "d"][: 4 if call else 2], 100)})
        estimator.partial_fit(table, table["shop"].map({"a": 0, "b": 1, "c": 2, "d": -1}))
    predicted = estimator.predict(pd.DataFrame({"shop": ["a", "b", "c", "d"]}))
    np.testing.assert_allclose(predicted, [0, 1, 2, -1], atol=0.3)


def test_early_stopping_keeps_best_weights():
    inputs = np.random.default_rng(0).normal(size=(4000, 20))
    targets = inputs[:, 0] + np.random.default_rng(1).normal(size=4000)
    scores = []
    for early_stopping in (False, True):
        estimator = MLPRegressor(solver="adam", early_stopping=early_stopping, random_state=0)
        for _ in range(100):
            estimator.partial_fit(inputs[:300], targets[:300])
        scores.append(estimator.score(inputs[300:], targets[300:]))
    assert scores[1] > max(scores[0] + 0.05, 0.35)
    assert len(estimator.validation_scores_) == estimator.n_iter_ == 100


def test_outlier_batch_is_not_treated_as_divergence():
    estimator = fit_batches(MLPRegressor(random_state=0), X, y, 100)
    estimator.partial_fit(X[:1], [1e6])
    assert fit_batches(estimator, X, y, 30).score(X[3000:], y[3000:]) > 0.8


def test_pickled_estimator_resumes_exactly():
    estimator = fit_batches(MLPRegressor(random_state=0), X, y, 200, row_count=600)
    restored = pickle.loads(pickle.dumps(estimator))
    assert np.array_equal(*(e.partial_fit(X, y).predict(X) for e in (estimator, restored)))


def test_partial_fit_resumes_after_fit():
    estimator = MLPRegressor(random_state=0).fit(X[:300], y[:300])
    before = estimator.score(X[3000:], y[3000:])
    assert estimator.partial_fit(X[:200], y[:200]).score(X[3000:], y[3000:]) > before - 0.03
    assert fit_batches(estimator, X, y + 10, 50).score(X[3000:], y[3000:] + 10) > 0.8


def test_weights_and_parameters_set_between_calls_are_used():
    estimator = MLPRegressor(solver="sgd", learning_rate_init=1e-3).partial_fit(X, y)
    before = estimator.predict(X)
    estimator.set_params(learning_rate_init=1e-12).partial_fit(X, y)
    np.testing.assert_allclose(estimator.predict(X), before, rtol=1e-5)
    estimator.coefs_ = [0 * matrix for matrix in estimator.coefs_]
    assert estimator.partial_fit(X, y).predict(X).std() < 1e-6


def test_invalid_argument_error_names_cause():
    with pytest.raises(ValueError, match="classes must be passed"):
        MLPClassifier().partial_fit(X, labels)
    with pytest.raises(ValueError, match="'low', which is not among"):
        MLPClassifier().partial_fit(X, labels, classes=["high", "middle"])
    with pytest.raises(ValueError, match="as a dict"):
        MLPClassifier(class_weight="balanced").partial_fit(X, labels, classes=CLASSES)
    assert not hasattr(MLPClassifier(solver="lbfgs"), "partial_fit")
