"""Every variant of a table file parses to the same values as the plain CSV."""

import csv
import io
import unicodedata

import numpy as np
import pandas as pd
import pytest

from headstart.tables.parsing.cells import canonicalize_value


def to_csv(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n", **options})


def format_column(frame, column, format_cell):
    return frame.assign(**{column: frame[column].map(format_cell)})


def make_date_writer(date_format):
    return lambda frame: to_csv(frame, date_format=date_format)


def make_line_inserter(line):
    return lambda frame: to_csv(frame).replace("\n", f"\n{line}\n", 1)


def make_binary_writer(write_to_buffer):
    def write_bytes(frame):
        write_to_buffer(frame, buffer := io.BytesIO())
        return buffer.getvalue()

    return write_bytes


def format_german(number):
    return f"{number:,}".translate(str.maketrans(".,", ",."))


WRITERS = {
    "semicolons": lambda frame: to_csv(frame, sep=";"),
    "tabs": lambda frame: to_csv(frame, sep="\t"),
    "pipes": lambda frame: to_csv(frame, sep="|"),
    "spaces": lambda frame: to_csv(frame, sep=" ", na_rep="NA"),
    "spaces with empty cells": lambda frame: to_csv(frame, sep=" "),
    "space after comma": lambda frame: to_csv(frame, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "byte-order mark": lambda frame: "\ufeff" + to_csv(frame),
    "windows": lambda frame: to_csv(frame, lineterminator="\r\n"),
    "old mac": lambda frame: to_csv(frame, lineterminator="\r"),
    "no final newline": lambda frame: to_csv(frame).rstrip(),
    "all quoted": lambda frame: to_csv(frame, quoting=csv.QUOTE_ALL),
    "decimal comma": lambda frame: to_csv(frame, sep=";", decimal=","),
    "quoted decimal comma": lambda frame: to_csv(frame, decimal=","),
    "thousands commas": lambda frame: to_csv(format_column(frame, "amount", "{:,}".format)),
    "thousands points": lambda frame: to_csv(
        format_column(frame, "amount", format_german), sep=";", decimal=","
    ),
    "thousands spaces": lambda frame: to_csv(
        format_column(frame, "amount", lambda x: f"{x:_}".replace("_", "\xa0"))
    ),
    "accounting": lambda frame: to_csv(
        format_column(frame, "amount", lambda x: f"(${-x})" if x < 0 else f"${x}")
    ),
    "units": lambda frame: to_csv(format_column(frame, "amount", "{} kg".format)),
    "typographic minus": lambda frame: to_csv(
        format_column(frame, "amount", lambda x: str(x).replace("-", "−"))
    ),
    "exponents": lambda frame: to_csv(frame, float_format="%.8E"),
    "NA": lambda frame: to_csv(frame, na_rep="NA"),
    "spreadsheet error": lambda frame: to_csv(frame, na_rep="#DIV/0!"),
    "dash": lambda frame: to_csv(frame, na_rep=" - "),
    "title": lambda frame: "Orders, by date\n\n" + to_csv(frame),
    "padded title": lambda frame: "Orders,,,,,\nRows,120,,,,\n,,,,,\n" + to_csv(frame),
    "group names": lambda frame: "Order,Order,Order,Size,Size,Result\n" + to_csv(frame),
    "sep line": lambda frame: "sep=;\n" + to_csv(frame, sep=";"),
    "row of units": make_line_inserter(",,,$,kg,"),
    "blank lines": make_line_inserter("\n  "),
    "empty row": make_line_inserter(",,,,,"),
    "rows of separators": lambda frame: to_csv(frame) + ",,,,,\n" * 20,
    "total": lambda frame: to_csv(frame) + "Total,,,12.5,3,\n",
    "concatenated files": lambda frame: to_csv(frame[:100]) + to_csv(frame[100:]),
    "separator ends each line": lambda frame: to_csv(frame).replace("\n", ",\n"),
    "separator ends data lines": lambda frame: (
        to_csv(frame).replace("\n", ",\n").replace(",\n", "\n", 1)
    ),
    "padded cells": lambda frame: to_csv(format_column(frame, "city", " {} ".format)).replace(
        "\n", " \n"
    ),
    "decomposed accents": lambda frame: unicodedata.normalize("NFD", to_csv(frame)),
    "one label in capitals": lambda frame: to_csv(frame).replace("Kept", " KEPT", 1),
    "day first": make_date_writer("%d/%m/%Y"),
    "month first": make_date_writer("%m/%d/%y"),
    "dotted dates": make_date_writer("%d.%m.%Y %H:%M"),
    "twelve hours": make_date_writer("%m/%d/%Y %I:%M %p"),
    "month names": make_date_writer("%B %d, %Y"),
    "month names with times": make_date_writer("%a, %d %b %Y %I:%M:%S %p"),
    "year first": make_date_writer("%Y/%m/%d"),
    "short month names": make_date_writer("%d-%b-%y"),
    "time zone": make_date_writer("%Y-%m-%dT00:00:00+01:00"),
    "xlsx": make_binary_writer(lambda frame, buffer: frame.to_excel(buffer, index=False)),
    "xlsx with margins": make_binary_writer(
        lambda frame, buffer: frame.to_excel(buffer, index=False, startrow=2, startcol=1)
    ),
    "xlsx with numbers as text": make_binary_writer(
        lambda frame, buffer: format_column(frame, "amount", format_german).to_excel(
            buffer, index=False
        )
    ),
    "parquet": make_binary_writer(lambda frame, buffer: frame.to_parquet(buffer)),
    "parquet with index": make_binary_writer(
        lambda frame, buffer: frame.set_axis(frame.index**2).to_parquet(buffer)
    ),
}


@pytest.mark.parametrize("variant", WRITERS)
def test_file_variant_parses_to_the_same_table(read_table, orders, variant):
    table = read_table(WRITERS[variant](orders))
    assert table.column_names == list(orders)
    assert table.y.tolist() == orders["status"].tolist()
    assert table.X["order date"].tolist() == orders["order date"].tolist()
    for name in ("city", "note"):
        assert list(map(canonicalize_value, table.X[name])) == orders[name].str.lower().tolist()
    for name in ("amount", "weight"):
        np.testing.assert_array_equal(table.X[name], orders[name].astype(np.float32))


@pytest.mark.parametrize(
    "variant", ["total", "rows of separators", "thousands points", "day first"]
)
def test_chunk_size_does_not_change_values(read_table, orders, small_chunks, variant):
    pd.testing.assert_frame_equal(read_table(WRITERS[variant](orders)).X, read_table(orders).X)


@pytest.mark.parametrize(
    "content",
    [
        "0 0 0\n0 1 1\n1 0 1\n1 1 0\n",
        "  0   0\t0 \n  0   1\t1\n\n  1   0\t1\n  1   1\t0",
        "# name: X\n# type: matrix\n# rows: 4\n# columns: 3\n 0 0 0\n 0 1 1\n 1 0 1\n 1 1 0\n\n\n",
        "0, 0, 0\n0, 1, 1\n1, 0, 1\n1, 1, 0\n",
        "0,0;0,0;0\n0,0;1,0;1\n1,0;0,0;1\n1,0;1,0;0\n",
        "0,0 0,0 0\n0,0 1,0 1\n1,0 0,0 1\n1,0 1,0 0\n",
        "XOR\n0,0,0,\n0,1,1,\n1,0,1,\n1,1,0,\n",
        "The XOR truth table\n\na b y\n0 0 0\n0 1 1\n1 0 1\n1 1 0\n",
        "XOR truth table\n\na b y\n0 0 0\n0 1 1\n1 0 1\n1 1 0\n",
        "0,1,y\n0,0,0\n0,1,1\n1,0,1\n1,1,0\n",
        "a,b,y\nFALSE,FALSE,FALSE\nFALSE,TRUE,TRUE\nTRUE,FALSE,TRUE\nTRUE,TRUE,FALSE\n",
        "false,false,false\nfalse,true,true\ntrue,false,true\ntrue,true,false\n",
    ],
)
def test_xor_variants_parse_to_the_truth_table(read_table, content):
    table = read_table(content)
    assert table.X.to_numpy().tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert table.y.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("content", "expected_names", "row_count"),
    [
        ("color,size\nred,big\nblue,big\nred,small\nblue,small\n", ["color", "size"], 4),
        ("red,big\nblue,big\nred,small\nblue,small\n", None, 4),
        ("1.5,,,,a\n2,3,4,5,b\n3,1,4,2,a\n", None, 3),
        ("5.5,2.5,rare\n" + "1.5,3,a\n4,2.5,b\n" * 3, None, 7),
        ("1,2,3\n2,3,5\n4,1,5\n", None, 3),
        ("0,1,2\n0.5,0.1,1\n0.7,0.2,0\n", ["0", "1", "2"], 2),
        ("id,2019,2020,2021\n1,5,3,8\n2,4,9,1\n", ["id", "2019", "2020", "2021"], 2),
        ('"x" "y"\n"1" 5.5 2\n"2" 6.5 3\n"3" 1.5 4\n', ["column 1", "x", "y"], 3),
        ("x,x,X\n1,2,3\n4,6,5\n", ["x", "x (2)", "X"], 2),
        ("Source,Lab\nx,y\n1,2\n3,5\n4,4\n", ["x", "y"], 3),
        ("h,w\nm,kg\n1,2\n3,5\n4,4\n", ["h", "w"], 3),
        ("x,y\nNA,NA\n3,5\n4,4\n", ["x", "y"], 2),
        ("sex,n\nTotal,3\nMale,1\nMale,2\nTotal,4\n", ["sex", "n"], 4),
    ],
)
def test_header_detection(read_table, content, expected_names, row_count):
    table = read_table(content)
    assert (table.column_names if table.has_header else None) == expected_names
    assert len(table.X) == row_count


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        ("d,y\n01/02/2024,1\n03/04/2024,2\n", "line 2.*--date-order", {"date_order": "day-first"}),
        ("x;y\n1,234;1\n2,500;2\n", "line 2.*'1,234'.*--decimal", {"decimal": ","}),
        ("about 5,9,3\n1,7,2\n4,8,1\n3,3,1\n", "--header or --no-header", {"header": False}),
        ("x,y\nä,1\nb,2\n".encode("cp1252"), "--encoding cp1252", {"encoding": "cp1252"}),
        ("x\ty\n1\t1\n2\t2\n".encode("utf-16"), "--encoding utf-16", {"encoding": "utf-16"}),
        ("x:y\n1:1\n2:2\n", "--separator", {"separator": ":"}),
        (
            "x,y\n" + "1,a\n2,A\n3,b\n4,B\n5,c\n6,C\n" * 2,
            "--label-case",
            {"column_options": {"label_case": "keep"}},
        ),
        (
            "x,y\n" + "".join(f"{i % 3},text {i}\n" for i in range(30)),
            "--target",
            {"column_options": {"target": "x"}},
        ),
        ("x,y\n" + "1,NA\n2,a\n3,b\n" * 10, "--keep-na", {"keep_na": True}),
    ],
)
def test_ambiguous_file_error_names_the_resolving_flag(read_table, content, message, options):
    with pytest.raises(ValueError, match=message):
        read_table(content)
    assert read_table(content, **options).y.notna().all()


@pytest.mark.parametrize(
    ("content", "message"),
    [("x,y\n", "no rows.*--no-header"), ("x,y,z\n1,2,3\n4,5,6\n7,8\n", "line 4.*--separator")],
)
def test_malformed_file_error_names_the_flag(read_table, content, message):
    with pytest.raises(ValueError, match=message):
        read_table(content)


def test_sheet_note_names_the_flag(read_table, orders):
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer) as workbook:
        orders[:30].to_excel(workbook, sheet_name="Early", index=False)
        orders[30:].to_excel(workbook, sheet_name="Late", index=False)
    table = read_table(buffer.getvalue())
    assert len(table.X) == 30
    assert table.notes == ["read the sheet 'Early'; pass --sheet to select another"]
    assert len(read_table(buffer.getvalue(), sheet="late").X) == 90


def test_decimal_mark_applies_only_to_text_cells_of_a_sheet(read_table):
    frame = pd.DataFrame({"numeric": [1.234, 2.5], "text": ["1.234", "512"], "y": ["0,5", "1,5"]})
    table = read_table(
        make_binary_writer(lambda frame, buffer: frame.to_excel(buffer, index=False))(frame)
    )
    np.testing.assert_allclose(table.X, [[1.234, 1234], [2.5, 512]], rtol=1e-6)
