"""The format of one column of the training table, and its keys in a model file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

# Field name to key in the model file. Released files contain these keys, so they never change.
FORMAT_KEYS = {
    "kind": "kind",
    "convention": "convention",
    "missing_tokens": "missing",
    "placeholders": "blanks",
    "has_unparsable": "strays",
    "has_bounds": "bounds",
    "unit": "unit",
    "time_zone": "zone",
    "keep_case": "keep_case",
    "keep_na": "keep_na",
    "part": "part",
}
# The `time_zone` of version 1 models, which read every date without an offset as UTC.
IMPLICIT_UTC = ""


@dataclass(frozen=True)
class ColumnFormat:
    """How a column was written in the training table, so that later tables parse consistently.

    Attributes:
        kind: "number", "date", "time" (of day), "duration" or "text".
        convention: The decimal mark of numbers, the order of dates or the leading unit of a
            duration such as 12:30; None if undetermined.
        missing_tokens: Lowercase tokens that the user declared to be missing values.
        placeholders: Tokens such as "pending" that occurred in place of a value.
        has_unparsable: Whether the column had data-entry errors, so that later ones are accepted.
        has_bounds: Whether numbers may be censored, as in "<20" and "100+".
        unit: The unit or currency of numbers, or "".
        time_zone: The zone name or UTC offset in which dates are expressed; None if they had none.
        keep_case: Whether text is case-sensitive.
        keep_na: Whether "NA", "null" and similar tokens are categories in a text column.
        part: The key of `TEXT_PARTS` that selects the used part of each value; None for all of it.
    """

    kind: str
    convention: str | None = None
    missing_tokens: tuple[str, ...] = ()
    placeholders: tuple[str, ...] = ()
    has_unparsable: bool = False
    has_bounds: bool = False
    unit: str = ""
    time_zone: str | None = None
    keep_case: bool = False
    keep_na: bool = False
    part: str | None = None

    def to_record(self) -> dict[str, Any]:
        """Return `kind` and the fields that differ from their defaults, by stored key."""
        defaults = vars(ColumnFormat(""))
        return {
            FORMAT_KEYS[name]: value
            for name, value in vars(self).items()
            if value != defaults[name]
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Invert `to_record`. Unknown keys are ignored, and absent or null ones get defaults."""
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, key in FORMAT_KEYS.items()
            if (value := record.get(key)) is not None
        }
        return cls(**values)


PLAIN_NUMBER_FORMAT = ColumnFormat("number")
