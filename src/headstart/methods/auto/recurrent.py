"""`auto`'s rules for recurrent layers, whose state retains the whole sequence at step 0."""

import math

from headstart.core.arrays import (
    Array,
    Rng,
    asarray_like,
    get_namespace,
    make_identity,
    make_zeros,
    sample_normal,
)
from headstart.core.linalg import Affine
from headstart.methods.auto import config
from headstart.methods.auto.projections import init_whitened_projection
from headstart.methods.contexts import RecurrentContext, RecurrentWeights
from headstart.methods.lsuv import sample_orthogonal_gates


def init_recurrent(context: RecurrentContext, rng: Rng) -> RecurrentWeights:
    """Return whitened input weights and orthogonal state weights for the layer in `context`."""
    x = context.steps.inputs
    sequence_length = max(context.sequence_length, 1)
    input_std = config.RECURRENT_INPUT_STD[context.cell]
    if context.cell == "rnn":
        step_std = input_std / math.sqrt(sequence_length)
        input_map = init_whitened_projection(context.steps, step_std, rng)
        return RecurrentWeights(input_map, _sample_small_rotation(context.hidden_size, x, rng))
    input_map = init_whitened_projection(context.steps, input_std, rng)
    state_weight = sample_orthogonal_gates(context, rng) * config.RECURRENT_STATE_GAIN[context.cell]
    # A gate bias of log t retains a value for about t steps (Tallec and Ollivier, 2018).
    log_timescale = asarray_like(rng.uniform(0, math.log(sequence_length), context.hidden_size), x)
    zeros = make_zeros(context.hidden_size, x)
    if context.cell == "gru":
        gate_biases = [zeros, log_timescale, zeros]
    else:
        gate_biases = [-log_timescale / 2, log_timescale, zeros, zeros]
    bias = input_map.bias + get_namespace(x).concat(gate_biases)
    return RecurrentWeights(Affine(input_map.weight, bias), state_weight)


def _sample_small_rotation(size: int, reference: Array, rng: Rng) -> Array:
    """Return a (size, size) orthogonal matrix near the identity, by the Cayley transform."""
    std = config.RNN_ROTATION_NORM / math.sqrt(2 * size)
    noise = sample_normal(rng, (size, size), reference) * std
    skew = noise - noise.T
    identity = make_identity(size, reference)
    return get_namespace(reference).linalg.solve(identity - skew, identity + skew)
