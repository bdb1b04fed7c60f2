"""The command line's metadata in a model file keeps the keys of format version 1."""

import pandas as pd

from headstart.cli.metadata import CliMetadata
from headstart.tables import TableModel
from headstart.tables.parsing.formats import ColumnFormat

RECORD = {
    "order": ["mass", "wait", "day", "city", "id", "label"],
    "had_header": True,
    "ignored": ["id"],
    "spellings": {
        "label": {"kind": "text", "keep_case": True},
        "mass": {"kind": "number", "convention": ",", "strays": True, "unit": "kg"},
        "wait": {"kind": "number", "convention": ",", "blanks": ["pending"], "unit": ""},
        "day": {"kind": "date", "convention": "day-first", "strays": False},
        "city": {"kind": "text"},
    },
    "missing": ["-999"],
    "keep_na": True,
    "labels": ["A", "a"],
    "decimals": None,
}


def test_train_stores_metadata_and_column_formats(run_cli, write_file):
    frame = pd.DataFrame(
        {
            "mass": [f"{index},5 kg" for index in range(12)] * 4 + ["lost", "1,5 kg"],
            "wait": [f"{index},25" for index in range(40)] + ["pending"] * 10,
            "day": pd.date_range("2024-01-01", periods=50).strftime("%d/%m/%Y"),
            "city": ["Oslo", "Lima"] * 25,
            "id": range(50),
            "label": ["a", "A"] * 25,
        }
    )
    flags = "--ignore id --missing=-999 --keep-na --label-case keep -n 2 -o m"
    run_cli(f"train -i {write_file(frame.to_csv(index=False, sep=';'))} {flags}")
    model = TableModel.load("m")
    assert model.metadata == RECORD | {
        "excluded": {},
        "spellings": {"label": RECORD["spellings"]["label"]},
    }
    missing_tokens = ("-999",)
    assert model.preprocessor.schema.formats == [
        ColumnFormat("number", ",", missing_tokens, ("lost",), has_unparsable=True, unit="kg"),
        ColumnFormat("number", ",", missing_tokens, ("pending",)),
        ColumnFormat("date", "day-first", missing_tokens),
        ColumnFormat("text", None, missing_tokens, keep_na=True),
    ]


def test_version_1_keys_map_to_fields():
    assert CliMetadata.from_record({**RECORD, "had_header": False, "decimals": 3}) == CliMetadata(
        column_names=["mass", "wait", "day", "city", "id", "label"],
        has_header=False,
        ignored_columns=["id"],
        column_formats={
            "label": ColumnFormat("text", keep_case=True),
            "mass": ColumnFormat("number", ",", has_unparsable=True, unit="kg"),
            "wait": ColumnFormat("number", ",", placeholders=("pending",), unit=""),
            "day": ColumnFormat("date", "day-first"),
            "city": ColumnFormat("text"),
        },
        missing_tokens=["-999"],
        keep_na=True,
        class_labels=["A", "a"],
        prediction_decimals=3,
    )


def test_unknown_keys_are_ignored_and_absent_keys_have_defaults():
    record = {"unknown": 1, "spellings": {"x": {"kind": "date", "unknown": 2}}}
    expected = CliMetadata(column_formats={"x": ColumnFormat("date")})
    assert CliMetadata.from_record(record) == expected
