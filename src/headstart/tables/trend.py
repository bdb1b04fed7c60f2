"""A linear trend in time beside a yearly cycle, which a network cannot tell apart by itself."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from headstart.tables.preprocessing import TablePreprocessor
from headstart.tables.preprocessing.datetime import DAYS_PER_YEAR, DatetimeColumn

# The slope is adjusted for the date's cycles and for this many other numeric features.
_MAX_COVARIATES = 64
_RIDGE_PENALTY = 1e-3
# In lengths of the training period. A date that is farther away is more likely a placeholder.
_MAX_DISTANCE = 8


@dataclass(frozen=True)
class TimeTrend:
    """Predicts a row outside the training period as an earlier one, plus a linear trend.

    Times are scaled numbers, and the first of each array's features is the date.

    Attributes:
        indices: The numeric features that measure time, shape (feature_count,).
        lower: Their values at the start of the training period, shape (feature_count,).
        upper: Their values at its end, shape (feature_count,).
        slopes: The change of each output per unit of the date, shape (out_features,).
        period: A year, if the date has a yearly cycle. Rows then move by whole years. Otherwise 0.
    """

    indices: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    slopes: np.ndarray
    period: float

    @classmethod
    def fit(
        cls, preprocessor: TablePreprocessor, indices: np.ndarray, X: np.ndarray, Y: np.ndarray
    ) -> Self:
        """Estimate the slope by least squares.

        Args:
            preprocessor: Defines the features.
            indices: The numeric features that measure time, starting with a date.
            X: Features, shape (row_count, feature_count).
            Y: Continuous targets, shape (row_count, out_features).
        """
        date_index = indices[0]
        column = preprocessor.columns[preprocessor.feature_columns[date_index]]
        assert isinstance(column, DatetimeColumn)
        own_indices = date_index + np.arange(column.numeric_feature_count)
        other_indices = np.setdiff1d(range(len(preprocessor.scaler.gain)), [*indices, *own_indices])
        design = X[:, [*own_indices, *other_indices[:_MAX_COVARIATES]]].astype(np.float64)
        design -= design.mean(axis=0)
        gram = design.T @ design + _RIDGE_PENALTY * np.eye(design.shape[1])
        slopes = np.linalg.solve(gram, design.T @ Y)[0]
        times = X[:, indices].astype(np.float64)
        start, end = times[[times[:, 0].argmin(), times[:, 0].argmax()]]
        year = DAYS_PER_YEAR * float(preprocessor.scaler.gain[date_index])
        return cls(indices, start, end, slopes, year if DAYS_PER_YEAR in column.periods else 0.0)

    def move_into_period(
        self, preprocessor: TablePreprocessor, features: np.ndarray, numbers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Move rows into the training period.

        Args:
            preprocessor: Recomputes the features that derive from the numbers.
            features: Shape (row_count, feature_count).
            numbers: Their scaled numbers before clipping, (row_count, numeric_feature_count).

        Returns:
            The moved `features` and `numbers`, and what the trend adds to their logits, shape
            (out_features, row_count).
        """
        start = self.lower[0]
        length = self.upper[0] - start
        times = np.nan_to_num(numbers[:, self.indices[0]])
        shifts = times - times.clip(start, start + length)
        is_moved = (shifts != 0) & (abs(shifts) < _MAX_DISTANCE * length)
        if self.period:
            shifts = np.sign(shifts) * np.ceil(abs(shifts) / self.period) * self.period
        fractions = ((times - shifts - start) / length).clip(0, 1)
        moved = self.lower + fractions[:, None] * (self.upper - self.lower)
        values = np.where(is_moved[:, None], moved, features[:, self.indices])
        numbers = numbers.copy()
        numbers[np.ix_(is_moved, self.indices)] = moved[is_moved]
        offsets = np.outer(self.slopes, np.where(is_moved, times - moved[:, 0], 0))
        return preprocessor.replace_numbers(features, self.indices, values), numbers, offsets
