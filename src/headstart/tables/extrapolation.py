"""Prediction outside the training range: a linear trend continues, and anything else levels off.

A network's own slope beyond its data is arbitrary. So each such row is also predicted at four
points inside the range, and the line through them is continued if they lie on one.
"""

from collections.abc import Callable

import numpy as np

from headstart.tables.preprocessing import TablePreprocessor
from headstart.tables.preprocessing.ranges import MIN_OUTSIDE_DISTANCE, FeatureRanges
from headstart.tables.trend import TimeTrend

# Distances beyond the range are in units of its width. A trend fades out between these two, since
# a value so far away is more likely an error.
_MAX_TREND_DISTANCE = 4
_OUTLIER_DISTANCE = 8
# The evenly spaced distances from the edge at which the slope is measured.
_PROBE_DISTANCES = np.linspace(0.05, 0.95, 4)
# The ratio of the smallest slope to the largest: a curve up to the first, a line from the second.
_CURVED_SLOPE_RATIO = 0.5
_LINEAR_SLOPE_RATIO = 0.7
# Along a curve, the network's own extrapolation is limited to this multiple of the last slope.
_MAX_SLOPE_GROWTH = 2
_MIN_SLOPE = 1e-30

# Maps features, shape (row_count, feature_count), to logits, shape (out_features, row_count).
Predictor = Callable[[np.ndarray], np.ndarray]


def extrapolate_logits(
    predict: Predictor,
    preprocessor: TablePreprocessor,
    ranges: FeatureRanges,
    features: np.ndarray,
    numbers: np.ndarray,
    *,
    continues_trends: bool,
    time_trend: TimeTrend | None = None,
) -> np.ndarray:
    """Predict rows that are outside `ranges`.

    Args:
        predict: The model.
        preprocessor: Recomputes the features that derive from the numbers.
        ranges: The training range.
        features: The rows' features, shape (row_count, feature_count).
        numbers: Their scaled numbers before clipping, shape (row_count, numeric_feature_count).
        continues_trends: Whether the logits are the target itself, so that a line may continue.
        time_trend: If given, it replaces the line for the features that measure time.

    Returns:
        Logits of shape (out_features, row_count).
    """
    if time_trend is not None:
        features, numbers, trend = time_trend.move_into_period(preprocessor, features, numbers)
        return trend + extrapolate_logits(
            predict, preprocessor, ranges, features, numbers, continues_trends=continues_trends
        )

    def predict_at(values: np.ndarray) -> np.ndarray:
        return predict(preprocessor.replace_numbers(features, ranges.indices, values))

    clipped = features[:, ranges.indices]
    edge = clipped.clip(ranges.lower, ranges.upper)
    logits = predict_at(np.where(ranges.is_time, edge, clipped))
    widths = ranges.upper - ranges.lower
    offsets = np.nan_to_num((numbers[:, ranges.indices] - edge) / widths)
    offsets = offsets.clip(-_OUTLIER_DISTANCE, _OUTLIER_DISTANCE)
    is_followed = abs(offsets) > MIN_OUTSIDE_DISTANCE
    if not (continues_trends and is_followed.any()):
        return logits

    offsets = np.where(is_followed, offsets, 0)
    distances = abs(offsets).max(axis=1)
    # One step of this vector moves the farthest feature by the width of its range.
    directions = widths * offsets / np.maximum(distances, MIN_OUTSIDE_DISTANCE)[:, None]
    origin = np.where(is_followed | ranges.is_time, edge, clipped)
    probes = np.array([predict_at(origin - step * directions) for step in _PROBE_DISTANCES])
    slopes = np.diff(probes, axis=0) / -np.diff(_PROBE_DISTANCES)[:, None, None]
    mean_slopes = slopes.mean(axis=0)
    ratios = (slopes * np.sign(mean_slopes)).min(axis=0) / (abs(slopes).max(axis=0) + _MIN_SLOPE)
    weights = np.interp(ratios, (_CURVED_SLOPE_RATIO, _LINEAR_SLOPE_RATIO), (0, 1))
    weights *= np.interp(distances, (_MAX_TREND_DISTANCE, _OUTLIER_DISTANCE), (1, 0))
    lines = probes[0] + mean_slopes * (_PROBE_DISTANCES[0] + distances)
    max_changes = _MAX_SLOPE_GROWTH * abs(slopes[0]) * (_PROBE_DISTANCES[0] + distances.clip(0, 1))
    curves = np.where(
        distances > 0, logits.clip(probes[0] - max_changes, probes[0] + max_changes), logits
    )
    return curves + weights * (lines - curves)
