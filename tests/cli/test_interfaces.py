"""A table means the same as a DataFrame, a CSV and a Parquet file, through either interface."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from headstart.sklearn import MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::headstart.sklearn.DataWarning")

ROW_COUNT = 120
EPOCH = pd.Timestamp("2022-01-01")


def to_hours(levels):
    return EPOCH + pd.to_timedelta(levels * 131, "h")


def to_text(template):
    return lambda levels: [template.format(level) for level in levels]


# Column name: its inferred kind, and its values as a function of integers from 0 to 59.
COLUMN_TYPES = {
    "float": ("number", lambda levels: levels / 7),
    "float32": ("number", lambda levels: (levels / 7).astype("float32")),
    "nullable integer": ("number", lambda levels: pd.array(levels, "Int64")),
    "boolean": ("number", lambda levels: pd.array(levels > 30, "boolean")),
    "amount": ("number", lambda levels: to_text("${:,.2f}")(levels * 123.4)),
    "decimal comma": ("number", to_text("{},25")),
    "percentage": ("number", to_text("{}%")),
    "censored": ("number", lambda levels: np.where(levels < 9, "<9", levels.astype(str))),
    "placeholder": ("number", lambda levels: np.where(levels < 9, "tbd", levels.astype(str))),
    "timestamp": ("date", to_hours),
    "date object": ("date", lambda levels: to_hours(levels).date),
    "us date": ("date", lambda levels: to_hours(levels).strftime("%m/%d/%Y")),
    "zoned": ("date", lambda levels: to_hours(levels).tz_localize("UTC").tz_convert("US/Eastern")),
    "month": ("date", lambda levels: to_hours(levels * 4).to_period("M")),
    "quarter": ("date", lambda levels: to_hours(levels * 9).to_period("Q")),
    "week": ("date", lambda levels: to_hours(levels).to_period("W")),
    "time object": ("time", lambda levels: to_hours(levels).time),
    "twelve-hour time": ("time", lambda levels: to_hours(levels).strftime("%I:%M %p")),
    "duration": ("number", lambda levels: pd.to_timedelta(levels * 97 - 900, "min")),
    "whole days": ("number", lambda levels: pd.to_timedelta(levels, "D")),
    "postcode": ("category", lambda levels: to_text("{:05d}")(levels % 9 * 77)),
    "genotype": ("category", lambda levels: np.array(["AA", "Aa", "aa"])[levels // 20]),
    "string category": ("category", lambda levels: pd.Categorical(to_text("Z{}")(levels % 5))),
    "interval": ("category", lambda levels: pd.cut(levels, [-1, 20, 40, 60])),
}


def make_table(names, seed, has_missing_values):
    rng = np.random.default_rng(seed)
    levels = rng.integers(60, size=ROW_COUNT)
    table = pd.DataFrame({name: COLUMN_TYPES[name][1](levels) for name in names})
    if has_missing_values:
        table = table.mask(rng.random(table.shape) < 0.1)
    return table.assign(noise=rng.normal(size=ROW_COUNT), y=levels / 60 + 0.001)


@pytest.mark.parametrize("trained_from", ["frame", "table.csv", "table.parquet"])
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@example(names=list(COLUMN_TYPES), seed=0, has_missing_values=False)
@example(names=list(COLUMN_TYPES), seed=1, has_missing_values=True)
@given(
    names=st.lists(st.sampled_from(list(COLUMN_TYPES)), min_size=1, max_size=4, unique=True),
    seed=st.integers(0, 1000),
    has_missing_values=st.booleans(),
)
def test_predictions_are_independent_of_the_container(
    run_cli, trained_from, names, seed, has_missing_values
):
    table = make_table(names, seed, has_missing_values)
    table.to_csv("table.csv", index=False)
    # Arrow cannot restore a categorical column of intervals.
    intervals = {name: table[name].cat.rename_categories(str) for name in {"interval"} & {*names}}
    table.assign(**intervals).to_parquet("table.parquet")
    if trained_from == "frame":
        MLPRegressor(8, max_iter=2, random_state=0).fit(table.drop(columns="y"), table.y).save("m")
    else:
        assert run_cli(f"train -i {trained_from} -n 5 -o m").exit_status == 0

    model = MLPRegressor.load("m")
    kinds = [column.kind for column in model.model_.columns[:-1]]
    assert kinds == [COLUMN_TYPES[name][0] for name in names]
    expected = model.predict(table)
    np.testing.assert_allclose(model.predict(pd.read_csv("table.csv")), expected, atol=1e-4)
    for rows in (slice(7, 8), slice(8, 12)):
        np.testing.assert_allclose(model.predict(table[rows]), expected[rows], atol=1e-4)
    for path in ("table.csv", "table.parquet"):
        predicted = run_cli(f"predict -m m -i {path}").parse_csv()["prediction"].astype(float)
        np.testing.assert_allclose(predicted, expected, atol=1e-4)


@pytest.mark.parametrize("code_format", ["{:05d}", "{}.50", "2024-01-{:02d}"])
def test_category_dtype_matches_the_text_of_a_file(run_cli, write_file, code_format):
    levels = np.arange(200) % 10 + 1
    table = pd.DataFrame({"code": to_text(code_format)(levels), "y": np.sin(levels * 2)})
    frame = pd.read_csv(write_file(table), parse_dates=["code"] if "-" in code_format else None)
    X = frame[["code"]].astype("category")
    MLPRegressor(random_state=0, n_estimators=1).fit(X, frame.y).save("m")
    assert json.loads(run_cli("evaluate -m m -i table.csv --json").stdout)["r2"] > 0.9


@pytest.mark.parametrize("container", [pd.DataFrame, np.asarray])
def test_numeric_header_matches_a_model_without_names(run_cli, write_file, container):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 5)))
    model = MLPRegressor(8, max_iter=2).fit(container(table), table[0])
    model.save("m")
    predicted = run_cli(f"predict -m m -i {write_file(table)}").parse_csv()["prediction"]
    np.testing.assert_allclose(predicted.astype(float), model.predict(table), atol=1e-5)


def test_declared_missing_value_applies_in_python(run_cli, write_file):
    x = np.where(np.arange(60) % 5, np.arange(60), -999)
    run_cli("train -n 5 -o m --missing=-999 -i", write_file(pd.DataFrame({"x": x, "y": x / 7})))
    declared, missing = MLPRegressor.load("m").predict(pd.DataFrame({"x": [-999, np.nan]}))
    assert declared == missing
