"""Find the columns of a sample whose small scale says little about the rest of the data."""

from headstart.core.arrays import Array, Rng, compute_quantiles, get_namespace
from headstart.core.linalg import normalize_rows
from headstart.core.targets import Targets

# A column is sparse if its sum of squares is that of fewer rows at its largest deviation than this,
# or than this fraction of a small sample. A normal column of 300 rows has about 35.
_MIN_SUPPORT_ROWS = 5
_MIN_SUPPORT_FRACTION = 0.04
# A column is negligible below this fraction of the typical scale.
_NEGLIGIBLE_SCALE = 1e-3
# A negligible column is still used if it correlates with a target at this z-score.
_MIN_CORRELATION_Z_SCORE = 4
_MAX_TARGET_COLUMNS = 16


def find_reliable_columns(x: Array, targets: Targets | None, rng: Rng) -> Array:
    """Return a mask of shape (in_features,) that is false where standardizing is unsafe.

    Standardizing multiplies a column by its inverse scale. If the column is nearly zero in the
    sample but not in other rows, those rows then get arbitrarily large activations. That is likely
    where a few rows determine a scale below the other columns', or where the scale is negligible
    and unrelated to the targets.

    Args:
        x: Shape (row_count, in_features).
        targets: One for each row, if there are any.
        rng: Used only if there are negligible columns and many targets.
    """
    xp = get_namespace(x)
    row_count = x.shape[0]
    deviations = x - xp.mean(x, axis=0)
    max_deviation = xp.max(xp.abs(deviations), axis=0)
    varies = max_deviation > 0
    deviations = deviations / xp.where(varies, max_deviation, xp.ones_like(max_deviation))
    support = xp.sum(deviations * deviations, axis=0)
    std = max_deviation * xp.sqrt(support / row_count)
    is_dense = support >= min(_MIN_SUPPORT_ROWS, _MIN_SUPPORT_FRACTION * row_count)
    dense_stds = std[is_dense]
    typical_std = compute_quantiles(dense_stds, (0.5,))[0] if dense_stds.shape[0] else xp.max(std)
    is_reliable = xp.where(
        is_dense, std >= _NEGLIGIBLE_SCALE * typical_std, max_deviation >= typical_std
    )
    is_negligible = is_dense & ~is_reliable
    if not xp.any(is_negligible):
        return is_reliable | ~varies
    if targets is None:
        return is_reliable | is_dense | ~varies
    sketch = normalize_rows(targets.compute_sketch(_MAX_TARGET_COLUMNS, rng, x).T)
    correlations = xp.max(xp.abs(normalize_rows(deviations.T) @ sketch.T), axis=1)
    is_correlated = correlations > _MIN_CORRELATION_Z_SCORE / row_count**0.5
    return is_reliable | (is_negligible & is_correlated) | ~varies
