"""Detect the header row and the first data row from the first rows of a table."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import NamedTuple

from headstart.io.options import ReadOptions
from headstart.tables.parsing.cells import NUMERIC_MISSING_TOKENS, normalize_name
from headstart.tables.parsing.messages import format_list
from headstart.tables.parsing.patterns import is_date, is_number

Row = list[str]

# The header is searched for in this many rows; titles and export metadata are shorter.
MAX_PREAMBLE_ROWS = 30
# Bounds the work on a wide table. The last columns are included because the target is often there.
_LEADING_COLUMNS_PROFILED = 100
_TRAILING_COLUMNS_PROFILED = 3
# A column's type is inferred from its last cells in the sample, which are below any preamble.
_CELLS_PER_TYPE_CHECK = 20
# Data rows can increase evenly by chance. A long sequence alone indicates a header; a short one
# needs supporting evidence.
_LONG_SEQUENCE_LENGTH = 5
_SHORT_SEQUENCE_LENGTH = 3
# Largest over smallest increment of an evenly spaced sequence; tolerates rounded values.
_MAX_INCREMENT_RATIO = 1.5
_MAX_CELLS_IN_MESSAGE = 4
_UNIT_REGEX = re.compile(
    r"[\[(].*[\])]|\W*|\w{1,3}/\w{1,3}|[kmcµ°]?[gmlscfw][23²³]?|usd|eur|years", re.IGNORECASE
)


@dataclass(frozen=True)
class Layout:
    """The position of a table in its file.

    Attributes:
        header_index: The index of the row of column names, or None if there is none.
        data_start: The index of the first data row.
        column_count: The number of fields in a data row.
    """

    header_index: int | None
    data_start: int
    column_count: int


class _CellCounts(NamedTuple):
    """The cells of one row, counted by how they compare with their columns."""

    matching: int  # values in numeric or date columns, and categories that recur
    mismatched: int  # text in numeric or date columns
    unique: int  # text that does not recur, in columns of recurring categories


class _HeadProfile:
    """The first rows of a table, with each column's type and value counts."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.nonempty_indices = [index for index, row in enumerate(rows) if any(row)]
        nonempty_rows = [rows[index] for index in self.nonempty_indices]
        rows_by_length = Counter(map(len, nonempty_rows))
        self.column_count = max(rows_by_length, key=lambda length: (rows_by_length[length], length))
        regular_rows = [row for row in nonempty_rows if len(row) == self.column_count]
        columns = list(zip(*regular_rows, strict=True))
        nonempty_columns = [index for index, cells in enumerate(columns) if any(cells)]
        self._nonempty_column_count = len(nonempty_columns)

        self._is_value_column: dict[int, bool] = {}
        self._value_counts: dict[int, Counter[str]] = {}
        for index in {
            *nonempty_columns[:_LEADING_COLUMNS_PROFILED],
            *nonempty_columns[-_TRAILING_COLUMNS_PROFILED:],
        }:
            lowercase_cells = map(str.lower, columns[index])
            cells = [cell for cell in lowercase_cells if cell not in NUMERIC_MISSING_TOKENS]
            last_cells = cells[len(cells) // 2 :][-_CELLS_PER_TYPE_CHECK:]
            self._is_value_column[index] = sum(map(_is_value, last_cells)) > len(last_cells) / 2
            self._value_counts[index] = Counter(cells)

    def is_full_width(self, row: Row) -> bool:
        """Test whether `row` spans the table, unlike a title or a line of export metadata."""
        has_table_length = len(row) >= self._nonempty_column_count - 1
        has_extra_values = any(row[self.column_count :])
        is_mostly_filled = len(row) - row.count("") > self._nonempty_column_count / 2
        return has_table_length and not has_extra_values and is_mostly_filled

    def classify_cells(self, row: Row) -> _CellCounts:
        """Compare each non-missing cell of `row` with its column."""
        matching = 0
        mismatched = 0
        unique = 0
        for index, is_value_column in self._is_value_column.items():
            cell = row[index].lower() if index < len(row) else ""
            value_counts = self._value_counts[index]
            if cell in NUMERIC_MISSING_TOKENS:
                continue
            if is_value_column:
                if _is_value(cell):
                    matching += 1
                else:
                    mismatched += 1
            elif value_counts[cell] > 1:
                matching += 1
            elif len(value_counts) <= value_counts.total() / 2:
                unique += 1
        return _CellCounts(matching, mismatched, unique)

    def is_data_row(self, row: Row) -> bool:
        """Test whether `row` has the length and the cell types of the table's data."""
        counts = self.classify_cells(row)
        return len(row) == self.column_count and counts.matching > 0 and not counts.mismatched

    def is_text_header(self, row: Row) -> bool:
        """Test whether `row` has text above numbers or dates, and no cell that matches the data."""
        counts = self.classify_cells(row)
        return counts.mismatched > 0 and not counts.matching

    def is_unit_row(self, row: Row) -> bool:
        """Test whether `row`, which follows the header, holds units instead of values."""
        counts = self.classify_cells(row)
        has_only_units = any(row) and all(_UNIT_REGEX.fullmatch(cell) for cell in row)
        return has_only_units and not counts.matching and (counts.mismatched > 0 or "-" in row)

    def is_numeric_header(self, row_index: int) -> bool:
        """Test whether a row is a sequence such as 0, 1, 2 or 2019, 2020, and the next is not."""
        row = self.rows[row_index]
        next_row = next(
            (self.rows[index] for index in self.nonempty_indices if index > row_index), row
        )
        sequence_length = _measure_even_sequence(row)
        if not sequence_length or _measure_even_sequence(next_row):
            return False
        counts = self.classify_cells(row)
        starts_at_zero = row[0] == "0"
        if counts.mismatched or (counts.unique and starts_at_zero):
            return True
        if sequence_length >= _LONG_SEQUENCE_LENGTH:
            return True
        next_row_has_fractions = any("." in cell for cell in next_row)
        return sequence_length >= _SHORT_SEQUENCE_LENGTH and (
            counts.unique > 0 or (starts_at_zero and next_row_has_fractions)
        )


def detect_layout(
    rows: list[Row], options: ReadOptions, expected_names: Collection[str], assume_header: bool
) -> Layout:
    """Locate the header and the data, skipping titles and a row of units.

    Args:
        rows: The first rows of the file, trimmed; at least one is not empty.
        options: `options.header` overrides whether there is a header.
        expected_names: Column names that identify the header row; may be empty.
        assume_header: Whether the first row is a header when the content is inconclusive.

    Returns:
        The layout, with indices into `rows`.

    Raises:
        ValueError: If the first row has evidence of being both a header and data.
    """
    profile = _HeadProfile(rows)
    leading_indices = profile.nonempty_indices[:MAX_PREAMBLE_ROWS]
    full_width_indices = [index for index in leading_indices if profile.is_full_width(rows[index])]
    candidates = full_width_indices or leading_indices

    header_index = None
    if options.header is not False:
        header_index = _find_row_with_names(rows, candidates, expected_names)
        if header_index is None:
            header_index = _infer_header_index(profile, candidates, options, assume_header)
        if header_index is None and options.header:
            header_index = candidates[0]
    if header_index is None:
        # A row is skipped as a title only if it cannot be data, since data may be mostly missing.
        data_start = next(
            index
            for index in leading_indices
            if index == candidates[0] or profile.is_data_row(rows[index])
        )
        return Layout(None, data_start, profile.column_count)

    body_indices = [index for index in profile.nonempty_indices if index > header_index]
    has_unit_row = len(body_indices) > 1 and profile.is_unit_row(rows[body_indices[0]])
    data_start = (body_indices[0] if has_unit_row else header_index) + 1
    column_count = _infer_column_count(rows[header_index], [rows[index] for index in body_indices])
    return Layout(header_index, data_start, column_count)


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_date(cell)


def _measure_even_sequence(row: Row) -> int:
    """Count the numbers in `row` if they increase in even increments; otherwise return 0."""
    values = [float(cell) for cell in row if re.fullmatch(r"\d+(\.\d+)?", cell, re.ASCII)]
    increments = [current - previous for previous, current in pairwise(values)]
    if increments and 0 < max(increments) < _MAX_INCREMENT_RATIO * min(increments):
        return len(values)
    return 0


def _infer_column_count(header: Row, body_rows: list[Row]) -> int:
    """Infer the field count of the data rows, which may differ from the header's.

    Either may end in a separator, and R writes row names in a first column without a heading.
    """
    if not body_rows:
        return len(header)
    body_length = Counter(map(len, body_rows)).most_common(1)[0][0]
    trimmed_length = max((index + 1 for index, cell in enumerate(header) if cell), default=0)
    return body_length if body_length in (len(header) + 1, trimmed_length) else len(header)


def _find_row_with_names(
    rows: list[Row], candidates: list[int], expected_names: Collection[str]
) -> int | None:
    """Find the row index in `candidates` with the most `expected_names`, if it has over half."""
    expected_keys = {normalize_name(name) for name in expected_names}
    if not expected_keys:
        return None
    match_counts: dict[int, int] = {}
    for index in candidates:
        match_counts[index] = len(expected_keys.intersection(map(normalize_name, rows[index])))
        if match_counts[index] == len(expected_keys):
            break
    best_index = max(match_counts, key=match_counts.__getitem__)
    return best_index if match_counts[best_index] > len(expected_keys) / 2 else None


def _infer_header_index(
    profile: _HeadProfile, candidates: list[int], options: ReadOptions, assume_header: bool
) -> int | None:
    """Infer the header row from the cell types.

    Args:
        profile: The first rows and their column types.
        candidates: Indices of the rows that may be the header, in ascending order.
        options: Formats the option that resolves an ambiguous first row.
        assume_header: Whether the first candidate is a header when the content is inconclusive.

    Returns:
        The header's row index, or None if the table has no header.
    """
    rows = profile.rows
    first_index = candidates[0]
    if profile.is_numeric_header(first_index):
        return first_index

    # Export metadata and column-group names can also span the table, above the header.
    preamble_indices = takewhile(lambda index: not profile.is_data_row(rows[index]), candidates)
    text_indices = [index for index in preamble_indices if profile.is_text_header(rows[index])]
    if text_indices:
        text_indices[1:] = [
            index for index in text_indices[1:] if not profile.is_unit_row(rows[index])
        ]
        return max(text_indices, key=lambda index: (len({*rows[index]} - {""}), index))

    counts = profile.classify_cells(rows[first_index])
    if counts.matching > counts.mismatched > 0:
        raise ValueError(
            f"the first row ({format_list(rows[first_index], _MAX_CELLS_IN_MESSAGE)}) could be "
            f"column names or data; pass {options.format_option('header', True)} or "
            f"{options.format_option('header', False)}"
        )
    if counts.mismatched or counts.unique > counts.matching:
        return first_index
    return first_index if assume_header and not counts.matching else None
