"""Test whether a grouping of rows is associated with the target, before it is discarded."""

from functools import cached_property

import numpy as np
import pandas as pd

# About one false positive in 4,000 tests. A false positive only keeps a useless distinction.
MIN_Z_SCORE = 3.5
# These bound the time of a test.
_MAX_ROWS = 50_000
_MAX_OUTPUTS = 16
_MAX_COVARIATES = 64
# The covariates may use up only a small part of the degrees of freedom.
_MIN_ROWS_PER_COVARIATE = 10
_MAX_COVARIATE_DEVIATION = 5
# Few bins detect a trend, and many bins a curve.
_BIN_COUNTS = (3, 16)
_MIN_ROWS_PER_BIN = 3
# Relative to the total sum of squares; anything smaller is rounding error.
_MIN_RELATIVE_VARIANCE = 1e-9


def compute_anova_z_score(responses: np.ndarray, groups: np.ndarray, parents: np.ndarray) -> float:
    """Run a nested analysis of variance on each response, and return the most significant result.

    Args:
        responses: Shape (row_count, response_count).
        groups: Integers of shape (row_count,). Each group lies within one parent.
        parents: Integers of shape (row_count,); only differences within a parent count.

    Returns:
        The F statistic as a z-score, by Paulson's cube-root approximation; 0 if it is undefined.
    """
    within_groups, group_count = _sum_squared_deviations(responses, groups)
    within_parents, parent_count = _sum_squared_deviations(responses, parents)
    numerator_df = group_count - parent_count
    denominator_df = len(responses) - group_count
    if min(numerator_df, denominator_df) < 1:
        return 0.0
    min_variance = _MIN_RELATIVE_VARIANCE * (responses**2).sum(axis=0) + np.finfo(float).tiny
    ratios = (within_parents - within_groups) / np.maximum(within_groups, min_variance)
    root = np.cbrt(max(ratios.max(), 0) * denominator_df / numerator_df)
    numerator_variance = 2 / (9 * numerator_df)
    denominator_variance = 2 / (9 * denominator_df)
    mean = (1 - denominator_variance) * root - (1 - numerator_variance)
    return float(mean / np.sqrt(denominator_variance * root**2 + numerator_variance))


def _sum_squared_deviations(responses: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, int]:
    """Return each response's sum of squares around its group means, and the group count."""
    codes, uniques = pd.factorize(groups)
    counts = np.bincount(codes)
    means = np.column_stack([np.bincount(codes, response) / counts for response in responses.T])
    return ((responses - means[codes]) ** 2).sum(axis=0), len(uniques)


def compute_ranks(matrix: np.ndarray) -> np.ndarray:
    """Return each column's ranks, scaled to about [−0.5, 0.5]. NaN becomes 0."""
    return (pd.DataFrame(matrix).rank(pct=True) - 0.5).fillna(0).to_numpy()


def bin_by_quantile(numbers: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the quantile bin of each of `numbers`, shape (row_count,). NaN has its own bin."""
    bins = np.floor(pd.Series(numbers).rank(pct=True, method="min").to_numpy() * bin_count)
    return np.nan_to_num(bins.clip(0, bin_count - 1), nan=-1).astype(np.int64)


class TargetProbe:
    """Tests groupings against the target, on training rows only.

    The target is tested both as it is and after a linear fit to the numeric columns, which reveals
    an effect that stronger ones would hide. Nothing is computed until the first test.

    Args:
        Y: Class indices, shape (row_count,), or a matrix, shape (row_count, out_features).
        train_indices: The rows that may be used.

    Attributes:
        covariates: The numeric columns, each of shape (row_count,). Set it before the first test.
    """

    def __init__(self, Y: np.ndarray, train_indices: np.ndarray) -> None:
        self._Y = Y
        self._row_indices = train_indices[:: 1 + len(train_indices) // _MAX_ROWS]
        self.covariates: list[np.ndarray] = []

    @cached_property
    def _responses(self) -> np.ndarray:
        targets = self._Y[self._row_indices]
        if is_categorical := targets.ndim == 1:
            frequent_classes = np.argsort(-np.bincount(targets))[:_MAX_OUTPUTS]
            targets = targets[:, None] == frequent_classes
        targets = targets[:, :_MAX_OUTPUTS].astype(np.float64)
        responses = [targets - targets.mean(axis=0)]
        covariate_count = min(_MAX_COVARIATES, len(targets) // _MIN_ROWS_PER_COVARIATE)
        if covariates := self.covariates[:covariate_count]:
            design = np.column_stack(
                [_standardize(values[self._row_indices]) for values in covariates]
            )
            responses.append(responses[0] - design @ np.linalg.lstsq(design, responses[0])[0])
        return np.hstack(responses) if is_categorical else compute_ranks(np.hstack(responses))

    def score_groups(self, groups: np.ndarray, parents: np.ndarray | None = None) -> float:
        """Return the z-score that `groups` differ in the target, within any `parents`.

        Args:
            groups: Integers for all rows of the table, shape (row_count,).
            parents: A coarser grouping of the same shape, or None.
        """
        groups = groups[self._row_indices]
        parents = np.zeros_like(groups) if parents is None else parents[self._row_indices]
        return compute_anova_z_score(self._responses, groups, parents)

    def score_numbers(self, numbers: np.ndarray) -> float:
        """Return the z-score that the target depends on `numbers`, shape (row_count,)."""
        numbers = numbers[self._row_indices]
        max_bin_count = max(2, len(numbers) // _MIN_ROWS_PER_BIN)
        parents = np.isnan(numbers)
        return max(
            compute_anova_z_score(
                self._responses, bin_by_quantile(numbers, min(count, max_bin_count)), parents
            )
            for count in _BIN_COUNTS
        )


def _standardize(values: np.ndarray) -> np.ndarray:
    """Return `values` centered, scaled and clipped, with 0 for each one that is not finite."""
    is_finite = np.isfinite(values)
    standardized = np.zeros(len(values))
    finite = values[is_finite].astype(np.float64)
    if len(finite) and finite.min() < finite.max():
        finite /= abs(finite).max()
        deviations = (finite - finite.mean()) / finite.std()
        standardized[is_finite] = deviations.clip(
            -_MAX_COVARIATE_DEVIATION, _MAX_COVARIATE_DEVIATION
        )
    return standardized - standardized.mean()
