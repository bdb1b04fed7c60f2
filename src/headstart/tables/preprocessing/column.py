"""The interface of a column type, and what the types share."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from headstart.tables.parsing.table import ParsedColumn


@dataclass(frozen=True)
class Column:
    """A fitted input column. It yields numeric features, binary features or both.

    The preprocessor scales the numeric features and centers the binary ones.

    Attributes:
        name: The column's name, or its one-based position if the table has no names.
        detail: A summary for reports, such as "3 categories".
        kind: The type's name, in reports and model files.
        is_used: Whether the column must be present at prediction time.
        is_one_hot: Whether a row sets at most one of the binary features.
    """

    name: str
    detail: str = ""

    kind: ClassVar[str]
    is_used: ClassVar[bool] = True
    is_one_hot: ClassVar[bool] = False

    @property
    def numeric_feature_count(self) -> int:
        return 0

    @property
    def binary_feature_count(self) -> int:
        return 0

    @property
    def missing_indicator_mask(self) -> list[bool]:
        """Whether each numeric feature gets a binary feature that is set where it is NaN."""
        return [False] * self.numeric_feature_count

    @property
    def known_categories(self) -> Collection[str] | None:
        """The training values that the column can encode, or None if it is not categorical."""
        return None

    def encode_numeric(self, values: ParsedColumn) -> list[np.ndarray]:
        """Return `numeric_feature_count` unscaled arrays of shape (row_count,). NaN is missing."""
        raise NotImplementedError

    def encode_binary(self, values: ParsedColumn) -> np.ndarray:
        """Return `binary_feature_count` bits per row, in the layout of `np.packbits(axis=1)`."""
        raise NotImplementedError


@dataclass(frozen=True)
class DroppedColumn(Column):
    """A column that yields no features. `detail` is the reason."""

    kind = "left out"
    is_used = False


@dataclass(frozen=True)
class ScalarColumn(Column):
    """A column whose values each parse to one number, which is its first numeric feature.

    Attributes:
        has_missing_indicator: Whether a binary feature marks the missing values.
        tokens: The keys, such as "pending" or "<", that each get a binary feature.
    """

    has_missing_indicator: bool = False
    tokens: list[str] = field(default_factory=list)

    @property
    def binary_feature_count(self) -> int:
        return len(self.tokens)

    @property
    def missing_indicator_mask(self) -> list[bool]:
        return [self.has_missing_indicator] + [False] * (self.numeric_feature_count - 1)

    def encode_binary(self, values: ParsedColumn) -> np.ndarray:
        if not values.keys:
            return np.zeros((len(values.numbers), count_packed_bytes(len(self.tokens))), np.uint8)
        features = {token: [index] for index, token in enumerate(self.tokens)}
        return pack_binary_features(values, len(self.tokens), lambda key: features.get(key, []))


def find_drop_reason(numbers: np.ndarray, missing_count: int) -> str | None:
    """Return "empty" or "constant" if `numbers`, with `missing_count` NaN, never vary."""
    if missing_count == len(numbers):
        return "empty"
    return "constant" if not missing_count and numbers.min() == numbers.max() else None


def append_missing_count(detail: str, missing_count: int) -> str:
    """Return `detail`, followed by `missing_count` unless that is zero."""
    return f"{detail}, {missing_count:,} missing" if missing_count else detail


def select_most_frequent(counts: Counter[str], min_count: int, max_size: int) -> list[str]:
    """Return, sorted, the `max_size` most frequent keys that occur at least `min_count` times."""
    ranked = sorted(counts, key=lambda token: (-counts[token], token))[:max_size]
    return sorted(token for token in ranked if counts[token] >= min_count)


def count_packed_bytes(bit_count: int) -> int:
    """Return the number of bytes that hold `bit_count` bits."""
    return (bit_count + 7) // 8


def pack_binary_features(
    values: ParsedColumn, feature_count: int, find_features: Callable[[str], list[int]]
) -> np.ndarray:
    """Encode a column as packed bits, without building the unpacked matrix.

    Args:
        values: A column that has keys.
        feature_count: The number of bits per row.
        find_features: Maps a key to the indices of the bits that it sets.

    Returns:
        A uint8 array of shape (row_count, ceil(feature_count / 8)).
    """
    byte_count = count_packed_bytes(feature_count)
    buffer = bytearray(len(values.keys) * byte_count)
    for key_index, key in enumerate(values.keys):
        for bit_index in find_features(key):
            buffer[key_index * byte_count + bit_index // 8] |= 0b1000_0000 >> bit_index % 8
    packed = np.frombuffer(buffer, np.uint8).reshape(len(values.keys), byte_count)
    return packed[values.codes]
