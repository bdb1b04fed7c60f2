"""Piecewise-linear encoding of numeric features (Gorishniy et al.).

It lets a network fit a high-frequency function of one feature, which it otherwise learns slowly.
Elsewhere it only adds variance, so a feature is encoded only if a lack-of-fit test selects it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from headstart.network import Network
from headstart.network.dataset import ArrayDataset
from headstart.network.targets import to_output_layout

_MAX_BINS = 32
_MIN_ROWS_PER_BIN = 200
_MIN_BIN_WIDTH = 1e-20
# The range of each output. Stored models depend on it.
_OUTPUT_RANGE = 1.1

_MIN_Z_SCORE = 6.0
_MAX_SELECTED_FEATURES = 12
# With fewer rows the test has little power. With more features it is slow, and the smooth model
# explains little.
_MIN_TEST_ROWS = 1000
_MAX_TESTED_FEATURES = 256
_TEST_BINS = 32
_MAX_TEST_OUTPUTS = 8
_SMOOTH_MODEL_HIDDEN_SIZE = 128
# Residuals that a polynomial with this many terms explains are left for training to fit.
_POLYNOMIAL_TERMS = 8
_MIN_VARIANCE = 1e-12


@dataclass(frozen=True)
class PiecewiseLinearEncoder:
    """One output per quantile bin, which rises linearly across the bin and is constant outside.

    Attributes:
        source_indices: The scaled number that each output reads, shape (feature_count,).
        bin_centers: Where each output is zero, shape (feature_count,).
        slopes: Each output's slope within its bin, shape (feature_count,).
    """

    source_indices: np.ndarray
    bin_centers: np.ndarray
    slopes: np.ndarray

    @classmethod
    def fit(cls, samples: np.ndarray, feature_indices: np.ndarray) -> Self:
        """Compute the bins.

        Args:
            samples: Scaled numbers, shape (row_count, numeric_feature_count).
            feature_indices: The columns of `samples` to encode.
        """
        bin_count = min(_MAX_BINS, len(samples) // _MIN_ROWS_PER_BIN)
        source_indices = []
        bin_centers = []
        slopes = []
        for index in feature_indices:
            edges = np.unique(np.quantile(samples[:, index], np.linspace(0, 1, bin_count + 1)))
            source_indices += [index] * (len(edges) - 1)
            bin_centers += list((edges[1:] + edges[:-1]) / 2)
            slopes += list(_OUTPUT_RANGE / np.maximum(np.diff(edges), _MIN_BIN_WIDTH))
        return cls(
            np.array(source_indices, np.int64),
            np.array(bin_centers, np.float32),
            np.array(slopes, np.float32),
        )

    @property
    def feature_count(self) -> int:
        return len(self.source_indices)

    def transform(self, scaled: np.ndarray, out: np.ndarray) -> None:
        """Compute the outputs.

        Args:
            scaled: Scaled numbers, shape (numeric_feature_count or more, row_count).
            out: Receives the result, shape (feature_count, row_count).
        """
        np.subtract(scaled[self.source_indices], self.bin_centers[:, None], out=out)
        out *= self.slopes[:, None]
        out.clip(-_OUTPUT_RANGE / 2, _OUTPUT_RANGE / 2, out=out)


def select_piecewise_features(
    dataset: ArrayDataset, numeric_feature_count: int, out_features: int, rng: np.random.Generator
) -> np.ndarray:
    """Find the features along which a smooth model leaves systematic residuals.

    Args:
        dataset: A sample of the training rows.
        numeric_feature_count: The number of leading features that are scaled numbers.
        out_features: The size of the network's output layer.
        rng: Seeds the smooth model.

    Returns:
        Sorted feature indices.
    """
    if len(dataset) < _MIN_TEST_ROWS or not 0 < numeric_feature_count <= _MAX_TESTED_FEATURES:
        return np.arange(0)
    X, Y, _ = dataset.get_batch()
    X_sorted = np.sort(X[:, :numeric_feature_count], axis=0)
    candidates = np.flatnonzero((X_sorted[1:] != X_sorted[:-1]).sum(axis=0) >= _TEST_BINS)
    if not len(candidates):
        return candidates
    if Y.ndim == 2:
        Y = Y[:, :_MAX_TEST_OUTPUTS]
    elif out_features > _MAX_TEST_OUTPUTS:
        Y = Y % _MAX_TEST_OUTPUTS
    out_features = min(out_features, _MAX_TEST_OUTPUTS)
    Y = to_output_layout(Y, np.empty((out_features, len(X)), np.float32)).T
    layer_sizes = [X.shape[1], _SMOOTH_MODEL_HIDDEN_SIZE, out_features]
    smooth_model = Network(layer_sizes, "relu", "linear", seed=rng).initialize(X, Y, "swim")
    residuals = Y - smooth_model.forward(X)
    z_scores = np.array(
        [_compute_lack_of_fit(X[:, index], X_sorted[:, index], residuals) for index in candidates]
    )
    top_indices = np.argsort(-z_scores)[:_MAX_SELECTED_FEATURES]
    return np.sort(candidates[top_indices[z_scores[top_indices] > _MIN_Z_SCORE]])


def _compute_lack_of_fit(
    values: np.ndarray, sorted_values: np.ndarray, residuals: np.ndarray
) -> float:
    """Test whether the residuals' means, in quantile bins of one feature, follow a polynomial.

    Args:
        values: The feature, shape (row_count,).
        sorted_values: The same, sorted.
        residuals: Shape (row_count, out_features).

    Returns:
        The chi-squared statistic, as a z-score.
    """
    edges = np.unique(sorted_values[:: len(sorted_values) // _TEST_BINS][1:_TEST_BINS])
    bins = np.searchsorted(edges, values)
    counts = np.maximum(np.bincount(bins), 1)[:, None]
    degrees_of_freedom = (len(counts) - _POLYNOMIAL_TERMS) * residuals.shape[1]
    if degrees_of_freedom <= 0:
        return 0.0

    def compute_bin_means(matrix: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(bins, column) for column in matrix.T]) / counts

    means = compute_bin_means(residuals)
    mean_squares = compute_bin_means(residuals * residuals)
    # Each bin has its own variance: that of a class's residuals is low where the class is absent.
    variances = np.maximum(mean_squares - means**2, mean_squares.mean(axis=0) + _MIN_VARIANCE)
    basis = np.vander(np.linspace(-1, 1, len(counts)), _POLYNOMIAL_TERMS)
    fitted_means = basis @ np.linalg.lstsq(basis * counts**0.5, means * counts**0.5)[0]
    chi_squared = (counts * (means - fitted_means) ** 2 / variances).sum()
    return float((chi_squared - degrees_of_freedom) / np.sqrt(2 * degrees_of_freedom))
