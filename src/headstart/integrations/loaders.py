"""Read a framework's training data without changing the batches that training receives."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from torch.utils.data import DataLoader

from headstart.torch.data.batch import Batch
from headstart.torch.data.sources import is_map_style_loader

# Converts one training batch to `(X, y)`.
UnpackFn: TypeAlias = Callable[[Any], Any]

# Prefetched batches stay in memory until training consumes them, so their size is capped.
_MAX_PREFETCH_BYTES = 256 * 2**20
# Matched by name, because the second class belongs to Accelerate, which is optional.
_RANDOM_SAMPLER_NAMES = ("RandomSampler", "SeedableRandomSampler")


def clone_loader(
    loader: DataLoader[Any], unpack: UnpackFn | None, **sampling_options: Any
) -> DataLoader[Any]:
    """Create a loader over the same dataset that does not advance the sampler of `loader`.

    Args:
        loader: A loader over a map-style dataset.
        unpack: Applied to each collated batch, unless it is `None`.
        **sampling_options: `sampler`, `batch_size` or `batch_sampler` for the new loader. By
            default they are copied from `loader`.
    """
    sampling_options = sampling_options or _clone_sampling_options(loader)
    collate = loader.collate_fn
    return DataLoader(
        loader.dataset,
        collate_fn=collate if unpack is None else lambda samples: unpack(collate(samples)),
        # `unpack` may use the accelerator, which worker processes cannot access.
        num_workers=loader.num_workers if unpack is None else 0,
        worker_init_fn=loader.worker_init_fn,
        **sampling_options,
    )


def clone_sampler(sampler: Any, loader: DataLoader[Any]) -> Any:
    """Copy a sampler and its state, but not the dataset.

    Args:
        sampler: A sampler or batch sampler of `loader`.
        loader: The loader whose dataset the copy shares.

    Returns:
        The copy, or a `range` if `sampler` only permutes the dataset: `initialize` draws its own
        random sample, so it does not need the permutation.
    """
    is_random = type(sampler).__name__ in _RANDOM_SAMPLER_NAMES
    if is_random and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return range(len(sampler))
    return deepcopy(sampler, memo={id(loader.dataset): loader.dataset})


def load_first_batch(batches: Iterable[Any]) -> Any:
    """Return the first batch that is not `None`, or `None` if there is none.

    Args:
        batches: An iterable that can be iterated again. No worker process is started for it.
    """
    if is_map_style_loader(batches):
        batches = clone_loader(batches, None)
        batches.num_workers = 0
    return next((batch for batch in batches if batch is not None), None)


def prefetch_batches(
    batches: Iterator[Any], unpack: UnpackFn | None, max_rows: int
) -> tuple[list[Any], Iterator[Any]]:
    """Read the first batches of a single-use iterator without losing them.

    Args:
        batches: The iterator. Use the returned iterator instead of it afterwards.
        unpack: Applied to a copy of each batch that is read, unless it is `None`.
        max_rows: Reading stops after the batch that reaches this row count, or
            `_MAX_PREFETCH_BYTES`.

    Returns:
        The unpacked batches that were read, and an iterator over all the original batches,
        including those.
    """
    buffer: deque[Any] = deque()
    unpacked_batches = []
    row_count = 0
    byte_count = 0
    for batch in batches:
        # The iterator may reuse its memory, and `unpack` may modify its argument in place.
        buffer.append(deepcopy(batch))
        unpacked_batch = buffer[-1] if unpack is None else unpack(deepcopy(batch))
        unpacked_batches.append(unpacked_batch)
        item = Batch.from_item(unpacked_batch)
        row_count += item.row_count
        byte_count += item.row_count * item.bytes_per_row
        byte_count += sum(leaf.nbytes for leaf in item.leaves if isinstance(leaf, np.ndarray))
        if row_count >= max_rows or byte_count >= _MAX_PREFETCH_BYTES:
            break
    # Popping releases the memory of each batch as soon as training has consumed it.
    buffered_batches = (buffer.popleft() for _ in range(len(buffer)))
    return unpacked_batches, chain(buffered_batches, batches)


def _clone_sampling_options(loader: DataLoader[Any]) -> dict[str, Any]:
    if loader.batch_sampler is not None and loader.batch_size is None:
        return {"batch_sampler": clone_sampler(loader.batch_sampler, loader)}
    return {"sampler": clone_sampler(loader.sampler, loader), "batch_size": loader.batch_size}
