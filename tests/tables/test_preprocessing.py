"""Column type inference, and the features that each type yields."""

import numpy as np
import pandas as pd
import pytest

from headstart.tables import Settings, TableModel
from headstart.tables.preprocessing.piecewise_linear import PiecewiseLinearEncoder


def prepare_model(X, y=None, **settings):
    model = TableModel(Settings(seed=0, **settings))
    data = model.prepare_data(X, np.arange(len(X)) % 2 if y is None else y)
    return model, data


def compute_features(model, X):
    return model.preprocessor.transform(X)[:]


def test_each_column_type_is_inferred(orders):
    model, _ = prepare_model(*orders)
    assert [(column.name, column.kind) for column in model.columns] == [
        ("order_id", "left out"),
        ("weight", "number"),
        ("color", "category"),
        ("placed", "date"),
        ("note", "text"),
        ("shop", "left out"),
    ]


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("year", np.arange(1900, 2000), "number"),
        ("customerId", np.arange(100), "left out"),
        ("code", [f"AB-{n}" for n in range(100)], "left out"),
        ("empty", [None] * 100, "left out"),
        ("size", [str(n / 4) for n in range(99)] + ["?"], "number"),
        ("day", [f"2020-{1 + n % 12:02}-{1 + n % 28:02}" for n in range(100)], "date"),
        ("zone", pd.Categorical(np.arange(100) % 5), "category"),
        ("flag", pd.array([True, False, None, True] * 25), "number"),
        ("count", pd.array([1, 2, None, 4] * 25, "Int64"), "number"),
        ("wait", pd.to_timedelta(np.arange(100) % 9, "h"), "number"),
        ("when", pd.date_range("2020-01-01", periods=100, freq="7h", tz="Asia/Tokyo"), "date"),
        ("mixed", [1, "a", 2.5, None] * 25, "category"),
    ],
)
def test_column_type_inference_edge_cases(name, values, kind):
    X = pd.DataFrame({name: values, "other": np.arange(100.0) % 7})
    model, _ = prepare_model(X)
    assert model.columns[0].kind == kind
    assert np.isfinite(compute_features(model, X)).all()


def test_single_row_features_match_training_features(orders):
    X, y = orders
    model, data = prepare_model(X, y)
    features = compute_features(model, X)
    for row in (0, 5, 899, 5):  # A repeated row is parsed from the cache.
        np.testing.assert_allclose(
            compute_features(model, X.iloc[[row]])[0], features[row], atol=1e-6
        )
    # Only the target score of the text differs, since it is cross-fitted on the training rows.
    is_different = ~np.isclose(features, data.train.X, atol=1e-6).all(axis=0)
    assert model.preprocessor.feature_columns[is_different].tolist() == [X.columns.get_loc("note")]


def test_columns_are_matched_by_name(orders):
    X, y = orders
    model, _ = prepare_model(X, y)
    reordered = X.drop(columns="order_id").assign(extra=1).iloc[:, ::-1].rename(columns=str.upper)
    assert np.array_equal(compute_features(model, reordered), compute_features(model, X))
    with pytest.raises(ValueError, match="no column named 'color'"):
        compute_features(model, X.drop(columns="color"))


def test_categories_are_canonicalized_and_unseen_ones_get_mean_features():
    model, _ = prepare_model(pd.DataFrame({"color": ["red", "green", "blue"] * 10}))
    red, uppercase_red, *unseen = compute_features(
        model, pd.DataFrame({"color": ["red", " RED", "pink", None]})
    )
    assert np.array_equal(red, uppercase_red)
    np.testing.assert_array_equal(unseen, 0)


def test_unexpected_missing_value_is_imputed_with_median():
    model, _ = prepare_model(np.arange(21.0)[:, None])
    assert np.array_equal(*compute_features(model, np.array([[np.nan], [10.0]])))


def test_unparsable_number_is_rejected_at_prediction(orders):
    X, y = orders
    with pytest.raises(ValueError, match=r"row 0, column 'weight': 'heavy' is not a number"):
        compute_features(prepare_model(X, y)[0], X.head(1).assign(weight="heavy"))


def test_validation_data_does_not_affect_scaler():
    X = np.random.default_rng(0).normal(size=(200, 2))
    y = np.arange(200) % 2
    model = TableModel(Settings(seed=0))
    shifted_model = TableModel(Settings(seed=0))
    model.prepare_data(X, y, validation_data=(X, y))
    shifted_model.prepare_data(X, y, validation_data=(X + 50, y))
    for name, array in vars(model.preprocessor.scaler).items():
        assert np.array_equal(array, getattr(shifted_model.preprocessor.scaler, name)), name


@pytest.mark.parametrize(("scale", "offset"), [(1e30, 0), (1e-30, 0), (1e200, 0), (1, 1e9)])
def test_features_are_invariant_to_scale_and_offset(scale, offset):
    X = np.random.default_rng(0).lognormal(size=(200, 3))
    rescaled = X * scale + offset
    np.testing.assert_allclose(
        compute_features(prepare_model(rescaled)[0], rescaled),
        compute_features(prepare_model(X)[0], X),
        atol=1e-5,
    )


def test_outlier_does_not_compress_other_values():
    X = np.random.default_rng(0).normal(size=(30, 1))
    X[0] = 1e30
    values = compute_features(prepare_model(X)[0], X)
    assert abs(values).max() < 20
    assert values[1:].std(axis=0).max() > 0.3


def test_piecewise_features_interpolate_between_quantiles():
    values = np.random.default_rng(0).exponential(size=(2000, 1)).astype("f")
    encoder = PiecewiseLinearEncoder.fit(values, np.arange(1))
    out = np.empty((encoder.feature_count, len(values)), "f")
    encoder.transform(values.T, out)
    edges = np.quantile(values, np.linspace(0, 1, len(out) + 1))
    for feature, low, high in zip(out, edges, edges[1:], strict=False):
        np.testing.assert_allclose(
            feature, np.interp(values[:, 0], [low, high], [feature.min(), feature.max()]), atol=1e-4
        )


def test_only_high_frequency_feature_gets_piecewise_encoding():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (4000, 3))
    y = X[:, 0] ** 2 + np.sin(25 * X[:, 1]) + 0.1 * rng.normal(size=4000)
    assert set(prepare_model(X, y)[0].preprocessor.piecewise_encoder.source_indices) == {1}


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([[1.0], [np.inf]], [0, 1], "'1' contains infinity"),
        ([[1.0], [2.0]], [0, np.nan], "missing values"),
        ([[1.0], [2.0]], [1, 1], "only one value"),
        ([[1.0], [2.0]], [0, 1, 1], "2 rows and y has 3"),
        ([[1.0], [1.0]], [0, 1], "No column has anything"),
        ([1.0, 2.0], [0, 1], "Reshape your data"),
        (pd.DataFrame([[1, 2], [3, 4]], columns=["a", "a"]), [0, 1], "Two columns are named 'a'"),
        ([[1.0], [2.0]], np.array([1, "a"], object), "mix text and numbers"),
    ],
)
def test_invalid_table_error_names_cause(X, y, message):
    with pytest.raises(ValueError, match=message):
        prepare_model(X, y)
