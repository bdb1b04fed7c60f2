"""The choice of validation rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from headstart.tables.settings import Settings

# A smaller table gets validation rows only if `early_stopping` asks for them.
MIN_ROWS_FOR_VALIDATION = 40
_TINY_TABLE_VALIDATION_FRACTION = 0.2
# By default one row in ten is split off, or up to one in five to reach the preferred count.
_MAX_ROWS_PER_VALIDATION_ROW = 10
_MIN_ROWS_PER_VALIDATION_ROW = 5
_PREFERRED_VALIDATION_ROWS = 300
# These bound the time and the memory of one evaluation.
_MAX_VALIDATION_ROWS = 10_000
_MAX_VALIDATION_LOGITS = 2**22
# Further folds are drawn only while this fraction of the rows stays outside all folds.
_MIN_UNVALIDATED_FRACTION = 0.3


def count_validation_rows(
    settings: Settings, row_count: int, out_features: int, incremental: bool
) -> int:
    """Decide how many rows to split off.

    Args:
        settings: The source of `early_stopping` and `validation_fraction`.
        row_count: The number of rows with nonzero weight.
        out_features: The size of the output layer.
        incremental: Whether this is `partial_fit`, which splits only on request.
    """
    if not (settings.early_stopping or (settings.early_stopping is None and not incremental)):
        return 0
    if settings.validation_fraction is not None:
        return int(np.ceil(settings.validation_fraction * row_count))
    if row_count < MIN_ROWS_FOR_VALIDATION:
        fraction = _TINY_TABLE_VALIDATION_FRACTION if settings.early_stopping else 0
        return int(np.ceil(fraction * row_count))
    count = max(
        row_count // _MAX_ROWS_PER_VALIDATION_ROW,
        min(row_count // _MIN_ROWS_PER_VALIDATION_ROW, _PREFERRED_VALIDATION_ROWS),
    )
    return min(count, _MAX_VALIDATION_ROWS, _MAX_VALIDATION_LOGITS // out_features)


def _draw_stratified_rows(Y: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw a stratified sample of rows that leaves every class at least one training row.

    Args:
        Y: Class indices, shape (row_count,), or a matrix, shape (row_count, out_features).
        count: The number of rows to draw, if that many are available.
        rng: The source of the sample.

    Returns:
        Indices into `Y`.
    """
    candidates = rng.permutation(len(Y))
    if Y.ndim == 1:
        by_class = candidates[np.argsort(Y[candidates], kind="stable")]
        candidates = by_class[1:][Y[by_class[1:]] == Y[by_class[:-1]]]
    else:
        candidates = candidates[1:]
    count = min(count, len(candidates))
    return candidates[((np.arange(count) + 0.5) * len(candidates) / max(count, 1)).astype(int)]


def _draw_groups(group_codes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw whole groups, never the largest, whose rows total about `count`.

    Args:
        group_codes: Each row's group, shape (row_count,).
        count: The number of rows to aim for.
        rng: The source of the sample.

    Returns:
        Indices into `group_codes`, which are none if there is only one group.
    """
    sizes = np.bincount(group_codes)
    candidates = rng.permutation(np.setdiff1d(np.flatnonzero(sizes), sizes.argmax()))
    if not len(candidates):
        return candidates
    group_count = 1 + abs(sizes[candidates].cumsum() - count).argmin()
    return np.flatnonzero(np.isin(group_codes, candidates[:group_count]))


def encode_groups(groups: Any, row_count: int) -> np.ndarray | None:
    """Map the user's `groups`, labels of any type or None, to codes of shape (row_count,)."""
    if groups is None:
        return None
    labels = np.asarray(groups)
    if labels.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"groups has shape {labels.shape}, but X has {row_count:,} rows. Pass one group per "
            "row."
        )
    codes, uniques = pd.factorize(labels.ravel())
    if missing_count := int((codes < 0).sum()):
        raise ValueError(
            f"groups has {missing_count:,} missing values. Give those rows a group, or drop them."
        )
    if len(uniques) < 2:
        raise ValueError(
            "groups has only one value, so no group can be split off for validation. Check that it "
            "is the right column."
        )
    return codes


def iter_folds(
    Y: np.ndarray,
    row_indices: np.ndarray,
    group_codes: np.ndarray | None,
    count: int,
    rng: np.random.Generator,
) -> Iterator[np.ndarray]:
    """Yield disjoint sets of validation rows, each sorted and not empty.

    Args:
        Y: Class indices, shape (total_rows,), or a matrix, shape (total_rows, out_features).
        row_indices: The rows to draw from, sorted.
        group_codes: The result of `encode_groups`. A fold has all rows of a group, or none.
        count: The result of `count_validation_rows`.
        rng: The source of the folds.
    """
    remaining = row_indices
    while count:
        if group_codes is None:
            positions = _draw_stratified_rows(Y[remaining], count, rng)
        else:
            positions = _draw_groups(group_codes[remaining], count, rng)
        if not len(positions):
            return
        yield np.sort(remaining[positions])
        remaining = np.delete(remaining, positions)
        if len(remaining) - count < _MIN_UNVALIDATED_FRACTION * len(row_indices):
            return
