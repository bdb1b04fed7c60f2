"""The stored form of class labels that JSON has no type for."""

import datetime
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pandas as pd

_STRING_DTYPE_KIND = "T"


class _Codec(NamedTuple):
    label_type: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


# By stored name. A subclass precedes its base class.
_CODECS = {
    "bytes": _Codec(bytes, bytes.hex, bytes.fromhex),
    "decimal": _Codec(Decimal, str, Decimal),
    "uuid": _Codec(UUID, str, UUID),
    "timestamp": _Codec(pd.Timestamp, pd.Timestamp.isoformat, pd.Timestamp),
    "datetime": _Codec(datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": _Codec(datetime.date, str, datetime.date.fromisoformat),
    "time": _Codec(datetime.time, str, datetime.time.fromisoformat),
    "timedelta": _Codec(datetime.timedelta, lambda label: str(pd.Timedelta(label)), pd.Timedelta),
    "period": _Codec(
        pd.Period,
        lambda label: [label.ordinal, label.freqstr],
        lambda fields: pd.Period(ordinal=fields[0], freq=fields[1]),
    ),
    "interval": _Codec(
        pd.Interval,
        lambda label: [*map(_encode_label, (label.left, label.right, label.closed))],
        lambda fields: pd.Interval(*map(_decode_label, fields)),
    ),
    "tuple": _Codec(
        tuple,
        lambda label: [*map(_encode_label, label)],
        lambda fields: tuple(map(_decode_label, fields)),
    ),
}


def _encode_label(label: Any) -> Any:
    if isinstance(label, float) and not np.isfinite(label):  # an open-ended interval
        return {"type": "float", "value": str(label)}
    for name, codec in _CODECS.items():
        if isinstance(label, codec.label_type):
            return {"type": name, "value": codec.encode(label)}
    return label


def _decode_label(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    decode = float if stored["type"] == "float" else _CODECS[stored["type"]].decode
    return decode(stored["value"])


def encode_labels(classes: np.ndarray) -> dict[str, Any]:
    """Return the keys "classes" and "dtype" of a target's record. Unknown types pass through."""
    dtype = classes.dtype
    return {
        "classes": [*map(_encode_label, classes.tolist())],
        "dtype": dtype.kind if dtype.kind == _STRING_DTYPE_KIND else dtype.str,
    }


def decode_labels(record: dict[str, Any]) -> np.ndarray:
    """Invert `encode_labels`."""
    classes = np.empty(len(record["classes"]), record["dtype"])
    for index, stored in enumerate(record["classes"]):
        classes[index] = _decode_label(stored)
    return classes
