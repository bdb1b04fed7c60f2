"""Compressed, columnar and JSON files, from paths and from pipes."""

import gzip
import io
import os
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from headstart.io import files, json_lines
from headstart.io.files import open_table
from headstart.io.options import ReadOptions

FRAME = pd.DataFrame({"shard": ["007"] * 20 + ["010"] * 20, "x": np.arange(40) + 0.5, "y": 3})
CSV = FRAME.to_csv(index=False).encode()


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


WRITERS = {
    "t.csv.gz": lambda path: FRAME.to_csv(path, index=False),
    "t.csv.bz2": lambda path: FRAME.to_csv(path, index=False),
    "t.csv.xz": lambda path: FRAME.to_csv(path, index=False),
    "t.csv.zst": lambda path: Path(path).write_bytes(pa.compress(CSV, "zstd", asbytes=True)),
    "t.zip": lambda path: write_zip(path, {"d/": "", "d/t.csv": CSV, "__MACOSX/d/._t.csv": "x"}),
    "t.feather": FRAME.to_feather,
    "t.parquet.gz": lambda path: Path(path).write_bytes(gzip.compress(FRAME.to_parquet())),
    "t.xlsx": lambda path: FRAME.to_excel(path, index=False),
    "t.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "t.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "partitions": lambda path: FRAME.to_parquet(path, partition_cols=["shard"]),
}


@pytest.fixture(autouse=True)
def _use_empty_directory(write_file):
    pass


@pytest.fixture
def feed_stdin(monkeypatch):
    """Make standard input a pipe that receives the given blocks until its reader closes it."""
    read_descriptor, write_descriptor = os.pipe()

    def write_blocks(blocks):
        with os.fdopen(write_descriptor, "wb", buffering=0) as pipe:
            try:
                pipe.writelines(blocks)
            except BrokenPipeError:
                return

    with os.fdopen(read_descriptor) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield lambda blocks: threading.Thread(target=write_blocks, args=[blocks]).start()


def read_columns(path, pass_count=1):
    with open_table(path, ReadOptions(), rereadable=pass_count > 1) as table:
        for _ in range(pass_count):
            chunks = list(table.iter_chunks())
    return {
        name: [cell for chunk in chunks for cell in chunk.columns[index].cast("string").to_pylist()]
        for index, name in enumerate(table.column_names)
    }


@pytest.mark.parametrize("name", WRITERS)
def test_format_has_the_cells_of_the_csv(name, feed_stdin):
    WRITERS[name](name)
    expected = list(FRAME.astype(str).to_dict("list").items())
    assert list(read_columns(name).items()) == expected
    feed_stdin([CSV if name == "partitions" else Path(name).read_bytes()])
    assert list(read_columns("-", pass_count=2).items()) == expected


def test_json_lines_may_mix_types_and_introduce_keys(write_file, monkeypatch):
    content = '{"a": 1.5, "b": true}\n{"a": "n/a", "b": null}\n\n{"c": "007", "a": [1]}\n'
    expected = {"a": ["1.5", "n/a", None], "b": ["True", None, None], "c": [None, None, "007"]}
    assert read_columns(write_file(content)) == expected
    monkeypatch.setattr(json_lines, "_BLOCK_BYTES", 1)
    assert read_columns(write_file(content)) == expected


def test_partitions_may_differ_in_columns():
    Path("parts").mkdir()
    FRAME[["x"]][:1].to_parquet("parts/a.parquet")
    FRAME[["x", "y"]][1:2].to_parquet("parts/b.parquet")
    Path("parts/_SUCCESS").touch()
    assert read_columns("parts") == {"x": ["0.5", "1.5"], "y": [None, "3"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(CSV, mtime=0)[:-20], "cannot be decompressed"),
        (b"ARROW1 truncated", "as Feather"),
        (b'{"a": 1}\n{"a": \n', "as JSON Lines"),
        (b'# export\n{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n', "JSON Lines after other text"),
        (b'[{"a": 1}, {"a": 2}]', "is a JSON array"),
        (b"t.csv".ljust(257, b"\0") + b"ustar\0", "is a tar archive"),
        (b'n\tx\na\t1\n"b\t2\nc\t3\nd"\t4\ne\t5\n', "line 3: a quote"),
        (b'x,n\n1,a\n2,"b\n4,12"\n5,e\n', "line 3: a quote"),
    ],
    ids=range(8),
)
def test_damaged_or_unsupported_file_is_rejected(write_file, content, message):
    with pytest.raises(ValueError, match=message):
        read_columns(write_file(content))


def test_multiline_text_with_commas_is_one_row(write_file):
    columns = read_columns(write_file('note,y\n"Hi, Bo\nbye",1\nx,2\nx,3\n'))
    assert columns["note"] == ["Hi, Bo\nbye", "x", "x"]


def test_archive_with_several_files_is_rejected(write_file):
    write_zip(buffer := io.BytesIO(), {"a.csv": CSV, "b.csv": CSV})
    with pytest.raises(ValueError, match=r"exactly one file.*'a\.csv', 'b\.csv'"):
        read_columns(write_file(buffer.getvalue()))


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (b"1," * 50_000, "line that exceeds the limit"),
        (b"1," * 50_000 + b"\n", "columns, which exceeds the limit"),
        (b"PK\x03\x04" * 50_000, "limit of 3 MB"),
    ],
    ids=["line", "columns", "workbook"],
)
def test_endless_standard_input_is_rejected(feed_stdin, monkeypatch, block, message):
    monkeypatch.setattr(files, "MAX_WORKBOOK_BYTES", 3_000_000)
    feed_stdin(iter(lambda: block, None))
    with pytest.raises(ValueError, match=message):
        read_columns("-", pass_count=2)
