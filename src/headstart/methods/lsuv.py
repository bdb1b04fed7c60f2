"""LSUV: Mishkin and Matas, "All you need is a good init" (2016)."""

from dataclasses import dataclass

from headstart.core.arrays import Array, Rng, asarray_like, get_namespace, sample_normal, to_float64
from headstart.core.linalg import Affine, sample_orthogonal
from headstart.methods.base import Method
from headstart.methods.contexts import (
    EmbeddingContext,
    LinearContext,
    RecurrentContext,
    RecurrentWeights,
)


@dataclass(frozen=True)
class LSUV(Method):
    """Orthogonal weights, shifted and rescaled to zero mean and unit variance on the data."""

    name = "lsuv"
    solves_head = False

    def init_linear(self, context: LinearContext, rng: Rng) -> Affine:
        x = context.inputs
        xp = get_namespace(x)
        weight = sample_orthogonal(rng, context.out_features, context.in_features, x)
        outputs = to_float64(x @ weight.T)
        mean = xp.mean(outputs, axis=0)
        std = xp.std(outputs - mean if context.has_bias else outputs)
        factor = 1 / xp.where(std > 0, std, xp.ones_like(std))
        return Affine(weight * asarray_like(factor, x), asarray_like(-mean * factor, x))

    def init_recurrent(self, context: RecurrentContext, rng: Rng) -> RecurrentWeights:
        state_weight = sample_orthogonal_gates(context, rng)
        return RecurrentWeights(self.init_linear(context.steps, rng), state_weight)

    def init_embedding(self, context: EmbeddingContext, rng: Rng) -> Array:
        # A tied embedding also computes the logits, and those get the unit variance.
        std = context.weight.shape[1] ** -0.5 if context.is_tied else 1.0
        return sample_normal(rng, tuple(context.weight.shape), context.weight) * std


def sample_orthogonal_gates(context: RecurrentContext, rng: Rng) -> Array:
    """Draw from `rng` one orthogonal block for each gate of the layer in `context`.

    Returns:
        Shape (gate_count * hidden_size, state_size).
    """
    x = context.steps.inputs
    blocks = [
        sample_orthogonal(rng, context.hidden_size, context.state_size, x)
        for _ in range(context.gate_count)
    ]
    return get_namespace(x).concat(blocks)
