"""Hidden activations, applied in place.

Each function overwrites `z` with g(z) and, unless `derivative` is None, writes g′(z) there for the
backward pass. `scratch` is a work buffer. All three have shape (out_features, row_count).
"""

from collections.abc import Callable

import numpy as np

from headstart.core.activations import sigmoid_inplace

Activation = Callable[[np.ndarray, np.ndarray | None, np.ndarray], None]


def _apply_relu(z: np.ndarray, derivative: np.ndarray | None, scratch: np.ndarray) -> None:
    z.clip(0, np.inf, out=z)  # Twice as fast as np.maximum with a scalar.
    if derivative is not None:
        np.greater(z, 0, out=derivative)


def _apply_tanh(z: np.ndarray, derivative: np.ndarray | None, scratch: np.ndarray) -> None:
    np.tanh(z, out=z)
    if derivative is not None:
        np.square(z, out=derivative)
        np.subtract(1, derivative, out=derivative)


def _apply_sigmoid(z: np.ndarray, derivative: np.ndarray | None, scratch: np.ndarray) -> None:
    sigmoid_inplace(z, out=z)
    if derivative is not None:
        np.subtract(1, z, out=derivative)
        derivative *= z


def _apply_silu(z: np.ndarray, derivative: np.ndarray | None, scratch: np.ndarray) -> None:
    gate = sigmoid_inplace(z, out=scratch)
    z *= gate
    if derivative is not None:
        np.subtract(1, gate, out=derivative)
        derivative *= z
        derivative += gate


def _apply_identity(z: np.ndarray, derivative: np.ndarray | None, scratch: np.ndarray) -> None:
    if derivative is not None:
        derivative.fill(1)


ACTIVATIONS: dict[str, Activation] = {
    "relu": _apply_relu,
    "tanh": _apply_tanh,
    "sigmoid": _apply_sigmoid,
    "silu": _apply_silu,
    "identity": _apply_identity,
}
