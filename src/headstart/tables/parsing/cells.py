"""Normalize cell text and column names, and define the tokens that denote a missing value."""

import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Lowercase tokens that denote a missing value in a column of any type.
MISSING_TOKENS = frozenset(
    {"", "na", "n/a", "n.a.", "n.a", "<na>", "nan", "-nan", "nat", "null", "(null)", "\\n", "?"}
    | {"#n/a", "#na", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
)
# The additional tokens are valid categories in a text column, as in "none", "low", "high".
NUMERIC_MISSING_TOKENS = MISSING_TOKENS.union(
    {"none", "nil", "missing", "unknown", "-", "--", "–", "—", "."}
)
# ASCII whitespace, NUL, no-break, ideographic and zero-width spaces, and the byte-order mark.
PADDING_CHARACTERS = " \t\r\n\0\xa0\u2007\u202f\u3000\u200b\ufeff"
_INTEGER_WITH_ZEROS_REGEX = re.compile(r"([+-]?\d+)\.0+")
_ASCII_PUNCTUATION = str.maketrans("‘’“”–—", "''\"\"--")
# pandas' name for a column with an empty heading, after normalization.
_UNNAMED_REGEX = re.compile(r"unnamed:(\d+)")


def format_value(value: Any) -> str:
    """Return the text of a value of any type: "1" for 1.0, and "" for None."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    return "" if value is None else str(value)


def normalize_text(text: str) -> str:
    """Normalize the whitespace, Unicode form and quotes of `text`, and drop a final "." or ".0"."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_ASCII_PUNCTUATION)
    text = " ".join(text.split())
    if text.endswith("0") and (match := _INTEGER_WITH_ZEROS_REGEX.fullmatch(text)):
        return match[1]
    return text[:-1] if text.endswith(".") and text[-2:-1].isalpha() else text


def canonicalize_value(value: Any) -> str:
    """Return the case-insensitive form of `value`: "1" for 1.0, and "red" for " Red"."""
    return normalize_text(format_value(value)).casefold()


def trim_cells(cells: pa.Array) -> pa.Array:
    """Cast cells to strings and strip their padding.

    Args:
        cells: A column of any type that Arrow can cast to string.

    Returns:
        A string array of the same length, with "" for each null.
    """
    return pc.utf8_trim(cells.cast(pa.string()).fill_null(""), PADDING_CHARACTERS)


def normalize_cells(cells: pa.Array, missing_tokens: frozenset[str]) -> pa.Array:
    """Normalize cells for parsing as numbers or dates.

    Args:
        cells: A column of any type that Arrow can cast to string.
        missing_tokens: Lowercase tokens that denote a missing value.

    Returns:
        Trimmed, lowercase, NFKC-normalized strings, with null for each missing value.
    """
    text = trim_cells(cells)
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.utf8_normalize(text, "NFKC")
    text = pc.utf8_lower(text)
    return pc.if_else(pc.is_in(text, pa.array(missing_tokens, pa.string())), None, text)


def to_numpy(array: pa.Array) -> np.ndarray:
    """Convert an Arrow array to NumPy, copying only if necessary.

    Args:
        array: An array of any type; it may contain nulls.

    Returns:
        An array of shape `(len(array),)`, which may be read-only.
    """
    return array.to_numpy(zero_copy_only=False)


def normalize_name(name: str) -> str:
    """Compute the key by which column and sheet names are matched.

    Args:
        name: A column or sheet name.

    Returns:
        A key that is equal for "Order ID", "order_id" and "orderId", and for the names that
        pandas and the file reader give a column without a heading, "Unnamed: 0" and "column 1".
    """
    key = canonicalize_value(name).replace(" ", "").replace("_", "")
    match = _UNNAMED_REGEX.fullmatch(key)
    return f"column{int(match[1]) + 1}" if match else key
