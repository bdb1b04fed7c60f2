"""Accumulate one column of a training table chunk by chunk, in little memory."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headstart.io.table import TableReader
from headstart.tables.parsing.cells import trim_cells
from headstart.tables.parsing.columns import infer_column
from headstart.tables.parsing.numbers import NumberParser
from headstart.tables.parsing.table import ParsedColumn
from headstart.tables.parsing.text import parse_verbatim_text

# The array is allocated once, slightly above the estimated row count, because concatenating
# per-chunk arrays would double the peak memory. It grows only if the estimate was too low.
_INITIAL_CAPACITY_FACTOR = 1.05
_GROWTH_FACTOR = 1.25
# Magnitudes between these bounds are far from float32 underflow and overflow.
_MIN_FLOAT32_MAGNITUDE = 1e-20
_MAX_FLOAT32_MAGNITUDE = 1e20
# float32 has seven significant digits, so this leaves four for the differences between values.
_MAX_MAGNITUDE_TO_RANGE_RATIO = 1e3


class ColumnBuffer:
    """Stores a column as numbers if its first chunk is numeric, otherwise as its cells.

    The type of a column stored as cells is inferred at the end, from all of them.

    Args:
        name: The column's name.
        table: The table that contains the column.
        allow_numeric: Whether the column may be stored as numbers.
    """

    def __init__(self, name: str, table: TableReader, *, allow_numeric: bool) -> None:
        self.name = name
        self._table = table
        self._number_parser = NumberParser(name, table) if allow_numeric else None
        self._numbers = np.empty(0)
        self._number_count = 0
        # For each chunk of numbers that has tokens, its first row's index, its codes and its keys.
        self._token_chunks: list[tuple[int, np.ndarray, list[str]]] = []
        self._cell_chunks: list[pa.Array] = []
        self._is_categorical = False

    def append_cells(self, cells: pa.Array, line_numbers: np.ndarray) -> None:
        """Append the column's next chunk.

        Args:
            cells: The column's cells in one chunk.
            line_numbers: Each cell's line number, shape `(len(cells),)`.
        """
        self._is_categorical = pa.types.is_dictionary(cells.type)
        parser = None if self._is_categorical else self._number_parser
        if parser and self._number_count:
            self._append_numbers(parser.parse_cells(cells, line_numbers))
            return
        column = parser.try_parse_cells(cells, line_numbers) if parser else None
        if parser and column and parser.is_conclusive:
            capacity = int(self._table.estimated_row_count * _INITIAL_CAPACITY_FACTOR)
            self._numbers = np.empty(capacity, _select_float_dtype(column.numbers))
            self._append_numbers(column)
            return
        self._number_parser = None
        is_string = pa.types.is_string(cells.type)
        self._cell_chunks.append(cells.dictionary_encode() if is_string else cells)

    def _append_numbers(self, column: ParsedColumn) -> None:
        values = column.numbers
        if column.keys:
            codes = column.codes.astype(np.min_scalar_type(len(column.keys)))
            self._token_chunks.append((self._number_count, codes, column.keys))
        end = self._number_count + len(values)
        if end > len(self._numbers):
            self._numbers = np.resize(self._numbers, int(end * _GROWTH_FACTOR))
        with np.errstate(over="ignore"):  # `needs_reread` detects overflow
            self._numbers[self._number_count : end] = values
        self._number_count = end

    @property
    def needs_reread(self) -> bool:
        """Whether later chunks were not numeric or overflowed, so that the text is required."""
        if self._number_parser is None:
            return False
        if not self._number_parser.is_conclusive:
            return True
        return bool(np.isinf(self._numbers[: self._number_count]).any())

    @property
    def is_empty(self) -> bool:
        """Whether every cell is empty."""
        return self._number_parser is None and not any(
            pc.any(pc.not_equal(trim_cells(chunk), "")).as_py() for chunk in self._cell_chunks
        )

    def pop_cells(self) -> pa.Array:
        """Return all cells of a column that is not stored as numbers, and release the buffer."""
        chunks = [
            chunk.dictionary_decode() if pa.types.is_dictionary(chunk.type) else chunk
            for chunk in self._cell_chunks
        ]
        self._cell_chunks = []
        if len({chunk.type for chunk in chunks}) > 1:
            chunks = [chunk.cast(pa.string()) for chunk in chunks]
        return pa.concat_arrays(chunks)

    def pop_column(self, line_numbers: np.ndarray, *, force_text: bool) -> ParsedColumn:
        """Infer the column's format, parse it, and release the buffer.

        Args:
            line_numbers: The line number of every row, shape `(row_count,)`.
            force_text: Whether a column stored as cells is text, without type inference.
        """
        if parser := self._number_parser:
            numbers = self._numbers[: self._number_count]
            self._numbers = np.empty(0)
            column = ParsedColumn(
                parser.get_format(), numbers, note=parser.format_unparsable_note()
            )
            return self._attach_tokens(column) if self._token_chunks else column
        cells = self.pop_cells()
        if force_text or self._is_categorical:
            return parse_verbatim_text(cells, self._table.options)
        column = infer_column(self.name, cells, line_numbers, self._table)
        if column.format.kind != NumberParser.kind:
            return column
        return replace(column, numbers=column.numbers.astype(_select_float_dtype(column.numbers)))

    def _attach_tokens(self, column: ParsedColumn) -> ParsedColumn:
        indices = {"": 0}
        for _, _, keys in self._token_chunks:
            for key in keys:
                indices.setdefault(key, len(indices))
        all_codes = np.zeros(self._number_count, np.min_scalar_type(len(indices)))
        for start, codes, keys in self._token_chunks:
            all_codes[start : start + len(codes)] = np.array([indices[key] for key in keys])[codes]
        return replace(column, codes=all_codes, keys=list(indices))


def _select_float_dtype(values: np.ndarray) -> type[np.floating]:
    """Select float32 if it preserves the differences between `values`, otherwise float64."""
    if np.isnan(values).all():
        return np.float64
    minimum = np.nanmin(values)
    maximum = np.nanmax(values)
    max_abs = max(-minimum, maximum)
    value_range = (maximum - minimum) or 1
    fits_float32 = max_abs == 0 or (
        _MIN_FLOAT32_MAGNITUDE < max_abs < _MAX_FLOAT32_MAGNITUDE
        and max_abs <= _MAX_MAGNITUDE_TO_RANGE_RATIO * value_range
    )
    return np.float32 if fits_float32 else np.float64
