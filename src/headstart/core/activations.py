"""Activation functions on the array API."""

from collections.abc import Callable

import numpy as np
from array_api_compat import is_torch_array

from headstart.core.arrays import Array, clamp_min, get_namespace

# `z * sigmoid(1.702 z)` approximates GELU (Hendrycks and Gimpel, 2016).
_GELU_SIGMOID_SCALE = 1.702


def sigmoid(z: Array) -> Array:
    """Return the logistic function of `z`, elementwise and without overflow."""
    return 0.5 + 0.5 * get_namespace(z).tanh(0.5 * z)


def sigmoid_inplace(z: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write `sigmoid(z)` to `out`, which may be `z`, without allocating. Return `out`."""
    np.multiply(z, 0.5, out=out)
    np.tanh(out, out=out)
    out *= 0.5
    out += 0.5
    return out


def log_softmax(z: Array) -> Array:
    """Return the log-softmax of `z` along its last axis."""
    if is_torch_array(z):
        return z.log_softmax(-1)
    shifted = z - z.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda z: z,
    "relu": lambda z: clamp_min(z, 0.0),
    "gelu": lambda z: z * sigmoid(_GELU_SIGMOID_SCALE * z),
    "silu": lambda z: z * sigmoid(z),
    "tanh": lambda z: get_namespace(z).tanh(z),
    "sigmoid": sigmoid,
}

# These satisfy f(z) - f(-z) = z, so a unit and its negation together preserve the input.
RECTIFIERS = frozenset({"relu", "gelu", "silu"})
