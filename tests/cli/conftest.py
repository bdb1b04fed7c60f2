import io
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from headstart.cli import main
from headstart.cli.arguments import parse_arguments
from headstart.cli.parsing.training import ColumnOptions, read_training_table
from headstart.cli.read_options import build_read_options
from headstart.io.files import open_table
from tests.io.fixtures import small_chunks, write_file  # noqa: F401


def to_series(column):
    """Convert a `ParsedColumn` to categories, timestamps or numbers."""
    if column.is_text:
        return pd.Series(np.array(column.keys, object)[column.codes], dtype="category")
    if column.format.kind == "date":
        return pd.Series(np.round(column.numbers * 86_400_000).astype("datetime64[ms]"))
    return pd.Series(column.numbers)


class CliResult(NamedTuple):
    exit_status: int
    stdout: str
    stderr: str

    def parse_csv(self):
        """Assert that the command succeeded, and return its output as a DataFrame."""
        assert self.exit_status == 0, self.stderr
        return pd.read_csv(io.StringIO(self.stdout), dtype={"prediction": str}, na_filter=False)

    def get_error(self):
        """Assert that the command failed with a single-line user error, and return that line."""
        assert self.exit_status != 0
        *notes, error_line = self.stderr.splitlines()
        assert all(line.startswith(("headstart: note: ", "headstart: warning: ")) for line in notes)
        assert error_line.startswith("headstart: error: ")
        assert "internal error" not in error_line
        return error_line


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli(capsys):
    def run_cli(command_line, *extra_arguments):
        exit_status = main([*command_line.split(), *map(str, extra_arguments)])
        return CliResult(exit_status, *capsys.readouterr())

    return run_cli


@pytest.fixture
def read_table(write_file):  # noqa: F811
    """Parse a file's content as `train` does; the reader's notes are in the result's `notes`."""

    def read_table(content, column_options=None, **read_options):
        arguments = parse_arguments(["train", "-i", write_file(content)])
        options = replace(build_read_options(arguments), **read_options)
        with open_table(arguments.in_path, options, rereadable=True) as table:
            training_table = read_training_table(table, ColumnOptions(**column_options or {}))
        features = training_table.X
        training_table.notes = [note for note in table.notes if "--task" not in note] + [
            each.note for each in features.columns if each.note
        ]
        training_table.X = pd.DataFrame(
            dict(zip(features.names, map(to_series, features.columns), strict=True))
        )
        return training_table

    return read_table


@pytest.fixture(scope="session")
def orders():
    """A table with dates, text, missing values and four-digit numbers. Tests must not modify it."""
    rng = np.random.default_rng(0)
    row_count = 120
    is_weight_missing = np.arange(row_count) % 9 == 4
    frame = pd.DataFrame(
        {
            "order date": pd.Timestamp("2023-01-01")
            + pd.to_timedelta(rng.integers(0, 500, row_count), "D"),
            "city": rng.choice(["Zürich", "São Paulo", "Oslo"], row_count),
            "note": rng.choice(["late, again", "on time", 'said "thanks"'], row_count),
            "amount": rng.uniform(-4000, 4000, row_count).round(2),
            "weight": np.where(is_weight_missing, np.nan, rng.integers(1, 99, row_count) / 4),
        }
    )
    return frame.assign(status=np.where(frame["amount"] > 0, "Kept", "Returned"))


@pytest.fixture(scope="session")
def model_path(orders, tmp_path_factory):
    """The path of a model that predicts the status of an order."""
    directory = tmp_path_factory.mktemp("model")
    orders.to_csv(directory / "orders.csv", index=False)
    assert main(["train", "-i", str(directory / "orders.csv"), "-o", str(directory / "model")]) == 0
    return str(directory / "model")
