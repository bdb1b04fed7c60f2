"""JSON Lines files, with one object per row, read by pandas."""

import io
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa

from headstart.io.header import Layout
from headstart.io.limits import MAX_CELLS, MAX_COLUMNS, MAX_LINE_CHARACTERS
from headstart.io.source import Chunk, Source
from headstart.tables.parsing.frames import to_cells

# Parsed objects take many times the memory of their text, so the text is parsed in small blocks.
_BLOCK_BYTES = 1 << 22


class JsonLinesSource(Source):
    """A JSON Lines file. It is read at once, because any row may introduce a column.

    Args:
        stream: The binary file, in UTF-8.
        name: The file's name in messages.
    """

    has_schema = True

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._blocks: list[tuple[int, dict[str, pa.Array]]] = []
        self.estimated_row_count = 0
        names: dict[str, None] = {}  # an ordered set
        for frame in _iter_frames(stream, name):
            names |= dict.fromkeys(frame.columns)
            self.estimated_row_count += len(frame)
            if len(names) > MAX_COLUMNS or len(names) * self.estimated_row_count > MAX_CELLS:
                raise ValueError(
                    f"{name} exceeds the limit of {MAX_COLUMNS:,} keys or {MAX_CELLS:,} cells for "
                    "JSON Lines; split it, or save it as CSV or Parquet"
                )
            columns = {key: _convert_column(values) for key, values in frame.items()}
            self._blocks.append((len(frame), columns))
        self.head_rows = [list(names)]

    def infer_decimal_mark(self, training_mark: str | None) -> str:
        return "."

    def iter_chunks(self, layout: Layout) -> Iterator[Chunk]:
        row_offset = 0
        for row_count, columns in self._blocks:
            absent_column = pa.nulls(row_count, pa.string())
            cells = [columns.get(key, absent_column) for key in self.head_rows[0]]
            yield Chunk(cells, np.arange(row_count) + row_offset + 1)
            row_offset += row_count


def _iter_frames(stream: BinaryIO, name: str) -> Iterator[pd.DataFrame]:
    """Parse blocks of complete lines, converting no string to another type."""
    while block := stream.read(_BLOCK_BYTES):
        line_remainder = stream.readline(MAX_LINE_CHARACTERS + 1)
        if len(line_remainder) > MAX_LINE_CHARACTERS:
            raise ValueError(
                f"{name} has a line that exceeds the limit of {MAX_LINE_CHARACTERS:,} characters; "
                "write one object per line"
            )
        try:
            frame = pd.read_json(
                io.StringIO((block + line_remainder).decode("utf-8-sig")),
                lines=True,
                dtype=False,
                convert_axes=False,
                convert_dates=False,
                precise_float=True,
            )
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{name} cannot be read as JSON Lines ({error}); write one UTF-8 object per line"
            ) from None
        if len(frame):
            yield frame


def _convert_column(values: Any) -> pa.Array:
    """Convert a Series to Arrow. As in Parquet, a list or an object is a missing value."""
    if values.dtype.kind in "iu":
        return pa.array(values)
    if values.dtype.kind in "Ob":
        values = values.map(_format_scalar, na_action="ignore").astype("string")
    return to_cells(values)


def _format_scalar(value: Any) -> str | None:
    return None if isinstance(value, list | dict) else str(value)
