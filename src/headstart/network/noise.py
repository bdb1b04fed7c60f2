"""Regularization by noise: dropout and input noise.

Each batch takes a slice, at a random offset, of one pregenerated buffer. Drawing new random numbers
for every batch would cost half as much as a layer.
"""

from typing import Literal

import numpy as np

# The input noise buffer exceeds a batch by this many elements, so that offsets rarely repeat.
_EXTRA_BUFFER_ELEMENTS = 2**14
# The width of a uniform distribution whose standard deviation is 1.
_UNIFORM_WIDTH = 12**0.5


def _slice_randomly(buffer: np.ndarray, like: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a view of the flat `buffer` with the shape and memory order of `like`."""
    start = int(rng.random() * (len(buffer) - like.size))
    order: Literal["C", "F"] = "C" if like.flags.c_contiguous else "F"
    return buffer[start : start + like.size].reshape(like.shape, order=order)


class Dropout:
    """Inverted dropout masks (Srivastava et al.).

    Args:
        rate: The probability that a unit is dropped.
        max_elements: The largest mask that will be drawn.
        rng: The source of the masks and of their offsets.
    """

    def __init__(self, rate: float, max_elements: int, rng: np.random.Generator) -> None:
        is_kept = rng.random(2 * max_elements, dtype=np.float32) >= rate
        self._buffer = is_kept * np.float32(1 / (1 - rate))
        self._rng = rng

    def draw_mask(self, activations: np.ndarray) -> np.ndarray:
        """Return an array shaped like `activations`, each element 0 or 1 / (1 − rate)."""
        return _slice_randomly(self._buffer, activations, self._rng)


class InputNoise:
    """Additive uniform noise on the inputs.

    Args:
        level: The noise's standard deviation, relative to that of each feature.
        samples: Shape (row_count, in_features), with at least as many rows as any batch.
        rng: The source of the noise and of its offsets.
    """

    def __init__(self, level: float, samples: np.ndarray, rng: np.random.Generator) -> None:
        buffer_size = samples.size + _EXTRA_BUFFER_ELEMENTS
        self._buffer = rng.random(buffer_size, dtype=np.float32) - np.float32(0.5)
        self._widths = np.float32(level * _UNIFORM_WIDTH) * samples.std(axis=0)
        self._rng = rng

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """Return a noisy copy of `X`, shape (row_count, in_features)."""
        noisy = _slice_randomly(self._buffer, X, self._rng) * self._widths
        noisy += X
        return noisy
