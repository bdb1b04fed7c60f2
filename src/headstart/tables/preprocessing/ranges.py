"""The training range of the scaled numbers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from headstart.tables.preprocessing.column import Column, ScalarColumn
from headstart.tables.preprocessing.datetime import DatetimeColumn
from headstart.tables.preprocessing.scaling import RobustScaler

# A value nearer to the range than this fraction of its width is left to the network.
MIN_OUTSIDE_DISTANCE = 0.05


@dataclass(frozen=True)
class FeatureRanges:
    """The training range of some scaled numbers. Each array has shape (range_count,).

    Attributes:
        indices: The numeric features.
        lower: Their smallest values.
        upper: Their largest values.
        is_time: Whether each measures time, and so stays at the edge unless it has a trend.
    """

    indices: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    is_time: np.ndarray

    @classmethod
    def from_columns(cls, columns: list[Column], scaler: RobustScaler) -> Self:
        """Select the values of `columns`, except heavy-tailed ones, whose range means little."""
        lower, upper = scaler.compute_training_range()
        indices = np.setdiff1d(list_value_features(columns), scaler.heavy_tail_indices)
        indices = indices[upper[indices] > lower[indices]]
        is_time = np.isin(indices, list_value_features(columns, DatetimeColumn.kind))
        return cls(indices, lower[indices], upper[indices], is_time)

    def mark_as_time(self, indices: np.ndarray) -> Self:
        """Return these ranges, with `is_time` also set for the features `indices`."""
        return replace(self, is_time=self.is_time | np.isin(self.indices, indices))

    def exclude_features(self, indices: np.ndarray) -> Self:
        """Return the ranges of the features other than `indices`."""
        is_kept = ~np.isin(self.indices, indices)
        return type(self)(
            self.indices[is_kept], self.lower[is_kept], self.upper[is_kept], self.is_time[is_kept]
        )

    @cached_property
    def _outside_bounds(self) -> np.ndarray:
        margin = MIN_OUTSIDE_DISTANCE * (self.upper - self.lower)
        return np.array([self.lower - margin, self.upper + margin], np.float32)

    def find_outside_rows(self, numbers: np.ndarray) -> np.ndarray:
        """Return the indices of the rows of scaled `numbers` that have a value outside a range."""
        values = numbers if len(self.indices) == numbers.shape[1] else numbers[:, self.indices]
        lower, upper = self._outside_bounds
        return np.flatnonzero(((values < lower) | (values > upper)).any(axis=1))


def list_value_features(columns: list[Column], kind: str | None = None) -> np.ndarray:
    """Return the first numeric feature of each of the scalar `columns`, or those of one `kind`."""
    counts = np.array([column.numeric_feature_count for column in columns])
    is_selected = [
        isinstance(column, ScalarColumn) and kind in (None, column.kind) for column in columns
    ]
    return (counts.cumsum() - counts)[is_selected]
