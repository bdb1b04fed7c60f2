"""Categorical columns."""

import re
import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from headstart.tables.parsing.table import ParsedColumn
from headstart.tables.preprocessing.column import (
    append_missing_count,
    pack_binary_features,
    select_most_frequent,
)
from headstart.tables.preprocessing.tokens import TokenColumn, TokenMatrix

_INCREMENTAL_HASH_BUCKETS = 32
# With more categories than this, those that occur only once get no feature.
_MAX_CATEGORIES_WITH_SINGLETONS = 20
# A column with more categories than this has target scores instead of features for those with
# few rows, unless they are a negligible fraction of all rows.
_MAX_CATEGORIES_WITHOUT_SCORES = 128
_MIN_ROWS_PER_FEATURE = 20
_MIN_SCORED_FRACTION = 0.02
_RARE_DETAIL_PATTERN = re.compile(r" \([\d,]+ too rare to learn\)")


@dataclass(frozen=True)
class CategoricalColumn(TokenColumn):
    """One binary feature per category. Missing is the category "".

    With `scores`, the other categories have numeric features: the logarithm of their frequency,
    then their scores. Those are 0 for a category that has a binary feature, which would let the
    network infer a training row's target from its cross-fitted score.

    Attributes:
        categories: The canonical values that have a feature.
        hash_bucket_count: The number of further features, which all other values are hashed into.
            If it is zero, other values set no feature.
    """

    categories: list[str] = field(default_factory=list)
    hash_bucket_count: int = 0

    kind = "category"
    is_one_hot = True
    ridge_penalty = 3.0

    @property
    def numeric_feature_count(self) -> int:
        return 1 + self.score_count if self.scores else 0

    @property
    def binary_feature_count(self) -> int:
        return len(self.categories) + self.hash_bucket_count

    @property
    def known_categories(self) -> list[str]:
        return [*self.categories, *self.scores]

    def _select_frequent_categories(self, counts: Counter[str]) -> list[str]:
        return [key for key in self.categories if counts[key] >= _MIN_ROWS_PER_FEATURE]

    def needs_scores(self, values: ParsedColumn) -> bool:
        counts = values.count_keys()
        frequent_rows = sum(counts[key] for key in self._select_frequent_categories(counts))
        has_rare_rows = frequent_rows < (1 - _MIN_SCORED_FRACTION) * counts.total()
        return len(counts) > _MAX_CATEGORIES_WITHOUT_SCORES and has_rare_rows

    def fit_tokens(self, values: ParsedColumn, max_tokens: int) -> TokenMatrix:
        counts = values.count_keys()
        tokens = select_most_frequent(counts, 1, max_tokens + len(self.categories))
        indices = {token: index for index, token in enumerate(tokens)}
        token_indices = np.array([indices.get(key, -1) for key in values.keys])
        key_indices = np.flatnonzero(token_indices >= 0)
        return TokenMatrix(
            tokens=tokens,
            statistics=np.array([counts[token] for token in tokens]),
            key_indices=key_indices,
            token_indices=token_indices[key_indices],
            values=np.ones(len(key_indices)),
            key_count=len(values.keys),
            codes=values.codes,
        )

    def attach_scores(
        self, values: ParsedColumn, matrix: TokenMatrix, weights: np.ndarray, scores: np.ndarray
    ) -> tuple[Self, list[np.ndarray]]:
        categories = self._select_frequent_categories(values.count_keys())
        token_scores = matrix.to_scores(weights)
        for category in categories:
            del token_scores[category]
        detail = _RARE_DETAIL_PATTERN.sub("", self.detail)
        detail += f", target scores for {len(token_scores):,}"
        column = replace(self, detail=detail, categories=categories, scores=token_scores)
        counts = column._look_up_scores(values)[:, 0]
        # Like a new row, a training row does not count itself.
        return column, [np.log(counts.clip(1)), *np.where(counts > 0, scores.T, 0)]

    def _look_up_scores(self, values: ParsedColumn) -> np.ndarray:
        """Return each row's entry of `scores`, or zeros, shape (row_count, 1 + score_count)."""
        indices = np.array([self._token_indices.get(key, -1) for key in values.keys], np.int64)
        return np.where(indices[:, None] >= 0, self._score_matrix[indices], 0)[values.codes]

    def encode_numeric(self, values: ParsedColumn) -> list[np.ndarray]:
        counts, *scores = self._look_up_scores(values).T
        return [np.log1p(counts), *scores]

    @cached_property
    def _category_indices(self) -> dict[str, int]:
        return {category: index for index, category in enumerate(self.categories)}

    def encode_binary(self, values: ParsedColumn) -> np.ndarray:
        indices = self._category_indices

        def find_features(value: str) -> list[int]:
            if value in indices:
                return [indices[value]]
            if self.hash_bucket_count:
                # Stored models depend on this hash function.
                return [len(indices) + zlib.crc32(value.encode()) % self.hash_bucket_count]
            return []

        return pack_binary_features(values, self.binary_feature_count, find_features)


def fit_categorical_column(
    name: str, counts: Counter[str], max_categories: int, incremental: bool
) -> CategoricalColumn:
    """Choose the categories that get a feature.

    Args:
        name: The column's name.
        counts: The number of rows with each canonical value, where "" is missing.
        max_categories: The limit on the number of categories.
        incremental: Whether more rows will follow, which may have new categories.
    """
    min_count = 1 if len(counts) <= _MAX_CATEGORIES_WITH_SINGLETONS else 2
    categories = select_most_frequent(counts, min_count, max_categories)
    detail = f"{len(counts) - bool(counts['']):,} categories"
    if rare_count := len(counts) - len(categories):
        detail += f" ({rare_count:,} too rare to learn)"
    hash_bucket_count = _INCREMENTAL_HASH_BUCKETS if incremental else 0
    detail = append_missing_count(detail, counts[""])
    return CategoricalColumn(name, detail, categories, hash_bucket_count)
