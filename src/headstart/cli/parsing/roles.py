"""Find the columns that flags name, and parse those of `--weight` and `--group`."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from headstart.io.table import TableReader
from headstart.tables.parsing.messages import format_list, quote_value
from headstart.tables.parsing.numbers import NumberParser
from headstart.tables.parsing.text import parse_verbatim_text, reformat_text

_MAX_COLUMNS_IN_MESSAGE = 12


def resolve_column(table: TableReader, column: str, flag: str) -> int:
    """Convert `column`, a name or 1-based number passed to `flag`, to an index in `table`."""
    if (index := table.find_column(column)) is not None:
        return index
    column_count = len(table.column_names)
    if column.isdecimal() and 1 <= int(column) <= column_count:
        return int(column) - 1
    raise ValueError(
        f"{flag} {quote_value(column)} is not a column of {table.name}, which has "
        f"{format_list(table.column_names, _MAX_COLUMNS_IN_MESSAGE)}; pass a name, or a number "
        f"from 1 to {column_count}"
    )


def parse_weights(
    table: TableReader, name: str, cells: pa.Array, line_numbers: np.ndarray
) -> np.ndarray:
    """Parse sample weights.

    Args:
        table: The table that contains the column.
        name: The column's name.
        cells: The cells of the rows that have a target.
        line_numbers: Each cell's line number, shape `(len(cells),)`, like the result.

    Raises:
        ValueError: If a weight is missing, negative or not a number.
    """
    parser = NumberParser(name, table)
    parser.accepts_bounds = False
    weights = parser.parse_cells(cells, line_numbers).numbers
    if not (weights >= 0).all():
        row_index = int(np.argmin(weights >= 0))
        raise ValueError(
            f"{table.format_location(line_numbers[row_index])}, column {quote_value(name)}: "
            f"--weight requires a non-negative number, not "
            f"{quote_value(cells[row_index].as_py() or '')}"
        )
    return weights


def parse_groups(table: TableReader, cells: pa.Array) -> np.ndarray:
    """Number the groups in `cells`. Each row with a missing value is a group of its own.

    Returns:
        Integers of shape `(len(cells),)`.
    """
    verbatim = parse_verbatim_text(cells, table.options)
    column = reformat_text(verbatim, replace(verbatim.format, keep_case=True))
    is_missing = np.array([not key for key in column.keys])[column.codes]
    return np.where(is_missing, -1 - np.arange(len(cells)), column.compute_groups())
