"""Find out whether a table's dates help to predict later rows.

A random validation split rewards a network for memorizing what happened on each date, which is
useless afterward. So two networks, with and without the time features, are trained on the earlier
rows and compared on the latest. Unless time helps there, rows outside the training period go to
networks that never saw it. Weekly and yearly cycles are available to all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from headstart.network.dataset import ArrayDataset, Matrix
from headstart.network.targets import to_output_layout
from headstart.tables.data import TrainingData, materialize_if_small
from headstart.tables.ensemble import Member, compute_logits
from headstart.tables.extrapolation import extrapolate_logits
from headstart.tables.intervals import IntervalModel
from headstart.tables.preprocessing import TablePreprocessor, TargetEncoder
from headstart.tables.preprocessing.association import compute_ranks
from headstart.tables.preprocessing.datetime import DatetimeColumn
from headstart.tables.preprocessing.ranges import FeatureRanges, list_value_features
from headstart.tables.trend import TimeTrend
from headstart.tables.validation import Score, compute_score

# The backtest runs on a sample, to bound its time.
_MAX_ROWS = 4000
_MAX_ELEMENTS = 2**23
_MIN_EARLIER_ROWS = 80
_MIN_LATER_ROWS = 20
_LATER_FRACTION = 0.2
_EARLIER_ROWS_PER_VALIDATION_ROW = 7
# A number with this rank correlation to a date measures the same time, as a decimal year does.
_MIN_TIME_CORRELATION = 0.95
# A model that hardly uses the dates cannot be harmed by them.
_MIN_TIME_IMPORTANCE = 0.01
# Time features are kept for later rows if they lower the loss by this fraction, plus the errors.
_MIN_IMPROVEMENT = 0.1
_IMPROVEMENT_STANDARD_ERRORS = 2
# A row this near the training period, relative to its length, counts as inside it.
_PERIOD_MARGIN = 0.02
_MIN_LOSS = 1e-30
_MIN_RANGE = 1e-6
_MINUTES_PER_DAY = 1440


@dataclass(frozen=True)
class Backtest:
    """The result of the comparison, and the networks for rows outside the training period.

    Attributes:
        column_name: The date column that orders the rows.
        first_date: The ISO 8601 date from which rows were held out.
        score: On those rows, of the approach that the model uses for later rows.
        loss_ratio: The loss on those rows over that on randomly held-out earlier rows.
        time_indices: The numeric features that measure time. The first is the date column's.
        trend: Their linear trend, if it predicted the latest rows best.
        members: Networks trained without them, or none if time helps.
        intervals: Those of `members`, for a regression.
    """

    column_name: str
    first_date: str
    score: Score
    loss_ratio: float
    time_indices: np.ndarray
    trend: TimeTrend | None
    members: list[Member]
    intervals: IntervalModel | None = None

    def find_outside_rows(self, preprocessor: TablePreprocessor, numbers: np.ndarray) -> np.ndarray:
        """Return the indices of the rows of scaled `numbers` outside the training period."""
        index = self.time_indices[0]
        lower, upper = (bound[index] for bound in preprocessor.scaler.compute_training_range())
        margin = _PERIOD_MARGIN * (upper - lower)
        is_outside = (numbers[:, index] < lower - margin) | (numbers[:, index] > upper + margin)
        return np.flatnonzero(is_outside)


@dataclass(frozen=True)
class FeaturesWithoutTime:
    """The features `X`, with the numeric features `time_indices` at their training median."""

    X: Matrix
    preprocessor: TablePreprocessor
    time_indices: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.X.shape

    def __getitem__(self, row_indices: Any) -> np.ndarray:
        return self.preprocessor.replace_numbers(self.X[row_indices], self.time_indices, 0)


class TrainedMembers(NamedTuple):
    """Networks that were trained anew, and their intervals."""

    members: list[Member]
    intervals: IntervalModel | None


# Trains new networks on the given rows: one if the flag is set, otherwise a small ensemble.
MemberTrainer = Callable[[TrainingData, bool], TrainedMembers]


def run_backtest(
    preprocessor: TablePreprocessor,
    target: TargetEncoder,
    data: TrainingData,
    importances: np.ndarray,
    train_members: MemberTrainer,
    rng: np.random.Generator,
) -> Backtest | None:
    """Compare the two approaches, and train the networks for later rows if they are needed.

    Args:
        preprocessor: That of the trained model.
        target: Its target encoder.
        data: Its training data.
        importances: Its importance of each column, shape (column_count,).
        train_members: Trains networks like the model's.
        rng: Draws the sample.

    Returns:
        None if the model depends on no date, or if the table has too few rows or dates.
    """
    date_indices = list_value_features(preprocessor.columns, DatetimeColumn.kind)
    if not len(date_indices) or preprocessor.schema.profile is None:
        return None
    max_rows = min(_MAX_ROWS, _MAX_ELEMENTS // preprocessor.feature_count)
    X, Y, sample_weight = data.all_rows.sample_rows(max_rows, rng).get_batch()
    time_indices = _find_time_features(preprocessor, X, date_indices, importances)
    if time_indices is None:
        return None
    times = X[:, time_indices[0]]
    cutoff = np.quantile(times, 1 - _LATER_FRACTION, method="lower")
    is_later = times > cutoff if cutoff < times.max() else times >= cutoff
    earlier_indices = rng.permutation(np.flatnonzero(~is_later))
    if len(earlier_indices) < _MIN_EARLIER_ROWS or is_later.sum() < _MIN_LATER_ROWS:
        return None

    later = ArrayDataset(X, Y, np.flatnonzero(is_later), sample_weight)
    validation_count = len(earlier_indices) // _EARLIER_ROWS_PER_VALIDATION_ROW
    validation_indices, train_indices = np.split(earlier_indices, [validation_count])
    validation = later.select_rows(validation_indices)
    earlier = TrainingData(
        later.select_rows(train_indices),
        validation,
        validation_indices,
        data.effective_feature_count,
        [validation_indices],
    )
    remove_time = partial(FeaturesWithoutTime, preprocessor=preprocessor, time_indices=time_indices)
    with_time = train_members(earlier, True).members
    without_time = train_members(_map_features(earlier, remove_time), True).members

    logits_with_time, has_trend = _predict_with_time(
        with_time, preprocessor, target, time_indices, earlier.all_rows, later
    )
    logits_without_time = compute_logits(without_time, remove_time(X), later.row_indices)
    time_helps = _is_improvement(
        _compute_row_losses(target, later, logits_with_time),
        _compute_row_losses(target, later, logits_without_time),
    )
    logits = logits_with_time if time_helps else logits_without_time
    validation_logits = compute_logits(with_time, X, validation_indices)
    validation_loss = _compute_row_losses(target, validation, validation_logits).mean()
    loss_ratio = _compute_row_losses(target, later, logits).mean() / max(validation_loss, _MIN_LOSS)

    trend = TimeTrend.fit(preprocessor, time_indices, X, Y) if time_helps and has_trend else None
    trained = TrainedMembers([], None)
    if not time_helps:
        trained = train_members(_map_features(data, remove_time), False)
    index = time_indices[0]
    scaler = preprocessor.scaler
    first_day = times[is_later].min() / scaler.gain[index] + scaler.center[index]
    return Backtest(
        preprocessor.columns[preprocessor.feature_columns[index]].name,
        str(np.datetime64(round(first_day * _MINUTES_PER_DAY), "m").astype("datetime64[D]")),
        compute_score(target, earlier, later, logits),
        float(loss_ratio),
        time_indices,
        trend,
        *trained,
    )


def _predict_with_time(
    members: list[Member],
    preprocessor: TablePreprocessor,
    target: TargetEncoder,
    time_indices: np.ndarray,
    earlier: ArrayDataset,
    later: ArrayDataset,
) -> tuple[np.ndarray, bool]:
    """Predict the `later` rows with `members`, which were trained on the `earlier` ones.

    Returns:
        Logits of shape (out_features, row_count), and whether a `TimeTrend` improved them.
    """
    X_earlier, Y_earlier, _ = earlier.get_batch()
    X_later = later.get_batch()[0]
    lower = X_earlier[:, time_indices].min(axis=0).astype(np.float64)
    upper = np.maximum(X_earlier[:, time_indices].max(axis=0), lower + _MIN_RANGE)
    ranges = FeatureRanges(time_indices, lower, upper, np.ones(len(lower), bool))
    is_linear = target.loss.output_activation == "linear"
    extrapolate = partial(
        extrapolate_logits,
        partial(compute_logits, members),
        preprocessor,
        ranges,
        X_later,
        X_later,
        continues_trends=is_linear,
    )
    logits = extrapolate()
    if not is_linear or upper[0] <= lower[0] + _MIN_RANGE:
        return logits, False
    trend = TimeTrend.fit(preprocessor, time_indices, X_earlier, Y_earlier)
    trend_logits = extrapolate(time_trend=trend)
    # A least-squares slope is more stable than a network's, so it is used unless clearly worse.
    is_worse = _is_improvement(
        _compute_row_losses(target, later, logits), _compute_row_losses(target, later, trend_logits)
    )
    return (logits, False) if is_worse else (trend_logits, True)


def _find_time_features(
    preprocessor: TablePreprocessor,
    X: np.ndarray,
    date_indices: np.ndarray,
    importances: np.ndarray,
) -> np.ndarray | None:
    """Choose the latest date column that matters, and the numbers that move with it.

    Args:
        preprocessor: Defines the features.
        X: A sample of features, shape (row_count, feature_count).
        date_indices: The features that are dates.
        importances: Shape (column_count,).

    Returns:
        Feature indices, starting with the date's; None if no date matters.
    """
    value_indices = list_value_features(preprocessor.columns)
    ranks = compute_ranks(X[:, value_indices])
    ranks = ranks - ranks.mean(axis=0)
    ranks /= np.maximum(np.linalg.norm(ranks, axis=0), _MIN_LOSS)
    for index in date_indices[np.argsort(-preprocessor.scaler.center[date_indices])]:
        correlations = ranks.T @ ranks[:, np.searchsorted(value_indices, index)]
        indices = value_indices[abs(correlations) >= _MIN_TIME_CORRELATION]
        if importances[preprocessor.feature_columns[indices]].sum() >= _MIN_TIME_IMPORTANCE:
            return np.array([index, *indices[indices != index]])
    return None


def _map_features(data: TrainingData, function: Callable[[Matrix], Matrix]) -> TrainingData:
    """Return `data` with `function` applied to the features of its datasets."""
    train = replace(data.train, X=materialize_if_small(function(data.train.X)))
    validation = data.validation
    if validation is not None:
        is_shared = validation.X is data.train.X
        validation = replace(validation, X=train.X if is_shared else function(validation.X))
    return replace(data, train=train, validation=validation)


def _compute_row_losses(
    target: TargetEncoder, dataset: ArrayDataset, logits: np.ndarray
) -> np.ndarray:
    """Return the weighted loss of each row of `dataset`, given its `logits`."""
    targets_t = to_output_layout(dataset.targets, logits)
    row_losses = target.loss.compute_loss_and_gradient_inplace(logits.copy(), targets_t)
    return row_losses * dataset.row_weights / dataset.row_weights.mean()


def _is_improvement(row_losses: np.ndarray, other_row_losses: np.ndarray) -> bool:
    """Test whether `row_losses` are substantially and significantly below `other_row_losses`."""
    improvements = (other_row_losses - row_losses) / max(other_row_losses.mean(), _MIN_LOSS)
    standard_error = improvements.std() / np.sqrt(len(improvements))
    threshold = _MIN_IMPROVEMENT + _IMPROVEMENT_STANDARD_ERRORS * standard_error
    return bool(improvements.mean() > threshold)
