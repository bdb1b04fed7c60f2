"""Detect columns whose values at prediction time differ from those in training."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from headstart.tables.parsing.messages import quote_value

# The rows of a table that are inspected, evenly spaced. It bounds the cost on a large table.
MAX_INSPECTED_ROWS = 1024
# The typical range excludes this fraction of the training values at each end.
_TAIL_FRACTION = 0.01
# A value is extreme beyond the training range by this fraction of its width.
_EXTREME_MARGIN = 0.5
_MIN_EXTREME_FRACTION = 0.1
# Fewer values are not reported, unless they are extreme and the table has no others.
_MIN_REPORTED_COUNT = 5
# Atypical or missing values must exceed their expected fraction by both of these.
_MIN_EXCESS_FRACTION = 0.25
_MIN_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class TrainingProfile:
    """The distribution of each used column in training. Each array has shape (column_count,).

    A text column is summarized as 0 for a known category and 1 for any other.

    Attributes:
        minimum: The smallest value.
        maximum: The largest value.
        lower_quantile: The lower end of the typical range.
        upper_quantile: Its upper end.
        atypical_fraction: The fraction of new rows that is expected outside the typical range.
        missing_fraction: The fraction of missing values.
    """

    minimum: np.ndarray
    maximum: np.ndarray
    lower_quantile: np.ndarray
    upper_quantile: np.ndarray
    atypical_fraction: np.ndarray
    missing_fraction: np.ndarray

    @classmethod
    def fit(
        cls, samples: np.ndarray, minimum: np.ndarray, maximum: np.ndarray, kinds: list[str]
    ) -> Self:
        """Summarize the training table.

        Args:
            samples: Some rows, shape (row_count, column_count), with NaN where missing. A text
                value is 1 if it would be unknown without its own row.
            minimum: The minimum over all rows, shape (column_count,).
            maximum: The maximum over all rows, shape (column_count,).
            kinds: Each column's `ColumnFormat.kind`.
        """
        is_text = np.array(kinds) == "text"
        is_date = np.array(kinds) == "date"
        present_counts = (~np.isnan(samples)).sum(axis=0)
        last_indices = np.maximum(present_counts - 1, 0)
        tail_counts = (_TAIL_FRACTION * last_indices).astype(int)
        quantiles = np.take_along_axis(
            np.sort(samples, axis=0), np.array([tail_counts, last_indices - tail_counts]), axis=0
        )
        # Later dates are expected, so only extreme ones are reported.
        quantiles[:, is_date] = np.finfo(float).max * np.array([[-1], [1]])
        quantiles[:, is_text] = 0
        tail_fractions = 2 * (tail_counts + 1) / (present_counts + 1)
        return cls(
            minimum=np.nan_to_num(minimum),
            maximum=np.nan_to_num(maximum),
            lower_quantile=np.nan_to_num(quantiles[0]),
            upper_quantile=np.nan_to_num(quantiles[1]),
            atypical_fraction=np.where(is_text, (samples == 1).mean(axis=0), tail_fractions),
            missing_fraction=1 - present_counts / len(samples),
        )

    @cached_property
    def extreme_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The values below and above which a value is extreme."""
        with np.errstate(over="ignore"):
            margin = _EXTREME_MARGIN * (self.maximum - self.minimum)
            return self.minimum - margin, self.maximum + margin


class DriftMonitor:
    """Counts unusual values over the chunks of one table.

    Args:
        profile: The training distribution.
    """

    def __init__(self, profile: TrainingProfile) -> None:
        self._profile = profile
        self._row_count = 0
        # The extreme, atypical and missing values of each column.
        self._counts = np.zeros((3, len(profile.minimum)))

    def add_rows(self, samples: np.ndarray, row_count: int) -> None:
        """Count `samples`, shape (sample_count, column_count), which represent `row_count` rows."""
        if not len(samples):
            return
        profile = self._profile
        lower_bound, upper_bound = profile.extreme_bounds
        weight = row_count / len(samples)
        self._row_count += row_count
        self._counts[0] += weight * ((samples < lower_bound) | (samples > upper_bound)).sum(axis=0)
        is_atypical = (samples < profile.lower_quantile) | (samples > profile.upper_quantile)
        self._counts[1] += weight * is_atypical.sum(axis=0)
        self._counts[2] += weight * np.isnan(samples).sum(axis=0)

    def list_messages(self, names: list[str], kinds: list[str]) -> list[str]:
        """Describe each column that differs, given the `names` and `kinds` of the used columns."""
        if self._row_count < _MIN_REPORTED_COUNT and not self._counts[0].any():
            return []
        profile = self._profile
        extreme, atypical, missing = self._counts / self._row_count
        min_count = min(_MIN_REPORTED_COUNT, self._row_count)
        is_extreme = (extreme >= _MIN_EXTREME_FRACTION) & (self._counts[0] >= min_count)
        is_atypical = self._exceeds_expectation(atypical, profile.atypical_fraction)
        is_missing = self._exceeds_expectation(missing, profile.missing_fraction)
        messages = []
        for index in np.flatnonzero(is_extreme | is_atypical | is_missing).tolist():
            if is_missing[index]:
                expected = profile.missing_fraction[index]
                problem = f"{missing[index]:.0%} of the values are missing, against {expected:.0%}"
                problem += " in training"
            elif kinds[index] == "text":
                problem = f"{atypical[index]:.0%} of the values are categories unseen in training"
            else:
                fraction = atypical[index] if is_atypical[index] else extreme[index]
                problem = f"{fraction:.0%} of the values are out of range; "
                problem += self._describe_range(index, kinds[index])
            messages.append(f"column {quote_value(names[index])}: {problem}")
        return messages

    def _exceeds_expectation(self, fractions: np.ndarray, expected: np.ndarray) -> np.ndarray:
        standard_errors = np.sqrt(abs(expected * (1 - expected)) / self._row_count)
        min_excess = np.maximum(_MIN_EXCESS_FRACTION, _MIN_STANDARD_ERRORS * standard_errors)
        has_enough_rows = np.round(fractions * self._row_count) >= _MIN_REPORTED_COUNT
        return has_enough_rows & (fractions > expected + min_excess)

    def _describe_range(self, index: int, kind: str) -> str:
        profile = self._profile
        if kind == "date":
            days = np.array([profile.minimum[index], profile.maximum[index]])
            first, last = np.floor(days).astype(np.int64).astype("datetime64[D]")
            return f"the training dates were from {first} to {last}"
        return (
            f"nearly all training values were from {profile.lower_quantile[index]:.6g} to "
            f"{profile.upper_quantile[index]:.6g}, so check the units"
        )
