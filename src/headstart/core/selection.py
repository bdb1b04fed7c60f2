"""Forward feature selection for ridge regression."""

from headstart.core.arrays import (
    Array,
    clamp_min,
    get_namespace,
    make_identity,
    make_zeros,
    to_float64,
)
from headstart.core.linalg import compute_column_std

# Subtracted from the score of a selected feature, so that it is not selected again.
_SELECTED_PENALTY = 1e30


def select_features_forward(features: Array, targets: Array, count: int, penalty: float) -> Array:
    """Greedily select the features that most reduce the ridge objective.

    Each selection extends a Cholesky factor of the Gram matrix, so the rows are read only once.

    Args:
        features: Shape (row_count, candidate_count).
        targets: Centered, shape (row_count, target_count).
        count: The number of features to select.
        penalty: The ridge penalty on standardized features.

    Returns:
        Column indices of shape (count,), in order of selection.
    """
    xp = get_namespace(features)
    row_count, candidate_count = features.shape
    features = (features - xp.mean(features, axis=0)) / compute_column_std(features)
    gram = to_float64(features.T @ features) / row_count
    gram = gram + penalty * make_identity(candidate_count, gram)
    residual_covariance = to_float64(features.T @ targets) / row_count
    residual_variance = xp.linalg.diagonal(gram)
    score_penalty = make_zeros(candidate_count, gram)
    cholesky = make_zeros((count, candidate_count), gram)
    selected = []
    for step in range(count):
        residual_variance = clamp_min(residual_variance, penalty)
        scores = xp.sum(residual_covariance * residual_covariance, axis=1) / residual_variance
        best = xp.argmax(scores - score_penalty, keepdims=True)
        pivot = xp.sqrt(residual_variance[best])
        column = ((gram[best] - cholesky[:, best].T @ cholesky) / pivot)[0, :]
        explained = column[:, None] * (residual_covariance[best] / pivot)
        residual_covariance = residual_covariance - explained
        residual_variance = residual_variance - column * column
        cholesky[step, :] = column
        score_penalty[best] = _SELECTED_PENALTY
        selected.append(best)
    return xp.concat(selected)
