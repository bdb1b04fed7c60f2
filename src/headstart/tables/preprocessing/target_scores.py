"""Target scores: the encoding of text, and of categories that are too rare for a feature each.

One ridge regression is fitted to the tokens of all such columns, and a column's scores are its part
of the prediction. The training rows get scores from a fit that left them out (cross-fitting), so
that the network learns how far the scores of new rows can be trusted.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headstart.tables.parsing.table import ParsedColumn
from headstart.tables.preprocessing.column import Column
from headstart.tables.preprocessing.tokens import TokenColumn, TokenMatrix

_FOLD_COUNT = 5
_MIN_ROWS = 50
# More outputs are projected to this many.
_MAX_SCORES = 16
_MAX_TARGET_DEVIATION = 5
# Bounds the size of the model file.
_MAX_STORED_NUMBERS = 2**21
# The factors on each column's ridge penalty that are tried on one fold.
_PENALTY_FACTORS = (0.02, 0.15, 1.0, 4.0)
_MAX_ITERATIONS = 30
_RELATIVE_TOLERANCE = 1e-3
# What numeric columns explain is removed first, since it would be noise in a rare token's mean.
_MAX_COVARIATES = 32
_MIN_ROWS_PER_COVARIATE = 20
_EPSILON = 1e-30


@dataclass(frozen=True)
class ScoreTargets:
    """What the scores are fitted to.

    Attributes:
        Y: Class indices, shape (total_rows,), or a matrix, shape (total_rows, out_features).
        row_indices: The rows whose sample weight is not zero.
        group_codes: Shape (total_rows,), or None. A row's score never depends on its own group.
        rng: Draws the folds.
    """

    Y: np.ndarray
    row_indices: np.ndarray
    group_codes: np.ndarray | None
    rng: np.random.Generator


def fit_target_scores(
    columns: list[Column], column_values: list[ParsedColumn], targets: ScoreTargets
) -> tuple[list[Column], dict[int, list[np.ndarray]]]:
    """Give scores to the columns that need them.

    Args:
        columns: The fitted type of each column.
        column_values: The training values of each.
        targets: What to fit.

    Returns:
        The columns, and for each index that has scores, the numeric features of the training rows.
    """
    token_columns = {
        index: column for index, column in enumerate(columns) if isinstance(column, TokenColumn)
    }
    scored_indices = [
        index
        for index, column in token_columns.items()
        if column.needs_scores(column_values[index])
    ]
    rows = targets.row_indices
    if not scored_indices or len(rows) < _MIN_ROWS:
        return columns, {}
    from scipy import sparse

    covariates = [
        values.numbers[rows]
        for column, values in zip(columns, column_values, strict=True)
        if column.is_used and not values.is_text
    ]
    responses = _remove_linear_fit(_to_responses(targets.Y[rows], targets.rng), covariates)
    max_tokens = _MAX_STORED_NUMBERS // (len(scored_indices) * (1 + responses.shape[1]))
    # Small categorical columns take part as covariates.
    tokens = {
        index: column.fit_tokens(column_values[index], max_tokens)
        for index, column in token_columns.items()
    }
    blocks = {index: _to_csr(matrix) for index, matrix in tokens.items()}
    design = sparse.hstack(list(blocks.values()), format="csr")[rows]
    token_counts = [block.shape[1] for block in blocks.values()]
    penalties = np.repeat([column.ridge_penalty for column in token_columns.values()], token_counts)

    folds = np.full(len(targets.Y), _FOLD_COUNT)  # The last fit, on all rows, is the one stored.
    units = np.arange(len(rows)) if targets.group_codes is None else targets.group_codes[rows]
    folds[rows] = targets.rng.permutation(units.max() + 1)[units] % _FOLD_COUNT
    penalties *= _choose_penalty_factor(design, responses, folds[rows] != 0, penalties)
    scores = {index: np.empty((len(folds), responses.shape[1])) for index in scored_indices}
    for fold in range(_FOLD_COUNT + 1):
        weights = _solve_ridge(design, responses, folds[rows] != fold, penalties)
        block_weights = dict(zip(blocks, np.split(weights, np.cumsum(token_counts)), strict=False))
        for index in scored_indices:
            scores[index][folds == fold] = blocks[index][folds == fold] @ block_weights[index]

    columns = list(columns)
    features = {}
    for index in scored_indices:
        columns[index], features[index] = token_columns[index].attach_scores(
            column_values[index], tokens[index], block_weights[index], scores[index]
        )
    return columns, features


def _to_csr(matrix: TokenMatrix) -> Any:
    """Return a sparse array of shape (row_count, token_count)."""
    from scipy import sparse

    shape = (matrix.key_count, len(matrix.tokens))
    entries = (matrix.values, (matrix.key_indices, matrix.token_indices))
    return sparse.csr_array(entries, shape)[matrix.codes]


def _standardize(matrix: np.ndarray) -> np.ndarray:
    """Center, scale and clip each column. A value that is not finite counts as the mean."""
    is_finite = np.isfinite(matrix)
    matrix = np.where(is_finite, matrix, 0).astype(np.float64)
    matrix /= abs(matrix).max(axis=0) + _EPSILON
    matrix -= is_finite * matrix.sum(axis=0) / is_finite.sum(axis=0).clip(1)
    matrix /= matrix.std(axis=0) + _EPSILON
    matrix = matrix.clip(-_MAX_TARGET_DEVIATION, _MAX_TARGET_DEVIATION)
    return matrix - matrix.mean(axis=0)


def _to_responses(Y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return centered targets of shape (row_count, score_count)."""
    output_count = Y.max() + 1 if Y.ndim == 1 else Y.shape[1]
    if output_count > _MAX_SCORES:
        projection = rng.normal(size=(output_count, _MAX_SCORES))
    else:
        projection = np.eye(output_count)
    if Y.ndim == 2:
        return _standardize(Y @ projection)
    responses = projection[Y, 1:] if output_count == 2 else projection[Y]
    return responses - responses.mean(axis=0)


def _remove_linear_fit(responses: np.ndarray, covariates: list[np.ndarray]) -> np.ndarray:
    """Subtract from `responses` their least-squares fit to the most correlated `covariates`."""
    count = min(_MAX_COVARIATES, len(responses) // _MIN_ROWS_PER_COVARIATE)
    strengths = [
        np.square(_standardize(values[:, None]).T @ responses).sum() for values in covariates
    ]
    selected = [covariates[index] for index in np.argsort(strengths, kind="stable")[::-1][:count]]
    if not selected:
        return responses
    design = _standardize(np.column_stack(selected))
    return responses - design @ np.linalg.lstsq(design.T @ design, design.T @ responses)[0]


def _choose_penalty_factor(
    design: Any, responses: np.ndarray, is_fitted: np.ndarray, penalties: np.ndarray
) -> float:
    """Return the factor on `penalties` that best predicts the rows that are not fitted.

    The measure is the correlation, because the network rescales the scores.
    """
    held_out_design = design[~is_fitted]

    def compute_correlation(factor: float) -> float:
        weights = _solve_ridge(design, responses, is_fitted, factor * penalties)
        predictions = held_out_design @ weights
        norm = np.linalg.norm(predictions) + _EPSILON
        return float(np.vdot(predictions, responses[~is_fitted]) / norm)

    return max(_PENALTY_FACTORS, key=compute_correlation)


def _solve_ridge(
    design: Any, responses: np.ndarray, is_fitted: np.ndarray, penalties: np.ndarray
) -> np.ndarray:
    """Solve a ridge regression by conjugate gradients.

    Args:
        design: A sparse array, shape (row_count, token_count).
        responses: Shape (row_count, score_count).
        is_fitted: The rows to use, shape (row_count,).
        penalties: Shape (token_count,).

    Returns:
        The weights, shape (token_count, score_count).
    """
    from scipy.sparse.linalg import LinearOperator, cg

    design = design[is_fitted]
    transposed = design.T
    shape = (len(penalties), len(penalties))
    diagonal = (design * design).sum(axis=0) + penalties
    gram = LinearOperator(shape, lambda x: transposed @ (design @ x) + penalties * x, dtype=float)
    preconditioner = LinearOperator(shape, lambda x: x / diagonal, dtype=float)
    solutions = [
        cg(gram, vector, rtol=_RELATIVE_TOLERANCE, maxiter=_MAX_ITERATIONS, M=preconditioner)[0]
        for vector in (transposed @ responses[is_fitted]).T
    ]
    return np.column_stack(solutions)
