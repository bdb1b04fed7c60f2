"""Preconditioning of a layer's gradient by the inverse covariance of that layer's inputs.

With inputs a and gradient G of shape (out_features, in_features), the direction is

    D = G (C + λI)⁻¹,   C = E[a aᵀ],   λ = damping · mean eigenvalue of C,

which is gradient descent on the layer's outputs rather than on its weights (Benzing, FOOF; the
input factor of Martens and Grosse's K-FAC). To include a bias, give the inputs a column of ones
and the gradient the matching column.

A matrix is stored as a list of its diagonal blocks, so memory is linear in `in_features`. The
functions are stateless:

>>> inputs = np.random.default_rng(0).normal(size=(500, 3)) * [1, 10, 100]
>>> covariance = update_covariance(None, inputs, decay=0.5, max_block_size=64)
>>> inverse = compute_damped_inverse(covariance, damping=0.03)
>>> precondition_gradient(np.ones((2, 3)), inverse).shape
(2, 3)
"""

import math
from itertools import accumulate, pairwise

import numpy as np

BlockDiagonal = list[np.ndarray]

# Up to this size, LAPACK's inverse is faster than further recursion.
_MAX_DIRECT_INVERSE_SIZE = 48
# Below this mean eigenvalue the inputs count as all zero.
_MIN_MEAN_EIGENVALUE = 1e-30


def update_covariance(
    covariance: BlockDiagonal | None, inputs: np.ndarray, decay: float, max_block_size: int
) -> BlockDiagonal:
    """Update an exponential moving average of the inputs' uncentered covariance.

    Args:
        covariance: The previous estimate, or None on the first call.
        inputs: Shape (row_count, in_features).
        decay: The weight of the previous estimate.
        max_block_size: The largest diagonal block. It must not change between calls.

    Returns:
        Square blocks whose sizes sum to `in_features`.
    """
    row_count, in_features = inputs.shape
    block_count = math.ceil(in_features / max_block_size)
    edges = [in_features * index // block_count for index in range(block_count + 1)]
    input_blocks = [inputs[:, start:stop] for start, stop in pairwise(edges)]
    batch_covariance = [block.T @ block / row_count for block in input_blocks]
    if covariance is None:
        return batch_covariance
    pairs = zip(covariance, batch_covariance, strict=True)
    return [decay * previous + (1 - decay) * current for previous, current in pairs]


def compute_damped_inverse(covariance: BlockDiagonal, damping: float) -> BlockDiagonal:
    """Invert a covariance after adding to its diagonal.

    Args:
        covariance: Symmetric positive semidefinite blocks.
        damping: The addition to the diagonal, relative to the mean eigenvalue.

    Returns:
        Blocks of the same shapes.
    """
    mean_eigenvalue = sum(map(np.trace, covariance)) / sum(map(len, covariance))
    # All-zero inputs have a zero gradient, for which any finite inverse is correct.
    ridge = damping * mean_eigenvalue if mean_eigenvalue > _MIN_MEAN_EIGENVALUE else damping
    factors = (
        _invert_cholesky_factor(block + ridge * np.eye(len(block), dtype=block.dtype))
        for block in covariance
    )
    return [factor.T @ factor for factor in factors]


def _invert_cholesky_factor(matrix: np.ndarray) -> np.ndarray:
    """Return L⁻¹, where L Lᵀ = `matrix`, by recursion on 2 × 2 blocks.

    Nearly all the work is then matrix products, which run several times faster than LAPACK's
    inverse at these sizes.
    """
    if len(matrix) <= _MAX_DIRECT_INVERSE_SIZE:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    half = len(matrix) // 2
    top_left = _invert_cholesky_factor(matrix[:half, :half])
    coupling = matrix[half:, :half] @ top_left.T
    bottom_right = _invert_cholesky_factor(matrix[half:, half:] - coupling @ coupling.T)
    inverse = np.zeros_like(matrix)
    inverse[:half, :half] = top_left
    inverse[half:, half:] = bottom_right
    inverse[half:, :half] = -(bottom_right @ (coupling @ top_left))
    return inverse


def precondition_gradient(gradient: np.ndarray, inverse: BlockDiagonal) -> np.ndarray:
    """Multiply a gradient from the right by a block-diagonal matrix.

    Args:
        gradient: Shape (out_features, in_features).
        inverse: The result of `compute_damped_inverse`.

    Returns:
        The update direction, shape (out_features, in_features).
    """
    if len(inverse) == 1:
        return gradient @ inverse[0]
    edges = pairwise(accumulate(map(len, inverse), initial=0))
    blocks = zip(edges, inverse, strict=True)
    return np.hstack([gradient[:, start:stop] @ block for (start, stop), block in blocks])


def compute_output_change_rms(gradient: np.ndarray, direction: np.ndarray) -> float:
    """Measure how much a unit step along `direction` changes the layer's outputs.

    The measure uses the damped covariance: tr(D (C + λI) Dᵀ) = tr(G Dᵀ). Dividing a step by it
    makes the learning rate independent of the gradient's scale.

    Args:
        gradient: Shape (out_features, in_features).
        direction: The preconditioned `gradient`, of the same shape.

    Returns:
        The root mean square change over outputs and rows.
    """
    return float(abs(gradient.reshape(-1) @ direction.reshape(-1) / len(gradient)) ** 0.5)
