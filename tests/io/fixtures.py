"""Fixtures that the tests of `headstart.io` and of the command line share."""

import pandas as pd
import pytest

from headstart.io import delimited


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    """Write text, bytes or a DataFrame to an empty working directory, and return the file name."""
    monkeypatch.chdir(tmp_path)

    def write_file(content, name="table.csv"):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False, lineterminator="\n")
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write_file


@pytest.fixture
def small_chunks(monkeypatch):
    """Read text files about four rows at a time."""
    monkeypatch.setattr(delimited, "compute_chunk_row_count", lambda column_count: 4)
    monkeypatch.setattr(delimited, "HEAD_ROW_COUNT", 4)
