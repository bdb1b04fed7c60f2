"""The stored form of a backtest. See `format` for the key maps' role."""

from typing import Any

import numpy as np

from headstart.network.format import KeyMap, decode_fields, encode_fields
from headstart.network.model_file import Arrays, Record
from headstart.tables import ensemble_format
from headstart.tables.backtest import Backtest
from headstart.tables.trend import TimeTrend
from headstart.tables.validation import Score

_BACKTEST_KEYS = {"column_name": "column", "first_date": "first_date", "loss_ratio": "loss_ratio"}
_TREND_ARRAY_KEYS = {"indices": "features", "lower": "lower", "upper": "upper", "slopes": "slopes"}
_ARRAY_PREFIX = "backtest."


def encode_backtest(backtest: Backtest, score_keys: KeyMap) -> tuple[Record, Arrays]:
    """Return the description of `backtest`, with its score under `score_keys`, and its arrays."""
    description = encode_fields(backtest, _BACKTEST_KEYS)
    description["score"] = encode_fields(backtest.score, score_keys)
    description["time_features"] = backtest.time_indices.tolist()
    if (trend := backtest.trend) is not None:
        description["trend"] = encode_fields(trend, _TREND_ARRAY_KEYS) | {"period": trend.period}
    if not backtest.members:
        return description, {}
    description["ensemble"], arrays = ensemble_format.encode_members(backtest.members)
    arrays |= ensemble_format.encode_intervals(backtest.intervals)
    return description, ensemble_format.add_prefix(_ARRAY_PREFIX, arrays)


def decode_backtest(
    description: Record, arrays: Arrays, score_keys: KeyMap, **options: Any
) -> Backtest:
    """Invert `encode_backtest`. `options` are passed to the constructor of each `Network`."""
    arrays = ensemble_format.select_by_prefix(_ARRAY_PREFIX, arrays)
    members = []
    if "ensemble" in description:
        members = ensemble_format.decode_members(description["ensemble"], arrays, **options)
    trend = None
    if record := description.get("trend"):
        trend_arrays = {name: np.array(record[key]) for name, key in _TREND_ARRAY_KEYS.items()}
        trend = TimeTrend(period=record["period"], **trend_arrays)
    return decode_fields(
        Backtest,
        description,
        _BACKTEST_KEYS,
        score=decode_fields(Score, description["score"], score_keys),
        time_indices=np.array(description["time_features"], np.int64),
        trend=trend,
        members=members,
        intervals=ensemble_format.decode_intervals(arrays),
    )
