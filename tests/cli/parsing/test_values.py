"""Type inference and parsing of a column's cells."""

import numpy as np
import pandas as pd
import pytest

from headstart.cli.parsing import training


def make_feature_table(cells, y=None):
    return pd.DataFrame({"x": cells, "y": np.arange(len(cells)) % 2 if y is None else y})


def make_target_table(labels):
    return make_feature_table(np.arange(len(labels)) + 0.5, labels)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234", "512", "12,345,678"], [1234, 512, 12345678]),
        (["1.234", "2,5", "512"], [1234, 2.5, 512]),
        (["1.234", "0.125", "2.5", "2,5"], [1.234, 0.125, 2.5, 2.5]),
        (["1,23,456", "1'234.5", "+.5"], [123456, 1234.5, 0.5]),
        (["12%", "0.5 %", "0.25"], [0.12, 0.005, 0.25]),
        (["-$5", "$-6", "($7)", "$8-"], [-5, -6, -7, -8]),
        (["１２", "1e-30", "1e300"], [12, 1e-30, 1e300]),
        (["1700000000", "1700000001"], [1700000000, 1700000001]),
    ],
)
def test_formatted_numbers_are_parsed(read_table, cells, expected):
    x = read_table(make_feature_table(cells)).X["x"]
    np.testing.assert_allclose(x, expected, rtol=1e-7)
    assert x.nunique() == len(set(expected))


@pytest.mark.parametrize(
    "cells",
    [
        ["5 kg", "300 g", "2 kg", "20 g"],
        ["1.2.10", "1.3.11", "2.1.12"],
        ["0", "1", "2", "3+"] * 5,
        ["10-20", "20-30"],
        ["A1", "A2", "B1"],
    ],
)
def test_text_resembling_numbers_stays_text(read_table, cells):
    assert read_table(make_feature_table(cells)).X["x"].tolist() == cells


@pytest.mark.parametrize("unparsable_cell", ["about 5", "inf"])
def test_unparsable_cell_is_missing_and_reported(read_table, unparsable_cell):
    table = read_table(make_feature_table([*map(str, range(30)), unparsable_cell]))
    assert table.X["x"].isna().tolist() == [False] * 30 + [True]
    assert f"line 32, column 'x': '{unparsable_cell}' is not a number" in table.notes[0]


def test_frequent_placeholder_among_numbers_is_missing(read_table):
    x = read_table(make_feature_table(["pending", "1.5"] * 20 + list(map(str, range(30))))).X["x"]
    assert (x.isna().sum(), x.max()) == (20, 29)


def test_fallback_to_text_reports_the_unparsable_cell(read_table):
    table = read_table(make_feature_table([*map(str, np.arange(30) % 9), "a", "b", "c", "d"]))
    assert table.X["x"].dtype == "category"
    assert "line 32, column 'x': 'a' is not a number; with 4 unparsable cells" in table.notes[0]


def test_number_can_be_declared_missing(read_table):
    x = read_table(make_feature_table(["-999", "NA", "3"]), missing=["-999"]).X["x"]
    assert x.isna().tolist() == [True, True, False]


def test_late_fallback_to_text_keeps_original_cells(read_table, small_chunks):
    cells = ["007"] * 250 + ["a7"] * 250
    assert read_table(make_feature_table(cells)).X["x"].tolist() == cells


def test_late_float32_overflow_is_preserved(read_table, small_chunks):
    cells = [*range(20), 1e200]
    assert read_table(make_feature_table(cells)).X["x"].tolist() == cells


def test_later_date_determines_order_of_earlier_dates(read_table, small_chunks):
    x = read_table(make_feature_table(["01/02/2024"] * 30 + ["01/13/2024"])).X["x"]
    assert x[0] == pd.Timestamp("2024-01-02")


def test_mixed_date_orders_are_rejected(read_table):
    with pytest.raises(ValueError, match="--date-order"):
        read_table(make_feature_table(["01/02/2024", "13/01/2024", "01/13/2024"] * 3))


@pytest.mark.parametrize("time_format", ["", " %H:%M", "T%H:%M:%S", " %I:%M %p", ", %I:%M:%S%p"])
@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d", "%Y.%m.%d", "%d/%m/%y", "%m-%d-%Y", "%d-%b-%y", "%d %B %Y", "%A, %b %d, %Y"],
)
def test_timestamps_round_trip(read_table, date_format, time_format):
    resolution = 1 if "%S" in time_format else 60 if time_format else 86_400
    seconds = np.random.default_rng(0).integers(0, 3 * 10**9, 40) // resolution * resolution
    timestamps = pd.to_datetime(seconds, unit="s")
    assert (
        read_table(make_feature_table(timestamps.strftime(date_format + time_format)))
        .X["x"]
        .tolist()
        == timestamps.tolist()
    )


def test_dotted_dates_are_day_first(read_table):
    assert read_table(make_feature_table(["01.02.2024", "03.04.2024"])).X["x"][0] == pd.Timestamp(
        "2024-02-01"
    )


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["yes", "no", "NA", "", "n/a"], ["yes", "no"]),
        (["YES", "NO", "NA"], ["YES", "NO"]),
        (["EU", "NA", "APAC", ""], ["EU", "NA", "APAC"]),
        (["None", "Low", "unknown", "-"], ["None", "Low", "unknown", "-"]),
        (["Yes", "Yes", "yes ", "YES.", "no"], ["Yes"] * 4 + ["no"]),
        (["007", "7", "-"], ["007", "7"]),
        (["1.5", "None", "2.5"], [1.5, 2.5]),
    ],
)
def test_labels_are_merged_or_dropped(read_table, labels, expected):
    assert read_table(make_target_table(labels)).y.tolist() == expected


def test_labels_can_be_case_sensitive(read_table):
    labels = ["AA", "Aa", "aa"]
    assert read_table(make_target_table(labels), {"label_case": "keep"}).y.tolist() == labels


def test_text_in_numeric_target_is_rejected(read_table):
    with pytest.raises(ValueError, match="line 52, column 'y': 'lots' is not a number"):
        read_table(make_target_table([*range(50), "lots"]))


def test_cell_limit_is_checked_before_reading(read_table, monkeypatch):
    monkeypatch.setattr(training, "MAX_CELLS", 100)
    with pytest.raises(ValueError, match="at most 50 rows"):
        read_table("x,y\n" + "1,2\n" * 500 + "a,broken,line\n")
