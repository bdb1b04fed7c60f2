"""Training on ordinary and degenerate tables, saving, and size limits."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.metrics import r2_score, roc_auc_score

from headstart import Network
from headstart.network import ACTIVATIONS
from headstart.tables import Settings, TableModel


def fit_model(X, y, **options):
    return TableModel(Settings(**{"seed": 0, "n_estimators": 1, **options})).fit(X, y)


def test_every_column_type_contributes(orders):
    X, y = orders
    model = fit_model(X[:700], y[:700])
    assert (model.task, model.target_name) == ("regression", "price")
    # Without any one of the four useful columns, 0.85 is out of reach.
    assert r2_score(y[700:], model.predict(X[700:])) > 0.9


def test_reported_score_uses_validation_rows():
    rng = np.random.default_rng(0)
    model = fit_model(rng.normal(size=(1000, 30)), rng.integers(2, size=1000))
    assert model.score.is_validation
    assert model.score.value < 0.6
    assert model.score.baseline == pytest.approx(0.5, abs=0.05)


def test_random_targets_are_not_overfitted():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1300, 20))
    y = rng.normal(size=1300)
    assert r2_score(y[300:], fit_model(X[:300], y[:300]).predict(X[300:])) > -0.1


def test_few_informative_features_are_found_among_many():
    X = np.random.default_rng(0).normal(size=(3000, 100))
    y = X[:, 0] * X[:, 1] + X[:, 2] > 0
    assert np.mean(fit_model(X[:2000], y[:2000]).predict(X[2000:]) == y[2000:]) > 0.92


def test_input_noise_preserves_small_feature_difference():
    X = np.random.default_rng(0).normal(size=(3000, 20))
    y = X[:, 1].copy()
    X[:, 1] = X[:, 0] + 0.1 * y
    assert r2_score(y[1500:], fit_model(X[:1500], y[:1500]).predict(X[1500:])) > 0.95


def test_sine_and_linear_targets_are_learned_from_few_rows():
    X = np.random.default_rng(0).uniform(-3, 3, (1000, 20))
    for column_count, row_count, y in [(1, 300, np.sin(4 * X[:, 0])), (20, 80, X @ np.arange(20))]:
        model = fit_model(X[:row_count, :column_count], y[:row_count])
        assert r2_score(y[row_count:], model.predict(X[row_count:, :column_count])) > 0.9


@pytest.mark.parametrize("seed", range(5))
def test_tiny_table_has_no_validation_split(seed):
    X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    y = [0, 1, 1, 0]
    model = fit_model(X, y, layers=(2, 4, 1), steps=300, seed=seed)
    assert model.predict(X).tolist() == y
    assert (model.history.last_step, model.score.is_validation) == (300, False)


@pytest.mark.parametrize(("x_scale", "y_scale"), [(1e30, 1e-30), (1e-30, 1e30)])
def test_extreme_scales_do_not_affect_score(x_scale, y_scale):
    X = np.random.default_rng(0).normal(size=(600, 3))
    y = X[:, 0] * X[:, 1] + X[:, 2]
    X = X * [x_scale, 1, 1 / x_scale]
    assert (
        r2_score(y[400:], fit_model(X[:400], y_scale * y[:400]).predict(X[400:]) / y_scale) > 0.95
    )


def test_rare_class_is_ranked_and_calibrated():
    rng = np.random.default_rng(0)
    y = np.arange(30_000) % 1001 == 0
    X = rng.normal(size=(len(y), 4)) + 2 * y[:, None] * [1, 1, 0, 0]
    probabilities = fit_model(X[:15_000], y[:15_000]).predict_proba(X[15_000:])[:, 1]
    assert roc_auc_score(y[15_000:], probabilities) > 0.93
    assert 0.0004 < probabilities.mean() < 0.0025


def test_singleton_class_stays_in_training_set():
    X = np.random.default_rng(0).normal(size=(100, 3))
    y = np.r_[2, np.arange(99) % 2]
    model = TableModel(Settings(seed=0))
    assert 0 in model.prepare_data(X, y).train.row_indices
    assert model.fit(X, y).predict_proba(X).shape == (100, 3)


def test_conflicting_duplicates_predict_label_frequencies():
    X = np.repeat([[0.0], [1.0]], 500, axis=0)
    y = np.arange(1000) % 5 < np.repeat([1, 4], 500)
    np.testing.assert_allclose(
        fit_model(X, y).predict_proba([[0], [1]])[:, 1], [0.2, 0.8], atol=0.07
    )


@settings(max_examples=40)
@given(
    row_count=st.sampled_from([2, 3, 10, 45, 130]),
    hidden_sizes=st.lists(st.sampled_from([1, 3, 40]), max_size=3),
    activation=st.sampled_from(list(ACTIVATIONS)),
    task=st.sampled_from(["classification", "multilabel", "regression"]),
    defects=st.sets(
        st.sampled_from(["missing", "huge", "tiny", "outlier", "duplicates", "sparse"])
    ),
)
def test_degenerate_table_gives_finite_model_that_round_trips(
    tmp_path_factory, row_count, hidden_sizes, activation, task, defects
):
    rng = np.random.default_rng(row_count)
    X = rng.normal(size=(row_count, 5))
    y = {
        "classification": np.arange(row_count) % 3,
        "multilabel": 1 * (X > 0),
        "regression": X[:, :2] ** 3,
    }[task]
    X *= [1, 1e30 if "huge" in defects else 1, 1e-30 if "tiny" in defects else 1, 1, 1]
    if "outlier" in defects:
        X[0, 3] = -1e30
    if "duplicates" in defects:
        X[2:] = X[1]
    if "sparse" in defects:
        X = sparse.csr_array(X)
    elif "missing" in defects:
        X[:, 1:][rng.random((row_count, 4)) < 0.4] = np.nan
    model = fit_model(
        X, y, task=task, hidden_sizes=hidden_sizes, activation=activation, max_epochs=12
    )
    assert np.isfinite(model.network.theta).all()
    assert np.isfinite(model.predict(X * 1e5)).all()
    path = tmp_path_factory.mktemp("models") / "model"
    model.save(path)
    assert np.array_equal(TableModel.load(path).predict(X), model.predict(X))


@pytest.mark.parametrize("labels", [["no", "yes"], [False, True], [-1, 7], [0.5, 2.5]])
def test_save_and_load_round_trip(orders, tmp_path, labels):
    X, price = orders
    y = np.array(labels)[1 * (price > price.median())]
    model = fit_model(X, y, task="classification", steps=10)
    model.save(tmp_path / "model")
    loaded = TableModel.load(tmp_path / "model")
    assert np.array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert loaded.predict(X).dtype == y.dtype
    assert (loaded.columns, loaded.score, loaded.settings) == (
        model.columns,
        model.score,
        model.settings,
    )


def test_load_rejects_bare_network(tmp_path):
    Network([2, 1]).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"Network\.load"):
        TableModel.load(tmp_path / "model")


OVERSIZED_FITS = """
import resource
import numpy as np
from scipy import sparse
from headstart.tables import Settings, TableModel

used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**28,) * 2)
labels = np.arange(20_000) % 2
column = np.arange(20_000.0)[:, None]
for X, y, options in [
    (np.broadcast_to(column, (20_000, 50_001)), labels, {}),
    (sparse.csr_array((20_000, 10**9)), labels, {}),
    (column, np.arange(20_000), {"task": "classification"}),
    (column, np.broadcast_to(column, (20_000, 10_001)), {}),
    (column, labels, {"hidden_sizes": [10_001]}),
    (column, labels, {"hidden_sizes": [9000] * 3}),
]:
    try:
        TableModel(Settings(**options)).fit(X, y)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_oversized_inputs_are_rejected_under_memory_limit():
    lines = subprocess.check_output([sys.executable, "-c", OVERSIZED_FITS], text=True).splitlines()
    assert ["limit" in line for line in lines] == [True] * 6
