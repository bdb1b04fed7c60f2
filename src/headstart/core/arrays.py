"""Operations that the array API standard lacks, for NumPy arrays and PyTorch tensors.

A `reference` argument is any array. The result takes its library and device, and its dtype where
the result is floating-point.
"""

from typing import Any, TypeAlias

import numpy as np
from array_api_compat import array_namespace, device, is_torch_array

Array: TypeAlias = Any
Rng: TypeAlias = np.random.Generator

# Lower bounds for denominators: nonzero in float32 even after a few products, and in float64.
TINY = 1e-20
TINY_FLOAT64 = 1e-300

_DEVICES_WITHOUT_FLOAT64 = {"mps"}
# NumPy implements the standard natively, and its compatibility layer is slow to import.
_NAMESPACES: dict[type, Any] = dict.fromkeys([np.ndarray, np.float32, np.float64], np)


def get_namespace(x: Array) -> Any:
    """Return the array API namespace of the array `x`."""
    if type(x) not in _NAMESPACES:
        _NAMESPACES[type(x)] = array_namespace(x)
    return _NAMESPACES[type(x)]


def asarray_like(values: Any, reference: Array) -> Array:
    """Return `values` with the library, dtype and device of `reference`."""
    return get_namespace(reference).asarray(values, dtype=reference.dtype, device=device(reference))


def to_device_of(values: Any, reference: Array) -> Array:
    """Return `values` with the library and device of `reference`, keeping their dtype."""
    return get_namespace(reference).asarray(values, device=device(reference))


def to_float64(x: Array) -> Array:
    """Return `x` in float64, on the host if its device lacks that dtype."""
    if is_torch_array(x) and x.device.type in _DEVICES_WITHOUT_FLOAT64:
        x = x.cpu()
    xp = get_namespace(x)
    return xp.astype(x, xp.float64, copy=False)


def make_zeros(shape: int | tuple[int, ...], reference: Array) -> Array:
    """Return zeros of `shape`, with the dtype and device of `reference`."""
    return get_namespace(reference).zeros(shape, dtype=reference.dtype, device=device(reference))


def make_identity(size: int, reference: Array) -> Array:
    """Return the (size, size) identity matrix, with the dtype and device of `reference`."""
    return get_namespace(reference).eye(size, dtype=reference.dtype, device=device(reference))


def make_range(size: int, reference: Array) -> Array:
    """Return the integers 0 to `size - 1` on the device of `reference`."""
    return get_namespace(reference).arange(size, device=device(reference))


# Samples are drawn on the host, so that a seed gives the same weights on every device.
def sample_normal(rng: Rng, shape: tuple[int, ...], reference: Array) -> Array:
    """Return standard normal samples of `shape`, with the dtype and device of `reference`."""
    return asarray_like(rng.standard_normal(shape, dtype=np.float32), reference)


def sample_uniform(rng: Rng, shape: tuple[int, ...], reference: Array) -> Array:
    """Return samples from [-1, 1] of `shape`, with the dtype and device of `reference`."""
    return asarray_like(2 * rng.random(shape, dtype=np.float32) - 1, reference)


def sample_integers(rng: Rng, stop: int, count: int, reference: Array) -> Array:
    """Return `count` integers below `stop`, with replacement, on the device of `reference`."""
    return to_device_of(rng.integers(stop, size=count), reference)


def sample_indices(rng: Rng, stop: int, max_count: int, reference: Array) -> Array:
    """Return at most `max_count` distinct indices below `stop`, on the device of `reference`."""
    return to_device_of(rng.choice(stop, min(stop, max_count), replace=False), reference)


def clamp_min(x: Array, minimum: float) -> Array:
    """Return `max(x, minimum)` elementwise; the compatibility layer's `clip` is far slower."""
    return x.clamp(min=minimum) if is_torch_array(x) else np.maximum(x, minimum)


def clamp_max(x: Array, maximum: float) -> Array:
    """Return `min(x, maximum)` elementwise."""
    return x.clamp(max=maximum) if is_torch_array(x) else np.minimum(x, maximum)


def compute_quantiles(x: Array, levels: tuple[float, ...]) -> Array:
    """Compute linearly interpolated quantiles along the first axis.

    Args:
        x: Shape (row_count, ...).
        levels: Probabilities in [0, 1].

    Returns:
        Shape (len(levels), ...).
    """
    xp = get_namespace(x)
    ordered = xp.sort(x, axis=0, stable=False)
    last_index = x.shape[0] - 1
    quantiles = []
    for level in levels:
        index, fraction = divmod(level * last_index, 1)
        lower = ordered[int(index), ...]
        upper = ordered[min(int(index) + 1, last_index), ...]
        quantiles.append((1 - fraction) * lower + fraction * upper)
    return xp.stack(quantiles)


def segment_sum(segment_ids: Array, x: Array, segment_count: int) -> Array:
    """Sum the rows of `x` that share a segment id, without a one-hot matrix.

    Args:
        segment_ids: Shape (row_count,), integers below `segment_count`.
        x: Shape (row_count, ...).
        segment_count: The number of output rows.

    Returns:
        Shape (segment_count, ...).
    """
    total = make_zeros((segment_count, *x.shape[1:]), x)
    if is_torch_array(x):
        return total.index_add_(0, segment_ids, x)
    np.add.at(total, segment_ids, x)
    return total
