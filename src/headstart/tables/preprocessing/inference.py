"""Choose each column's type. Nothing that predicts the target is dropped, merged or blanked."""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from headstart.tables.parsing.messages import format_list, quote_value
from headstart.tables.parsing.numbers import BOUND_TOKENS
from headstart.tables.parsing.table import ParsedColumn, ParsedTable
from headstart.tables.parsing.text import reformat_text
from headstart.tables.preprocessing import identifiers
from headstart.tables.preprocessing.association import MIN_Z_SCORE, TargetProbe, bin_by_quantile
from headstart.tables.preprocessing.categorical import fit_categorical_column
from headstart.tables.preprocessing.column import (
    Column,
    DroppedColumn,
    find_drop_reason,
    select_most_frequent,
)
from headstart.tables.preprocessing.datetime import DatetimeColumn, TimeColumn, choose_periods
from headstart.tables.preprocessing.numeric import NumericColumn
from headstart.tables.preprocessing.text import fit_text_column

# The string columns share one budget of one-hot features, within limits per column.
_TOTAL_CATEGORY_BUDGET = 4096
_MIN_CATEGORY_BUDGET = 32
_MAX_CATEGORY_BUDGET = 1024

# A string column whose values rarely repeat may be free text or an identifier.
_MIN_HIGH_CARDINALITY = 20
_HIGH_CARDINALITY_FRACTION = 0.5
_IDENTIFIER_UNIQUE_FRACTION = 0.9
_IDENTIFIER_ROWS_PER_MISSING_VALUE = 10

# A word among numbers gets a feature only if it repeats.
_MIN_TOKEN_COUNT = 2
_MAX_TOKEN_FEATURES = 32
_MAX_TOKENS_IN_MESSAGE = 3
# Zero-padded codes with this many rows each can be learned as categories, even if they are ordered.
_MIN_ROWS_PER_CODE = 20
_CODE_BIN_COUNT = 32


class _InferredColumn(NamedTuple):
    """A fitted column, its values under its final format, and messages about the choice."""

    column: Column
    values: ParsedColumn
    notes: tuple[str, ...] = ()


def infer_columns(
    table: ParsedTable, probe: TargetProbe, incremental: bool
) -> tuple[ParsedTable, list[Column]]:
    """Infer the type of each column, and fit it.

    Args:
        table: The training table, with verbatim text.
        probe: Tests against the target. Its covariates are set here.
        incremental: Whether more rows will follow, so that fewer columns may be dropped.

    Returns:
        The table under its final formats and with notes on the choices, and the columns.
    """
    headings = ["" if name in table.generated_names else name for name in table.names]
    probe.covariates = [
        values.numbers
        for heading, values in zip(headings, table.columns, strict=True)
        if not (values.is_text or values.keys or identifiers.has_identifier_name(heading))
    ]
    budget = _TOTAL_CATEGORY_BUDGET // max(1, sum(values.is_text for values in table.columns))
    max_categories = min(max(budget, _MIN_CATEGORY_BUDGET), _MAX_CATEGORY_BUDGET)
    inferred = []
    for name, heading, values in zip(table.names, headings, table.columns, strict=True):
        if identifiers.is_row_index(heading, values):
            result = _InferredColumn(DroppedColumn(name, identifiers.ROW_INDEX_DETAIL), values)
        elif values.alternative and _are_ordered_codes(values, probe):
            result = _fit_scalar_column(name, values.alternative, probe, incremental)
        elif values.is_text:
            result = _infer_string_column(name, values, probe, max_categories, incremental)
        else:
            result = _fit_scalar_column(name, values, probe, incremental)
        inferred.append(result)
    columns = [result.column for result in inferred]
    notes = [*table.notes, *(note for result in inferred for note in result.notes)]
    return replace(table, columns=[result.values for result in inferred], notes=notes), columns


def _are_ordered_codes(values: ParsedColumn, probe: TargetProbe) -> bool:
    """Test whether zero-padded digits are better used as numbers, as times such as 0930 are."""
    assert values.alternative is not None
    numbers = values.alternative.numbers
    if len(numbers) >= _MIN_ROWS_PER_CODE * len(values.keys) or len(values.keys) <= _CODE_BIN_COUNT:
        return False
    bins = bin_by_quantile(numbers, _CODE_BIN_COUNT)
    return probe.score_numbers(numbers) > max(
        MIN_Z_SCORE, probe.score_groups(values.compute_groups(), parents=bins)
    )


def _fit_scalar_column(
    name: str, values: ParsedColumn, probe: TargetProbe, incremental: bool
) -> _InferredColumn:
    """Fit a column of numbers, dates or times, or drop it if it is constant or an identifier."""
    numbers = values.numbers
    kind = values.format.kind
    missing_count = int(np.isnan(numbers).sum())
    if not incremental and (reason := find_drop_reason(numbers, missing_count)):
        return _InferredColumn(DroppedColumn(name, reason), values)
    is_whole_value = kind == "number" and not values.format.part
    if is_whole_value and identifiers.is_numeric_identifier(name, numbers, probe):
        return _InferredColumn(DroppedColumn(name, identifiers.IDENTIFIER_DETAIL), values)

    tokens = _select_tokens(values, probe)
    details = ["seconds"] if kind == "duration" else []
    if missing_count:
        details.append(f"{missing_count:,} missing")
    if tokens:
        details.append(f"categories for {format_list(tokens, _MAX_TOKENS_IN_MESSAGE)}")
    elif placeholders := values.format.placeholders:
        details.append(f"counting {format_list(placeholders, _MAX_TOKENS_IN_MESSAGE)}")
    has_lost_tokens = values.format.has_unparsable or not {*values.format.placeholders} <= {*tokens}
    notes = (values.note,) if values.note and has_lost_tokens else ()

    detail = ", ".join(details)
    if kind in (DatetimeColumn.kind, TimeColumn.kind):
        column_class = DatetimeColumn if kind == DatetimeColumn.kind else TimeColumn
        periods = choose_periods(column_class, numbers, incremental)
        return _InferredColumn(
            column_class(name, detail, missing_count > 0, tokens, periods), values, notes
        )
    column = NumericColumn(name, detail, missing_count > 0 or incremental, tokens)
    return _InferredColumn(column, values, notes)


def _select_tokens(values: ParsedColumn, probe: TargetProbe) -> list[str]:
    """Select the bounds, and the words if the target differs among the rows without a number."""
    if not values.keys:
        return []
    counts = values.count_keys()
    del counts[""]
    bounds = [token for token in BOUND_TOKENS if values.format.has_bounds and counts.pop(token, 0)]
    words = select_most_frequent(counts, _MIN_TOKEN_COUNT, _MAX_TOKEN_FEATURES)
    is_missing = np.isnan(values.numbers)
    groups = np.where(is_missing, values.compute_groups(), -1)
    is_informative = words and probe.score_groups(groups, parents=is_missing) > MIN_Z_SCORE
    return bounds + words if is_informative else bounds


def _infer_string_column(
    name: str, verbatim: ParsedColumn, probe: TargetProbe, max_categories: int, incremental: bool
) -> _InferredColumn:
    """Choose between text, categories, a part of each value, and dropping."""
    notes: tuple[str, ...] = (verbatim.note,) if verbatim.note else ()
    values = reformat_text(verbatim, verbatim.format)
    counts = values.count_keys()
    missing_count = counts[""]
    present_count = counts.total() - missing_count
    cardinality = len(counts) - bool(missing_count)
    if (
        cardinality >= _MIN_HIGH_CARDINALITY
        and cardinality > _HIGH_CARDINALITY_FRACTION * present_count
    ):
        if text_column := fit_text_column(name, counts):
            return _InferredColumn(text_column, values, notes)
        is_identifier = (
            not incremental and cardinality > _IDENTIFIER_UNIQUE_FRACTION * present_count
        )
        if is_identifier and probe.score_groups(values.compute_groups()) < MIN_Z_SCORE:
            if part := identifiers.find_informative_part(values, probe):
                return _fit_part_column(name, part, probe, max_categories, notes)
            if missing_count < counts.total() / _IDENTIFIER_ROWS_PER_MISSING_VALUE:
                column = DroppedColumn(name, identifiers.IDENTIFIER_DETAIL)
                return _InferredColumn(column, values, notes)

    if len(verbatim.count_keys()) > len(counts):
        values = _restore_informative_spellings(verbatim, values, probe)
        counts = values.count_keys()
        notes += _describe_merged_spellings(name, verbatim, values)
    if len(counts) == 1 and not incremental:
        return _InferredColumn(DroppedColumn(name, "empty" if counts[""] else "constant"), values)
    return _InferredColumn(
        _fit_categories(name, values, max_categories, incremental), values, notes
    )


def _fit_categories(
    name: str, values: ParsedColumn, max_categories: int, incremental: bool
) -> Column:
    column = fit_categorical_column(name, values.count_keys(), max_categories, incremental)
    if values.format.keep_case:
        return replace(column, detail=f"{column.detail}, case-sensitive")
    return column


def _fit_part_column(
    name: str, part: ParsedColumn, probe: TargetProbe, max_categories: int, notes: tuple[str, ...]
) -> _InferredColumn:
    """Fit a column to `part`, the result of `find_informative_part`."""
    if part.is_text:
        column = _fit_categories(name, part, max_categories, incremental=False)
    else:
        column = _fit_scalar_column(name, part, probe, incremental=False).column
    detail = ", ".join(filter(None, [f"{part.format.part} of each value", column.detail]))
    note = f"column {quote_value(name)}: its values are nearly all distinct, so only their "
    note += f"{part.format.part} is used"
    return _InferredColumn(replace(column, detail=detail), part, (*notes, note))


def _restore_informative_spellings(
    verbatim: ParsedColumn, merged: ParsedColumn, probe: TargetProbe
) -> ParsedColumn:
    """Undo the merging of "NA" with missing values, and of letter case, if the target differs."""
    distinctions: list[dict[str, Any]] = [{"keep_na": True}, {"keep_case": True}]
    for distinction in distinctions:
        separated = reformat_text(verbatim, replace(merged.format, **distinction))
        if probe.score_groups(separated.compute_groups(), merged.compute_groups()) > MIN_Z_SCORE:
            merged = separated
    return merged


def _describe_merged_spellings(
    name: str, verbatim: ParsedColumn, merged: ParsedColumn
) -> tuple[str, ...]:
    """Return a note with an example if several spellings of a category were merged."""
    counts = verbatim.count_keys()
    spellings: dict[str, Counter[str]] = {}
    for spelling, key in zip(verbatim.keys, merged.keys, strict=True):
        if key and counts[spelling]:
            spellings.setdefault(key, Counter())[spelling] = counts[spelling]
    for variants in spellings.values():
        if len(variants) > 1:
            (usual, _), (other, _) = variants.most_common(2)
            return (
                f"column {quote_value(name)}: merged spellings that differ only in case, such as "
                f"{quote_value(other)} and {quote_value(usual)}, since the target does not differ",
            )
    return ()
