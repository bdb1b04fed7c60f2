"""The layer sizes, activation and loss of a dense network, and the layout of its weights."""

from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from headstart.core.losses import LOSSES, OUTPUT_LOSSES, Loss
from headstart.network.activations import ACTIVATIONS
from headstart.network.checks import check_choice

# Far above what users train on a CPU, and low enough to fail before memory runs out.
MAX_IN_FEATURES = 200_000
MAX_OUT_FEATURES = 10_000
MAX_PARAMETERS = 100_000_000


@dataclass(frozen=True)
class Architecture:
    """The shape of a network.

    Attributes:
        layer_sizes: The input size, each hidden size, then the output size.
        activation: The hidden activation, a key of `ACTIVATIONS`.
        loss: The training loss, which includes the output activation.
    """

    layer_sizes: tuple[int, ...]
    activation: str
    loss: Loss

    @property
    def hidden_sizes(self) -> tuple[int, ...]:
        return self.layer_sizes[1:-1]

    @property
    def parameter_count(self) -> int:
        return count_parameters(self.layer_sizes)

    def split_layers(self, theta: np.ndarray) -> list[np.ndarray]:
        """Split a flat parameter vector into weight matrices, without copying.

        Args:
            theta: Shape (parameter_count,).

        Returns:
            One view of shape (out_features, in_features + 1) per layer. Column 0 is the bias.
        """
        matrices = []
        start = 0
        for in_features, out_features in pairwise(self.layer_sizes):
            stop = start + out_features * (in_features + 1)
            matrices.append(theta[start:stop].reshape(out_features, in_features + 1))
            start = stop
        return matrices


def count_parameters(layer_sizes: tuple[int, ...]) -> int:
    """Return the number of weights and biases in a network with these `layer_sizes`."""
    return sum(fan_out * (fan_in + 1) for fan_in, fan_out in pairwise(layer_sizes))


def validate_layer_sizes(layers: Any) -> tuple[int, ...]:
    """Convert layer sizes to a tuple of `int`.

    Args:
        layers: The input size, each hidden size, then the output size.

    Raises:
        ValueError: A size is not a positive integer, or the network exceeds the limits.
    """
    sizes = tuple(layers) if np.iterable(layers) else ()
    if len(sizes) < 2 or not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise ValueError(
            "Layer sizes must be two or more positive integers, inputs first and outputs last, "
            f"not {layers!r}."
        )
    sizes = tuple(map(int, sizes))
    if (
        sizes[0] > MAX_IN_FEATURES
        or max(sizes[1:]) > MAX_OUT_FEATURES
        or count_parameters(sizes) > MAX_PARAMETERS
    ):
        raise ValueError(
            f"A network with layers {','.join(map(str, sizes))} is too large to train in memory: "
            f"the limits are {MAX_IN_FEATURES:,} inputs, {MAX_OUT_FEATURES:,} units per layer and "
            f"{MAX_PARAMETERS:,} weights. Use smaller layers."
        )
    return sizes


def create_architecture(
    layers: Any, activation: str, output: str, loss_name: str | None = None
) -> Architecture:
    """Validate a user's arguments and return the architecture.

    Args:
        layers: The input size, each hidden size, then the output size.
        activation: A key of `ACTIVATIONS`.
        output: A key of `OUTPUT_LOSSES`.
        loss_name: A key of `LOSSES` that has this output, or None for the output's default.
    """
    layer_sizes = validate_layer_sizes(layers)
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("output", output, OUTPUT_LOSSES)
    loss = OUTPUT_LOSSES[output]
    if loss_name is not None:
        names = [name for name, other in LOSSES.items() if other.output_activation == output]
        check_choice(f'loss, with output="{output}",', loss_name, names)
        loss = LOSSES[loss_name]
    if loss.is_multiclass and layer_sizes[-1] == 1:
        raise ValueError('Softmax over one unit is always 1. Use output="sigmoid", or two units.')
    return Architecture(layer_sizes, activation, loss)
