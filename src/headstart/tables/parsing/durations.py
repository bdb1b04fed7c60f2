"""Parse times of day and durations: 16:30, 4:30 PM, 40:00:00, 1 days 02:00:00, 1h 30m, PT5M."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headstart.tables.parsing.base import ValueParser
from headstart.tables.parsing.cells import to_numpy
from headstart.tables.parsing.formats import ColumnFormat
from headstart.tables.parsing.patterns import CLOCK_DURATION_REGEX

SECONDS_PER_DAY = 86_400
_SECONDS_PER_HOUR = 3_600
_SECONDS_PER_MINUTE = 60

# The names of each unit, by its length in seconds, in the order that a duration lists them.
_UNIT_NAMES: dict[float, tuple[str, ...]] = {
    7 * SECONDS_PER_DAY: ("weeks", "week", "w"),
    SECONDS_PER_DAY: ("days", "day", "d"),
    _SECONDS_PER_HOUR: ("hours", "hour", "hrs", "hr", "h"),
    _SECONDS_PER_MINUTE: ("minutes", "minute", "mins", "min", "m"),
    1: ("seconds", "second", "secs", "sec", "s"),
    0.001: ("ms",),
}
SECONDS_BY_UNIT = {name: seconds for seconds, names in _UNIT_NAMES.items() for name in names}
_UNIT_DURATION_REGEX = re.compile(
    "^(?P<sign>-?)p?"
    + "".join(
        rf"(?:t?(?P<{names[0]}>\d+(?:[.,]\d+)?) ?(?:{'|'.join(names)}),? ?)?"
        for names in _UNIT_NAMES.values()
    )
    + "$"
)
_CLOCK_TIME_PATTERN = (
    r"^(?P<hours>\d\d?)(?::?(?P<minutes>\d\d)(?::?(?P<seconds>\d\d(?:[.,]\d+)?))?)?"
    r" ?(?:(?P<half>[ap])\.?m\.?)? ?(?P<utc>z|utc|gmt)?"
    r"(?:(?P<sign>[+-])(?P<offset_hours>\d\d?)(?::?(?P<offset_minutes>\d\d))?)?(?: [a-z]{1,5})?$"
)
_TWELVE_HOUR_REGEX = re.compile(r"^\d\d?(?::\d\d){0,2} ?[ap]\.?m\.?$")
_TIME_OF_DAY_PATTERN = rf"{_TWELVE_HOUR_REGEX.pattern}|^[012]?\d:\d\d(?::\d\d(?:[.,]\d+)?)?$"


def _to_floats(digits: pa.Array) -> np.ndarray:
    """Convert a regex group to floats: 0 where it is empty, and NaN where the regex failed."""
    digits = pc.if_else(pc.equal(digits, ""), "0", pc.replace_substring(digits, ",", "."))
    return to_numpy(digits.cast(pa.float64()))


def _is_one_of(group: pa.Array, *values: str) -> np.ndarray:
    return to_numpy(pc.is_in(group, pa.array(values)))


def parse_clock_times(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Parse times of day, with optional AM or PM and UTC offset.

    Args:
        text: Normalized cells.

    Returns:
        The seconds since midnight, or NaN, and the UTC offset in seconds, or NaN if there is
        none. Each has shape `(len(text),)`.
    """
    groups = pc.extract_regex(text, _CLOCK_TIME_PATTERN).flatten()
    hours, minutes, seconds = map(_to_floats, groups[:3])
    half, utc, sign, offset_hours, offset_minutes = groups[3:]
    hours = np.where(_is_one_of(half, "a", "p"), hours % 12, hours) + 12 * _is_one_of(half, "p")
    totals = hours * _SECONDS_PER_HOUR + minutes * _SECONDS_PER_MINUTE + seconds
    totals[(totals > SECONDS_PER_DAY) | (minutes >= 60) | (seconds >= 61)] = np.nan

    offsets = _to_floats(offset_hours) * _SECONDS_PER_HOUR
    offsets += _to_floats(offset_minutes) * _SECONDS_PER_MINUTE
    offsets[_is_one_of(sign, "-")] *= -1
    offsets[~(_is_one_of(sign, "+", "-") | _is_one_of(utc, "z", "utc", "gmt"))] = np.nan
    return totals, offsets


def convert_to_seconds(cells: pa.Array) -> np.ndarray | None:
    """Convert an Arrow array of durations or times to float64 seconds; None for other types."""
    if pa.types.is_time(cells.type):
        cells = cells.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
    return to_numpy(cells) / np.timedelta64(1, "s") if pa.types.is_duration(cells.type) else None


class DurationParser(ValueParser):
    """Parses a column of times of day or durations as seconds.

    Two fields such as 12:30 are hours and minutes, unless the training column also has three
    fields or a fraction of a second, as race times do.
    """

    kind = "duration"
    conventions = ("hours", "minutes")
    _is_time_of_day = True

    def get_format(self) -> ColumnFormat:
        return replace(super().get_format(), kind="time" if self._is_time_of_day else "duration")

    def _matches_cell(self, cell: str) -> bool:
        regexes = (CLOCK_DURATION_REGEX, _TWELVE_HOUR_REGEX, _UNIT_DURATION_REGEX)
        return any(regex.match(cell) for regex in regexes)

    def _matches_sample(self, cells: pa.Array) -> bool:
        return pa.types.is_temporal(cells.type) or super()._matches_sample(cells)

    def _parse_native(self, cells: pa.Array) -> np.ndarray | None:
        self._is_time_of_day &= not pa.types.is_duration(cells.type)
        return convert_to_seconds(cells)

    def _parse_under_both_conventions(self, text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        values = self._parse_clock_durations(text)
        if np.isnan(values).sum() > text.null_count:
            is_twelve_hour = pc.match_substring_regex(text, _TWELVE_HOUR_REGEX.pattern)
            values = np.fmax(values, parse_clock_times(pc.if_else(is_twelve_hour, text, None))[0])
            values = np.fmax(values, _parse_unit_durations(text))
        is_parsed = ~np.isnan(values)
        is_clock_time = pc.match_substring_regex(text.filter(is_parsed), _TIME_OF_DAY_PATTERN)
        self._is_time_of_day &= (
            pc.all(is_clock_time, min_count=0).as_py()
            and self._default_convention != "minutes"
            and bool((values[is_parsed] <= SECONDS_PER_DAY).all())
        )
        return values, values

    def _parse_clock_durations(self, text: pa.Array) -> np.ndarray:
        groups = pc.extract_regex(text, CLOCK_DURATION_REGEX.pattern).flatten()
        sign, days, first, second, third = groups
        has_two_fields = _is_one_of(third, "")
        has_days = ~_is_one_of(days, "")
        day_counts, hours, minutes, seconds = map(_to_floats, (days, first, second, third))
        if self._training_format is None:
            has_three_fields = ~has_two_fields & ~np.isnan(hours)
            # 59:30 beside 1:02:30; a time of day that omits zero seconds has no first field of 25.
            is_race_time = has_three_fields.any() and (hours[has_two_fields] > 24).any()
            has_fraction = (minutes[has_two_fields] % 1 > 0).any()
            self._default_convention = "minutes" if is_race_time or has_fraction else "hours"
        clock_seconds = hours * _SECONDS_PER_HOUR + minutes * _SECONDS_PER_MINUTE + seconds
        if self._default_convention == "minutes":
            clock_seconds[has_two_fields] /= _SECONDS_PER_MINUTE
        clock_seconds[(minutes >= 60) | (seconds >= 60)] = np.nan
        # In "-1 days +23:00:00", the sign applies to the days only.
        signs = np.where(_is_one_of(sign, "-"), -1, 1)
        day_seconds = day_counts * SECONDS_PER_DAY
        return np.where(has_days, signs * day_seconds + clock_seconds, signs * clock_seconds)


def _parse_unit_durations(text: pa.Array) -> np.ndarray:
    """Parse normalized cells such as "1h 30m" and "p1dt2h" as seconds, or NaN."""
    sign, *amounts = pc.extract_regex(text, _UNIT_DURATION_REGEX.pattern).flatten()
    seconds = np.array(list(_UNIT_NAMES)) @ np.array([_to_floats(amount) for amount in amounts])
    # Without a "t", the ISO 8601 unit "m" is a month, which has no fixed length.
    is_invalid = pc.match_substring_regex(text, r"^\D*$|^-?p[^t]*m").fill_null(True)
    seconds[to_numpy(is_invalid)] = np.nan
    return np.where(_is_one_of(sign, "-"), -seconds, seconds)
