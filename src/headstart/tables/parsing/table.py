"""Parsed columns and tables: what the parser passes to the preprocessor."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from headstart.tables.parsing.formats import ColumnFormat

_NO_NUMBERS = np.empty(0)
_NO_CODES = np.empty(0, np.int64)


@dataclass(frozen=True)
class ParsedColumn:
    """The values of one column: numbers, text, or numbers with tokens in some rows.

    Attributes:
        format: The format under which the cells were parsed.
        numbers: Shape (row_count,), with NaN where missing; empty for text. Dates are days since
            1970 on the clock of `format.time_zone`. Times of day and durations are seconds.
        codes: Each row's index into `keys`, shape (row_count,); empty if there are no keys.
        keys: Normalized strings, which may repeat or be unused. "" is a missing text value, or a
            row of numbers without a token. Tokens are words such as "pending", and "<" and ">"
            for censored numbers.
        note: A message about unparsable cells, or "".
        alternative: For zero-padded digits, which are parsed as text, their values as numbers.
    """

    format: ColumnFormat
    numbers: np.ndarray = field(default_factory=lambda: _NO_NUMBERS)
    codes: np.ndarray = field(default_factory=lambda: _NO_CODES)
    keys: list[str] = field(default_factory=list)
    note: str = ""
    alternative: "ParsedColumn | None" = None

    @property
    def is_text(self) -> bool:
        return self.format.kind == "text"

    def count_keys(self) -> Counter[str]:
        """Count the rows that have each key."""
        counts: Counter[str] = Counter()
        row_counts = np.bincount(self.codes, minlength=len(self.keys)).tolist()
        for key, row_count in zip(self.keys, row_counts, strict=True):
            if row_count:
                counts[key] += row_count
        return counts

    def compute_groups(self) -> np.ndarray:
        """Return integers of shape (row_count,) that are equal where the rows' keys are equal."""
        indices: dict[str, int] = {}
        return np.array([indices.setdefault(key, len(indices)) for key in self.keys])[self.codes]

    def select_rows(self, rows: Any) -> "ParsedColumn":
        """Return the rows that `rows`, a slice, a mask or indices, selects."""
        return replace(
            self,
            numbers=self.numbers[rows] if len(self.numbers) else self.numbers,
            codes=self.codes[rows] if len(self.codes) else self.codes,
            alternative=self.alternative and self.alternative.select_rows(rows),
        )


@dataclass(frozen=True)
class ParsedTable:
    """Parsed columns of equal length.

    Attributes:
        names: Each column's name, or its one-based position if the table has no names.
        columns: One entry per name. At prediction time, an unused column is `UNUSED_COLUMN`.
        row_count: The number of rows.
        has_names: Whether `names` are the user's strings.
        has_integer_labels: Whether `names` are the integer labels of a DataFrame.
        generated_names: The names that a file reader made up for columns with an empty heading.
        notes: Messages about what the parser reinterpreted.
        matrix: The same values as one numeric array of `shape`, if the user passed them so.
    """

    names: list[str]
    columns: list[ParsedColumn]
    row_count: int
    has_names: bool = True
    has_integer_labels: bool = False
    generated_names: Collection[str] = ()
    notes: Collection[str] = ()
    matrix: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_count, len(self.names)

    def select_rows(self, rows: Any) -> "ParsedTable":
        """Return the rows that `rows`, a slice, a mask or indices, selects."""
        columns = [column.select_rows(rows) for column in self.columns]
        row_count = len(np.broadcast_to(0, self.row_count)[rows])
        return replace(self, columns=columns, row_count=row_count, matrix=None)


UNUSED_COLUMN = ParsedColumn(ColumnFormat("text"))
