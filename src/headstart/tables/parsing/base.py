"""The logic that the number, date and duration parsers share: tokens, type checks and voting."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import ClassVar, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headstart.tables.parsing.cells import (
    MISSING_TOKENS,
    NUMERIC_MISSING_TOKENS,
    normalize_cells,
    to_numpy,
)
from headstart.tables.parsing.formats import ColumnFormat
from headstart.tables.parsing.messages import quote_value
from headstart.tables.parsing.options import CellSource
from headstart.tables.parsing.table import ParsedColumn

# Up to this fraction of a column's cells are treated as data-entry errors.
_MAX_ERROR_FRACTION = 0.05
# A column too short for that fraction to allow any error tolerates one from this length on.
_MIN_CELLS_FOR_ONE_ERROR = 5
# A few distinct tokens among many more distinct values are placeholders, however often they occur.
MAX_PLACEHOLDERS = 20
_MIN_DISTINCT_VALUES = 18
_MIN_DISTINCT_VALUES_PER_PLACEHOLDER = 3
# With at most this many, the vocabulary is closed: any other token in a later table is an error.
_MAX_CLOSED_PLACEHOLDERS = 3
# Values that rarely repeat are useless as categories, so they tolerate more unparsable cells.
_MAX_CONTINUOUS_ERROR_FRACTION = 1 / 3
_CONTINUOUS_DISTINCT_FRACTION = 0.5
_CONTINUOUS_DISTINCT_COUNT = 900
# Distinct cells tested before a full parse, which would be wasted on a text column.
TYPE_SAMPLE_SIZE = 20
_CELLS_SEARCHED_FOR_SAMPLE = 2_000
# A later table may have this many unparsable cells even where they are most of the cells so far.
_UNPARSABLE_CELL_ALLOWANCE = 20


class AmbiguousFormatError(ValueError):
    """A column's decimal mark or date order is undetermined, or changes within the column."""


class ValueParser(ABC):
    """Base class of the parsers that convert cells to numbers, consistently across chunks.

    A type may have two conventions, with most cells valid under only one. Those cells vote on the
    convention for ambiguous cells such as 1,234 and 01/02/2024. A cell that is valid under neither
    is unparsable.

    Args:
        name: The column's name in messages.
        source: The table that contains the column.
        training_format: The column's format in the training table, or None while training.

    Attributes:
        nonmissing_count: The number of cells so far that are neither missing nor known tokens.
        unparsable_count: How many of those were unparsable.
        first_unparsable: The location and text of the first unparsable cell, or "".
    """

    kind: ClassVar[str]
    conventions: ClassVar[tuple[str, str]]
    # The field of `ParseOptions` that sets the convention, and the pandas function for the type.
    convention_option: ClassVar[str]
    converter_name: ClassVar[str]

    def __init__(
        self, name: str, source: CellSource, training_format: ColumnFormat | None = None
    ) -> None:
        self.name = name
        self.nonmissing_count = 0
        self.unparsable_count = 0
        self.first_unparsable = ""
        self._source = source
        self._training_format = training_format
        self._declared_tokens = source.options.declared_tokens
        self._known_tokens = NUMERIC_MISSING_TOKENS - MISSING_TOKENS
        self._default_convention = None
        if training_format:
            self._declared_tokens = self._declared_tokens.union(training_format.missing_tokens)
            self._known_tokens = self._known_tokens.union(training_format.placeholders)
            self._default_convention = training_format.convention
        self._forced_convention: str | None = None
        self._applied_convention: str | None = None  # earlier results depend on this one
        self._votes: Counter[str] = Counter()
        self._unparsable_tokens: set[str] = set()
        self._distinct_value_count = 0  # in the chunk that has the most

    @abstractmethod
    def _parse_native(self, cells: pa.Array) -> np.ndarray | None:
        """Convert cells on a fast path, as floats with NaN for nulls; None if any cell fails."""

    @abstractmethod
    def _parse_under_both_conventions(self, text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Parse distinct normalized cells as floats or NaN, once per entry of `conventions`."""

    @abstractmethod
    def _matches_cell(self, cell: str) -> bool:
        """Test cheaply whether a trimmed, lowercase cell could be of this type."""

    @property
    def convention(self) -> str | None:
        """The forced convention, otherwise the one with the most votes, otherwise the default."""
        if self._forced_convention:
            return self._forced_convention
        majority = max(self.conventions, key=self._votes.__getitem__)
        return majority if self._votes[majority] else self._default_convention

    @property
    def matches_column(self) -> bool:
        """Whether the cells so far are of this type, apart from errors or placeholders."""
        parsed_count = self.nonmissing_count - self.unparsable_count
        min_distinct_count = min(
            _CONTINUOUS_DISTINCT_FRACTION * parsed_count, _CONTINUOUS_DISTINCT_COUNT
        )
        is_continuous = self._has_many_values and self._distinct_value_count >= min_distinct_count
        error_fraction = _MAX_CONTINUOUS_ERROR_FRACTION if is_continuous else _MAX_ERROR_FRACTION
        max_error_count = max(
            error_fraction * self.nonmissing_count,
            1 if self.nonmissing_count >= _MIN_CELLS_FOR_ONE_ERROR else 0,
        )
        return parsed_count > 0 and (
            self.unparsable_count <= max_error_count or self._has_placeholders(MAX_PLACEHOLDERS)
        )

    @property
    def _has_many_values(self) -> bool:
        return self._distinct_value_count >= _MIN_DISTINCT_VALUES

    def _has_placeholders(self, max_count: int) -> bool:
        """Test for at most `max_count` distinct unparsable tokens among many more values."""
        token_count = len(self._unparsable_tokens)
        return (
            token_count <= max_count
            and self._has_many_values
            and self._distinct_value_count >= _MIN_DISTINCT_VALUES_PER_PLACEHOLDER * token_count
        )

    def get_format(self) -> ColumnFormat:
        """Return the column format to store in the model, based on the cells so far."""
        tokens = self._unparsable_tokens
        return ColumnFormat(
            self.kind,
            self.convention,
            missing_tokens=tuple(sorted(self._declared_tokens)),
            placeholders=tuple(sorted(tokens)) if len(tokens) <= MAX_PLACEHOLDERS else (),
            has_unparsable=bool(tokens) and not self._has_placeholders(_MAX_CLOSED_PLACEHOLDERS),
        )

    def format_unparsable_note(self) -> str:
        """Return the note that unparsable cells were read as missing values, or ""."""
        if not self.unparsable_count:
            return ""
        note = f"{self.first_unparsable} is not a {self.kind} and was read as missing"
        if self.unparsable_count > 1:
            note += f", as were {self.unparsable_count - 1:,} more in its column"
        return note

    def check_unparsable_count(self) -> None:
        """Raise `ValueError` for unparsable cells, unless the training column had some too."""
        assert self._training_format is not None
        max_count = 0.0
        if self._training_format.has_unparsable:
            max_count = max(_UNPARSABLE_CELL_ALLOWANCE, self.nonmissing_count / 2)
        if self.unparsable_count > max_count:
            remedy = "leave it empty"
            if self._source.accepts_options:
                option = self._source.options.format_option("missing")
                remedy = f"declare it as a missing value with {option}"
            raise ValueError(
                f"{self.first_unparsable} is not a {self.kind} as in the training table; "
                f"correct it, or {remedy}"
            )

    def parse_cells(self, cells: pa.Array, line_numbers: np.ndarray) -> ParsedColumn:
        """Parse the column's next chunk, and update the counts.

        Args:
            cells: The column's cells in one chunk, as strings or of their own type.
            line_numbers: Each cell's line number, shape `(len(cells),)`.

        Returns:
            float64 numbers, with NaN for missing and unparsable cells, and any tokens.

        Raises:
            AmbiguousFormatError: If the convention is undetermined or changes within the column.
        """
        # A declared token such as -999 can be a valid value, so such text is normalized first.
        must_normalize = self._declared_tokens and pa.types.is_string(cells.type)
        values = None if must_normalize else self._parse_native(cells)
        tokens = None
        if values is None:
            text = normalize_cells(cells, MISSING_TOKENS | self._declared_tokens)
            is_known = pc.is_in(text, pa.array(self._known_tokens, pa.string()))
            candidates = pc.if_else(is_known, None, text)
            values = self._parse_native(candidates)
            if values is None:
                values = self._parse_formatted(candidates, cells, line_numbers)
            tokens = self._extract_tokens(text, values)
        self.nonmissing_count += int(np.count_nonzero(values == values))
        column_format = self._training_format or self.get_format()
        note = self.format_unparsable_note()
        if tokens is None or tokens.null_count == len(tokens):
            return ParsedColumn(column_format, values, note=note)
        encoded = tokens.fill_null("").dictionary_encode()
        keys = encoded.dictionary.to_pylist()
        return ParsedColumn(column_format, values, to_numpy(encoded.indices), keys, note)

    def try_parse_cells(self, cells: pa.Array, line_numbers: np.ndarray) -> ParsedColumn | None:
        """Parse cells whose type is not yet known.

        Args:
            cells: The column's first chunk, or the entire column.
            line_numbers: Each cell's line number, shape `(len(cells),)`.

        Returns:
            The result of `parse_cells`, or None if the cells are not of this type.
        """
        if not self._matches_sample(cells):
            return None
        column = self.parse_cells(cells, line_numbers)
        return column if self.matches_column else None

    def _extract_tokens(self, text: pa.Array, values: np.ndarray) -> pa.Array:
        """Return the normalized `text` of the cells whose `values` are NaN, and null elsewhere."""
        return pc.if_else(pa.array(np.isnan(values)), text, None)

    def _matches_sample(self, cells: pa.Array) -> bool:
        """Test whether at least a third of a sample of distinct cells could be of this type."""
        cells = cells.drop_null()
        cells = pc.unique(cells[:: max(1, len(cells) // _CELLS_SEARCHED_FOR_SAMPLE)])
        sample = cells[:: max(1, len(cells) // TYPE_SAMPLE_SIZE)].cast(pa.string()).to_pylist()
        tokens = {" ".join(cell.lower().split()) for cell in sample}
        tokens -= NUMERIC_MISSING_TOKENS | self._declared_tokens
        return sum(map(self._matches_cell, tokens)) >= len(tokens) / 3

    def _parse_formatted(
        self, text: pa.Array, cells: pa.Array, line_numbers: np.ndarray
    ) -> np.ndarray:
        """Parse under both conventions, and resolve the ambiguous cells by vote.

        Args:
            text: The normalized cells, with null for missing values and known tokens.
            cells: The original cells, for messages.
            line_numbers: Each cell's line number, for messages.

        Returns:
            float64 values of shape `(len(text),)`, with NaN for null and unparsable cells.
        """
        encoded = text.dictionary_encode(null_encoding="encode")
        codes = to_numpy(encoded.indices)
        distinct_values = self._parse_under_both_conventions(encoded.dictionary)
        first_values, second_values = (values[codes] for values in distinct_values)
        self._update_convention(first_values, second_values, cells, line_numbers)
        if self.convention == self.conventions[1]:
            values = np.where(np.isnan(second_values), first_values, second_values)
        else:
            values = np.where(np.isnan(first_values), second_values, first_values)

        is_unparsable = np.isnan(values) & to_numpy(text.is_valid())
        if is_unparsable.any() and not self.unparsable_count:
            self.first_unparsable = self._describe_first_cell(is_unparsable, cells, line_numbers)
        unparsable_tokens = pc.unique(text.filter(is_unparsable))
        self._unparsable_tokens.update(unparsable_tokens[: MAX_PLACEHOLDERS + 1].to_pylist())
        distinct_count = int(np.count_nonzero(~np.isnan(np.fmax(*distinct_values))))
        self._distinct_value_count = max(self._distinct_value_count, distinct_count)
        self.nonmissing_count += int(is_unparsable.sum())
        self.unparsable_count += int(is_unparsable.sum())
        return values

    def _update_convention(
        self,
        first_values: np.ndarray,
        second_values: np.ndarray,
        cells: pa.Array,
        line_numbers: np.ndarray,
    ) -> None:
        """Count a chunk's votes, and check the convention if any result depends on it.

        Args:
            first_values: The values under `conventions[0]`, NaN where invalid.
            second_values: The values under `conventions[1]`, NaN where invalid.
            cells: The original cells, for messages.
            line_numbers: Each cell's line number, for messages.
        """
        is_first_valid = ~np.isnan(first_values)
        is_second_valid = ~np.isnan(second_values)
        is_first_only = is_first_valid & ~is_second_valid
        is_second_only = is_second_valid & ~is_first_valid
        self._votes[self.conventions[0]] += int(is_first_only.sum())
        self._votes[self.conventions[1]] += int(is_second_only.sum())

        is_ambiguous = is_first_valid & is_second_valid & (first_values != second_values)
        if not (is_ambiguous.any() or self._applied_convention):
            return
        if self.convention is None:
            self._raise_convention_error(is_ambiguous, cells, line_numbers, "is ambiguous")
        is_mixed = min(self._votes.values()) > max(1, _MAX_ERROR_FRACTION * self._votes.total())
        has_changed = self._applied_convention not in (None, self.convention)
        if not self._forced_convention and (is_mixed or has_changed):
            applied_second = self._applied_convention == self.conventions[1]
            is_conflicting = is_first_only if applied_second else is_second_only
            self._raise_convention_error(
                is_conflicting, cells, line_numbers, "has a different format from the cells above"
            )
        self._applied_convention = self.convention

    def _describe_first_cell(
        self, mask: np.ndarray, cells: pa.Array, line_numbers: np.ndarray
    ) -> str:
        """Format the location and text of the first cell where `mask` is true."""
        row_index = int(mask.argmax())
        location = self._source.format_location(line_numbers[row_index])
        cell = cells[row_index].as_py()
        return f"{location}, column {quote_value(self.name)}: {quote_value(cell)}"

    def _raise_convention_error(
        self, mask: np.ndarray, cells: pa.Array, line_numbers: np.ndarray, reason: str
    ) -> NoReturn:
        """Report the first cell where `mask` is true, and how to set the convention."""
        remedy = f"convert the column with pandas.{self.converter_name}"
        if self._source.accepts_options:
            format_option = self._source.options.format_option
            options = (format_option(self.convention_option, value) for value in self.conventions)
            remedy = f"pass {' or '.join(options)}"
        description = self._describe_first_cell(mask, cells, line_numbers)
        raise AmbiguousFormatError(f"{description} {reason}; {remedy}")
