"""The interface of the column types that can have target scores. See `target_scores`."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from headstart.tables.parsing.table import ParsedColumn
from headstart.tables.preprocessing.column import Column

# Further decimals of a score are noise, and would only enlarge the model file.
_STORED_DECIMALS = 6


@dataclass(frozen=True)
class TokenMatrix:
    """A sparse matrix with one row per distinct value of a column, and one column per token.

    Attributes:
        tokens: The vocabulary.
        statistics: What encoding needs to know about each token, shape (token_count,).
        key_indices: The row of each entry, shape (entry_count,).
        token_indices: The column of each entry, shape (entry_count,).
        values: Shape (entry_count,).
        key_count: The number of distinct values.
        codes: The distinct value in each row of the table, shape (row_count,).
    """

    tokens: list[str]
    statistics: np.ndarray
    key_indices: np.ndarray
    token_indices: np.ndarray
    values: np.ndarray
    key_count: int
    codes: np.ndarray

    def to_scores(self, weights: np.ndarray) -> dict[str, list[float]]:
        """Return a value for `TokenColumn.scores`, given `weights` (token_count, score_count)."""
        rows = np.column_stack([self.statistics, weights]).round(_STORED_DECIMALS).tolist()
        return dict(zip(self.tokens, rows, strict=True))


@dataclass(frozen=True)
class TokenColumn(Column):
    """A column of strings, each of which consists of tokens.

    Attributes:
        scores: For each token, its statistic and then its weights. Empty if there are no scores.
        ridge_penalty: On the weight of a token.
    """

    scores: dict[str, list[float]] = field(default_factory=dict, kw_only=True, repr=False)

    ridge_penalty: ClassVar[float]

    @cached_property
    def _token_indices(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.scores)}

    @cached_property
    def _score_matrix(self) -> np.ndarray:
        return np.array(list(self.scores.values()))

    @property
    def score_count(self) -> int:
        return len(next(iter(self.scores.values()))) - 1 if self.scores else 0

    def needs_scores(self, values: ParsedColumn) -> bool:
        """Return whether binary features alone would encode the training `values` poorly."""
        raise NotImplementedError

    def fit_tokens(self, values: ParsedColumn, max_tokens: int) -> TokenMatrix:
        """Choose at most `max_tokens` tokens, and return the training `values` in their terms."""
        raise NotImplementedError

    def attach_scores(
        self, values: ParsedColumn, matrix: TokenMatrix, weights: np.ndarray, scores: np.ndarray
    ) -> tuple[Self, list[np.ndarray]]:
        """Return this column with scores, and the numeric features of the training rows.

        Args:
            values: The training values.
            matrix: The result of `fit_tokens`.
            weights: Shape (token_count, score_count).
            scores: The cross-fitted product of the two, shape (row_count, score_count).
        """
        raise NotImplementedError
