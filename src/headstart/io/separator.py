"""Detect the field separator of a text table.

`csv.Sniffer` is not used: it fails on decimal commas, space-aligned columns and title rows.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from headstart.tables.parsing.cells import normalize_name
from headstart.tables.parsing.patterns import is_number

WHITESPACE = "whitespace"  # the separator that is any run of spaces and tabs

# In tie-breaking order: an earlier separator is less likely to occur inside a value.
_EXPLICIT_SEPARATORS = ("\t", ";", "|", ",")
_SPACE_SEPARATORS = (WHITESPACE, " ")
# Spaces are common in text, so on row counts alone they must win by this factor.
_SPACE_SEPARATOR_MARGIN = 1.5
# These bound the search for expected names, which runs once per candidate separator.
_MAX_HEADER_SEARCH_ROWS = 20
_MAX_HEADER_SEARCH_COLUMNS = 100


class _SeparatorScore(NamedTuple):
    name_count: int  # expected column names found in one row
    row_count: int  # rows with the most common field count, or 0 if that count is 1


def get_delimiter(separator: str) -> str:
    """Get the character that a CSV parser splits on.

    Args:
        separator: One character, or `WHITESPACE`.

    Returns:
        A space for `WHITESPACE`, otherwise `separator`.
    """
    return " " if separator == WHITESPACE else separator


def collapse_whitespace(text: str) -> str:
    """Collapse runs of spaces and tabs.

    Args:
        text: One or more lines.

    Returns:
        The lines with one space between fields, and none at either end.
    """
    text = text.replace("\t", " ")
    while "  " in text:  # much faster than a regular expression
        text = text.replace("  ", " ")
    return text.replace("\n ", "\n").replace(" \n", "\n").strip(" ")


def create_csv_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    """Create a reader that splits lines into fields.

    Args:
        lines: The lines, with their terminators.
        separator: One character, or `WHITESPACE`.
        strict: Whether malformed quoting raises `csv.Error`.

    Returns:
        A `csv.reader`.
    """
    return csv.reader(
        map(collapse_whitespace, lines) if separator == WHITESPACE else lines,
        delimiter=get_delimiter(separator),
        skipinitialspace=separator != " ",
        strict=strict,
    )


def detect_separator(lines: list[str], expected_names: Collection[str]) -> str:
    """Detect the separator from the first lines of a file.

    Args:
        lines: At least one line.
        expected_names: Column names that the header is expected to contain; may be empty.

    Returns:
        The separator that yields the most expected names or, on a tie, the most rows of equal
        field count: one character, or `WHITESPACE`.
    """
    if declaration := re.fullmatch(r'"?sep=(.)"?\n', lines[0], re.IGNORECASE):
        return declaration[1]  # Excel's convention
    expected_keys = {normalize_name(name) for name in expected_names}
    scores = {
        separator: _score_separator(lines, separator, expected_keys)
        for separator in (*_EXPLICIT_SEPARATORS, *_SPACE_SEPARATORS)
    }
    explicit_separator = max(_EXPLICIT_SEPARATORS, key=scores.__getitem__)
    space_separator = max(_SPACE_SEPARATORS, key=scores.__getitem__)
    explicit_score = scores[explicit_separator]
    space_score = scores[space_separator]

    if explicit_score.name_count != space_score.name_count:
        use_spaces = space_score.name_count > explicit_score.name_count
    else:
        use_spaces = space_score.row_count > _SPACE_SEPARATOR_MARGIN * explicit_score.row_count or (
            space_score.row_count >= explicit_score.row_count
            and _is_separator_incidental(explicit_separator, "".join(lines))
        )
    return space_separator if use_spaces else explicit_separator


def _score_separator(lines: list[str], separator: str, expected_keys: set[str]) -> _SeparatorScore:
    """Score how well `separator` splits `lines`; `expected_keys` are normalized column names."""
    rows = [row for row in create_csv_reader(lines, separator) if "".join(row).strip()]
    rows_by_length = Counter(map(len, rows))
    column_count = max(
        rows_by_length, key=lambda length: (rows_by_length[length], length), default=0
    )
    name_count = 0
    for row in rows[:_MAX_HEADER_SEARCH_ROWS]:
        if expected_keys and len(row) == column_count:
            keys = map(normalize_name, row[:_MAX_HEADER_SEARCH_COLUMNS])
            name_count = max(name_count, len(expected_keys.intersection(keys)))
    return _SeparatorScore(name_count, rows_by_length[column_count] if column_count > 1 else 0)


def _is_separator_incidental(separator: str, text: str) -> bool:
    """Test whether `text` is space-separated although it contains `separator`.

    That is the case if commas occur only inside numbers and quotes, or if both tabs and spaces
    separate numbers.
    """
    tokens = re.sub(r'"[^"]*"', "q", text).split()
    if separator == "\t":
        return bool(re.search(r"\d +-?\d", text)) and all(map(is_number, tokens))
    return separator == "," and all(is_number(token) for token in tokens if "," in token)
