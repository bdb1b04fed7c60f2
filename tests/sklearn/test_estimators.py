"""The estimators in typical use."""

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse, special
from sklearn import datasets
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import recall_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from headstart.sklearn import MLPClassifier, MLPRegressor

X, y = datasets.load_wine(return_X_y=True, as_frame=True)


def make_logistic_data(row_count, offset=0.0, seed=0):
    """Return inputs, labels and the true probability that each label is 1."""
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(row_count, 6))
    probabilities = special.expit(2 * inputs[:, 0] + inputs[:, 1] * inputs[:, 2] + offset)
    return inputs, rng.random(row_count) < probabilities, probabilities


def test_single_network_learns_digits():
    pixels, digits = datasets.load_digits(return_X_y=True)
    estimator = MLPClassifier(n_estimators=1, random_state=0).fit(pixels[::2], digits[::2])
    assert estimator.score(pixels[1::2], digits[1::2]) > 0.965


def test_probabilities_are_calibrated():
    inputs, labels, _ = make_logistic_data(4000)
    test_inputs, _, expected = make_logistic_data(20_000, seed=1)
    predicted = (
        MLPClassifier(n_estimators=1, random_state=0)
        .fit(inputs, labels)
        .predict_proba(test_inputs)[:, 1]
    )
    bins = (
        pd.DataFrame({"predicted": predicted, "expected": expected})
        .groupby((10 * predicted).astype(int))
        .mean()
    )
    assert (bins["predicted"] - bins["expected"]).abs().max() < 0.06


@pytest.mark.parametrize("solver", ["auto", "adam", "sgd"])
def test_small_noisy_table_is_not_overfitted(solver):
    inputs, targets = datasets.load_diabetes(return_X_y=True)
    estimator = MLPRegressor(solver=solver, random_state=0).fit(inputs[:200], targets[:200])
    assert estimator.score(inputs[200:], targets[200:]) > 0.3


def test_constant_table_predicts_class_frequencies():
    table = pd.DataFrame({"size": [1] * 300, "shop": "north"})
    estimator = MLPClassifier(random_state=0).fit(table, np.arange(300) % 3 == 0)
    assert estimator.predict_proba(table[:1])[0, 1] == pytest.approx(1 / 3, abs=0.05)


def test_balanced_class_weight_raises_rare_class_recall():
    inputs, labels, _ = make_logistic_data(4000, offset=-5)
    unweighted, balanced = (
        MLPClassifier(n_estimators=1, class_weight=weight, random_state=0).fit(
            inputs[:2000], labels[:2000]
        )
        for weight in (None, "balanced")
    )
    recalls = [
        recall_score(labels[2000:], e.predict(inputs[2000:])) for e in (unweighted, balanced)
    ]
    assert recalls[0] + 0.25 < recalls[1]


def test_sample_weight_gives_weighted_mean():
    inputs = np.repeat([[0.0], [1.0]], 200, axis=0)
    targets = np.arange(400.0) % 2
    weights = np.where(targets == inputs[:, 0], 3.0, 1.0)
    estimator = MLPRegressor(random_state=0).fit(inputs, targets, sample_weight=weights)
    np.testing.assert_allclose(estimator.predict([[0], [1]]), [0.25, 0.75], atol=0.06)


def test_zero_weight_rows_are_ignored():
    inputs = np.random.default_rng(0).normal(size=(300, 2))
    targets = inputs[:, 0].copy()
    weights = np.arange(300) >= 100
    targets[:100] = 1e9
    estimator = MLPRegressor(random_state=0).fit(inputs, targets, sample_weight=weights)
    assert estimator.score(inputs, inputs[:, 0]) > 0.95


def test_validation_data_replaces_split():
    estimator = MLPClassifier(random_state=0).fit(X[::2], y[::2], X_val=X[1::2], y_val=y[1::2])
    assert estimator.model_.score.row_count == len(y[1::2])
    assert estimator.model_.score.value == pytest.approx(estimator.score(X[1::2], y[1::2]))
    with pytest.raises(ValueError, match="both X_val and y_val"):
        estimator.fit(X, y, X_val=X)


def test_multilabel_and_multioutput_targets():
    inputs = np.random.default_rng(0).normal(size=(600, 3))
    classifier = MLPClassifier(n_estimators=1, random_state=0).fit(
        inputs[:400], sparse.csr_array(inputs[:400] > 0)
    )
    assert classifier.score(inputs[400:], inputs[400:] > 0) > 0.88
    assert classifier.predict_proba(inputs).shape == (600, 3)
    targets = inputs[:, :2] * [1e6, 1e-6]
    regressor = MLPRegressor(n_estimators=1, random_state=0).fit(inputs[:400], targets[:400])
    assert regressor.score(inputs[400:], targets[400:]) > 0.97


def test_parallel_grid_search_over_text_pipeline():
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{n}" for n in rng.integers(30, size=12)) for _ in range(240)]
    pipeline = make_pipeline(TfidfVectorizer(), MLPClassifier(n_estimators=1, random_state=0))
    search = GridSearchCV(pipeline, {"mlpclassifier__alpha": [None, 1e3]}, cv=2, n_jobs=2)
    search.fit(texts, ["w7" in text.split() for text in texts])
    assert search.best_params_ == {"mlpclassifier__alpha": None}
    assert search.best_score_ > 0.85


def test_joblib_and_model_file_preserve_predictions(tmp_path):
    estimator = MLPClassifier((9,), alpha=0.01, random_state=0).fit(X, y)
    joblib.dump(estimator, tmp_path / "joblib")
    estimator.save(tmp_path / "model")
    for loaded in (joblib.load(tmp_path / "joblib", "r"), MLPClassifier.load(tmp_path / "model")):
        assert np.array_equal(loaded.predict_proba(X), estimator.predict_proba(X))
        assert (loaded.get_params(), loaded.loss_) == (estimator.get_params(), estimator.loss_)
        assert list(loaded.feature_names_in_) == list(X.columns)
    with pytest.raises(ValueError, match="contains a classification model"):
        MLPRegressor.load(tmp_path / "model")


def test_equivalent_table_types_give_equal_predictions():
    estimator = MLPClassifier(max_iter=3).fit(X, y)
    expected = estimator.predict_proba(X)
    for table in (X.iloc[:, ::-1], pa.table(X), X.astype(str), X.convert_dtypes()):
        np.testing.assert_allclose(estimator.predict_proba(table), expected, atol=1e-6)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert np.array_equal(estimator.predict_proba(X.to_numpy()), expected)


def test_failed_fit_leaves_estimator_unchanged():
    estimator = MLPRegressor(max_iter=3).fit(X, y)
    before = estimator.predict(X)
    for warm_start in (False, True):
        estimator.set_params(solver="sgd", learning_rate_init=1e6, warm_start=warm_start)
        with pytest.raises(ValueError, match="too high"):
            estimator.fit(X, y)
        assert np.array_equal(estimator.predict(X), before)


def test_warm_start_resumes_from_weights():
    estimator = MLPClassifier(max_iter=1, init="he", warm_start=True, random_state=0)
    for _ in range(15):
        estimator.fit(X, y)
    assert estimator.n_iter_ == 15
    assert estimator.loss_curve_[-1] < estimator.loss_curve_[0] / 3
    with pytest.raises(ValueError, match="original hidden layer sizes"):
        estimator.set_params(hidden_layer_sizes=3).fit(X, y)
