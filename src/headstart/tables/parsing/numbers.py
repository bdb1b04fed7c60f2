"""Parse formatted numbers: 1,234.5 and 1.234,5; $12 and 12 kg; (5) and 5-; <20 and 100+."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headstart.tables.parsing.base import TYPE_SAMPLE_SIZE, ValueParser
from headstart.tables.parsing.cells import to_numpy
from headstart.tables.parsing.durations import SECONDS_BY_UNIT, convert_to_seconds
from headstart.tables.parsing.formats import ColumnFormat
from headstart.tables.parsing.options import CellSource
from headstart.tables.parsing.patterns import (
    CURRENCY_PATTERN,
    DECIMAL_MARKS,
    build_number_pattern,
    is_date,
)
from headstart.tables.parsing.table import ParsedColumn

# The tokens of censored numbers, by the pattern of their cells. The first group is the number.
_BOUND_PATTERNS = {"<": r"^(?:<=?|≤) ?(.*\d.*)$", ">": r"^(?:>=?|≥) ?(.*\d.*)$|^(.*\d) ?\+$"}
BOUND_TOKENS = tuple(_BOUND_PATTERNS)
_NUMBER_PREFIX_REGEX = re.compile(r"\W{0,2}([a-z]{0,2}[^\w-])?\W{0,3}\d(?!\d*[/:-]\d)|true$|false$")
_UNIT_PATTERN = "[a-zμ°]{1,5}[23]?(?:/[a-z]{1,3}[23]?)?"
# A failing Arrow cast is slow, so a long array is first tested on its leading cells.
_MAX_UNTESTED_CAST_CELLS = 5_000
_CAST_TEST_CELLS = 100


class ParsedNumbers(NamedTuple):
    """Two arrays of shape `(cell_count,)`."""

    values: np.ndarray  # NaN where a cell is not a number; a percentage becomes a fraction
    units: np.ndarray  # "" where a cell has no unit or is a percentage


class NumberParser(ValueParser):
    """Parses a column as float64; its conventions are the decimal marks.

    The arguments are those of `ValueParser`.

    Attributes:
        unit: The column's unit or currency, "" if it has none, or None until one is inferred.
        accepts_bounds: Whether "<20" is the number 20 with the token "<", or is unparsable.
    """

    kind = "number"
    conventions = DECIMAL_MARKS
    convention_option = "decimal"
    converter_name = "to_numeric"

    def __init__(
        self, name: str, source: CellSource, training_format: ColumnFormat | None = None
    ) -> None:
        super().__init__(name, source, training_format)
        self._forced_convention = source.options.decimal
        self._default_convention = source.infer_decimal_mark(self._default_convention)
        self.unit = training_format.unit if training_format else None
        self.accepts_bounds = training_format.has_bounds if training_format else True
        self._has_bounds = False
        self._may_be_codes = training_format is None
        self._has_leading_zero = False

    @property
    def has_padded_codes(self) -> bool:
        """Whether all values are two or more digits, and some start with a zero, as 00123 does."""
        return self._may_be_codes and self._has_leading_zero

    @property
    def matches_column(self) -> bool:
        # Among few distinct values, as in 1, 2, 3+, a bound is a category.
        return super().matches_column and (self._has_many_values or not self._has_bounds)

    @property
    def is_conclusive(self) -> bool:
        """Whether the cells so far are numbers, and cannot be codes or durations instead."""
        may_be_durations = self.unit in SECONDS_BY_UNIT and self.unparsable_count > 0
        return self.matches_column and not self.has_padded_codes and not may_be_durations

    def get_format(self) -> ColumnFormat:
        return replace(super().get_format(), unit=self.unit or "", has_bounds=self._has_bounds)

    def parse_cells(self, cells: pa.Array, line_numbers: np.ndarray) -> ParsedColumn:
        column = super().parse_cells(cells, line_numbers)
        if self._may_be_codes:
            self._detect_codes(cells, column.numbers)
        if missing_numbers := find_numeric_tokens(self._declared_tokens):
            is_missing = np.isin(column.numbers, missing_numbers)
            column = replace(column, numbers=np.where(is_missing, np.nan, column.numbers))
        return column

    def _detect_codes(self, cells: pa.Array, values: np.ndarray) -> None:
        if not pa.types.is_string(cells.type) or (values > np.floor(values)).any():
            self._may_be_codes = False
            return
        digits = pc.ascii_trim_whitespace(cells.filter(~np.isnan(values)))
        is_code = pc.and_(pc.ascii_is_decimal(digits), pc.greater(pc.binary_length(digits), 1))
        self._may_be_codes = pc.all(is_code, min_count=0).as_py()
        self._has_leading_zero |= bool(pc.any(pc.starts_with(digits, "0")).as_py())

    def _matches_sample(self, cells: pa.Array) -> bool:
        if pa.types.is_temporal(cells.type):
            return False
        first_cells = cells[:TYPE_SAMPLE_SIZE]
        starts_with_numbers = (
            first_cells.null_count < len(first_cells)
            and parse_plain_numbers(first_cells, ".") is not None
        )
        return starts_with_numbers or super()._matches_sample(cells)

    def _matches_cell(self, cell: str) -> bool:
        return bool(_NUMBER_PREFIX_REGEX.match(cell)) and not is_date(cell)

    def _parse_native(self, cells: pa.Array) -> np.ndarray | None:
        if (seconds := convert_to_seconds(cells)) is not None:
            return seconds / SECONDS_BY_UNIT.get(self.unit or "", 1)
        decimal_mark = self.convention
        values = parse_plain_numbers(cells, decimal_mark)
        if values is None or not decimal_mark:
            return values
        if fraction_count := int(np.count_nonzero(values > np.floor(values))):
            self._votes[decimal_mark] += fraction_count
            self._applied_convention = decimal_mark
        return values

    def _extract_tokens(self, text: pa.Array, values: np.ndarray) -> pa.Array:
        tokens = super()._extract_tokens(text, values)
        for token, pattern in _BOUND_PATTERNS.items() if self._has_bounds else ():
            tokens = pc.if_else(pc.match_substring_regex(text, pattern), token, tokens)
        return tokens

    def _parse_under_both_conventions(self, text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        is_bound = np.zeros(len(text), bool)
        if self.accepts_bounds:
            pattern = "|".join(_BOUND_PATTERNS.values())
            is_bound = to_numpy(pc.match_substring_regex(text, pattern).fill_null(False))
            if is_bound.any():
                text = pc.replace_substring_regex(text, pattern, r"\1\2\3")
        with_point = parse_formatted_numbers(text, ".")
        with_comma = parse_formatted_numbers(text, ",")
        is_number = ~np.isnan(np.fmax(with_point.values, with_comma.values))
        self._has_bounds |= bool((is_bound & is_number).any())
        units = np.where(np.isnan(with_point.values), with_comma.units, with_point.units)
        unit_counts = Counter(units[is_number])
        if self.unit is None and unit_counts:
            self.unit = unit_counts.most_common(1)[0][0]
        for unit in unit_counts.keys() - {"", self.unit}:
            # A unitless column accepts a currency symbol, but "300 g" among "5 kg" is unparsable.
            if self.unit or not re.fullmatch(CURRENCY_PATTERN, unit):
                has_unit = units == unit
                with_point.values[has_unit] = np.nan
                with_comma.values[has_unit] = np.nan
        return with_point.values, with_comma.values


def find_numeric_tokens(tokens: Collection[str]) -> list[float]:
    """Return the values of those `tokens` that are plain numbers, such as "-999"."""
    numbers = []
    for token in tokens:
        with suppress(ValueError):
            numbers.append(float(token))
    return numbers


def parse_plain_numbers(cells: pa.Array, decimal_mark: str | None) -> np.ndarray | None:
    """Parse numbers without grouping or units on the fast path, an Arrow cast.

    Args:
        cells: A string or numeric array.
        decimal_mark: "." or ","; None accepts only strings without either.

    Returns:
        float64 values of shape `(len(cells),)` with NaN for nulls, or None if any other cell is
        not a plain finite number.
    """
    if decimal_mark != "." and pa.types.is_string(cells.type):
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        if decimal_mark == ",":
            cells = pc.replace_substring(cells, ",", ".")
    try:
        if len(cells) > _MAX_UNTESTED_CAST_CELLS:
            cells[:_CAST_TEST_CELLS].cast(pa.float64(), safe=False)
        values = to_numpy(cells.cast(pa.float64(), safe=False))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    return None if np.isinf(values).any() else values


def parse_formatted_numbers(text: pa.Array, decimal_mark: str) -> ParsedNumbers:
    """Parse Booleans and numbers with digit grouping, units or accounting signs.

    Args:
        text: The result of `normalize_cells`.
        decimal_mark: "." or ",".

    Returns:
        Each cell's value and unit.
    """
    text = pc.if_else(pc.equal(text, "true"), "1", pc.if_else(pc.equal(text, "false"), "0", text))
    groups = pc.extract_regex(text, build_number_pattern(decimal_mark, _UNIT_PATTERN))
    opening, prefix, sign, digits, exponent, suffix, closing = groups.flatten()
    digits = pc.replace_substring_regex(digits, rf"[^\d{decimal_mark}]", "")
    mantissa = pc.replace_substring(digits, decimal_mark, ".")
    magnitude = pc.binary_join_element_wise(mantissa, exponent, "")
    values = np.array(to_numpy(magnitude.cast(pa.float64())))

    signs = pc.binary_join_element_wise(opening, sign, closing, "")
    is_negative = to_numpy(pc.is_in(signs, pa.array(["-", "−", "()"])))
    is_positive = to_numpy(pc.is_in(signs, pa.array(["", "+"])))
    values[is_negative] *= -1
    values[~(is_negative | is_positive) | np.isinf(values)] = np.nan

    units = to_numpy(pc.binary_join_element_wise(prefix, suffix, "").fill_null(""))
    is_percentage = units == "%"
    values[is_percentage] /= 100
    return ParsedNumbers(values, np.where(is_percentage, "", units))
