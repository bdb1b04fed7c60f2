"""Parse the target column of an evaluation table, chunk by chunk, to match a trained model."""

import numpy as np
import pyarrow as pa

from headstart.io.table import TableReader
from headstart.tables.parsing.cells import canonicalize_value, normalize_text, to_numpy, trim_cells
from headstart.tables.parsing.formats import ColumnFormat
from headstart.tables.parsing.messages import quote_value
from headstart.tables.parsing.numbers import NumberParser

# Each unseen label adds a row and a column to the confusion matrix.
_MAX_UNSEEN_LABELS = 1_000


def normalize_label(label: str, *, keep_case: bool) -> str:
    """Compute the key by which class labels are matched.

    Args:
        label: The text of a cell.
        keep_case: Whether the key is case-sensitive.

    Returns:
        A key that is equal for "Yes" and " Yes.", and for "1" and "1.0", but not for "007" and "7".
    """
    return normalize_text(label) if keep_case else canonicalize_value(label)


def _differ_only_in_case(labels: list[str]) -> bool:
    """Test whether two `labels`, as a model trained from Python may have, share a key."""
    return len(set(map(canonicalize_value, labels))) < len(labels)


class RegressionTargetParser:
    """Parses a continuous target, and rejects unparsable cells.

    Args:
        name: The target column's name.
        table: The evaluation table.
        training_format: The target's format in the training table.
    """

    def __init__(self, name: str, table: TableReader, training_format: ColumnFormat) -> None:
        self.name = name
        self._parser = NumberParser(name, table, training_format)

    def parse_cells(self, cells: pa.Array, line_numbers: np.ndarray) -> np.ndarray:
        """Parse the target's next chunk.

        Args:
            cells: The target's cells in one chunk.
            line_numbers: Each cell's line number, shape `(len(cells),)`.

        Returns:
            Values of shape `(len(cells),)`, with NaN for missing targets.
        """
        values = self._parser.parse_cells(cells, line_numbers).numbers
        if self._parser.unparsable_count:
            raise ValueError(
                f"{self._parser.first_unparsable} is not a number; correct it, or declare it "
                "with --missing"
            )
        return values


class ClassLabelParser:
    """Maps cells to class indices.

    Args:
        name: The target column's name.
        table: The evaluation table.
        training_format: The target's format in the training table.
        classes: The model's classes, shape `(class_count,)`.
        labels: The text of each class in the training table.

    Attributes:
        labels: The model's labels, followed by the unseen labels found so far.
    """

    def __init__(
        self,
        name: str,
        table: TableReader,
        training_format: ColumnFormat,
        classes: np.ndarray,
        labels: list[str],
    ) -> None:
        self.name = name
        self.labels = list(labels)
        self._class_count = len(labels)
        self._keep_case = training_format.keep_case or _differ_only_in_case(labels)
        self._index_by_label = {label: index for index, label in enumerate(labels)}
        self._index_by_key = {
            normalize_label(label, keep_case=self._keep_case): index
            for index, label in enumerate(labels)
        }
        # Numeric classes are matched by value, so that 1, 1.0 and 1e0 are one class.
        is_numeric = classes.dtype.kind in "biuf"
        self._number_parser = NumberParser(name, table, training_format) if is_numeric else None
        self._index_by_value = (
            {float(value): index for index, value in enumerate(classes)} if is_numeric else {}
        )
        self._missing_tokens = table.options.get_missing_tokens(is_text=not is_numeric)

    def parse_cells(self, cells: pa.Array, line_numbers: np.ndarray) -> np.ndarray:
        """Parse the target's next chunk.

        Args:
            cells: The target's cells in one chunk.
            line_numbers: Each cell's line number, shape `(len(cells),)`.

        Returns:
            Indices into `labels` as floats of shape `(len(cells),)`, with NaN for missing targets.
        """
        encoded = trim_cells(cells).dictionary_encode()
        codes = to_numpy(encoded.indices)
        distinct_cells = encoded.dictionary.to_pylist()
        distinct_values = np.full(len(distinct_cells), np.nan)
        if self._number_parser:
            distinct_values[codes] = self._number_parser.parse_cells(cells, line_numbers).numbers
        indices = list(map(self._resolve_index, distinct_cells, distinct_values.tolist()))
        return np.array(indices, float)[codes]

    def _resolve_index(self, cell: str, value: float) -> float:
        """Look up `cell`, whose numeric value is `value` or NaN, appending it if it is unseen."""
        if cell in self._index_by_label:
            return self._index_by_label[cell]
        if value in self._index_by_value:
            return self._index_by_value[value]
        if cell.lower() in self._missing_tokens:
            return np.nan
        key = normalize_label(cell, keep_case=self._keep_case)
        if key not in self._index_by_key:
            if len(self.labels) - self._class_count == _MAX_UNSEEN_LABELS:
                raise ValueError(
                    f"the target, {quote_value(self.name)}, has over {_MAX_UNSEEN_LABELS:,} labels "
                    "unseen in training; check that the table matches the model"
                )
            self._index_by_key[key] = len(self.labels)
            self.labels.append(cell)
        return self._index_by_key[key]
