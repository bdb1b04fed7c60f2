"""Shallow gradient-boosted trees (Friedman), grown on histograms, as a search for thresholds.

LightGBM and scikit-learn each take longer to import than most tables take to fit.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from headstart.core.losses import Loss

TREE_DEPTH = 3
_LEARNING_RATE = 0.3
_L2_PENALTY = 1.0
_MIN_LEAF_ROWS = 5
# Bins per feature: a share of the total, within limits.
_TOTAL_BINS = 8192
_MIN_BINS = 32
_MAX_BINS = 255
_MIN_ROWS_PER_BIN = 4
# Each tree is grown on a sample of the rows, which is smaller for wide tables.
_TREE_ELEMENTS = 2**15
_MIN_TREE_ROWS = 512
_MAX_TREE_ROW_FRACTION = 0.7
# Rows are sampled in proportion to their gradient plus this fraction of the mean gradient.
_UNIFORM_SAMPLING_FRACTION = 0.5
_MIN_GAIN = 1e-9
_EPSILON = 1e-30


class Condition(NamedTuple):
    """`X[:, feature_index] > threshold` if `sign` is 1, and the opposite if it is −1."""

    feature_index: int
    threshold: float
    sign: int


class TreeSplit(NamedTuple):
    """One split of a tree.

    Attributes:
        path: The conditions from the root to the split's smaller child.
        gain: The decrease in the loss, times two.
    """

    path: tuple[Condition, ...]
    gain: float


@dataclass(frozen=True)
class _BinnedFeatures:
    """Features as indices into one array that holds the bins of all of them.

    Attributes:
        codes: Each value's bin, shape (row_count, feature_count).
        upper_edges: Shape (bin_count,). That of a feature's last bin is infinite.
        feature_indices: The feature of each bin, shape (bin_count,).
    """

    codes: np.ndarray
    upper_edges: np.ndarray
    feature_indices: np.ndarray

    @classmethod
    def fit(cls, X: np.ndarray, rng: np.random.Generator) -> Self:
        """Bin `X`, shape (row_count, feature_count), at quantiles with a random offset."""
        row_count, feature_count = X.shape
        bin_count = np.clip(_TOTAL_BINS // feature_count, _MIN_BINS, _MAX_BINS)
        stride = max(row_count / bin_count, _MIN_ROWS_PER_BIN)
        codes = np.empty((feature_count, row_count), np.intp)
        upper_edges = []
        first_bin = 0
        for index, values in enumerate(np.ascontiguousarray(X.T)):
            order = np.argsort(values)
            sorted_values = values[order]
            boundaries = np.flatnonzero(sorted_values[1:] != sorted_values[:-1])
            if len(boundaries) > row_count / stride:
                quantiles = (boundaries + rng.random() * stride) // stride
                # Both ends of a long run of ties are kept.
                is_new = quantiles[1:] != quantiles[:-1]
                is_before_run = np.diff(boundaries) > stride
                boundaries = boundaries[np.r_[True, is_new] | np.r_[is_before_run, True]]
            sizes = np.diff(boundaries, prepend=-1, append=row_count - 1)
            codes[index, order] = np.repeat(np.arange(first_bin, first_bin + len(sizes)), sizes)
            midpoints = (sorted_values[boundaries] + sorted_values[boundaries + 1]) / 2
            upper_edges.append(np.append(midpoints, np.inf))
            first_bin += len(sizes)
        feature_indices = np.repeat(np.arange(feature_count), [len(edges) for edges in upper_edges])
        return cls(np.ascontiguousarray(codes.T), np.concatenate(upper_edges), feature_indices)


def find_tree_splits(
    X: np.ndarray,
    targets_t: np.ndarray,
    sample_weight: np.ndarray,
    loss: Loss,
    tree_count: int,
    rng: np.random.Generator,
) -> list[TreeSplit]:
    """Boost trees, and return all their splits.

    With several outputs, each tree is grown for one of them, and its leaves update all of them.

    Args:
        X: Finite features, shape (row_count, feature_count).
        targets_t: Shape (out_features, row_count), with classes one-hot.
        sample_weight: Shape (row_count,), with mean 1.
        loss: Squared error or a cross-entropy.
        tree_count: The number of trees.
        rng: Draws the bins, and each tree's rows and output.
    """
    binned = _BinnedFeatures.fit(X, rng)
    row_count, feature_count = X.shape
    tree_rows = max(_MIN_TREE_ROWS, _TREE_ELEMENTS // feature_count)
    tree_rows = min(tree_rows, int(_MAX_TREE_ROW_FRACTION * row_count))
    logits_t = np.repeat(loss.compute_constant_logits(targets_t)[:, None], row_count, axis=1)
    splits: list[TreeSplit] = []
    for _ in range(tree_count):
        gradients = logits_t.copy()
        loss.compute_loss_and_gradient_inplace(gradients, targets_t)
        # For a label of 0 or 1, the gradient's magnitude is p or 1 − p.
        hessians = np.ones_like(gradients) if loss.is_regression else abs(gradients) - gradients**2
        gradients *= sample_weight
        hessians *= sample_weight
        priorities = np.einsum("ij,ij->i", gradients, gradients) * rng.random(len(gradients))
        output = priorities.argmax()

        magnitudes = abs(gradients[output])
        magnitudes += _UNIFORM_SAMPLING_FRACTION * magnitudes.mean() + _EPSILON
        probabilities = np.minimum(magnitudes / magnitudes.sum() * tree_rows, 1)
        row_indices = np.flatnonzero(rng.random(row_count) < probabilities)
        statistics = np.stack([gradients[output], hessians[output]])[:, row_indices]
        leaves = _grow_tree(binned, row_indices, statistics / probabilities[row_indices], splits)

        is_in_leaf = (leaves == np.arange(2**TREE_DEPTH)[:, None]).astype(gradients.dtype)
        leaf_values = (gradients @ is_in_leaf.T) / (hessians @ is_in_leaf.T + _L2_PENALTY)
        logits_t -= (_LEARNING_RATE * leaf_values) @ is_in_leaf
    return splits


def _grow_tree(
    binned: _BinnedFeatures,
    row_indices: np.ndarray,
    statistics: np.ndarray,
    splits: list[TreeSplit],
) -> np.ndarray:
    """Grow one tree, level by level.

    Args:
        binned: The features of all rows.
        row_indices: The rows that choose the splits, shape (sample_count,).
        statistics: Their gradients and Hessians, shape (2, sample_count).
        splits: The tree's splits are appended to it.

    Returns:
        The leaf of every row, shape (row_count,).
    """
    row_count, feature_count = binned.codes.shape
    bin_count = len(binned.upper_edges)
    codes = binned.codes[row_indices]
    repeated_statistics = np.repeat(statistics.astype(np.float64), feature_count, axis=1)
    row_offsets = np.arange(row_count) * feature_count
    nodes = np.zeros(row_count, np.intp)
    paths: list[tuple[Condition, ...]] = [()]
    for _ in range(TREE_DEPTH):
        node_count = len(paths)
        indices = (codes + bin_count * nodes[row_indices, None]).ravel()
        histograms = [
            np.bincount(indices, weights, node_count * bin_count) for weights in repeated_statistics
        ]
        left = np.reshape(histograms, (2, node_count, bin_count)).cumsum(axis=2)
        # The bins of each feature sum to the node's total.
        totals = left[:, :, -1:] / feature_count
        left -= totals * binned.feature_indices
        right = totals - left
        scores = left[0] ** 2 / (left[1] + _L2_PENALTY) + right[0] ** 2 / (right[1] + _L2_PENALTY)
        best_bins = scores.argmax(axis=1)
        gains = scores.max(axis=1) - totals[0, :, 0] ** 2 / (totals[1, :, 0] + _L2_PENALTY)

        features = binned.feature_indices[best_bins]
        nodes = 2 * nodes + (binned.codes.take(row_offsets + features[nodes]) > best_bins[nodes])
        child_sizes = np.bincount(nodes, minlength=2 * node_count).reshape(-1, 2).tolist()
        thresholds = binned.upper_edges[best_bins]
        child_paths = []
        for path, feature, threshold, gain, sizes in zip(
            paths, features.tolist(), thresholds.tolist(), gains.tolist(), child_sizes, strict=True
        ):
            children = [(*path, Condition(feature, threshold, sign)) for sign in (-1, 1)]
            child_paths += children if min(sizes) else [path, path]
            if gain > _MIN_GAIN and min(sizes) >= _MIN_LEAF_ROWS:
                splits.append(TreeSplit(children[sizes[1] < sizes[0]], gain))
        paths = child_paths
    return nodes
