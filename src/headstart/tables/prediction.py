"""The logits and intervals of a trained model, inside and outside the training range."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from headstart.network.dataset import Matrix
from headstart.tables.backtest import Backtest, FeaturesWithoutTime
from headstart.tables.ensemble import Member, compute_logits
from headstart.tables.extrapolation import extrapolate_logits
from headstart.tables.intervals import IntervalModel
from headstart.tables.preprocessing.dense import EncodedTable
from headstart.tables.preprocessing.ranges import FeatureRanges
from headstart.tables.trend import TimeTrend

# Bounds the memory of the expanded features of rows that are extrapolated.
_CHUNK_ELEMENTS = 2**22


@dataclass(frozen=True)
class _RowView:
    """The rows `row_indices` of the features `X`."""

    X: Matrix
    row_indices: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.row_indices), self.X.shape[1]

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.X[self.row_indices[rows]]


def _select_backtest_rows(
    backtest: Backtest | None, features: Matrix
) -> tuple[np.ndarray, Matrix] | None:
    """Return the rows that the members of `backtest` predict, and their features; None if none."""
    if backtest is None or not backtest.members:
        return None
    assert isinstance(features, EncodedTable)
    preprocessor = features.preprocessor
    row_indices = backtest.find_outside_rows(preprocessor, features.scaled_numbers)
    if not len(row_indices):
        return None
    rows = _RowView(features, row_indices)
    return row_indices, FeaturesWithoutTime(rows, preprocessor, backtest.time_indices)


def predict_logits(
    members: list[Member], backtest: Backtest | None, features: Matrix
) -> np.ndarray:
    """Predict new rows.

    Args:
        members: The model's networks.
        backtest: Has the networks for rows outside the training period, if there are any.
        features: The result of the preprocessor's `transform`.

    Returns:
        Logits of shape (out_features, row_count).
    """
    # Only a preprocessor with a profile knows the training range.
    if not isinstance(features, EncodedTable) or features.preprocessor.schema.profile is None:
        return compute_logits(members, features)
    ranges = features.preprocessor.ranges
    trend = None
    if backtest is not None:
        trend = backtest.trend
        ranges = ranges.mark_as_time(backtest.time_indices)
    selected = _select_backtest_rows(backtest, features)
    if backtest is None or selected is None:
        return _predict_rows(members, features, features, None, ranges, trend)

    later_indices, later_features = selected
    other_indices = np.setdiff1d(np.arange(features.shape[0]), later_indices, assume_unique=True)
    logits = np.empty((members[0].network.layers[-1], features.shape[0]))
    later_ranges = ranges.exclude_features(backtest.time_indices)
    logits[:, later_indices] = _predict_rows(
        backtest.members, features, later_features, later_indices, later_ranges
    )
    if len(other_indices):
        other_features = _RowView(features, other_indices)
        logits[:, other_indices] = _predict_rows(
            members, features, other_features, other_indices, ranges
        )
    return logits


def compute_half_widths(
    intervals: IntervalModel,
    backtest: Backtest | None,
    features: Matrix,
    predictions: np.ndarray,
    coverage: float,
) -> np.ndarray:
    """Call `IntervalModel.compute_half_widths` of the networks that made each prediction."""
    half_widths = intervals.compute_half_widths(features, predictions, coverage)
    if backtest and backtest.intervals and (selected := _select_backtest_rows(backtest, features)):
        row_indices, later_features = selected
        half_widths[row_indices] = backtest.intervals.compute_half_widths(
            later_features, predictions[row_indices], coverage
        )
    return half_widths


def _predict_rows(
    members: list[Member],
    table: EncodedTable,
    features: Matrix,
    row_indices: np.ndarray | None,
    ranges: FeatureRanges,
    trend: TimeTrend | None = None,
) -> np.ndarray:
    """Predict `features`: the `row_indices` of `table`, or all of it if those are None."""
    logits = compute_logits(members, features)
    numbers = table.scaled_numbers if row_indices is None else table.scaled_numbers[row_indices]
    is_linear = members[0].network.output == "linear"
    if not (is_linear or ranges.is_time.any()):
        return logits
    outside_rows = ranges.find_outside_rows(numbers)
    chunk_rows = 1 + _CHUNK_ELEMENTS // features.shape[1]
    for start in range(0, len(outside_rows), chunk_rows):
        rows = outside_rows[start : start + chunk_rows]
        logits[:, rows] = extrapolate_logits(
            partial(compute_logits, members),
            table.preprocessor,
            ranges,
            features[rows],
            table.scale_without_clipping(rows if row_indices is None else row_indices[rows]),
            continues_trends=is_linear,
            time_trend=trend,
        )
    return logits
