"""SWIM: Bolager et al., "Sampling weights of deep neural networks" (2023)."""

import math
from dataclasses import dataclass

from headstart.core.arrays import (
    Rng,
    asarray_like,
    clamp_min,
    get_namespace,
    sample_integers,
    to_float64,
)
from headstart.core.linalg import Affine
from headstart.methods.base import Method
from headstart.methods.contexts import (
    HeadContext,
    LinearContext,
    RecurrentContext,
    RecurrentWeights,
)
from headstart.methods.head import solve_head
from headstart.methods.lsuv import LSUV

# A unit's pre-activation at the two points of its pair; (0, 1) for other activations.
_PRE_ACTIVATION_RANGES = {
    "tanh": (-math.log(3) / 2, math.log(3) / 2),
    "sigmoid": (-math.log(3), math.log(3)),
}
_MIN_PAIRS_PER_UNIT = 4
_MAX_TARGET_COLUMNS = 64
# Lets pairs with equal targets be sampled when there are no others.
_MIN_TARGET_CHANGE = 1e-9
# Points closer than this fraction of the largest input count as duplicates.
_MIN_DISTANCE = 1e-6
_MIN_INPUT_SCALE = 1e-30


@dataclass(frozen=True)
class SWIM(Method):
    """Each unit is built from two data points, sampled where the target changes fastest.

    The output layer is a least-squares fit.
    """

    name = "swim"

    def init_linear(self, context: LinearContext, rng: Rng) -> Affine:
        x = context.inputs
        xp = get_namespace(x)
        pair_count = max(x.shape[0], _MIN_PAIRS_PER_UNIT * context.out_features)
        first = sample_integers(rng, x.shape[0], pair_count, x)
        second = sample_integers(rng, x.shape[0], pair_count, x)
        max_abs = clamp_min(xp.max(xp.abs(x)), _MIN_INPUT_SCALE)
        differences = (x[second] - x[first]) / max_abs
        distance = xp.linalg.vector_norm(differences, axis=1)
        target_change = xp.ones_like(distance)
        if context.targets is not None:
            sketch = context.targets.compute_sketch(_MAX_TARGET_COLUMNS, rng, x)
            target_change = xp.max(xp.abs(sketch[second] - sketch[first]), axis=1)
            target_change = target_change + _MIN_TARGET_CHANGE
        is_distinct = distance > _MIN_DISTANCE
        distance = xp.where(is_distinct, distance, xp.ones_like(distance))
        slope = asarray_like(is_distinct, x) * target_change / distance
        cumulative = xp.cumulative_sum(to_float64(slope))
        levels = asarray_like(rng.random(context.out_features), cumulative) * cumulative[-1]
        selected = xp.searchsorted(cumulative, levels)
        low, high = _PRE_ACTIVATION_RANGES.get(context.activation, (0.0, 1.0))
        weight = (high - low) * differences[selected] / distance[selected][:, None] ** 2 / max_abs
        return Affine(weight, low - xp.sum(weight * x[first[selected]], axis=1))

    def init_recurrent(self, context: RecurrentContext, rng: Rng) -> RecurrentWeights:
        input_map = self.init_linear(context.steps, rng)
        return RecurrentWeights(input_map, LSUV().init_recurrent(context, rng).state_weight)

    def init_head(self, context: HeadContext, rng: Rng) -> Affine:
        return solve_head(context, rng)
