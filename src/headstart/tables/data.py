"""Conversion of the user's table and sample weights to training and validation datasets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from headstart.network.dataset import ArrayDataset, Matrix
from headstart.tables.preprocessing import Preprocessor, SparsePreprocessor, TablePreprocessor
from headstart.tables.preprocessing.association import TargetProbe
from headstart.tables.preprocessing.inputs import is_sparse
from headstart.tables.preprocessing.piecewise_linear import (
    PiecewiseLinearEncoder,
    select_piecewise_features,
)
from headstart.tables.preprocessing.rules import FeaturesWithRules, RuleEncoder
from headstart.tables.preprocessing.target_scores import ScoreTargets

# The preprocessor's statistics come from a sample of the rows, which is smaller for wide tables.
_MIN_SAMPLE_ROWS = 512
_MAX_SAMPLE_ROWS = 8192
_MAX_SAMPLE_ELEMENTS = 2**21
# Features up to this size (32 MiB) are expanded once, rather than for every batch.
_MAX_MATERIALIZED_ELEMENTS = 2**23
# Bounds the time that scoring on training rows takes.
_MAX_SCORED_TRAINING_ROWS = 10_000


@dataclass(frozen=True)
class TrainingData:
    """The datasets of one `fit` or `partial_fit` call.

    Attributes:
        train: The training rows.
        validation: The validation rows, if any: split off, or passed separately.
        validation_indices: The rows that were split off from the user's table.
        effective_feature_count: The preprocessor's measure of the table's width.
        folds: Disjoint alternatives for `validation_indices`, which is the first. Empty if no rows
            were split off.
    """

    train: ArrayDataset
    validation: ArrayDataset | None
    validation_indices: np.ndarray
    effective_feature_count: float
    folds: Sequence[np.ndarray] = ()

    @property
    def all_rows(self) -> ArrayDataset:
        """The training rows, and the validation rows that were split off."""
        row_indices = np.concatenate([self.train.row_indices, self.validation_indices])
        return self.train.select_rows(row_indices)

    @property
    def scored_rows(self) -> ArrayDataset:
        """The validation rows or, if there are none, a limited number of training rows."""
        if self.validation is not None:
            return self.validation
        stride = 1 + len(self.train) // _MAX_SCORED_TRAINING_ROWS
        return self.train.select_rows(self.train.row_indices[::stride])

    def select_fold(self, fold_index: int) -> Self:
        """Return the same rows, with `folds[fold_index]` split off for validation."""
        if not fold_index:
            return self
        validation_indices = self.folds[fold_index]
        row_indices = np.sort(self.all_rows.row_indices)
        train_indices = np.setdiff1d(row_indices, validation_indices, assume_unique=True)
        return replace(
            self,
            train=self.train.select_rows(train_indices),
            validation=self.train.select_rows(validation_indices),
            validation_indices=validation_indices,
        )

    def append_rules(self, rules: RuleEncoder | None) -> Self:
        """Return the same rows, with the features of `rules`, if any, after the others."""
        train = append_rules(self.train, rules)
        validation = self.validation
        if validation is not None and validation.X is self.train.X:
            validation = replace(validation, X=train.X)
        elif validation is not None:
            validation = append_rules(validation, rules)
        return replace(self, train=train, validation=validation)


def append_rules(dataset: ArrayDataset, rules: RuleEncoder | None) -> ArrayDataset:
    """Return `dataset` with the features of `rules`, if any, after its own."""
    if rules is None:
        return dataset
    return replace(dataset, X=materialize_if_small(FeaturesWithRules(dataset.X, rules)))


def validate_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    """Return `sample_weight` as a non-negative float64 array of shape (row_count,)."""
    weights = np.asarray(sample_weight, dtype=np.float64)
    if weights.shape != (row_count,) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"sample_weight must be {row_count:,} finite, non-negative numbers.")
    return weights


def select_weighted_rows(
    y: Any, row_count: int, sample_weight: Any
) -> tuple[np.ndarray, np.ndarray | None]:
    """Check the lengths of `y` and `sample_weight`, and normalize the weights.

    Args:
        y: The targets.
        row_count: The number of rows in X.
        sample_weight: Shape (row_count,), or None.

    Returns:
        The indices of the rows with nonzero weight, and float32 weights of shape (row_count,)
        whose mean over those rows is 1, or None.
    """
    target_count = len(y) if np.ndim(y) else 1
    if target_count != row_count:
        raise ValueError(
            f"X has {row_count:,} rows and y has {target_count:,}. Pass one target per row."
        )
    if sample_weight is None:
        return np.arange(row_count), None
    weights = validate_sample_weight(sample_weight, row_count)
    row_indices = np.flatnonzero(weights)
    if not len(row_indices):
        raise ValueError("Every sample weight is zero. At least one must be above zero.")
    return row_indices, (weights / weights[row_indices].mean()).astype(np.float32)


def materialize_if_small(features: Matrix) -> Matrix:
    """Return lazily expanded `features` as an array, unless that would take too much memory."""
    if features.shape[0] * features.shape[1] > _MAX_MATERIALIZED_ELEMENTS:
        return features
    return np.ascontiguousarray(features[:])


def fit_preprocessor(
    X: Any,
    Y: np.ndarray,
    train_indices: np.ndarray,
    out_features: int,
    rng: np.random.Generator,
    *,
    score_targets: ScoreTargets | None,
    expand: bool,
    incremental: bool,
) -> tuple[Preprocessor, Matrix]:
    """Fit the preprocessor that suits `X`.

    Args:
        X: A DataFrame, array or sparse matrix, shape (row_count, column_count).
        Y: Encoded targets, shape (row_count,) or (row_count, out_features).
        train_indices: The rows from which scales, frequencies and bins are estimated.
        out_features: The size of the output layer.
        rng: Draws the sample of rows.
        score_targets: If given, text and rare categories get target scores.
        expand: Whether a numeric column may yield several features.
        incremental: Whether more rows will follow.

    Returns:
        The preprocessor, and the features of all rows, shape (row_count, feature_count).
    """
    if is_sparse(X):
        return SparsePreprocessor.fit(X)
    max_rows = min(_MAX_SAMPLE_ROWS, max(_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ELEMENTS // X.shape[1]))
    sample_size = min(max_rows, len(train_indices))
    sample_indices = np.sort(rng.choice(train_indices, sample_size, replace=False))
    preprocessor, table = TablePreprocessor.fit(
        X,
        sample_indices,
        TargetProbe(Y, train_indices),
        score_targets,
        expand=expand,
        incremental=incremental,
    )
    if expand and not incremental:
        feature_indices = select_piecewise_features(
            ArrayDataset(table, Y, sample_indices), table.scaled_numbers.shape[1], out_features, rng
        )
        encoder = PiecewiseLinearEncoder.fit(table.scaled_numbers[sample_indices], feature_indices)
        preprocessor = replace(preprocessor, piecewise_encoder=encoder)
    return preprocessor, replace(table, preprocessor=preprocessor)
