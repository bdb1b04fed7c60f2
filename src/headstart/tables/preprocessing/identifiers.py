"""Recognize row indices and identifiers, and find what they tell about the target."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from headstart.tables.parsing.table import ParsedColumn
from headstart.tables.parsing.text import TEXT_PARTS, reformat_text
from headstart.tables.preprocessing.association import MIN_Z_SCORE, TargetProbe

IDENTIFIER_DETAIL = "looks like an identifier"
ROW_INDEX_DETAIL = "a saved row index"

# The names that pandas, R and Polars give to a saved index.
_ROW_INDEX_NAME_REGEX = re.compile(
    r"unnamed: ?\d+(\.\d+)?|\.\.\.1|__index_level_\d+__|level_0|index|idx|#|"
    r"|row[\W_]?(names?|index|id|nr|no|num|number)?",
    re.IGNORECASE,
)
# These names always denote an identifier.
_KEY_NAME_REGEX = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|key|idx|row|rownames?)|(serial|(s[lr]?|serial)?[\W_]*(no|nr|number)))"
    r"\.?|.*[a-z](Id|ID)"
)
# These may, as in "order number", or may not, as in "week number" and "price index".
_AMBIGUOUS_NAME_REGEX = re.compile(r".*[\W_](index|serial|no|nr|number)\.?", re.IGNORECASE)
# Fewer values than this are often all distinct by chance.
_MIN_IDENTIFIER_ROWS = 10
# A counter stays this dense in its range after a split into training and test rows.
_MIN_COUNTER_DENSITY = 0.4
# A saved index is still recognized in a sample of one row in this many.
_MAX_ROW_INDEX_STRIDE = 20
# A part of an identifier is a category only if its values repeat this often.
_MIN_ROWS_PER_PART_CATEGORY = 5
# Bounds the time spent splitting values that turn out to be uninformative.
_MAX_PROBED_KEYS = 20_000


def has_identifier_name(name: str) -> bool:
    """Return whether a column with `name` may be a row index or an identifier."""
    regexes = (_ROW_INDEX_NAME_REGEX, _KEY_NAME_REGEX, _AMBIGUOUS_NAME_REGEX)
    return any(regex.fullmatch(name.strip()) for regex in regexes)


def is_row_index(name: str, column: ParsedColumn) -> bool:
    """Test whether a column is a saved row index, which reveals the target of a sorted table.

    Args:
        name: The column's heading, which is "" if it has none.
        column: Its values.
    """
    if not _ROW_INDEX_NAME_REGEX.fullmatch(name.strip()):
        return False
    if column.is_text:
        row_count = len(column.codes)
        return row_count >= _MIN_IDENTIFIER_ROWS and len(column.count_keys()) == row_count
    numbers = column.numbers
    if column.format.kind != "number" or not _are_integers(numbers):
        return False
    if len(numbers) < _MIN_IDENTIFIER_ROWS:
        return len(numbers) > 1 and bool((np.diff(numbers.astype(float)) == 1).all())
    # The index of concatenated tables restarts, so it is not unique.
    is_counting = np.mean(np.diff(numbers.astype(float)) == 1) > 0.5 and numbers.min() in (0, 1)
    if is_counting:
        return True
    # Scattered values under a word such as "index" may be a measurement, so the target decides.
    may_be_measurement = name.strip().isalpha() and name.strip().lower() != "rownames"
    return pd.Index(numbers).is_unique and (
        not may_be_measurement or _is_counter(numbers, _MAX_ROW_INDEX_STRIDE)
    )


def is_numeric_identifier(name: str, numbers: np.ndarray, probe: TargetProbe) -> bool:
    """Test whether `numbers` are distinct integers that only identify rows.

    The values alone cannot distinguish a row number from a year or a dose, so `name` must match
    too. A counter under a name such as `order_id` depends on the target only if the table was
    sorted by it, so it is an identifier whatever `probe` finds.
    """
    if not (
        has_identifier_name(name)
        and len(numbers) >= _MIN_IDENTIFIER_ROWS
        and _are_integers(numbers)
        and pd.Index(numbers).is_unique
    ):
        return False
    if _KEY_NAME_REGEX.fullmatch(name.strip()) and _is_counter(numbers):
        return True
    return probe.score_numbers(numbers) < MIN_Z_SCORE


def find_informative_part(column: ParsedColumn, probe: TargetProbe) -> ParsedColumn | None:
    """Find a part of nearly distinct text, such as "EU" in "EU-1042", that predicts the target.

    Args:
        column: Text.
        probe: Tests each of `TEXT_PARTS`.

    Returns:
        The most significant part as categories or numbers, or None if none is significant.
    """
    stride = 1 + len(column.keys) // _MAX_PROBED_KEYS
    is_sampled = column.codes % stride == 0
    sample = replace(
        column,
        codes=np.where(is_sampled, column.codes // stride, -1),
        keys=[*column.keys[::stride], ""],
    )
    best_format = None
    best_score = MIN_Z_SCORE
    for part in TEXT_PARTS:
        part_format = replace(column.format, part=part)
        groups = reformat_text(sample, part_format).compute_groups()
        if groups.max() < is_sampled.sum() / _MIN_ROWS_PER_PART_CATEGORY:
            score = probe.score_groups(groups)
        else:
            part_format = replace(part_format, kind="number")
            numbers = reformat_text(sample, part_format).numbers
            present = numbers[~np.isnan(numbers)]
            if len(present) < is_sampled.sum() / 2 or _is_counter(present, stride):
                continue
            score = probe.score_numbers(numbers)
        if score > best_score:
            best_format = part_format
            best_score = score
    return None if best_format is None else reformat_text(column, best_format)


def _are_integers(numbers: np.ndarray) -> bool:
    return bool(np.isfinite(numbers).all() and (numbers % 1 == 0).all())


def _is_counter(numbers: np.ndarray, stride: int = 1) -> bool:
    """Test whether `numbers`, every `stride`-th row, follow the row order or fill their range."""
    index = pd.Index(numbers)
    if index.is_monotonic_increasing or index.is_monotonic_decreasing:
        return True
    value_range = float(numbers.max()) - float(numbers.min())
    is_dense = stride * len(numbers) >= _MIN_COUNTER_DENSITY * value_range
    return is_dense and index.is_unique and _are_integers(numbers)
