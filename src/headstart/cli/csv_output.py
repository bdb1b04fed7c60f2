"""Format columns as CSV fields that spreadsheets read as text or numbers, never as formulas."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headstart.tables.parsing.cells import format_value, to_numpy
from headstart.tables.parsing.patterns import is_number

_FORMULA_PATTERN = r"^\s*[=+\-@＝＋－＠]"
# Some spreadsheets split on semicolons or tabs.
_SPECIAL_CHARACTER_PATTERN = '[",;\t\r\n]'


def format_text_field(text: str) -> str:
    """Quote `text` if necessary, after an apostrophe if it is a formula; -5 and "-" are not."""
    is_formula = re.match(_FORMULA_PATTERN, text) and not re.fullmatch(r"[+-]+|[=@]", text)
    if is_formula and not is_number(text):
        text = f"'{text}"
    needs_quotes = not text or re.search(_SPECIAL_CHARACTER_PATTERN, text)
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text


def format_cells(cells: pa.Array) -> pa.Array:
    """Format an input column of any type as CSV fields, with "" for each null."""
    if pa.types.is_temporal(cells.type):
        values = cells.to_pandas()
        cells = pa.array(
            values.astype(str).tolist(), mask=to_numpy(cells.is_null()), type=pa.string()
        )
    elif pa.types.is_floating(cells.type):
        cells = pa.array(map(format_value, cells.to_pylist()), pa.string())
    text = cells.cast(pa.string()).fill_null("")
    is_special = pc.match_substring_regex(text, f"{_FORMULA_PATTERN}|{_SPECIAL_CHARACTER_PATTERN}")
    fields = pa.array(map(format_text_field, text.filter(is_special).to_pylist()), pa.string())
    return pc.replace_with_mask(text, is_special, fields)


def format_numbers(values: np.ndarray, decimals: int | None) -> pa.Array:
    """Format each row of numbers as comma-separated fields.

    Args:
        values: Shape `(row_count,)` or `(row_count, field_count)`.
        decimals: The argument for `np.round`, or None for no rounding.
    """
    values = np.asarray(values, np.float64)
    if decimals is not None:
        values = values.round(decimals) + 0.0  # adding 0.0 converts -0.0 to 0.0
    fields = pa.array(values.reshape(-1)).cast(pa.string())
    if values.ndim == 1:
        return fields
    row_offsets = np.arange(0, len(fields) + 1, values.shape[1])
    return pc.binary_join(pa.ListArray.from_arrays(row_offsets, fields), ",")


def join_lines(columns: list[pa.Array]) -> str:
    """Join `columns` of fields into lines, each with its terminator."""
    return "\n".join(pc.binary_join_element_wise(*columns, ",").to_pylist()) + "\n"
