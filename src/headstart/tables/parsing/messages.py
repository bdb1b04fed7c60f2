"""Format counts and cell values for single-line messages."""

from collections.abc import Iterable

# These keep a message readable when a cell is a paragraph or a table has thousands of columns.
_MAX_QUOTED_CHARACTERS = 40
_MAX_LISTED_ITEMS = 8
_ELLIPSIS = "..."


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Format a count with its noun, as in "1 row" and "1,200 rows".

    Args:
        count: The number of items.
        noun: The singular noun.
        plural: The plural noun, if it is not `noun` plus "s".

    Returns:
        The count with thousands separators, followed by the noun.
    """
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def quote_value(value: object) -> str:
    """Quote a value for a message.

    Args:
        value: A cell, a label or a column name.

    Returns:
        The `repr` of its text, truncated to `_MAX_QUOTED_CHARACTERS`.
    """
    text = str(value)
    if len(text) > _MAX_QUOTED_CHARACTERS:
        text = text[: _MAX_QUOTED_CHARACTERS - len(_ELLIPSIS)] + _ELLIPSIS
    return repr(text)


def format_list(values: Iterable[object], max_items: int = _MAX_LISTED_ITEMS) -> str:
    """Format values as a comma-separated list.

    Args:
        values: The values to quote.
        max_items: How many to show; the remainder is only counted.

    Returns:
        Text such as "'a', 'b' and 3 more".
    """
    items = list(values)
    remainder = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(map(quote_value, items[:max_items])) + remainder
