"""Ensembles, calibration and grouped validation."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import log_loss
from threadpoolctl import threadpool_limits

from headstart import Network
from headstart.core.losses import SquaredError
from headstart.network.dataset import ArrayDataset
from headstart.sklearn import MLPClassifier, MLPRegressor
from headstart.tables import Settings, TableModel, parallel
from headstart.tables.ensemble import fit_variant_weights

X = np.random.default_rng(0).normal(size=(2500, 8))
# The target jumps at thresholds of single columns.
JUMPS = 2.0 * ((X[:, 0] > 0.3) & (X[:, 1] < 0.8)) - (X[:, 2] > 1) + (abs(X[:, 3]) < 0.4)


@pytest.fixture(scope="module")
def ensemble():
    return MLPRegressor(random_state=0).fit(X[:1000], JUMPS[:1000])


def test_default_ensemble_learns_thresholds(ensemble):
    single = MLPRegressor(n_estimators=1, random_state=0).fit(X[:1000], JUMPS[:1000])
    errors = [1 - model.score(X[1000:], JUMPS[1000:]) for model in (ensemble, single)]
    assert errors[0] < errors[1] / 2
    assert ensemble.model_.score.value == pytest.approx(1 - errors[0], abs=0.04)
    assert [coefs.shape for coefs in ensemble.coefs_] == [coefs.shape for coefs in single.coefs_]


def test_prediction_is_weighted_mean_of_networks(ensemble):
    model = ensemble.model_
    features = model.preprocessor.transform(X[:1000])[:]
    outputs = [member.network.predict(member.expand_features(features)) for member in model.members]
    weights = [member.weight for member in model.members]
    assert sum(weights) == pytest.approx(1)
    expected = np.dot(weights, outputs) * model.target.scale + model.target.center
    for row_count in (1, 200, 1000):
        np.testing.assert_allclose(ensemble.predict(X[:row_count]), expected[:row_count], atol=1e-4)


def test_stored_ensemble_is_complete(ensemble, tmp_path):
    ensemble.save(tmp_path / "model")
    for loaded in (MLPRegressor.load(tmp_path / "model"), pickle.loads(pickle.dumps(ensemble))):
        assert loaded.n_estimators_ == ensemble.n_estimators_ > 1
        np.testing.assert_array_equal(loaded.predict_interval(X), ensemble.predict_interval(X))
        np.testing.assert_array_equal(loaded.feature_importances_, ensemble.feature_importances_)
    np.testing.assert_array_equal(
        Network.load(tmp_path / "model").theta, ensemble.model_.network.theta
    )


def test_assigning_coefs_changes_predictions(ensemble):
    copy = pickle.loads(pickle.dumps(ensemble))
    before = copy.predict(X[:1])
    copy.intercepts_[-1] += 1
    expected_change = copy.model_.members[0].weight * copy.model_.target.scale
    np.testing.assert_allclose(copy.predict(X[:1]) - before, expected_change)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_resumed_training_updates_every_member(ensemble, method):
    estimator = pickle.loads(pickle.dumps(ensemble)).set_params(warm_start=True, max_iter=1)
    getattr(estimator, method)(X[1000:1400], JUMPS[1000:1400])
    for before, after in zip(ensemble.model_.members, estimator.model_.members, strict=True):
        assert not np.array_equal(before.network.theta, after.network.theta)
    assert estimator.score(X[1400:], JUMPS[1400:]) > 0.8
    restored = pickle.loads(pickle.dumps(estimator))
    for model in (estimator, restored):
        getattr(model, method)(X[:200], JUMPS[:200])
    np.testing.assert_array_equal(restored.predict(X), estimator.predict(X))
    with pytest.raises(ValueError, match="original n_estimators"):
        getattr(estimator.set_params(n_estimators=2), method)(X, JUMPS)


@pytest.mark.parametrize(
    ("parameters", "method", "expected"),
    [
        ({"hidden_layer_sizes": 8}, "fit", 1),
        ({"activation": "tanh"}, "fit", 1),
        ({"solver": "preconditioned"}, "fit", 1),
        ({"learning_rate_init": 0.01}, "fit", 1),
        ({"early_stopping": False}, "fit", 1),
        ({"warm_start": True}, "fit", 1),
        ({}, "partial_fit", 1),
        ({"n_estimators": 2}, "partial_fit", 2),
        ({"n_estimators": 4, "hidden_layer_sizes": ()}, "fit", 4),
        ({"n_estimators": 2, "solver": "lbfgs"}, "fit", 2),
        ({"n_estimators": 7, "validation_fraction": 0.6}, "fit", 7),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_number_of_networks(parameters, method, expected):
    estimator = MLPRegressor(max_iter=1, **parameters)
    getattr(estimator, method)(X[:150], JUMPS[:150])
    assert estimator.n_estimators_ == expected
    assert np.isfinite(estimator.predict(X)).all()


@pytest.mark.slow
def test_model_is_independent_of_core_count(monkeypatch):
    monkeypatch.setattr(parallel, "_MIN_PARALLEL_FLOPS", 0)
    monkeypatch.setattr(parallel, "_STARTUP_FLOPS", 0)
    predictions = []
    for thread_count in (1, 2):
        with threadpool_limits(thread_count):
            estimator = MLPRegressor(n_estimators=3, max_iter=2, random_state=0).fit(X, JUMPS)
        predictions.append(estimator.predict_interval(X))
    np.testing.assert_array_equal(*predictions)


def test_rules_are_independent_of_validation_targets():
    thresholds = []
    for validation_value in (-5, 5):
        model = TableModel(Settings(task="regression", n_estimators=3, max_epochs=1, seed=0))
        data = model.prepare_data(X[:400], JUMPS[:400])
        data.train.Y[data.validation_indices] = validation_value * X[data.validation_indices, 7:]
        thresholds.append([member.rules.thresholds for member in model.train(data).members[1:]])
    np.testing.assert_equal(*thresholds)


@pytest.mark.parametrize("error_stds", [(1, 2), (1, 1), (9, 1)])
def test_variant_weights_are_inverse_to_error_variances(error_stds):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(3000, 1))
    logits = y.T + rng.normal(size=(2, 1, 3000)) * np.reshape(error_stds, (2, 1, 1))
    weights = fit_variant_weights(logits, ArrayDataset(y, y, np.arange(3000)), SquaredError())
    precisions = 1 / np.square(error_stds)
    np.testing.assert_allclose(weights, precisions / precisions.sum(), atol=0.11)


@pytest.mark.parametrize(("n_estimators", "seed_count"), [(1, 3), (3, 1)])
@pytest.mark.filterwarnings("ignore")
def test_calibration_keeps_base_rate_of_weak_signal(n_estimators, seed_count):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(12_000, 30))
    labels = rng.random(12_000) < special.expit(0.7 * inputs[:, 0] - 3)
    base_rate = labels[:2500].mean()
    losses = []
    for seed in range(seed_count):
        estimator = MLPClassifier(n_estimators=n_estimators, random_state=seed)
        predicted = estimator.fit(inputs[:2500], labels[:2500]).predict_proba(inputs[2500:])[:, 1]
        assert predicted.mean() == pytest.approx(base_rate, rel=0.12)
        losses.append(log_loss(labels[2500:], predicted))
    assert np.mean(losses) < log_loss(labels[2500:], np.full(9500, base_rate))


@pytest.mark.filterwarnings("ignore")
def test_grouped_validation_reveals_memorization():
    patients = np.repeat(np.arange(100), 6)
    labels = np.random.default_rng(0).integers(2, size=100)[patients]
    estimator = MLPClassifier(n_estimators=1, random_state=0)
    assert estimator.fit(X[patients], labels).model_.score.value > 0.85
    groups = pd.Series(patients).map("patient {}".format)
    assert estimator.fit(X[patients], labels, groups=groups).model_.score.value < 0.75


def test_importances_rank_the_columns_that_matter(ensemble):
    importances = ensemble.feature_importances_
    assert importances.sum() == pytest.approx(1)
    assert importances.argmax() == 0
    assert importances[:4].min() > 0.03 > importances[4:].max()


@pytest.mark.filterwarnings("ignore")
def test_importances_have_one_value_per_input_column():
    table = pd.DataFrame(
        {
            "constant": 1,
            "color": np.where(X[:600, 0] > 0, "red", "blue"),
            "noise": np.where(X[:600, 1] > 1, np.nan, np.exp(3 * X[:600, 2])),
            "size": np.where(X[:600, 3] > 0.5, np.nan, X[:600, 4]),
            "empty": np.nan,
        }
    )
    y = 2.0 * (table["color"] == "red") + table["size"].isna()
    estimator = MLPRegressor(n_estimators=1, random_state=0).fit(table, y)
    # Permuting a term adds twice its variance to the squared error.
    variances = np.array([0, 1, 0, table["size"].isna().var(), 0])
    np.testing.assert_allclose(
        estimator.feature_importances_, variances / variances.sum(), atol=0.07
    )
    assert not hasattr(estimator.partial_fit(table, y), "feature_importances_")
