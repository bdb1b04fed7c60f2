"""Values of dates, times and durations, against pandas and literal expectations."""

import datetime

import numpy as np
import pandas as pd
import pytest

from headstart.sklearn import DataWarning, MLPRegressor
from headstart.tables.parsing.frames import FrameSource, infer_frame_column


def parse_column(values):
    return infer_frame_column("x", pd.Series(values), FrameSource())


def compute_features(model, values):
    return model.model_.preprocessor.transform(pd.DataFrame({"time": values}))[:]


@pytest.mark.parametrize(
    ("cells", "kind", "expected_seconds"),
    [
        (["0:05", "16:30", "23:59:30"], "time", [300, 59_400, 86_370]),
        (["12:05 AM", "4:30 pm", "12 PM", "9 a.m."], "time", [300, 59_400, 43_200, 32_400]),
        ([datetime.time(1, 2, 3), datetime.time(20)], "time", [3723, 72_000]),
        (["40:00:00", "1:30:00", "-0:00:05"], "duration", [144_000, 5400, -5]),
        (["59:30", "1:02:30"], "duration", [3570, 3750]),
        (["1:23.5", "2:01.0"], "duration", [83.5, 121]),
        (["1 days 02:00:00", "-1 days +23:00:00"], "duration", [93_600, -3600]),
        (["1 day, 0:00:01", "0:10:00"], "duration", [86_401, 600]),
        (["1h 30m", "45 min", "2 hours", "1.5 s"], "duration", [5400, 2700, 7200, 1.5]),
        (["PT5M", "P1DT2H", "P0DT0H0M1.5S"], "duration", [300, 93_600, 1.5]),
        ([f"{n} min" for n in range(40)] + ["2 h"], "duration", [*range(0, 2400, 60), 7200]),
    ],
)
def test_times_and_durations_are_seconds(cells, kind, expected_seconds):
    column = parse_column(cells)
    assert column.format.kind == kind
    np.testing.assert_allclose(column.numbers, expected_seconds)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024Q3", "2024-07-01"),
        ("Q3 2024", "2024-07-01"),
        ("2024-W05", "2024-01-29"),
        ("2024-02", "2024-02-01"),
        ("02/2024", "2024-02-01"),
        ("Sept 2024", "2024-09-01"),
        ("2024 Mar 5", "2024-03-05"),
        ("March 1st, 2024 4 pm", "2024-03-01T16"),
        ("2024-01-29/2024-02-04", "2024-01-29"),
        ("2024-01-31T1030", "2024-01-31T10:30"),
        ("9999-12-31", "9999-12-31"),
        ("31 Dec 9999", "9999-12-31"),
    ],
)
def test_dates_and_periods_are_days(cell, expected):
    expected_days = np.datetime64(expected, "s").astype(float) / 86_400
    np.testing.assert_allclose(parse_column([cell]).numbers, [expected_days], rtol=1e-12)


@pytest.mark.parametrize("cells", [["00123", "10001"], ["2019-20", "2020-21"], ["Mark 2020"]])
def test_codes_are_text(cells):
    assert parse_column(cells).is_text


def test_ambiguous_dates_in_a_frame_are_text_with_a_warning():
    X = pd.DataFrame({"day": ["01/02/2024", "03/04/2024"] * 10})
    with pytest.warns(DataWarning, match="'01/02/2024' is ambiguous.*pandas.to_datetime"):
        model = MLPRegressor(4, max_iter=1).fit(X, np.arange(20) % 2)
    assert model.model_.columns[0].kind == "category"


@pytest.mark.filterwarnings("ignore:the .* baseline")
def test_timestamps_are_converted_to_the_training_zone():
    hours = pd.date_range("2022-04-01", periods=60, freq="97h")
    zoned = hours.tz_localize("America/New_York")
    model = MLPRegressor(4, max_iter=1).fit(pd.DataFrame({"time": zoned}), hours.hour)
    expected = compute_features(model, zoned)
    for values in (zoned.tz_convert("Asia/Kolkata"), zoned.tz_convert("UTC").astype(str)):
        np.testing.assert_allclose(compute_features(model, values), expected, atol=1e-5)
    with pytest.warns(DataWarning, match="without a time zone were read as America/New_York"):
        np.testing.assert_allclose(compute_features(model, hours), expected, atol=1e-5)

    model.fit(pd.DataFrame({"time": hours}), hours.hour)
    with pytest.warns(DataWarning, match="no time zone, so dates were read as local time"):
        np.testing.assert_allclose(compute_features(model, zoned), compute_features(model, hours))
    with pytest.warns(DataWarning, match="'time': 100% of the values are out of range"):
        assert np.isfinite(compute_features(model, ["9999-12-31"])).all()
