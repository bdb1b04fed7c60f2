"""Permutation importance (Breiman): how much the loss rises when one column is shuffled."""

import numpy as np

from headstart.network.dataset import ArrayDataset
from headstart.network.targets import to_output_layout
from headstart.tables.ensemble import Member

# The forward passes are limited to this fraction of the rows that training processed. A backward
# pass costs twice a forward one, so that adds about a tenth to the time.
_ROWS_PER_TRAINING_ROW = 0.3
_MIN_TOTAL_ROWS = 4096
_MIN_ROWS = 32
_MAX_ROWS = 1024
_MAX_BATCH_ELEMENTS = 2**20


def measure_importances(
    member: Member,
    dataset: ArrayDataset,
    feature_columns: np.ndarray,
    samples_seen: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Shuffle the features of one column at a time.

    If there are too many columns for the budget, those that move the first layer least get 0.

    Args:
        member: A trained network.
        dataset: Rows that it was not trained on, if there are any.
        feature_columns: The column of each preprocessed feature, shape (feature_count,).
        samples_seen: The number of rows that training processed, counting repeats.
        rng: Draws the rows.

    Returns:
        The increase in the mean loss, shape (feature_columns.max() + 1,).
    """
    total_rows = max(int(_ROWS_PER_TRAINING_ROW * samples_seen), _MIN_TOTAL_ROWS)
    column_indices = np.unique(feature_columns)
    row_count = min(total_rows // len(column_indices), _MAX_BATCH_ELEMENTS // len(feature_columns))
    row_count = min(max(row_count, _MIN_ROWS), _MAX_ROWS, len(dataset))
    X, Y, sample_weight = dataset.get_batch(rng.permutation(dataset.row_indices)[:row_count])
    X = np.array(X, np.float32)
    if len(column_indices) * row_count > total_rows:
        influences = np.bincount(feature_columns, member.compute_feature_influences(X))
        column_indices = np.argsort(-influences, kind="stable")[: total_rows // row_count]

    loss = member.network.architecture.loss
    compute_logits = member.create_predictor()
    logits = compute_logits(X)
    targets_t = to_output_layout(Y, logits)

    def compute_mean_loss(logits_t: np.ndarray) -> float:
        row_losses = loss.compute_loss_and_gradient_inplace(logits_t, targets_t)
        return float(np.average(row_losses, weights=sample_weight))

    baseline_loss = compute_mean_loss(logits)
    importances = np.zeros(feature_columns.max() + 1)
    for column_index in column_indices:
        feature_indices = np.flatnonzero(feature_columns == column_index)
        original = X[:, feature_indices]
        # The rows are in random order, so a rotation is a permutation that moves every row.
        X[:, feature_indices] = np.roll(original, 1, axis=0)
        importances[column_index] = compute_mean_loss(compute_logits(X)) - baseline_loss
        X[:, feature_indices] = original
    return importances


def normalize_importances(importances: np.ndarray, column_count: int) -> np.ndarray:
    """Return non-negative values of shape (column_count,) that sum to 1, unless all are 0."""
    importances = np.pad(np.nan_to_num(importances).clip(0), (0, column_count - len(importances)))
    return importances / (importances.sum() or 1)
