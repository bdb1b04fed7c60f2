"""What a model knows about its training table's columns, and the parsing of later tables by it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from headstart.tables.parsing.base import ValueParser
from headstart.tables.parsing.columns import create_parser
from headstart.tables.parsing.formats import ColumnFormat
from headstart.tables.parsing.frames import to_cells, to_numbers
from headstart.tables.parsing.numbers import find_numeric_tokens
from headstart.tables.parsing.options import CellSource
from headstart.tables.parsing.table import UNUSED_COLUMN, ParsedColumn, ParsedTable
from headstart.tables.parsing.text import CategoryMatcher, TextParser
from headstart.tables.preprocessing.column import Column
from headstart.tables.preprocessing.drift import MAX_INSPECTED_ROWS, DriftMonitor, TrainingProfile

_MAX_CACHED_SPELLINGS = 2**14


@dataclass(frozen=True)
class Schema:
    """The formats and the distribution of the training columns.

    Attributes:
        formats: One per column.
        has_integer_labels: Whether the columns are named after a DataFrame's integer labels.
        profile: The distribution of the used columns; None after `partial_fit` and in version 1.
        notes: What fitting reinterpreted. They are not stored.
    """

    formats: list[ColumnFormat]
    has_integer_labels: bool = False
    profile: TrainingProfile | None = None
    notes: list[str] = field(default_factory=list, compare=False)

    @classmethod
    def fit(cls, table: ParsedTable, columns: list[Column], incremental: bool) -> Self:
        """Record the formats of `table` and, unless it is `incremental`, its distribution.

        Args:
            table: The training table, under its final formats.
            columns: The fitted type of each column.
            incremental: Whether more rows will follow.
        """
        notes = list(table.notes)
        formats = [values.format for values in table.columns]
        used = [pair for pair in zip(columns, table.columns, strict=True) if pair[0].is_used]
        if incremental or not used:
            return cls(formats, table.has_integer_labels, None, notes)
        rows = _select_inspected_rows(table.row_count)
        samples = []
        ranges = []
        for column, values in used:
            categories = column.known_categories
            if categories is not None:
                counts = values.count_keys()
                categories = {category for category in categories if counts[category] > 1}
            samples.append(_summarize_values(values, rows, categories))
            numbers = np.arange(2) if values.is_text else values.numbers
            ranges.append((np.fmin.reduce(numbers), np.fmax.reduce(numbers)))
        minimum, maximum = np.array(ranges, np.float64).T
        kinds = [values.format.kind for _, values in used]
        profile = TrainingProfile.fit(np.array(samples, np.float64).T, minimum, maximum, kinds)
        return cls(formats, table.has_integer_labels, profile, notes)


class ColumnReader:
    """What parsing needs from a fitted model, computed once so that small tables are fast.

    Args:
        columns: The fitted type of each column.
        schema: Their formats.

    Attributes:
        used_indices: The columns that the model uses.
        matchers: For each categorical column, by index, its categories.
        plain_indices: The columns whose numeric values need no parsing.
        parsed_spellings: The key of each column index and string that a short table has had.
    """

    def __init__(self, columns: list[Column], schema: Schema) -> None:
        self.schema = schema
        self.names = [column.name for column in columns]
        self.used_indices = [index for index, column in enumerate(columns) if column.is_used]
        self.matchers = {
            index: CategoryMatcher(categories)
            for index, column in enumerate(columns)
            if (categories := column.known_categories) is not None
        }
        self.parsed_spellings: dict[tuple[int, str], str] = {}
        self.plain_indices = {
            index
            for index, column_format in enumerate(schema.formats)
            if column_format.kind == "number"
            and not (column_format.part or find_numeric_tokens(column_format.missing_tokens))
        }

    @cached_property
    def used_names(self) -> list[str]:
        return [self.names[index] for index in self.used_indices]

    @cached_property
    def used_kinds(self) -> list[str]:
        return [self.schema.formats[index].kind for index in self.used_indices]


class TableParser:
    """Parses the chunks of one table as the training table was parsed, and monitors drift.

    Args:
        reader: The model's columns.
        source: The table to parse.
    """

    def __init__(self, reader: ColumnReader, source: CellSource) -> None:
        self._reader = reader
        self._source = source
        self._parsers: dict[int, ValueParser | TextParser] = {}
        profile = reader.schema.profile
        self._monitor = None if profile is None else DriftMonitor(profile)

    def parse_chunk(self, column_cells: list[Any], line_numbers: np.ndarray) -> ParsedTable:
        """Parse the next rows.

        Args:
            column_cells: For each training column, an Arrow array, a Series, a NumPy array or a
                list, of length `row_count`. Entries of unused columns are ignored.
            line_numbers: Each row's line number, shape (row_count,).

        Raises:
            ValueError: If a cell is ambiguous, or is unparsable and training had no such cells.
        """
        reader = self._reader
        columns = [UNUSED_COLUMN] * len(column_cells)
        for index in reader.used_indices:
            columns[index] = self._parse_column(index, column_cells[index], line_numbers)
        if self._monitor is not None:
            rows = _select_inspected_rows(len(line_numbers))
            samples = []
            for index in reader.used_indices:
                matcher = reader.matchers.get(index)
                categories = None if matcher is None else matcher.categories
                samples.append(_summarize_values(columns[index], rows, categories))
            self._monitor.add_rows(np.array(samples, np.float64).T, len(line_numbers))
        return ParsedTable(reader.names, columns, len(line_numbers))

    def inspect_matrix(self, X: np.ndarray, column_indices: Any) -> None:
        """Monitor the `column_indices` of a numeric array that needs no parsing."""
        if self._monitor is not None:
            self._monitor.add_rows(X[_select_inspected_rows(len(X))][:, column_indices], len(X))

    def list_notes(self) -> list[str]:
        """Return a message for each column with unparsable cells."""
        parsers = (parser for parser in self._parsers.values() if isinstance(parser, ValueParser))
        return [note for parser in parsers if (note := parser.format_unparsable_note())]

    def list_drift_messages(self) -> list[str]:
        """Return a message for each column that differs from the training table."""
        if self._monitor is None:
            return []
        return self._monitor.list_messages(self._reader.used_names, self._reader.used_kinds)

    def _parse_column(self, index: int, cells: Any, line_numbers: np.ndarray) -> ParsedColumn:
        """Parse a column. A single category, as when rows are served one by one, is cached."""
        reader = self._reader
        is_single_string = isinstance(cells, list) and len(cells) == 1 and isinstance(cells[0], str)
        if not (is_single_string and index in reader.matchers):
            return self._parse_cells(index, cells, line_numbers)
        spellings = reader.parsed_spellings
        if (key := spellings.get((index, cells[0]))) is not None:
            return ParsedColumn(reader.schema.formats[index], codes=np.arange(1), keys=[key])
        values = self._parse_cells(index, cells, line_numbers)
        if len(spellings) < _MAX_CACHED_SPELLINGS:
            spellings[index, cells[0]] = values.keys[values.codes[0]]
        return values

    def _parse_cells(self, index: int, cells: Any, line_numbers: np.ndarray) -> ParsedColumn:
        reader = self._reader
        column_format = reader.schema.formats[index]
        is_arrow = isinstance(cells, pa.Array)
        may_skip_parser = not is_arrow and index in reader.plain_indices
        if may_skip_parser and (numbers := to_numbers(cells)) is not None:
            return ParsedColumn(column_format, numbers)
        if index not in self._parsers:
            self._parsers[index] = create_parser(
                reader.names[index], self._source, column_format, reader.matchers.get(index)
            )
        parser = self._parsers[index]
        if isinstance(parser, TextParser):
            return parser.parse_cells(cells, line_numbers)
        cells = cells if is_arrow else to_cells(cells)
        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_decode()
        values = parser.parse_cells(cells, line_numbers)
        parser.check_unparsable_count()
        return values


def _select_inspected_rows(row_count: int) -> Any:
    """Return all rows, or a sample with irregular gaps, which periodic data cannot align with."""
    if row_count <= MAX_INSPECTED_ROWS:
        return slice(None)
    return np.sort(np.random.default_rng(0).integers(row_count, size=MAX_INSPECTED_ROWS))


def _summarize_values(values: ParsedColumn, rows: Any, categories: Any) -> np.ndarray:
    """Return the numbers of `rows`; for text, 1 if it is not in any `categories`, else 0 or NaN."""
    if not values.is_text:
        return values.numbers[rows]
    keys = map(values.keys.__getitem__, values.codes[rows].tolist())
    return np.array(
        [(categories is not None and key not in categories) if key else np.nan for key in keys]
    )
