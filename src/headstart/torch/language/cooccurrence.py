"""Count token pairs at small offsets, in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Tokens are buffered until there are this many, because each merge sorts the whole table.
_BUFFER_TOKENS = 2**21
# The most distinct pairs that are kept for one offset: 50 MB.
_MAX_PAIRS = 2**22
# Up to this many possible pairs, a dense histogram is faster than sorting.
_MAX_DENSE_PAIRS = 2**22
# The ratio in `has_local_structure` is 1 for independent tokens, and at least 2 for text.
_MIN_COLLISION_RATIO = 1.2
# Marks a position that belongs to no pair: padding, or the gap between two documents.
SEPARATOR = -1


class PairCounts(NamedTuple):
    """A sparse table of the pairs at one offset.

    Attributes:
        keys: Sorted, shape (pair_count,). Token `a` followed by token `b` is `a * vocab_size + b`.
        counts: Floats, shape (pair_count,).
    """

    keys: Tensor
    counts: Tensor


@dataclass(frozen=True)
class Cooccurrence:
    """The counts of a corpus. They can be summed over batches and processes.

    Attributes:
        token_counts: Shape (vocab_size,).
        pair_counts: For the offsets 1, 2, ..., one table each.
    """

    token_counts: Tensor
    pair_counts: list[PairCounts]

    @classmethod
    def from_tokens(cls, token_ids: Tensor, vocab_size: int, max_offset: int) -> "Cooccurrence":
        """Count the tokens and pairs of one sequence.

        Args:
            token_ids: Shape (token_count,). No pair spans a `SEPARATOR`.
            vocab_size: Exceeds every token id.
            max_offset: The largest distance within a pair.
        """
        is_token = token_ids != SEPARATOR
        is_pair = is_token
        pair_counts = []
        for offset in range(1, max_offset + 1):
            is_pair = is_pair[:-1] & is_token[offset:]
            keys = (token_ids[:-offset] * vocab_size + token_ids[offset:])[is_pair]
            pair_counts.append(_count_keys(keys, vocab_size**2))
        return cls(torch.bincount(token_ids[is_token], minlength=vocab_size), pair_counts)

    def __add__(self, other: "Cooccurrence") -> "Cooccurrence":
        token_counts = self.token_counts + other.token_counts.to(self.token_counts.device)
        pair_counts = [
            _merge_pairs(first, second, token_counts)
            for first, second in zip(self.pair_counts, other.pair_counts, strict=True)
        ]
        return Cooccurrence(token_counts, pair_counts)

    def compute_frequencies(self) -> Tensor:
        """Return the (vocab_size,) unigram probabilities, with add-one smoothing."""
        counts = self.token_counts + 1.0
        return counts / counts.sum()

    def has_local_structure(self) -> bool:
        """Return whether adjacent tokens depend on each other.

        If they do not, two random pairs are equal as often as two random tokens are, squared.
        """
        pair_rate, token_rate = (
            (counts * (counts - 1)).sum() / (counts.sum() * (counts.sum() - 1))
            for counts in (self.pair_counts[0].counts.double(), self.token_counts.double())
        )
        return bool(pair_rate > _MIN_COLLISION_RATIO * token_rate**2)

    def get_pairs(self, offset: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the first tokens, second tokens and counts at `offset`, each (pair_count,)."""
        keys, counts = self.pair_counts[offset - 1]
        vocab_size = len(self.token_counts)
        return keys // vocab_size, keys % vocab_size, counts


class CooccurrenceCounter:
    """Accumulates a `Cooccurrence` over a stream of sequences.

    Attributes:
        token_count: The number of positions added so far, separators included.
    """

    def __init__(self, vocab_size: int, max_offset: int) -> None:
        """Begin with no counts. `Cooccurrence.from_tokens` documents the arguments."""
        self._vocab_size = vocab_size
        self._max_offset = max_offset
        self._buffer: list[Tensor] = []
        self._flushed_token_count = 0
        self._total: Cooccurrence | None = None
        self.token_count = 0

    def add_tokens(self, token_ids: Tensor) -> None:
        """Add `token_ids` of shape (token_count,), which begin with a `SEPARATOR`."""
        self._buffer.append(token_ids)
        self.token_count += len(token_ids)
        if self.token_count - self._flushed_token_count >= _BUFFER_TOKENS:
            self.flush_counts()

    def flush_counts(self) -> Cooccurrence | None:
        """Return the counts of everything added so far, or `None` if that is nothing."""
        if self._buffer:
            token_ids = torch.cat(self._buffer)
            self._buffer.clear()
            self._flushed_token_count = self.token_count
            counts = Cooccurrence.from_tokens(token_ids, self._vocab_size, self._max_offset)
            self._total = sum_counts([self._total, counts])
        return self._total


def sum_counts(parts: Sequence[Cooccurrence | None]) -> Cooccurrence | None:
    """Return the sum of those `parts` that are not `None`, or `None` if there are none."""
    present = [part for part in parts if part is not None]
    return sum(present[1:], present[0]) if present else None


def _count_keys(keys: Tensor, key_bound: int) -> PairCounts:
    """Return the histogram of `keys`, which are below `key_bound`."""
    if key_bound > _MAX_DENSE_PAIRS:
        unique_keys, counts = keys.unique(return_counts=True)
        return PairCounts(unique_keys, counts.float())
    counts = torch.bincount(keys)
    unique_keys = counts.nonzero()[:, 0]
    return PairCounts(unique_keys, counts[unique_keys].float())


def _merge_pairs(first: PairCounts, second: PairCounts, token_counts: Tensor) -> PairCounts:
    """Sum two tables, and keep at most `_MAX_PAIRS` pairs.

    Pairs are ranked by the fraction that they make up of their rarer token's `token_counts`.
    Ranking by the count alone would remove all pairs of the rare tokens.
    """
    keys, indices = torch.cat([first.keys, second.keys.to(first.keys)]).unique(return_inverse=True)
    counts = torch.cat([first.counts, second.counts.to(first.counts)])
    counts = counts.new_zeros(len(keys)).index_add_(0, indices, counts)
    if len(keys) <= _MAX_PAIRS:
        return PairCounts(keys, counts)
    vocab_size = len(token_counts)
    rarer_count = torch.minimum(token_counts[keys // vocab_size], token_counts[keys % vocab_size])
    is_kept = torch.zeros_like(keys, dtype=torch.bool)
    is_kept[(counts / rarer_count).topk(_MAX_PAIRS, sorted=False).indices] = True
    return PairCounts(keys[is_kept], counts[is_kept])
