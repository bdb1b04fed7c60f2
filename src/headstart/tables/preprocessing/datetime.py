"""Columns of dates and of times of day."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from headstart.tables.parsing.durations import SECONDS_PER_DAY
from headstart.tables.parsing.table import ParsedColumn
from headstart.tables.preprocessing.column import ScalarColumn

DAYS_PER_YEAR = 365.2425
# A smaller range of phases is rounding error, as for the time of day in a column of dates.
_MIN_PHASE_RANGE = 1e-6
# Without rounding, the scaler would amplify the rounding error of a constant sine or cosine.
_PERIODIC_FEATURE_DECIMALS = 6


@dataclass(frozen=True)
class DatetimeColumn(ScalarColumn):
    """Dates: the days since 1970, then a sine and a cosine for each period.

    Attributes:
        periods: The length of each period, in the unit of the values.
        candidate_periods: Each possible period, with the range of values that it requires.
    """

    periods: list[float] = field(default_factory=list)

    kind = "date"
    # A year, a week and a day. Over a shorter range, a cycle cannot be told from a trend.
    candidate_periods: ClassVar[dict[float, float]] = {
        days: days for days in (DAYS_PER_YEAR, 7.0, 1.0)
    }

    @property
    def numeric_feature_count(self) -> int:
        return 1 + 2 * len(self.periods)

    def encode_numeric(self, values: ParsedColumn) -> list[np.ndarray]:
        features = [values.numbers]
        for period in self.periods:
            angles = 2 * np.pi * (values.numbers / period % 1)
            for function in (np.sin, np.cos):
                features.append(np.nan_to_num(function(angles)).round(_PERIODIC_FEATURE_DECIMALS))
        return features


@dataclass(frozen=True)
class TimeColumn(DatetimeColumn):
    """Times of day: the seconds since midnight, then a sine and a cosine that join its two ends."""

    kind = "time"
    candidate_periods: ClassVar[dict[float, float]] = {SECONDS_PER_DAY: SECONDS_PER_DAY / 2}


def choose_periods(
    column_class: type[DatetimeColumn], numbers: np.ndarray, incremental: bool
) -> list[float]:
    """Choose the periods that a column spans and varies in.

    Args:
        column_class: Lists the candidates.
        numbers: The parsed values, shape (row_count,), with NaN where missing.
        incremental: Whether more rows will follow, in which case every period is kept.
    """
    present = numbers[~np.isnan(numbers)]
    return [
        period
        for period, min_range in column_class.candidate_periods.items()
        if incremental
        or (np.ptp(present) > min_range and np.ptp(present % period) > _MIN_PHASE_RANGE)
    ]
