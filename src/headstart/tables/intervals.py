"""Prediction intervals, by locally weighted split conformal prediction (Lei et al.).

A model of each row's error scale is fitted to training residuals. The validation residuals, in
units of that scale, then give the half-width for any coverage.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np

from headstart.core.losses import SquaredError
from headstart.network.checks import InvalidParameterError
from headstart.network.dataset import ArrayDataset, Matrix
from headstart.tables.preprocessing.rules import RuleEncoder, RuleOptions

_SCALE_RULE_OPTIONS = RuleOptions(12, threshold_count=12, conjunction_count=12, softness=0.5)
# With fewer training rows the scale is constant.
_MIN_SCALE_ROWS = 100
_MAX_SCALE_ROWS = 2048
_MAX_SCALE_ELEMENTS = 2**21
# The scale of a single validation row matters little, and each one costs file space.
_MAX_CALIBRATION_ELEMENTS = 2**20
# Added to an error, relative to the mean, so that an exact prediction has a finite logarithm.
_ERROR_OFFSET = 0.05
_RIDGE_PENALTY = 5.0
# Training residuals misjudge the differences in scale, which the validation rows correct.
_MAX_SCALE_EXPONENT = 1.5
_CHUNK_ELEMENTS = 2**20
_EPSILON = 1e-30


@dataclass(frozen=True)
class IntervalModel:
    """The half-width is exp(`coefficients` · rules) times a quantile of `sorted_errors`.

    Errors and predictions are in the units of the encoded target.

    Attributes:
        rules: Functions of the preprocessed features, followed by the mean prediction. None if
            the scale is constant.
        coefficients: Shape (rule_count,).
        sorted_errors: Each validation row's absolute error over its scale, in ascending order,
            shape (row_count, out_features).
    """

    rules: RuleEncoder | None
    coefficients: np.ndarray
    sorted_errors: np.ndarray

    @classmethod
    def fit(
        cls,
        train: ArrayDataset,
        predict: Callable[[ArrayDataset], np.ndarray],
        validation: ArrayDataset,
        validation_predictions: np.ndarray,
        rng: np.random.Generator,
    ) -> Self:
        """Fit the scale, and calibrate it.

        Args:
            train: Training rows, none of which is in `validation`.
            predict: Returns the model's predictions for some rows, (row_count, out_features).
            validation: The rows of all folds.
            validation_predictions: Their out-of-fold predictions, (row_count, out_features).
            rng: Draws the training rows, and seeds the trees.
        """
        errors = abs(validation.targets - validation_predictions)
        rules = None
        coefficients = np.zeros(0)
        if len(train) >= _MIN_SCALE_ROWS:
            max_rows = min(_MAX_SCALE_ROWS, _MAX_SCALE_ELEMENTS // train.X.shape[1])
            sample = train.sample_rows(max(max_rows, _MIN_SCALE_ROWS), rng)
            rules, coefficients = _fit_scale(sample, predict(sample), rng)
        if rules is not None:
            log_scales = _compute_log_scales(
                rules, coefficients, validation.X, validation.row_indices, validation_predictions
            )
            slope = np.cov(log_scales, _compute_log_errors(errors), bias=True)[0, 1]
            exponent = np.clip(slope / (log_scales.var() + _EPSILON), 0, _MAX_SCALE_EXPONENT)
            coefficients = exponent * coefficients
            errors = errors / np.exp(exponent * log_scales)[:, None]
        errors = errors[:: 1 + errors.size // _MAX_CALIBRATION_ELEMENTS]
        return cls(rules, coefficients, np.sort(errors, axis=0).astype(np.float32))

    def compute_half_widths(
        self, X: Matrix, predictions: np.ndarray, coverage: float
    ) -> np.ndarray:
        """Return the distance from each prediction to the ends of its interval.

        Args:
            X: Preprocessed features, shape (row_count, feature_count).
            predictions: Shape (row_count, out_features), like the result.
            coverage: The probability that an interval contains a new row's target.

        Raises:
            ValueError: `coverage` is invalid, or too high for the number of validation rows.
        """
        if not (isinstance(coverage, Real) and 0 < coverage < 1):
            raise InvalidParameterError("coverage", "a number above 0 and below 1", coverage)
        row_count = len(self.sorted_errors)
        rank = max(math.ceil(round((row_count + 1) * coverage, 9)), 1)
        if rank > row_count:
            min_rows = math.ceil(round(coverage / (1 - coverage), 6))
            raise ValueError(
                f"coverage={coverage:g} needs at least {min_rows:,} "
                f"validation rows, and the model had {row_count:,}. Lower the coverage, or train "
                "with more rows."
            )
        log_scales = np.zeros(len(predictions))
        if self.rules is not None:
            row_indices = np.arange(len(predictions))
            log_scales = _compute_log_scales(
                self.rules, self.coefficients, X, row_indices, predictions
            )
        return np.exp(log_scales)[:, None] * self.sorted_errors[rank - 1]


def _append_prediction(X: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return np.column_stack([X, predictions.mean(axis=1).astype(np.float32)])


def _compute_log_errors(errors: np.ndarray) -> np.ndarray:
    """Map absolute errors, (row_count, out_features), to centered logarithms, (row_count,)."""
    row_errors = errors.mean(axis=1)
    log_errors = np.log(row_errors + _ERROR_OFFSET * row_errors.mean() + _EPSILON)
    return (log_errors - log_errors.mean()).astype(np.float32)


def _fit_scale(
    sample: ArrayDataset, predictions: np.ndarray, rng: np.random.Generator
) -> tuple[RuleEncoder | None, np.ndarray]:
    """Regress the logarithm of the error on rules. Return them, and their coefficients."""
    X, Y, _ = sample.get_batch()
    X = _append_prediction(X, predictions)
    log_errors = _compute_log_errors(abs(Y - predictions))
    weights = np.ones(len(X), np.float32)
    rules = RuleEncoder.fit(X, log_errors[None], weights, SquaredError(), _SCALE_RULE_OPTIONS, rng)
    if rules is None:
        return None, np.zeros(0)
    values = rules.transform(X.T).astype(np.float64)
    gram = values @ values.T + _RIDGE_PENALTY * np.eye(len(values))
    return rules, np.linalg.solve(gram, values @ log_errors)


def _compute_log_scales(
    rules: RuleEncoder,
    coefficients: np.ndarray,
    X: Matrix,
    row_indices: np.ndarray,
    predictions: np.ndarray,
) -> np.ndarray:
    """Return the logarithm of the scale of the `row_indices` of `X`, shape (row_count,)."""
    log_scales = np.empty(len(row_indices))
    chunk_rows = 1 + _CHUNK_ELEMENTS // (X.shape[1] + rules.source_indices.size)
    for start in range(0, len(row_indices), chunk_rows):
        chunk = slice(start, start + chunk_rows)
        features = _append_prediction(X[row_indices[chunk]], predictions[chunk])
        log_scales[chunk] = coefficients @ rules.transform(features.T)
    return log_scales
