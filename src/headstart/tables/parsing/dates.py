"""Parse dates and periods: 2024-01-31, 31/01/2024, 1/31/24 4:30 PM, 31 Jan 2024, 2024Q1."""

import re
from dataclasses import replace
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from headstart.tables.parsing.base import ValueParser
from headstart.tables.parsing.cells import to_numpy
from headstart.tables.parsing.durations import SECONDS_PER_DAY, parse_clock_times
from headstart.tables.parsing.formats import IMPLICIT_UTC, ColumnFormat
from headstart.tables.parsing.messages import quote_value
from headstart.tables.parsing.options import CellSource
from headstart.tables.parsing.patterns import DATE_REGEX, MONTH_NAMES, is_date

DATE_ORDERS = ("day-first", "month-first")

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
# Two-digit years follow POSIX: 69 is 1969, and 68 is 2068.
_FIRST_TWO_DIGIT_YEAR = 1969
_MONTHS_PER_QUARTER = 3
_MONTH_REGEX = re.compile("|".join(MONTH_NAMES))
_DIGITS_REGEX = re.compile(r"\d+")
# UTC offsets are looked up within the range of nanosecond timestamps, which all zones support.
_MAX_ZONE_LOOKUP_SECONDS = 9e9
# A failing Arrow cast is slow, so it is first tried on this many cells.
_CAST_TEST_CELLS = 20


class DateParser(ValueParser):
    """Parses a column as days since 1970 on the clock of one time zone.

    The training table determines the zone: that of its dtype, or its most frequent UTC offset.
    The arguments are those of `ValueParser`.
    """

    kind = "date"
    conventions = DATE_ORDERS
    convention_option = "date_order"
    converter_name = "to_datetime"

    def __init__(
        self, name: str, source: CellSource, training_format: ColumnFormat | None = None
    ) -> None:
        super().__init__(name, source, training_format)
        self._forced_convention = source.options.date_order
        self._time_zone = training_format.time_zone if training_format else None

    def get_format(self) -> ColumnFormat:
        return replace(super().get_format(), time_zone=self._time_zone)

    def _matches_cell(self, cell: str) -> bool:
        return is_date(cell)

    def _matches_sample(self, cells: pa.Array) -> bool:
        return _is_date_type(cells.type) or super()._matches_sample(cells)

    def _parse_native(self, cells: pa.Array) -> np.ndarray | None:
        if pa.types.is_string(cells.type):
            try:  # ISO 8601 without an offset
                cells.drop_null()[:_CAST_TEST_CELLS].cast(pa.timestamp("us"))
                cells = cells.cast(pa.timestamp("us"))
            except pa.ArrowInvalid:
                return None
        elif pa.types.is_date(cells.type):
            cells = cells.cast(pa.timestamp("ms"))
        elif not pa.types.is_timestamp(cells.type):
            return None
        ticks = to_numpy(cells.cast(pa.int64()))
        seconds = ticks / _TICKS_PER_SECOND[cells.type.unit]
        if cells.type.tz is None:
            return self._convert_to_days(seconds, np.full(len(seconds), np.nan))
        if self._training_format is None:
            self._time_zone = cells.type.tz
        offsets = _look_up_offsets(seconds, cells.type.tz)
        return self._convert_to_days(seconds + offsets, offsets)

    def _parse_under_both_conventions(self, text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        # Dates and times repeat more often than their combinations; each is parsed once.
        date_parts, time_parts = pc.extract_regex(text, DATE_REGEX.pattern).flatten()
        dates = date_parts.dictionary_encode(null_encoding="encode")
        times = time_parts.dictionary_encode(null_encoding="encode")
        if pc.all(pc.match_substring_regex(dates.dictionary, r"^\d\d?\.\d")).as_py():
            self._default_convention = "day-first"  # the order of locales that write 31.01.2024
        day_numbers = np.array([_parse_date(cell) for cell in dates.dictionary.to_pylist()])
        day_numbers = day_numbers.reshape(-1, 2)[to_numpy(dates.indices)]
        clock_times = pc.if_else(pc.equal(times.dictionary, ""), "0:00", times.dictionary)
        seconds_of_day, offsets = (
            values[to_numpy(times.indices)] for values in parse_clock_times(clock_times)
        )
        day_first, month_first = (
            self._convert_to_days(days * SECONDS_PER_DAY + seconds_of_day, offsets)
            for days in day_numbers.T
        )
        return day_first, month_first

    def _convert_to_days(self, seconds: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Convert local times to the column's time zone.

        Args:
            seconds: Each value's seconds since 1970 on its own clock, or NaN.
            offsets: Each value's UTC offset in seconds, or NaN if it has none.
        """
        is_present = ~np.isnan(seconds)
        has_offset = is_present & ~np.isnan(offsets)
        if self._time_zone and (is_present & ~has_offset).any():
            self._add_note(f"dates without a time zone were read as {self._time_zone} time")
        if not has_offset.any():
            return seconds / SECONDS_PER_DAY
        if self._time_zone is None and self._training_format is None:
            self._time_zone = _format_offset(pd.Series(offsets[has_offset]).mode()[0])
        if self._time_zone is None:
            self._add_note("the training table had no time zone, so dates were read as local time")
            return seconds / SECONDS_PER_DAY
        converted = seconds - offsets
        if self._time_zone != IMPLICIT_UTC:
            converted += _look_up_offsets(converted, self._time_zone)
        return np.where(has_offset, converted, seconds) / SECONDS_PER_DAY

    def _add_note(self, message: str) -> None:
        note = f"column {quote_value(self.name)}: {message}"
        if note not in self._source.notes:
            self._source.notes.append(note)


def _is_date_type(data_type: pa.DataType) -> bool:
    return pa.types.is_timestamp(data_type) or pa.types.is_date(data_type)


def _look_up_offsets(utc_seconds: np.ndarray, time_zone: str) -> np.ndarray:
    """Return the UTC offset of `time_zone`, in seconds, at each of `utc_seconds`."""
    bounded = np.nan_to_num(utc_seconds).clip(-_MAX_ZONE_LOOKUP_SECONDS, _MAX_ZONE_LOOKUP_SECONDS)
    utc_times = pd.DatetimeIndex(np.floor(bounded).astype(np.int64).astype("datetime64[s]"))
    local_times = utc_times.tz_localize("UTC").tz_convert(time_zone).tz_localize(None)
    return (local_times - utc_times).total_seconds().to_numpy()


def _format_offset(seconds: float) -> str:
    hours, minutes = divmod(round(abs(seconds) / 60), 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}" if seconds else "UTC"


def _count_days(year: str, month: int | str, day: int | str) -> float:
    """Return the days since 1970, or NaN if there is no such date."""
    full_year = int(year)
    if len(year) == 2:
        full_year = _FIRST_TWO_DIGIT_YEAR + (full_year - _FIRST_TWO_DIGIT_YEAR) % 100
    try:
        return date(full_year, int(month), int(day)).toordinal() - _EPOCH_ORDINAL
    except ValueError:
        return np.nan


def _parse_date(text: str | None) -> tuple[float, float]:
    """Parse the `date` group of `DATE_REGEX`. A period is represented by its first day.

    Returns:
        The days since 1970 under each of `DATE_ORDERS`, or NaN where the date is invalid.
    """
    if not text:
        return np.nan, np.nan
    fields = _DIGITS_REGEX.findall(text)
    if month_names := _MONTH_REGEX.findall(text):
        month = MONTH_NAMES.index(month_names[-1]) + 1
        if len(fields[0]) == 4:
            fields.reverse()
        days = _count_days(fields[-1], month, fields[0] if len(fields) > 1 else 1)
    elif len(fields) == 2:
        year, number = fields if len(fields[0]) == 4 else fields[::-1]
        days = _count_period_days(year, int(number), text)
    elif len(fields[0]) == 4:
        days = _count_days(*fields[:3])
    else:
        first, second, year = fields
        return _count_days(year, second, first), _count_days(year, first, second)
    return days, days


def _count_period_days(year: str, number: int, text: str) -> float:
    """Count the days to the quarter, ISO week or month `number`, whichever `text` denotes."""
    if "q" in text:
        return _count_days(year, _MONTHS_PER_QUARTER * (number - 1) + 1, 1)
    if "w" not in text:
        return _count_days(year, number, 1)
    try:
        return date.fromisocalendar(int(year), number, 1).toordinal() - _EPOCH_ORDINAL
    except ValueError:
        return np.nan
