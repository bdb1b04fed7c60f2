"""Datasets, and the order in which their rows are batched."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

# Inputs, targets and sample weights.
Batch = tuple[np.ndarray, np.ndarray, np.ndarray | None]


class Matrix(Protocol):
    """A two-dimensional array, or an object that builds the rows of one when indexed."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, row_indices: Any, /) -> np.ndarray: ...


@dataclass(frozen=True)
class ArrayDataset:
    """A selection of rows from shared arrays.

    Attributes:
        X: Inputs, shape (total_rows, in_features).
        Y: Targets, shape (total_rows, out_features), or class indices, shape (total_rows,).
        row_indices: The rows of the arrays that belong to this dataset, shape (row_count,).
        sample_weight: Shape (total_rows,), with mean 1. None weights all rows equally.
    """

    X: Matrix
    Y: np.ndarray
    row_indices: np.ndarray
    sample_weight: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.row_indices)

    @property
    def targets(self) -> np.ndarray:
        """The selected rows of `Y`."""
        return self.Y[self.row_indices]

    @property
    def row_weights(self) -> np.ndarray:
        """The sample weights of the selected rows, as float32 with mean 1."""
        if self.sample_weight is None:
            return np.ones(len(self), np.float32)
        weights = self.sample_weight[self.row_indices]
        return (weights / weights.mean()).astype(np.float32)

    def select_rows(self, row_indices: np.ndarray) -> Self:
        """Return a dataset of the given rows. `row_indices` index the shared arrays."""
        return replace(self, row_indices=row_indices)

    def sample_rows(self, max_rows: int, rng: np.random.Generator) -> Self:
        """Return a dataset of at most `max_rows` rows, drawn without replacement."""
        if max_rows >= len(self):
            return self
        return self.select_rows(rng.choice(self.row_indices, max_rows, replace=False))

    def get_batch(self, row_indices: np.ndarray | None = None) -> Batch:
        """Gather inputs, targets and sample weights.

        Args:
            row_indices: Indices into the shared arrays. By default, all rows of this dataset.
        """
        if row_indices is None:
            row_indices = self.row_indices
        sample_weight = None if self.sample_weight is None else self.sample_weight[row_indices]
        return self.X[row_indices], self.Y[row_indices], sample_weight

    def iter_batches(self, batch_size: int) -> Iterator[Batch]:
        """Yield all rows in order, at most `batch_size` at a time."""
        for start in range(0, len(self), batch_size):
            yield self.get_batch(self.row_indices[start : start + batch_size])


class BatchSampler:
    """A position within an epoch over one dataset.

    Attributes:
        position: The number of rows consumed in this epoch. The caller advances it.
    """

    def __init__(
        self, dataset: ArrayDataset, batch_size: int, shuffle: bool, rng: np.random.Generator
    ) -> None:
        self._dataset = dataset
        self._batch_size = batch_size
        self._row_indices = dataset.row_indices
        if shuffle and batch_size < len(dataset):
            self._row_indices = rng.permutation(dataset.row_indices)
        self.position = 0

    def has_rows_of(self, dataset: ArrayDataset) -> bool:
        """Return whether this is an unfinished epoch over `dataset`."""
        return dataset is self._dataset and self.position < len(dataset)

    def peek_indices(self) -> np.ndarray:
        """Return the row indices of the next batch, without advancing."""
        return self._row_indices[self.position : self.position + self._batch_size]
