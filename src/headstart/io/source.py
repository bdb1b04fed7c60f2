"""The interface of a file format: its first rows as text, then all data rows in chunks."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Self

import numpy as np
import pyarrow as pa

from headstart.io.header import Layout, Row
from headstart.tables.parsing.patterns import find_valid_decimal_marks

# Rows sampled for separator and header detection; enough to outnumber any titles.
HEAD_ROW_COUNT = 200
# A chunk has enough rows to amortize the fixed cost per column, and few enough to bound memory.
_CELLS_PER_CHUNK = 1_000_000
_MIN_CHUNK_ROWS = 1_000
_MAX_CHUNK_ROWS = 100_000
# Bounds the regular-expression matches that decimal-mark detection runs on a wide table.
_MAX_DECIMAL_SAMPLE_CELLS = 3_000


@dataclass(frozen=True)
class Chunk:
    """Consecutive data rows, stored by column.

    Attributes:
        columns: One array of length `row_count` per column.
        line_numbers: Each row's 1-based line or row number in the file, shape `(row_count,)`.
    """

    columns: list[pa.Array]
    line_numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.line_numbers)

    def filter_rows(self, mask: np.ndarray) -> "Chunk":
        """Select rows by a mask.

        Args:
            mask: Boolean array of shape `(row_count,)`.

        Returns:
            The rows where `mask` is true; this chunk itself if it is true everywhere.
        """
        if mask.all():
            return self
        arrow_mask = pa.array(mask)
        columns = [column.filter(arrow_mask) for column in self.columns]
        return Chunk(columns, self.line_numbers[mask])

    def slice_rows(self, row_slice: slice) -> "Chunk":
        """Select a range of rows without copying.

        Args:
            row_slice: The range of row indices.

        Returns:
            A view of those rows.
        """
        return Chunk([column[row_slice] for column in self.columns], self.line_numbers[row_slice])

    @classmethod
    def from_rows(cls, rows: list[Row], line_numbers: list[int]) -> Self:
        """Transpose rows into a chunk.

        Args:
            rows: Rows of equal length.
            line_numbers: Each row's 1-based line or row number.

        Returns:
            A chunk of string columns.
        """
        columns = [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)]
        return cls(columns, np.array(line_numbers))


class Source(ABC):
    """An open file of one format.

    Attributes:
        head_rows: The first rows as text, including any titles and the header.
        head_text_cells: The cells of `head_rows` that the file stores as text, by row.
        separator: The field separator, or "" if the format has none.
        estimated_row_count: The approximate number of rows, or 0 if unknown.
        row_noun: The word for a row in messages.
        has_schema: Whether the format stores column names, which are then `head_rows[0]`.
        index_names: The columns that the file marks as a saved row index.
        notes: Messages for the user about what was selected or skipped.
    """

    head_rows: list[Row]
    head_text_cells: list[Row]
    separator = ""
    estimated_row_count: int
    row_noun = "row"
    has_schema = False
    index_names: Collection[str] = ()
    notes: tuple[str, ...] = ()

    @abstractmethod
    def iter_chunks(self, layout: Layout) -> Iterator[Chunk]:
        """Iterate over the data rows.

        Args:
            layout: The first data row and the column count.

        Yields:
            Chunks of `layout.column_count` columns, in file order.
        """

    def infer_decimal_mark(self, training_mark: str | None) -> str | None:
        """Infer the decimal mark for columns whose own cells, such as 1.234, are ambiguous.

        Args:
            training_mark: The column's decimal mark in the training table, if any.

        Returns:
            "." or ",", or None if the file is inconclusive.
        """
        required_marks, has_commas = self._decimal_mark_sample
        if len(required_marks) == 1:
            return required_marks[0]
        if self.separator == ",":
            return "."
        return training_mark or (None if has_commas or self.separator == ";" else ".")

    @cached_property
    def _decimal_mark_sample(self) -> tuple[list[str], bool]:
        """The marks that some number in the head requires, and whether any number has a comma."""
        cells = islice(chain(*reversed(self.head_text_cells)), _MAX_DECIMAL_SAMPLE_CELLS)
        candidates = (cell.strip() for cell in cells if "," in cell or "." in cell)
        valid_marks = {
            cell: marks for cell in candidates if (marks := find_valid_decimal_marks(cell))
        }
        required_marks = {marks[0] for marks in valid_marks.values() if len(marks) == 1}
        return list(required_marks), any("," in cell for cell in valid_marks)


def compute_chunk_row_count(column_count: int) -> int:
    """Compute how many rows to read at a time.

    Args:
        column_count: The number of columns in the table.

    Returns:
        The row count that gives about `_CELLS_PER_CHUNK` cells, within fixed bounds.
    """
    return max(_MIN_CHUNK_ROWS, min(_MAX_CHUNK_ROWS, _CELLS_PER_CHUNK // column_count))
