"""Features made from the splits of boosted trees: thresholds, and conjunctions of thresholds.

A network is slow to learn that the target jumps at one value of one column, which is what a tree
finds first. The conjunctions are the rules of Friedman and Popescu's RuleFit.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from headstart.core.losses import Loss
from headstart.network.dataset import Matrix
from headstart.tables.preprocessing.boosting import Condition, TreeSplit, find_tree_splits

# Of a wider table, the trees see the features that are most correlated with the target.
_MAX_SEARCHED_FEATURES = 128
_MIN_HALF_WIDTH = 1e-6
_MIN_VARIANCE = 1e-12

Rule = tuple[Condition, ...]


@dataclass(frozen=True)
class RuleOptions:
    """Which features to make.

    Attributes:
        tree_count: The number of trees to boost.
        threshold_count: The limit on features of one condition.
        conjunction_count: The limit on features of several conditions.
        softness: A condition rises from false to true over this fraction of the rows on the smaller
            side of its threshold. At 0 it rises between two adjacent training values.
    """

    tree_count: int
    threshold_count: int
    conjunction_count: int
    softness: float


@dataclass(frozen=True)
class RuleEncoder:
    """Each rule's feature is the minimum of clip((x − threshold) · slope, −½, ½), centered.

    The first three arrays have shape (condition_count, rule_count). A rule with fewer conditions
    repeats one.

    Attributes:
        source_indices: The preprocessed feature x of each condition.
        thresholds: Where the condition is half true.
        slopes: Negative if the condition is x < threshold.
        means: Each rule's mean on the training rows, shape (rule_count,).
    """

    source_indices: np.ndarray
    thresholds: np.ndarray
    slopes: np.ndarray
    means: np.ndarray

    @classmethod
    def fit(
        cls,
        X: np.ndarray,
        targets_t: np.ndarray,
        sample_weight: np.ndarray,
        loss: Loss,
        options: RuleOptions,
        rng: np.random.Generator,
    ) -> Self | None:
        """Boost trees, and keep the rules with the highest gain. Return None if there are none.

        Args:
            X: Preprocessed training rows, shape (row_count, feature_count).
            targets_t: Shape (out_features, row_count), with classes one-hot.
            sample_weight: Shape (row_count,), with mean 1.
            loss: Squared error or a cross-entropy.
            options: Which features to make.
            rng: Seeds the trees.
        """
        feature_indices = _screen_features(X, targets_t)
        searched = X[:, feature_indices]
        splits = find_tree_splits(searched, targets_t, sample_weight, loss, options.tree_count, rng)
        is_binary = ((searched == searched.min(axis=0)) | (searched == searched.max(axis=0))).all(0)
        rules = _select_rules(splits, is_binary, options)
        if not rules:
            return None
        condition_count = max(map(len, rules))
        padded = [rule + rule[-1:] * (condition_count - len(rule)) for rule in rules]
        positions, thresholds, signs = np.array(padded).T
        positions = positions.astype(np.int64)
        half_widths = np.empty_like(thresholds)
        for position in np.unique(positions):
            mask = positions == position
            half_widths[mask] = _compute_half_widths(
                np.sort(searched[:, position]), thresholds[mask], options.softness
            )
        encoder = cls(
            source_indices=feature_indices[positions],
            thresholds=thresholds.astype(np.float32),
            slopes=(signs / (2 * half_widths)).astype(np.float32),
            means=np.zeros(len(rules), np.float32),
        )
        return replace(encoder, means=encoder.transform(X.T).mean(axis=1))

    @property
    def feature_count(self) -> int:
        return len(self.means)

    def transform(self, X_t: np.ndarray) -> np.ndarray:
        """Map features of shape (feature_count, row_count) to shape (rule_count, row_count)."""
        conditions = X_t[self.source_indices]
        conditions -= self.thresholds[:, :, None]
        conditions *= self.slopes[:, :, None]
        values = conditions.min(axis=0)
        values.clip(-0.5, 0.5, out=values)
        values -= self.means[:, None]
        return values

    def append_features(self, X: np.ndarray) -> np.ndarray:
        """Return `X`, shape (row_count, feature_count), with a further column for each rule."""
        features = np.empty((X.shape[1] + self.feature_count, len(X)), np.float32)
        features[: X.shape[1]] = X.T
        features[X.shape[1] :] = self.transform(features)
        return features.T


@dataclass(frozen=True)
class FeaturesWithRules:
    """Preprocessed `features` that are followed, when rows are indexed, by those of `rules`."""

    features: Matrix
    rules: RuleEncoder

    @property
    def shape(self) -> tuple[int, int]:
        return self.features.shape[0], self.features.shape[1] + self.rules.feature_count

    def __getitem__(self, row_indices: Any) -> np.ndarray:
        return self.rules.append_features(self.features[row_indices])


def _screen_features(X: np.ndarray, targets_t: np.ndarray) -> np.ndarray:
    """Return the sorted indices of the features that the trees may split."""
    if X.shape[1] <= _MAX_SEARCHED_FEATURES:
        return np.arange(X.shape[1])
    covariances = (targets_t - targets_t.mean(axis=1, keepdims=True)) @ X
    scores = np.square(covariances).sum(axis=0) / (X.var(axis=0) + _MIN_VARIANCE)
    return np.sort(np.argsort(-scores, kind="stable")[:_MAX_SEARCHED_FEATURES])


def _select_rules(
    splits: list[TreeSplit], is_binary: np.ndarray, options: RuleOptions
) -> list[Rule]:
    """Rank rules by their total gain. A threshold of a feature that `is_binary` adds nothing."""
    threshold_gains: dict[Rule, float] = defaultdict(float)
    conjunction_gains: dict[Rule, float] = defaultdict(float)
    for path, gain in splits:
        if not is_binary[path[-1].feature_index]:
            threshold_gains[(path[-1]._replace(sign=1),)] += gain
        if len(path) > 1:
            conjunction_gains[tuple(sorted(path))] += gain

    def select_best(gains: dict[Rule, float], count: int) -> list[Rule]:
        return sorted(gains, key=gains.__getitem__, reverse=True)[:count]

    return [
        *select_best(threshold_gains, options.threshold_count),
        *select_best(conjunction_gains, options.conjunction_count),
    ]


def _compute_half_widths(
    sorted_values: np.ndarray, thresholds: np.ndarray, softness: float
) -> np.ndarray:
    """Return the distance from each of one feature's `thresholds` to where it is fully decided."""
    row_count = len(sorted_values)
    ranks = np.searchsorted(sorted_values, thresholds).clip(1, row_count - 1)
    margins = (softness * np.minimum(ranks, row_count - ranks)).astype(int)
    lower_distances = thresholds - sorted_values[ranks - 1 - margins]
    upper_distances = sorted_values[ranks + margins] - thresholds
    return np.minimum(lower_distances, upper_distances).clip(_MIN_HALF_WIDTH)
