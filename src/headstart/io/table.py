"""An open table of any format: its column names, and its data rows in chunks."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow.compute as pc

from headstart.io.header import Layout, Row, detect_layout
from headstart.io.limits import MAX_COLUMNS
from headstart.io.options import ReadOptions
from headstart.io.source import Chunk, Source
from headstart.tables.parsing.cells import normalize_name, to_numpy, trim_cells
from headstart.tables.parsing.messages import format_list, quote_value
from headstart.tables.parsing.patterns import is_number

_TOTAL_REGEX = re.compile(r"(grand )?(totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE)
# A row of totals follows at least two data rows.
_MIN_ROWS_WITH_TOTAL = 3
_MAX_SKIPPED_ROWS_IN_NOTE = 3


class TableReader:
    """Reads the data rows of a `Source`, without titles, repeated headers or a row of totals.

    Args:
        source: The open file.
        name: The file's name in messages.
        options: Overrides for what is otherwise detected.
        expected_names: Column names that identify the header row; may be empty.
        assume_header: Whether the first row is a header when the content is inconclusive.

    Attributes:
        has_header: Whether the file has column names.
        headings: Each column's header cell, or "" if it has none.
        column_names: Unique, non-empty names: "column 3" for no heading, "x (2)" for a duplicate.
        row_index_columns: The indices of the columns that the file marks as a saved row index.
        is_empty_in_head: For each column, whether it has no value in the first data rows.
        estimated_row_count: The approximate number of rows, or 0 if unknown.
        notes: Messages for the user about what was skipped or reinterpreted. Callers may append.
    """

    accepts_options = True

    def __init__(
        self,
        source: Source,
        name: str,
        options: ReadOptions,
        expected_names: Collection[str],
        assume_header: bool,
    ) -> None:
        self.name = name
        self.options = options
        self.estimated_row_count = source.estimated_row_count
        self.notes = list(source.notes)
        self._source = source

        head_rows = [[cell.strip().strip("\ufeff") for cell in row] for row in source.head_rows]
        if not any(cell.strip(",;|") for row in head_rows for cell in row):
            raise ValueError(f"{name} is empty; a table needs at least one row of data")
        max_row_length = max(map(len, head_rows))
        if max_row_length > MAX_COLUMNS:
            raise ValueError(
                f"{name} has {max_row_length:,} columns, which exceeds the limit of {MAX_COLUMNS:,}"
            )
        if source.has_schema:
            layout = Layout(header_index=0, data_start=1, column_count=max_row_length)
        else:
            layout = detect_layout(head_rows, options, expected_names, assume_header)
        self._layout = layout

        column_count = layout.column_count
        data_rows = [row for row in head_rows[layout.data_start :] if len(row) == column_count]
        self.has_header = layout.header_index is not None
        self._header = [] if layout.header_index is None else head_rows[layout.header_index]
        if len(self._header) == column_count - 1 and any(row[-1] for row in data_rows):
            self._header = ["", *self._header]  # R writes no heading above the row names
        self.headings = (self._header + [""] * column_count)[:column_count]
        self.column_names = _make_unique_names(self.headings)
        self.row_index_columns = [
            index for index, heading in enumerate(self.headings) if heading in source.index_names
        ]
        self._indices_by_key: dict[str, list[int]] = {}
        for index, column_name in enumerate(self.column_names):
            self._indices_by_key.setdefault(normalize_name(column_name), []).append(index)
        self.is_empty_in_head = [
            not any(row[index] for row in data_rows) for index in range(column_count)
        ]

        skipped_titles = [
            next(filter(None, row))
            for index, row in enumerate(head_rows[: layout.data_start])
            if index != layout.header_index and any(row)
        ]
        if skipped_titles:
            self.notes.append(
                f"skipped above the data: {format_list(skipped_titles, _MAX_SKIPPED_ROWS_IN_NOTE)}"
            )

    def format_location(self, line_number: int) -> str:
        """Format a position in the file for a message.

        Args:
            line_number: A value of `Chunk.line_numbers`.

        Returns:
            Text such as "sales.csv, line 12" or "sales.xlsx, row 12".
        """
        return f"{self.name}, {self._source.row_noun} {line_number}"

    def find_column(self, name: str) -> int | None:
        """Find a column by name, ignoring case, spaces and underscores if no name is equal.

        Args:
            name: The column's name.

        Returns:
            The column's index, or None if there is no match or several inexact ones.
        """
        indices = self._indices_by_key.get(normalize_name(name), [])
        for index in indices:
            if self.column_names[index] == name:
                return index
        return indices[0] if len(indices) == 1 else None

    def infer_decimal_mark(self, training_mark: str | None) -> str | None:
        """Infer the decimal mark for columns whose own cells, such as 1.234, are ambiguous.

        Args:
            training_mark: The column's decimal mark in the training table, if any.

        Returns:
            "." or ",", or None if the file is inconclusive.
        """
        return self._source.infer_decimal_mark(training_mark)

    def iter_chunks(self) -> Iterator[Chunk]:
        """Iterate over the data rows.

        Yields:
            Chunks with one column per entry of `column_names`, in file order.
        """
        chunks = self._source.iter_chunks(self._layout)
        if self._source.has_schema:
            yield from chunks
            return
        # Empty rows are data unless no value follows them, so they are buffered until one does.
        pending_chunks: list[Chunk] = []
        for chunk in filter(len, map(self._drop_repeated_headers, chunks)):
            if _find_data_end(chunk):
                yield from pending_chunks
                pending_chunks.clear()
            pending_chunks.append(chunk)
        if pending_chunks and len(last_chunk := self._drop_footer(pending_chunks[0])):
            yield last_chunk

    def _drop_repeated_headers(self, chunk: Chunk) -> Chunk:
        """Drop rows equal to a non-numeric header, which concatenated files contain."""
        if all(map(is_number, filter(None, self._header))):
            return chunk
        is_header = np.ones(len(chunk), bool)
        for cells, heading in zip(chunk.columns, self.headings, strict=True):
            is_header &= to_numpy(pc.equal(trim_cells(cells), heading))
            if not is_header.any():
                break
        return chunk.filter_rows(~is_header)

    def _drop_footer(self, chunk: Chunk) -> Chunk:
        """Drop trailing empty rows and a row of totals from the last chunk that has values."""
        data_end = _find_data_end(chunk)
        if data_end >= _MIN_ROWS_WITH_TOTAL:
            last_row = [(cells[data_end - 1].as_py() or "").strip() for cells in chunk.columns]
            column_index = next(index for index, cell in enumerate(last_row) if cell)
            label = last_row[column_index]
            cells = trim_cells(chunk.columns[column_index][:data_end])
            # A label that also occurs in an earlier row is a category.
            if _TOTAL_REGEX.fullmatch(label) and pc.index(cells, label).as_py() == data_end - 1:
                note = f"skipped the last row, {quote_value(label)}"
                if note not in self.notes:
                    self.notes.append(note)
                data_end -= 1
        return chunk.filter_rows(np.arange(len(chunk)) < data_end)


def _find_data_end(chunk: Chunk) -> int:
    """Find the index after the last row that has a value; 0 if every row is empty."""
    data_end = 0
    for cells in chunk.columns:
        nonempty_indices = np.flatnonzero(to_numpy(pc.not_equal(trim_cells(cells), "")))
        if len(nonempty_indices):
            data_end = max(data_end, int(nonempty_indices[-1]) + 1)
        if data_end == len(chunk):
            break
    return data_end


def _make_unique_names(headings: Row) -> list[str]:
    names: dict[str, None] = {}  # an ordered set
    duplicate_counts: Counter[str] = Counter()
    for column_number, heading in enumerate(headings, start=1):
        base_name = " ".join(heading.split()) or f"column {column_number}"
        name = base_name
        while name in names:
            duplicate_counts[base_name] += 1
            name = f"{base_name} ({duplicate_counts[base_name] + 1})"
        names[name] = None
    return list(names)
