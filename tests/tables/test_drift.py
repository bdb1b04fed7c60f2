"""Warnings about tables that differ from the training table."""

import numpy as np
import pandas as pd
import pytest

from headstart.sklearn import DataWarning, MLPRegressor


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "distance": rng.uniform(0, 5000, row_count),
            "celsius": rng.normal(15, 8, row_count),
            "income": np.where(rng.random(row_count) < 0.3, np.nan, rng.lognormal(size=row_count)),
            "city": rng.choice(["Oslo", "Lima", "Pune"], row_count),
        }
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    X = make_table(500, seed=0)
    path = tmp_path_factory.mktemp("drift") / "model"
    MLPRegressor(8, max_iter=5, random_state=0).fit(X, X["distance"]).save(path)
    return MLPRegressor.load(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("row_count", [1, 3, 10, 50, 3000])
def test_same_distribution_raises_no_warning(model, row_count):
    for seed in range(1, 11):
        assert len(model.predict(make_table(row_count, seed))) == row_count


@pytest.mark.parametrize(
    ("name", "transform", "row_count", "message"),
    [
        ("distance", lambda values: values * 1000, 1, "100% of the values are out of range"),
        ("distance", lambda values: values / 1000, 3000, "100% of the values are out of range"),
        ("celsius", lambda values: values * 1.8 + 32, 50, "9.% of the values are out of range"),
        ("income", lambda values: np.nan, 50, "100% of the values are missing, against 3.%"),
        ("city", lambda values: values.str[:2], 50, "100% of the values are categories unseen"),
    ],
)
def test_changed_column_is_named_once(model, name, transform, row_count, message):
    X = make_table(row_count, seed=1)
    with pytest.warns(DataWarning, match=f"^column '{name}': {message}[^\n]*$") as record:
        model.predict(X.assign(**{name: transform(X[name])}))
    assert len(record) == 1


def test_array_column_is_named_by_position():
    X = np.random.default_rng(0).normal(size=(200, 3))
    model = MLPRegressor(8, max_iter=5, random_state=0).fit(X, X[:, 0])
    with pytest.warns(DataWarning, match="^column '2'"):
        model.predict(X * [1, 100, 1])


def test_long_numeric_table_with_a_dropped_column_is_inspected():
    X = np.random.default_rng(0).normal(size=(3000, 3)) * [1, 0, 1]
    with pytest.warns(DataWarning, match="constant"):
        estimator = MLPRegressor(8, max_iter=5, random_state=0).fit(X, X[:, 0])
    assert estimator.score(X, X[:, 0]) > 0.9
    with pytest.warns(DataWarning, match="column '3'.* out of range"):
        estimator.predict(X * [1, 1, 1000])
