"""`open_table` returns a file's column names and cells, without type inference."""

import io
import re
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import headstart.io
from headstart.io.files import open_table
from headstart.io.options import ReadOptions


@pytest.fixture
def read_rows(write_file):
    """Return the reader of a file with the given content, and its rows by line number."""

    def read_rows(content, **options):
        rows = {}
        with open_table(write_file(content), ReadOptions(**options)) as table:
            for chunk in table.iter_chunks():
                cells = zip(*(column.to_pylist() for column in chunk.columns), strict=True)
                rows.update(zip(chunk.line_numbers.tolist(), cells, strict=True))
        return table, rows

    return read_rows


def test_cells_stay_strings_and_keep_their_line_numbers(read_rows):
    table, rows = read_rows('Sales\nid;price\n007;1,50\n\n"a\nb";2,00\n009;3,25\nTotal;6,75\n')
    assert table.column_names == ["id", "price"]
    assert rows == {3: ("007", "1,50"), 5: ("a\nb", "2,00"), 7: ("009", "3,25")}
    assert table.notes == ["skipped above the data: 'Sales'", "skipped the last row, 'Total'"]


def test_parquet_keeps_numbers_and_drops_an_unnamed_index(read_rows):
    frame = pd.DataFrame({"count": [1, 2], "flag": [True, False]}, index=["a", "b"])
    table, rows = read_rows(frame.to_parquet())
    assert table.column_names == ["count", "flag"]
    assert rows == {1: (1, "true"), 2: (2, "false")}


@pytest.mark.parametrize(
    ("name", "expected_index"), [("order_id", 0), ("x", 1), ("X", 2), (" x", None), ("y", None)]
)
def test_find_column_prefers_an_exact_match(read_rows, name, expected_index):
    table, _ = read_rows("Order ID,x,X\n1,2,3\n4,6,5\n")
    assert table.find_column(name) == expected_index


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n ,,\n", "is empty"),
        ("x,y,z\n1,2,3\n4,5,6\n7,8\n", "line 4: 2 fields"),
        ("x,y,z\n1,2,3\n4,5,6,7\n7,8,9\n", "line 3: 4 fields"),
        ('x,y\n1,a\n2,"b\n3,c\n4,d\n', "line 3: a quote"),
        ('x,y\n1,a\n2,"b\n3,c\n4,"d"\n5,e\n', "line 3: a quote"),
        (b"PK\x03\x04 truncated", "as a workbook"),
        (b"PAR1 truncated", "as Parquet"),
        pytest.param("x," * 20_000 + "y\n", "limit of 20,000", id="too many columns"),
    ],
)
def test_malformed_file_is_rejected(read_rows, content, message):
    with pytest.raises(ValueError, match=message):
        read_rows(content)


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        ("about 5,9,3\n1,7,2\n4,8,1\n3,3,1\n", "header=True or header=False", {"header": False}),
        ("x,y\nä,1\nb,2\n".encode("cp1252"), "encoding='cp1252'", {"encoding": "cp1252"}),
    ],
)
def test_error_names_the_option_that_resolves_it(read_rows, content, message, options):
    with pytest.raises(ValueError, match=message):
        read_rows(content)
    _, rows = read_rows(content, **options)
    assert rows


def test_package_mentions_no_flags():
    paths = list(Path(headstart.io.__file__).parent.glob("*.py"))
    assert paths
    for path in paths:
        assert not re.search(r"argparse|--[a-z]", path.read_text(encoding="utf-8")), path.name


def test_sheet_selection(read_rows):
    frame = pd.DataFrame({"x": [1.5, 7, 3, 9, 2], "y": list("abaab")})
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer) as workbook:
        pd.DataFrame().to_excel(workbook, sheet_name="Blank")
        cover = pd.DataFrame({"Orders": ["exported today"]})
        cover.to_excel(workbook, sheet_name="Cover", index=False)
        frame[:2].to_excel(workbook, sheet_name="Early", index=False)
        frame[2:].to_excel(workbook, sheet_name="Late", index=False)
    table, rows = read_rows(buffer.getvalue())
    assert rows == {2: ("1.5", "a"), 3: ("7", "b")}
    assert "'Early'" in table.notes[0]
    _, rows = read_rows(buffer.getvalue(), sheet="late")
    assert rows == {2: ("3", "a"), 3: ("9", "a"), 4: ("2", "b")}
    with pytest.raises(ValueError, match="no sheet 'x', only 'Blank', 'Cover', 'Early', 'Late'"):
        read_rows(buffer.getvalue(), sheet="x")


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    texts=st.lists(st.text(' ,;"\n\tab', max_size=6), min_size=10, max_size=25),
    separator=st.sampled_from(",;\t"),
)
def test_quoted_fields_round_trip(read_rows, small_chunks, texts, separator):
    expected_rows = [(str(index), f"x{text}x", "1.5") for index, text in enumerate(texts)]
    frame = pd.DataFrame(expected_rows, columns=["n", "note", "y"])
    _, rows = read_rows(frame.to_csv(index=False, lineterminator="\n", sep=separator))
    assert list(rows.values()) == expected_rows
