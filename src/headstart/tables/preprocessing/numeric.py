"""Numeric columns."""

from dataclasses import dataclass

import numpy as np

from headstart.tables.parsing.table import ParsedColumn
from headstart.tables.preprocessing.column import ScalarColumn


@dataclass(frozen=True)
class NumericColumn(ScalarColumn):
    """Numbers, booleans or durations in seconds: one numeric feature."""

    kind = "number"

    @property
    def numeric_feature_count(self) -> int:
        return 1

    def encode_numeric(self, values: ParsedColumn) -> list[np.ndarray]:
        return [values.numbers]
