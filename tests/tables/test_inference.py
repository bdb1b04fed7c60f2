"""What predicts the target is kept, what does not is dropped with a warning."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from headstart.sklearn import DataWarning, MLPClassifier, MLPRegressor
from headstart.tables import Settings, TableModel
from headstart.tables.preprocessing.association import compute_anova_z_score

ROW_COUNT = 800
rng = np.random.default_rng(0)
noise = rng.normal(size=ROW_COUNT).round(3)
amounts = rng.uniform(1000, 90_000, ROW_COUNT).round(2)
levels = rng.uniform(0, 120, ROW_COUNT).round(1)
days = pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(0, 900, ROW_COUNT), "D")
minutes = rng.integers(0, 1440, ROW_COUNT)
thirds = rng.integers(0, 3, ROW_COUNT)
code_indices = rng.integers(0, 30, ROW_COUNT)
postcodes = np.array([f"{code:05d}" for code in rng.choice(9999, 30, replace=False)])[code_indices]
integers = rng.choice(100_000, ROW_COUNT, replace=False)
censored = np.where(levels > 100, ">100", np.where(levels < 20, "<20", levels.astype(str)))


def mix_words(*words):
    return np.choose(thirds, [levels.astype(str), *words])


# Column name: its values, and a target that they determine.
INFORMATIVE_COLUMNS = {
    "amount": ([f"{value:,.2f}" for value in amounts], amounts),
    "amount with words": (["n/a", "?", "tbd", "unknown", *map(str, amounts[4:])], amounts),
    "us date": (days.strftime("%m/%d/%Y"), (days.dayofweek > 4) * 5.5),
    "month": (days.to_period("M"), days.year * 12.0 + days.month),
    "time of day": ([f"{value // 60:02}:{value % 60:02}" for value in minutes], minutes / 60),
    "military time": ([f"{value // 60:02}{value % 60:02}" for value in minutes], minutes / 60),
    "genotype": (np.array(["AA", "Aa", "aa"])[thirds], thirds**2),
    "region": (np.array(["NA", "EU", None])[thirds], thirds**2),
    "postcode": (postcodes, rng.normal(size=30)[code_indices]),
    "price index": (integers, 2.5 * integers),
    "index": (integers * 9, 2.5 * integers),
    "customer_id": (integers, 2.5 * integers),
    "week number": (np.argsort(integers), np.argsort(integers) / 9),
    "sku": ([f"{'ABC'[third]}-{n}" for third, n in zip(thirds, integers, strict=True)], thirds**2),
    "lot": ([f"lot#{n}" for n in integers], 2.5 * integers),
    "censored": (censored, levels),
    "outcome": (mix_words("refused", "absent"), np.choose(thirds, [levels, -100, 300])),
    "dose": (mix_words("none", "unknown"), np.choose(thirds, [levels, -100, 300])),
}


def prepare_columns(X, y):
    model = TableModel(Settings(seed=0))
    model.prepare_data(pd.DataFrame(X), y)
    return model.columns


@pytest.mark.filterwarnings("ignore::headstart.sklearn.DataWarning")
@pytest.mark.parametrize("name", INFORMATIVE_COLUMNS)
def test_informative_column_is_used(name):
    values, target = INFORMATIVE_COLUMNS[name]
    X = pd.DataFrame({name: values, "noise": noise})
    y = np.asarray(target + 0.01 * noise)
    model = MLPRegressor((32, 32), random_state=0).fit(X[:600], y[:600])
    assert model.score(X[600:], y[600:]) > 0.9


def test_weak_case_effect_is_found_beside_a_strong_column():
    X = {"genotype": np.array(["AA", "Aa", "aa"])[thirds], "amount": amounts}
    assert prepare_columns(X, amounts + 100 * thirds)[0].categories == ["AA", "Aa", "aa"]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("color", np.array(["Red", "red", "blue"])[thirds], "'color': merged spellings"),
        ("size", mix_words("tbd", "later"), "'size': '(tbd|later)' is not a number"),
        ("price index", integers, "left out column 'price index': looks like an identifier"),
        ("code", [f"{'AB'[n % 2]}-{n}" for n in integers], "'code': looks like an identifier"),
        ("shop", "north", "left out column 'shop': constant"),
    ],
)
def test_uninformative_detail_is_discarded_with_one_warning(name, values, message):
    X = pd.DataFrame({name: values, "noise": noise})
    with pytest.warns(DataWarning, match=message) as record:
        model = MLPClassifier(8, max_iter=3, random_state=0).fit(X, noise > 0)
    assert [warning.filename for warning in record] == [__file__]
    assert model.model_.columns[0].binary_feature_count == (2 if name == "color" else 0)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Unnamed: 0", np.arange(ROW_COUNT)),
        ("Unnamed: 0", np.arange(ROW_COUNT) % 400),
        ("index", np.sort(integers)),
        ("...1", np.arange(ROW_COUNT) + 1),
        ("Id", np.arange(ROW_COUNT) + 1),
        ("passenger", [f"P{n:04}" for n in range(ROW_COUNT)]),
    ],
)
def test_row_index_of_a_sorted_table_is_dropped(name, values):
    order = np.argsort(noise) if name == "Id" else np.arange(ROW_COUNT)
    X = pd.DataFrame({name: values, "x": levels}).iloc[order]
    assert not prepare_columns(X, np.sort(noise)[order])[0].is_used


@pytest.mark.parametrize("effect", [0.1, 0.3, 0.5])
def test_anova_z_score_matches_scipy(effect):
    responses = (noise + effect * thirds)[:120]
    p_value = stats.f_oneway(*(responses[thirds[:120] == group] for group in range(3))).pvalue
    z_score = compute_anova_z_score(responses[:, None], thirds[:120], np.zeros(120))
    assert z_score == pytest.approx(stats.norm.isf(p_value), abs=0.2)


def test_integer_column_labels_are_matched_by_label():
    X = pd.DataFrame({0: noise, 1: levels, 2: amounts})
    model = MLPRegressor(8, max_iter=3, random_state=0).fit(X, noise)
    np.testing.assert_allclose(model.predict(X[[2, 1, 0]]), model.predict(X), atol=1e-6)
    np.testing.assert_array_equal(model.predict(X.set_axis([4, 5, 6], axis=1)), model.predict(X))
