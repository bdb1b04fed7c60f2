"""Sample random rows from arrays or from a loader, in bounded memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Protocol, TypeGuard

import numpy as np
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from headstart.core.arrays import Rng
from headstart.torch.data.batch import Batch, concatenate_batches
from headstart.torch.data.conversion import has_labels_key
from headstart.torch.progress import create_progress_bar

# The reservoir grows to twice its capacity before it is halved, so its peak is about 1 GB.
_RESERVOIR_CAPACITY_BYTES = 2**29
# Indivisible batches are discarded whole; halving fewer than this could discard them all.
_MIN_RESERVOIR_BATCHES = 8
# Reservoir batches are concatenated up to this size, which bounds the cost of one copy.
_RESERVOIR_BATCH_ROWS = 2**14
# Starting worker processes takes longer than loading this many rows in the main process.
_MIN_ROWS_FOR_WORKERS = 8192
# Indices read from a sampler at a time. A sampler without a length is read for one block only.
_SAMPLER_BLOCK_SIZE = 2**16
# The batch size of the loader that wraps a bare `Dataset`.
_DATASET_BATCH_SIZE = 128
# At most one row or indivisible batch in this many is held out from fitting.
_HOLDOUT_DIVISOR = 8


class Parser(Protocol):
    """Converts the user's data to batches.

    Attributes:
        requires_targets: Data without targets is an error.
    """

    requires_targets: bool

    def parse_arrays(self, X: Any, y: Any) -> Batch:
        """Convert the arguments `X` and `y` of `initialize`."""

    def parse_item(self, item: Any) -> Batch:
        """Convert one item of a loader."""


class DataSource(ABC):
    """A uniform random sample of the data. Call `sample_rows` once, then `iter_batches`.

    Attributes:
        first_batch: The first non-empty batch, or `None` if the data has no rows.
        is_loader: The data arrives in batches, not as whole arrays.
        row_count: The number of rows in the data. Valid after `sample_rows`.
    """

    first_batch: Batch | None
    is_loader = True
    row_count: int

    @abstractmethod
    def sample_rows(self, row_count: int, is_divisible: bool, rng: Rng) -> None:
        """Read the data and choose the rows that `iter_batches` draws from.

        Args:
            row_count: The approximate number of rows to choose.
            is_divisible: Batches may be split and concatenated. Otherwise they stay as loaded.
            rng: The generator for this call and for `iter_batches`.
        """

    @abstractmethod
    def iter_batches(self, row_count: int, batch_size: int) -> Iterator[Batch]:
        """Yield random batches of the chosen rows.

        Args:
            row_count: The approximate number of rows to yield in total.
            batch_size: The approximate number of rows in a batch, if batches are divisible.
        """

    @abstractmethod
    def hold_out_batches(self, max_rows: int) -> list[Batch]:
        """Remove random rows from those that `iter_batches` yields, and return them.

        Args:
            max_rows: The number of rows to remove, if the data is large enough.
        """

    def get_cached_targets(self) -> list[Tensor]:
        """Return the targets of all chosen rows, or `[]` if rows are loaded on demand."""
        return []


def open_source(X: Any, y: Any, parser: Parser, max_rows: int) -> DataSource:
    """Create the source that suits the form of the data, and load its first batch.

    Args:
        X: Inputs as `initialize` takes them, a `Dataset`, or an iterable of batches.
        y: Targets of shape (rows, ...), or `None` if `X` provides them or there are none.
        parser: Converts the data to batches.
        max_rows: The maximum number of rows to read from an iterable that has no length.
    """
    if y is not None or has_labels_key(X) or (_is_array_data(X) and not parser.requires_targets):
        return _ReservoirSource([parser.parse_arrays(X, y)], math.inf, is_loader=False)
    if isinstance(X, Dataset) and not isinstance(X, IterableDataset):
        X = DataLoader(X, batch_size=_DATASET_BATCH_SIZE)
    # Iterating over one graph, or over one mapping, would yield its fields.
    if hasattr(X, "shape") or hasattr(X, "keys") or not isinstance(X, Iterable):
        if parser.requires_targets:
            raise ValueError(
                "y is missing. Pass the targets too, or a loader of (X, y) batches. Without "
                "labels, pass compute_loss=lambda model, batch: ..., which returns the loss."
            )
        X = [X]
    if is_map_style_loader(X) and X.batch_size:
        return _MapStyleSource(X, parser.parse_item)
    max_rows_to_read = math.inf if _has_length(X) else max_rows
    return _ReservoirSource(map(parser.parse_item, X), max_rows_to_read, is_loader=True)


def _is_array_data(X: Any) -> bool:
    """Return whether `X` is an array, or a tuple or mapping of arrays."""
    values = list(X.values()) if isinstance(X, Mapping) else X if isinstance(X, tuple) else [X]
    is_array = (hasattr(value, "__array__") and hasattr(value, "shape") for value in values)
    return bool(values) and all(is_array)


def _has_length(items: Any) -> bool:
    """Every `DataLoader` has `__len__`, which raises if its data set has no length."""
    try:
        len(items)
    except (TypeError, NotImplementedError):
        return False
    return True


def is_map_style_loader(loader: Any) -> TypeGuard[DataLoader[Any]]:
    """Return whether the data set, sampler and collate function fully determine the batches.

    Args:
        loader: Any object. False for a `DataLoader` subclass that overrides `__iter__`.
    """
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return is_plain and not isinstance(loader.dataset, IterableDataset)


class _ReservoirSource(DataSource):
    """Reads an iterable once and stores a uniform sample of it. Arrays are a single batch."""

    def __init__(self, batches: Iterable[Batch], max_rows_to_read: float, is_loader: bool) -> None:
        self._unread_batches = (batch for batch in batches if batch.row_count)
        self._max_rows_to_read = max_rows_to_read
        self._reservoir: list[Batch] = []
        self._held_out_indices = np.empty(0, int)
        self.is_loader = is_loader
        self.first_batch = next(self._unread_batches, None)
        self.row_count = 0

    def sample_rows(self, row_count: int, is_divisible: bool, rng: Rng) -> None:
        self._is_divisible = is_divisible
        self._rng = rng
        if self.first_batch is None:
            return
        capacity = min(row_count, _RESERVOIR_CAPACITY_BYTES // self.first_batch.bytes_per_row + 1)
        keep_probability = 1.0
        stored_row_count = 0
        batches = chain([self.first_batch], self._unread_batches)
        for batch in create_progress_bar("reading data", batches):
            self.row_count += batch.row_count
            subsample = self._subsample_batches([batch], keep_probability)
            self._reservoir += subsample
            stored_row_count += sum(part.row_count for part in subsample)
            # Halving the reservoir and the probability together keeps the sample uniform.
            while stored_row_count > 2 * capacity and self._can_halve_reservoir():
                self._reservoir = self._subsample_batches(self._reservoir, 0.5)
                keep_probability /= 2
                stored_row_count = sum(part.row_count for part in self._reservoir)
            if self.row_count >= self._max_rows_to_read:
                break

    def iter_batches(self, row_count: int, batch_size: int) -> Iterator[Batch]:
        reservoir = self._reservoir
        if not self._is_divisible:
            for batch_index in self._rng.permutation(len(reservoir)):
                if row_count > 0:
                    yield reservoir[batch_index]
                row_count -= reservoir[batch_index].row_count
            return
        yield from self._iter_rows(self._sample_row_indices(row_count), batch_size)

    def hold_out_batches(self, max_rows: int) -> list[Batch]:
        reservoir = self._reservoir
        if self._is_divisible:
            stored_row_count = sum(batch.row_count for batch in reservoir)
            row_count = min(max_rows, stored_row_count // _HOLDOUT_DIVISOR)
            self._held_out_indices = self._sample_row_indices(row_count)
            return list(self._iter_rows(self._held_out_indices, max_rows))
        batches: list[Batch] = []
        for _ in range(len(reservoir) // _HOLDOUT_DIVISOR):
            if sum(batch.row_count for batch in batches) < max_rows:
                batches.append(reservoir.pop(self._rng.integers(len(reservoir))))
        return batches

    def _sample_row_indices(self, row_count: int) -> np.ndarray:
        """Return random indices into the concatenated reservoir, except held-out ones."""
        stored_row_count = sum(batch.row_count for batch in self._reservoir)
        draw_count = min(row_count + len(self._held_out_indices), stored_row_count)
        row_indices = self._rng.choice(stored_row_count, draw_count, replace=False)
        return row_indices[~np.isin(row_indices, self._held_out_indices)][:row_count]

    def _iter_rows(self, row_indices: np.ndarray, batch_size: int) -> Iterator[Batch]:
        """Yield the rows at given indices into the concatenated reservoir."""
        if not len(row_indices):
            return
        reservoir = self._reservoir
        offsets = np.cumsum([0, *(batch.row_count for batch in reservoir)])
        # With incompatible shapes, rows of one stored batch stay adjacent to give large batches.
        if len(reservoir) > 1 and not all(map(reservoir[0].can_concatenate, reservoir)):
            row_indices = np.concatenate(list(self._group_by_batch(row_indices, offsets).values()))
        for start in range(0, len(row_indices), batch_size):
            groups = self._group_by_batch(row_indices[start : start + batch_size], offsets)
            parts = (
                reservoir[batch_index].select_rows(indices - offsets[batch_index])
                for batch_index, indices in groups.items()
            )
            yield from concatenate_batches(parts, batch_size)

    def get_cached_targets(self) -> list[Tensor]:
        return [batch.y for batch in self._reservoir]

    def _can_halve_reservoir(self) -> bool:
        has_enough_batches = len(self._reservoir) > _MIN_RESERVOIR_BATCHES
        return self.is_loader and (self._is_divisible or has_enough_batches)

    def _subsample_batches(self, batches: list[Batch], keep_probability: float) -> list[Batch]:
        """Keep each row, or each indivisible batch, independently with `keep_probability`."""
        if not (self.is_loader and self._is_divisible):
            kept = [batch for batch in batches if self._rng.random() < keep_probability]
            # A loader may reuse its buffers.
            return [batch.map_inputs(Tensor.clone) for batch in kept] if self.is_loader else kept
        parts = []
        for batch in batches:
            row_indices = np.flatnonzero(self._rng.random(batch.row_count) < keep_probability)
            if len(row_indices):
                # This copies the rows, which matters because a loader may reuse its buffers.
                parts.append(batch.select_rows(row_indices))
        return concatenate_batches(parts, _RESERVOIR_BATCH_ROWS)

    def _group_by_batch(
        self, row_indices: np.ndarray, offsets: np.ndarray
    ) -> dict[int, np.ndarray]:
        """Group rows by the stored batch that contains them.

        Args:
            row_indices: Shape (rows,), indices into the concatenated reservoir.
            offsets: Shape (batches + 1,), the index of each stored batch's first row.

        Returns:
            A mapping from batch index to its part of `row_indices`, in random batch order.
        """
        batch_indices = np.searchsorted(offsets, row_indices, side="right") - 1
        order = self._rng.permutation(np.unique(batch_indices))
        return {index: row_indices[batch_indices == index] for index in order}


class _MapStyleSource(DataSource):
    """Loads only the chosen rows of a `DataLoader`'s data set, among those its sampler yields."""

    def __init__(self, loader: DataLoader[Any], parse_item: Callable[[Any], Batch]) -> None:
        self._loader = loader
        self._parse_item = parse_item
        self._loader_batch_size = loader.batch_size or 1
        self._is_divisible = False
        self._unread_indices = iter(loader.sampler)
        self._indices = list(islice(self._unread_indices, self._loader_batch_size))
        self.row_count = len(self._indices)
        self.first_batch = next(self.iter_batches(self.row_count, self._loader_batch_size), None)

    def sample_rows(self, row_count: int, is_divisible: bool, rng: Rng) -> None:
        self._is_divisible = is_divisible
        # The rows with the smallest random keys are a uniform sample, in random order.
        keys = rng.random(len(self._indices))
        while True:
            block = list(islice(self._unread_indices, _SAMPLER_BLOCK_SIZE))
            self.row_count += len(block)
            candidates = self._indices + block
            keys = np.concatenate([keys, rng.random(len(block))])
            order = np.argsort(keys)[:row_count]
            keys = keys[order]
            self._indices = [candidates[position] for position in order]
            if not block or not isinstance(self._loader.sampler, Sized):
                return

    def iter_batches(self, row_count: int, batch_size: int) -> Iterator[Batch]:
        return self._load_batches(self._indices[:row_count], batch_size)

    def hold_out_batches(self, max_rows: int) -> list[Batch]:
        row_count = min(max_rows, len(self._indices) // _HOLDOUT_DIVISOR)
        indices = self._indices[:row_count]
        self._indices = self._indices[row_count:]
        return list(self._load_batches(indices, max_rows))

    def _load_batches(self, indices: list[Any], batch_size: int) -> Iterator[Batch]:
        if not self._is_divisible:
            batch_size = self._loader_batch_size
        index_batches = _split_list(indices, batch_size)
        # A short last batch may be too small for the loss, or for BatchNorm.
        if not self._is_divisible and len(index_batches) > 1 and len(indices) % batch_size:
            index_batches.pop()
        dataset = self._loader.dataset
        if _supports_batch_indexing(dataset) and self._loader.collate_fn is default_collate:
            for index_batch in index_batches:
                yield self._parse_item(list(dataset[index_batch]))
            return
        collator = _Collator(self._loader.collate_fn, self._loader_batch_size, self._is_divisible)
        loader = DataLoader(
            dataset,
            batch_sampler=index_batches,
            collate_fn=collator,
            num_workers=self._loader.num_workers if len(indices) > _MIN_ROWS_FOR_WORKERS else 0,
            worker_init_fn=self._loader.worker_init_fn,
        )
        for items in loader:
            batches = list(map(self._parse_item, items))
            yield from concatenate_batches(batches, batch_size) if self._is_divisible else batches


@dataclass(frozen=True)
class _Collator:
    """Collates examples into one batch or, if that fails, into batches of the loader's size."""

    collate_fn: Callable[[list[Any]], Any]
    loader_batch_size: int
    tries_single_batch: bool

    def __call__(self, examples: Any) -> list[Any]:
        if self.tries_single_batch:
            try:
                return [self.collate_fn(examples)]
            except (RuntimeError, ValueError):
                if len(examples) <= self.loader_batch_size:
                    raise
        return [self.collate_fn(part) for part in _split_list(examples, self.loader_batch_size)]


def _split_list(items: list[Any], part_size: int) -> list[list[Any]]:
    return [items[start : start + part_size] for start in range(0, len(items), part_size)]


def _supports_batch_indexing(dataset: Any) -> bool:
    """Return whether `dataset[list_of_indices]` is a batch, which is much faster to load."""
    if type(dataset) is Subset:
        return _supports_batch_indexing(dataset.dataset)
    return type(dataset) is TensorDataset
