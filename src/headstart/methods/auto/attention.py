"""`auto`'s rule for attention projections."""

from headstart.core.arrays import Rng
from headstart.core.linalg import Affine, sample_orthogonal, standardize_outputs
from headstart.methods.auto import config
from headstart.methods.auto.projections import init_residual_output
from headstart.methods.contexts import LinearContext


def init_attention(context: LinearContext, role: str, shared_rng: Rng) -> Affine:
    """Set queries equal to keys, so that each token attends to similar tokens.

    Trained transformers have this structure (Trockman and Kolter, "Mimetic initialization", 2023).

    Args:
        context: Of the projection.
        role: "query", "key", "value" or "output".
        shared_rng: Has the same initial state for query and key.
    """
    if role == "output":
        return init_residual_output(context, shared_rng.spawn(1)[0])
    x = context.inputs
    weight = sample_orthogonal(shared_rng, context.out_features, context.in_features, x)
    std = 1.0 if role == "value" else config.QUERY_KEY_GAIN / context.head_dim**0.25
    return standardize_outputs(weight, x, context.has_bias).scale_outputs(std)
