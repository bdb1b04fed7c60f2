"""Pass the columns of a DataFrame or an array to the parser."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from headstart.tables.parsing.base import AmbiguousFormatError
from headstart.tables.parsing.columns import infer_column
from headstart.tables.parsing.formats import PLAIN_NUMBER_FORMAT
from headstart.tables.parsing.options import ParseOptions
from headstart.tables.parsing.table import ParsedColumn
from headstart.tables.parsing.text import factorize_cells, parse_verbatim_text

# The results of `infer_dtype` for an object column that holds only numbers.
_NUMERIC_OBJECT_TYPES = ("floating", "integer", "mixed-integer-float", "boolean", "decimal")
_SCALAR_NUMBER_TYPES = (float, int, np.floating, np.bool_, np.int64, np.int32)


class FrameSource:
    """The `CellSource` of a table in memory. A row's line number is its position."""

    options = ParseOptions()
    accepts_options = False

    def __init__(self) -> None:
        self.notes: list[str] = []

    def format_location(self, line_number: int) -> str:
        return f"X, row {line_number}"

    def infer_decimal_mark(self, training_mark: str | None) -> str:
        return training_mark or "."


def to_numbers(values: Any) -> np.ndarray | None:
    """Return a Series, array or list of numbers or Booleans as a vector, copying only if necessary.

    Returns:
        Shape (row_count,), with NaN where missing; None if `values` holds anything else.
    """
    if isinstance(values, list):
        are_numbers = all(isinstance(value, _SCALAR_NUMBER_TYPES) for value in values)
        return np.array(values, np.float64) if are_numbers else None
    dtype = values.dtype
    if dtype.kind in "fiub":
        is_numpy = isinstance(dtype, np.dtype)
        return np.asarray(values) if is_numpy else values.to_numpy(np.float64, na_value=np.nan)
    if dtype == np.dtype(object) and pd.api.types.infer_dtype(values) in _NUMERIC_OBJECT_TYPES:
        return np.where(pd.isna(values), np.nan, values).astype(np.float64)
    return None


def to_cells(values: Any) -> pa.Array:
    """Convert a Series, array or list to an Arrow array of numbers, dates, durations or strings.

    A value of any other type, such as a period, becomes the text that `to_csv` writes for it.
    """
    values = pd.Series(values) if isinstance(values, list) else values
    if (numbers := to_numbers(values)) is not None:
        return pa.array(numbers.astype(np.float64), from_pandas=True)
    is_string = isinstance(values.dtype, pd.StringDtype)
    if is_string or values.dtype.kind in "mM":
        cells = pa.array(values if isinstance(values, pd.Series) else pd.Series(values))
        cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
        return cells.cast(pa.string()) if is_string else cells
    codes, uniques = factorize_cells(values)
    return pa.array([*uniques[:-1], None], pa.string()).take(codes)


def infer_frame_column(name: str, values: Any, source: FrameSource) -> ParsedColumn:
    """Infer the format of a training column, and parse it.

    Args:
        name: The column's name in messages.
        values: A Series or array, shape (row_count,). The `category` dtype is always text.
        source: Receives the notes.
    """
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: split column {name!r} into two real ones.")
    if (numbers := to_numbers(values)) is not None:
        return ParsedColumn(PLAIN_NUMBER_FORMAT, numbers)
    if isinstance(values.dtype, pd.CategoricalDtype):
        return parse_verbatim_text(values, source.options)
    try:
        return infer_column(name, to_cells(values), np.arange(len(values)), source)
    except AmbiguousFormatError as error:
        note = f"{error}. The column was read as text"
        return replace(parse_verbatim_text(values, source.options), note=note)
