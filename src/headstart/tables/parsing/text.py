"""Parse a column as text: categories, codes and sentences."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from headstart.tables.parsing.cells import (
    MISSING_TOKENS,
    PADDING_CHARACTERS,
    format_value,
    normalize_text,
    to_numpy,
)
from headstart.tables.parsing.formats import ColumnFormat
from headstart.tables.parsing.options import CellSource, ParseOptions
from headstart.tables.parsing.table import ParsedColumn

_PART_REGEX = re.compile(r"\d+(?:\.\d+)?|[^\W\d_]+")
_NUMBER_REGEX = re.compile(r"[+-]?(?:\d+[.,]?\d*|\.\d+)(?:e[+-]\d+)?", re.ASCII)
_LEADING_ZEROS_REGEX = re.compile(r"0+(?=\d+$)")
# float32 has this many, so that 0.1 matches whichever precision stored it.
_SIGNIFICANT_DIGITS = 7


def _select_token(index: int) -> Callable[[str], str]:
    def select(key: str) -> str:
        tokens = _PART_REGEX.findall(key)
        return tokens[index] if -len(tokens) <= index < len(tokens) else ""

    return select


# The parts of a value such as "EU-1042-b" that can be used in its place. Stored models name them.
TEXT_PARTS: dict[str, Callable[[str], str]] = {
    "first part": _select_token(0),
    "last part": _select_token(-1),
    "second part": _select_token(1),
    "second-to-last part": _select_token(-2),
    "first letter": lambda key: key[:1] if key[:1].isalpha() else "",
}


def factorize_cells(cells: Any) -> tuple[np.ndarray, list[str]]:
    """Find a column's distinct values, so that each is parsed only once.

    Args:
        cells: An Arrow array, a Series, a NumPy array or a short list, of length `row_count`.

    Returns:
        Each row's index into the distinct values, shape (row_count,), and their text. The last
        one is "", and represents every null.
    """
    if isinstance(cells, list):
        if all(isinstance(cell, str) for cell in cells):
            return np.arange(len(cells)), [*cells, ""]
        cells = np.fromiter(cells, object)
    if isinstance(cells, pa.Array):
        encoded = cells.dictionary_encode()
        uniques = encoded.dictionary.to_pylist()
        codes = to_numpy(encoded.indices.cast(pa.int32()).fill_null(len(uniques)))
    else:
        try:
            codes, unique_array = pd.factorize(cells)
        except TypeError:
            # scikit-learn's estimator checks match "argument must be ... string ... number".
            raise TypeError(
                "Each value in the table argument must be a string, a number or a date, not a list "
                "or another container. Split such values into columns."
            ) from None
        uniques = unique_array.tolist()
        codes = np.where(codes < 0, len(uniques), codes)
    return codes, [*map(format_value, uniques), ""]


def parse_verbatim_text(cells: Any, options: ParseOptions) -> ParsedColumn:
    """Parse text, keeping its case and tokens such as "NA".

    Args:
        cells: As for `factorize_cells`.
        options: The tokens that the user declared to be missing values, or to be categories.

    Returns:
        The keys, and the default format, which `reformat_text` has yet to apply to them.
    """
    missing_tokens = options.declared_tokens
    codes, uniques = factorize_cells(cells)
    keys = [normalize_text(text.strip(PADDING_CHARACTERS)) for text in uniques]
    if missing_tokens:
        missing_keys = set(map(normalize_text, missing_tokens))
        keys = ["" if key.lower() in missing_keys else key for key in keys]
    column_format = ColumnFormat(
        "text", missing_tokens=tuple(sorted(missing_tokens)), keep_na=options.keep_na
    )
    return ParsedColumn(column_format, codes=codes, keys=keys)


def reformat_text(column: ParsedColumn, column_format: ColumnFormat) -> ParsedColumn:
    """Apply `keep_na`, `keep_case` and `part` of `column_format` to a text `column`.

    Returns:
        Text, or numbers if the format selects a numeric part.
    """
    keys = column.keys
    if not column_format.keep_na:
        keys = ["" if key.lower() in MISSING_TOKENS else key for key in keys]
    if not column_format.keep_case:
        keys = [key.casefold() for key in keys]
    if column_format.part:
        keys = list(map(TEXT_PARTS[column_format.part], keys))
    if column_format.kind == "text":
        return ParsedColumn(column_format, codes=column.codes, keys=keys, note=column.note)
    numbers = np.array([float(key) if key[:1].isdecimal() else np.nan for key in keys])
    numbers[np.isinf(numbers)] = np.nan
    return ParsedColumn(column_format, numbers[column.codes])


def compute_loose_key(key: str) -> str:
    """Compute a key that survives a change of file format.

    It is equal for "00123" and "123", "1.50" and "1,5", "Red" and "red", "NA" and a missing
    value, and a date with and without midnight.
    """
    key = key.casefold()
    if key.startswith("b'") and key.endswith("'"):  # the text of a `bytes` object
        key = key[2:-1]
    if key in MISSING_TOKENS:
        return ""
    if key.isdecimal():
        zeros = _LEADING_ZEROS_REGEX.match(key)
        return key[zeros.end() :] if zeros else key
    if _NUMBER_REGEX.fullmatch(key):
        number = float(key.replace(",", "."))
        return str(int(number)) if number.is_integer() else f"{number:.{_SIGNIFICANT_DIGITS}g}"
    return key.removesuffix(" 00:00:00")


class CategoryMatcher:
    """Maps a key that is not a training category to the one category with the same loose key.

    Args:
        categories: The keys of the training table.
    """

    def __init__(self, categories: Collection[str]) -> None:
        self.categories = frozenset(categories)

    @cached_property
    def _categories_by_loose_key(self) -> dict[str, list[str]]:
        categories_by_key: dict[str, list[str]] = {}
        for category in self.categories:
            categories_by_key.setdefault(compute_loose_key(category), []).append(category)
        return categories_by_key

    def match_key(self, key: str) -> str:
        """Return the matching category, or `key` itself if there is none or several."""
        if not key or key in self.categories:
            return key
        matches = self._categories_by_loose_key.get(compute_loose_key(key), [])
        return matches[0] if len(matches) == 1 else key


class TextParser:
    """Parses text under the format of a training column.

    Args:
        source: The table that contains the column.
        training_format: The column's format in the training table.
        matcher: Holds the column's categories, or None if it is not categorical.
    """

    def __init__(
        self, source: CellSource, training_format: ColumnFormat, matcher: CategoryMatcher | None
    ) -> None:
        missing_tokens = [*source.options.missing, *training_format.missing_tokens]
        self._options = ParseOptions(missing=missing_tokens)
        self._format = training_format
        if source.options.keep_na:
            self._format = replace(training_format, keep_na=True)
        self._matcher = matcher

    def parse_cells(self, cells: Any, line_numbers: np.ndarray) -> ParsedColumn:
        """Parse `cells`, as for `factorize_cells`. Any cell is valid, so no line is reported."""
        column = reformat_text(parse_verbatim_text(cells, self._options), self._format)
        if self._matcher is not None:
            column.keys[:] = map(self._matcher.match_key, column.keys)
        return column
