"""Free-text columns."""

import re
from array import array
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Self

import numpy as np

from headstart.tables.parsing.table import ParsedColumn
from headstart.tables.preprocessing.column import (
    append_missing_count,
    pack_binary_features,
    select_most_frequent,
)
from headstart.tables.preprocessing.tokens import TokenColumn, TokenMatrix

_WORD_PATTERN = re.compile(r"\w+")
_MAX_VOCABULARY_SIZE = 1024
# Bounds the time spent counting words.
_MAX_SAMPLED_DOCUMENTS = 50_000
# Shorter values are more likely names or codes than sentences.
_MIN_MEAN_WORD_COUNT = 2.5
# A word needs several documents, and more in a large corpus, for its weight to be learned.
_MIN_DOCUMENT_FREQUENCY = 3
_DOCUMENTS_PER_REQUIRED_OCCURRENCE = 2000

# Terms are words, sentence marks and pairs of those. Stored models depend on this pattern.
_TERM_PATTERN = re.compile(r"\w+|[!?$€£%]")
_MAX_TERMS = 2**16
_MIN_TERM_DOCUMENTS = 2
# Beside the scores, this many words keep a feature, through which they can interact.
_MAX_WORDS_WITH_SCORES = 16


@dataclass(frozen=True)
class TextColumn(TokenColumn):
    """A bag of words: one binary feature per word of `vocabulary`.

    With `scores`, the numeric features are linear functions of the TF-IDF vector of all terms.
    """

    vocabulary: list[str] = field(default_factory=list)

    kind = "text"
    ridge_penalty = 1.0

    @property
    def numeric_feature_count(self) -> int:
        return self.score_count

    @property
    def binary_feature_count(self) -> int:
        return len(self.vocabulary)

    @cached_property
    def _word_indices(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.vocabulary)}

    def encode_binary(self, values: ParsedColumn) -> np.ndarray:
        indices = self._word_indices

        def find_features(document: str) -> list[int]:
            return [indices[word] for word in _WORD_PATTERN.findall(document) if word in indices]

        return pack_binary_features(values, self.binary_feature_count, find_features)

    def needs_scores(self, values: ParsedColumn) -> bool:
        return True

    def fit_tokens(self, values: ParsedColumn, max_tokens: int) -> TokenMatrix:
        documents = _sample_documents(values.count_keys())
        frequencies = Counter(chain.from_iterable(map(_find_terms, documents)))
        terms = select_most_frequent(frequencies, _MIN_TERM_DOCUMENTS, min(max_tokens, _MAX_TERMS))
        counts = np.array([frequencies[term] for term in terms])
        inverse_frequencies = 1 + np.log((1 + len(documents)) / (1 + counts))
        indices = {term: index for index, term in enumerate(terms)}
        entries = _compute_tf_idf(values.keys, indices, inverse_frequencies)
        return TokenMatrix(terms, inverse_frequencies, *entries, len(values.keys), values.codes)

    def attach_scores(
        self, values: ParsedColumn, matrix: TokenMatrix, weights: np.ndarray, scores: np.ndarray
    ) -> tuple[Self, list[np.ndarray]]:
        term_scores = matrix.to_scores(weights)
        words = [word for word in self.vocabulary if word in term_scores]
        words.sort(key=lambda word: term_scores[word][0])
        detail = f"{len(term_scores):,} words and word pairs"
        column = replace(
            self,
            detail=append_missing_count(detail, values.count_keys()[""]),
            vocabulary=sorted(words[:_MAX_WORDS_WITH_SCORES]),
            scores=term_scores,
        )
        return column, list(scores.T)

    def encode_numeric(self, values: ParsedColumn) -> list[np.ndarray]:
        inverse_frequencies, *weights = self._score_matrix.T
        key_indices, term_indices, entries = _compute_tf_idf(
            values.keys, self._token_indices, inverse_frequencies
        )
        return [
            np.bincount(key_indices, entries * weight[term_indices], len(values.keys))[values.codes]
            for weight in weights
        ]


def _sample_documents(counts: Counter[str]) -> list[str]:
    return list(counts)[:: 1 + len(counts) // _MAX_SAMPLED_DOCUMENTS]


def _find_terms(document: str) -> dict[str, None]:
    """Return the distinct terms of `document` as keys, whose order, unlike a set's, is fixed."""
    words = _TERM_PATTERN.findall(document)
    return dict.fromkeys(chain(words, map(" ".join, pairwise(words))))


def _compute_tf_idf(
    documents: list[str], term_indices: dict[str, int], inverse_frequencies: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Vectorize documents, counting each term once and giving each document a norm of 1.

    Args:
        documents: The texts.
        term_indices: The index of each known term.
        inverse_frequencies: Shape (term_count,).

    Returns:
        The document, term and value of each nonzero entry, each of shape (entry_count,).
    """
    indices = array("i")
    ends = [0]
    for document in documents:
        indices.extend(
            [term_indices[term] for term in _find_terms(document) if term in term_indices]
        )
        ends.append(len(indices))
    rows = np.repeat(np.arange(len(documents), dtype=np.int32), np.diff(ends))
    columns = np.asarray(indices)
    entries = inverse_frequencies[columns]
    entries /= np.sqrt(np.bincount(rows, entries**2))[rows]
    return rows, columns, entries


def fit_text_column(name: str, counts: Counter[str]) -> TextColumn | None:
    """Build a vocabulary.

    Args:
        name: The column's name.
        counts: The number of rows with each canonical value, where "" is missing.

    Returns:
        None if the values are too short to be free text, or share no words.
    """
    documents = _sample_documents(counts)
    word_count = sum(len(document.split()) for document in documents)
    if word_count < _MIN_MEAN_WORD_COUNT * len(documents):
        return None
    document_frequencies = Counter(
        word for document in documents for word in set(_WORD_PATTERN.findall(document))
    )
    min_count = max(_MIN_DOCUMENT_FREQUENCY, len(documents) // _DOCUMENTS_PER_REQUIRED_OCCURRENCE)
    vocabulary = select_most_frequent(document_frequencies, min_count, _MAX_VOCABULARY_SIZE)
    if not vocabulary:
        return None
    detail = append_missing_count(f"{len(vocabulary):,} words", counts[""])
    return TextColumn(name, detail, vocabulary)
