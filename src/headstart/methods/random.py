"""Random initializers. They use only the shape of the data."""

import math
from abc import abstractmethod
from dataclasses import dataclass

from headstart.core.arrays import Array, Rng, make_zeros, sample_normal, sample_uniform
from headstart.core.linalg import Affine
from headstart.methods.base import Method
from headstart.methods.contexts import (
    ConvContext,
    EmbeddingContext,
    LinearContext,
    RecurrentContext,
    RecurrentWeights,
)


@dataclass(frozen=True)
class _RandomMethod(Method):
    reads_data = False
    solves_head = False

    @abstractmethod
    def sample_weight(
        self, shape: tuple[int, int], fan_out: int, rng: Rng, reference: Array
    ) -> Array:
        """Sample a weight matrix.

        Args:
            shape: (out_features, fan_in).
            fan_out: `out_features` times the number of kernel elements.
            rng: The source of randomness.
            reference: Gives the dtype and device.
        """

    def init_linear(self, context: LinearContext, rng: Rng) -> Affine:
        kernel_elements = math.prod(context.kernel_size) if isinstance(context, ConvContext) else 1
        shape = context.out_features, context.in_features
        fan_out = context.out_features * kernel_elements
        weight = self.sample_weight(shape, fan_out, rng, context.inputs)
        return Affine(weight, make_zeros(context.out_features, context.inputs))

    def init_embedding(self, context: EmbeddingContext, rng: Rng) -> Array:
        weight = context.weight
        return self.sample_weight(tuple(weight.shape), weight.shape[0], rng, weight)


@dataclass(frozen=True)
class He(_RandomMethod):
    """Normal weights of variance 2 / fan_in, and zero biases (He et al., 2015)."""

    name = "he"

    def sample_weight(
        self, shape: tuple[int, int], fan_out: int, rng: Rng, reference: Array
    ) -> Array:
        return sample_normal(rng, shape, reference) * math.sqrt(2 / shape[1])

    def init_recurrent(self, context: RecurrentContext, rng: Rng) -> RecurrentWeights:
        weights = super().init_recurrent(context, rng)
        # A gain of √2 at every time step would overflow an unbounded state.
        return RecurrentWeights(weights.input_map, weights.state_weight / math.sqrt(2))


@dataclass(frozen=True)
class Xavier(_RandomMethod):
    """Uniform weights of variance 2 / (fan_in + fan_out), zero biases (Glorot and Bengio, 2010)."""

    name = "xavier"

    def sample_weight(
        self, shape: tuple[int, int], fan_out: int, rng: Rng, reference: Array
    ) -> Array:
        return sample_uniform(rng, shape, reference) * math.sqrt(6 / (shape[1] + fan_out))


@dataclass(frozen=True)
class Uniform(Xavier):
    """Weights and biases from [-radius, radius].

    Args:
        radius: A positive number. By default √(6 / (fan_in + fan_out)).
    """

    name = "uniform"
    radius: float | None = None

    def __post_init__(self) -> None:
        if self.radius is not None and not 0 < self.radius < math.inf:
            raise ValueError(f"radius must be a positive number, not {self.radius}.")

    def sample_weight(
        self, shape: tuple[int, int], fan_out: int, rng: Rng, reference: Array
    ) -> Array:
        if self.radius is None:
            return super().sample_weight(shape, fan_out, rng, reference)
        return sample_uniform(rng, shape, reference) * self.radius

    def init_linear(self, context: LinearContext, rng: Rng) -> Affine:
        weight = super().init_linear(context, rng).weight
        return Affine(weight, super().init_linear(context, rng).weight[:, 0])
