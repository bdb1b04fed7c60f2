"""Rules that use no targets. They propagate the input at a given standard deviation."""

from headstart.core.activations import RECTIFIERS
from headstart.core.arrays import Rng, get_namespace, sample_normal
from headstart.core.linalg import (
    Affine,
    Standardizer,
    compute_pooled_std,
    compute_principal_axes,
    normalize_rows,
    sample_orthogonal,
    standardize_outputs,
)
from headstart.core.whitening import Whitening
from headstart.methods.auto import config
from headstart.methods.contexts import LinearContext


def init_residual_output(context: LinearContext, rng: Rng) -> Affine:
    """Return random directions whose outputs are a fraction of `context.residual_std`."""
    gain = config.PER_POSITION_RESIDUAL_GAIN if context.is_per_position else config.RESIDUAL_GAIN
    fraction = min(gain / context.depth**0.5, config.MAX_RESIDUAL_FRACTION)
    weight = sample_normal(rng, (context.out_features, context.in_features), context.inputs)
    layer = standardize_outputs(weight, context.inputs, context.has_bias)
    return layer.scale_outputs(fraction * context.residual_std)


def init_whitened_projection(context: LinearContext, std: float, rng: Rng) -> Affine:
    """Return the layer in `context`, with centered, partly decorrelated outputs of this `std`."""
    standardizer = Standardizer.fit(
        context.inputs, context.has_bias, shared_scale=not context.is_input_layer
    )
    x = standardizer.transform(context.inputs)
    out_features = context.out_features
    max_axes = min(max(out_features, config.MIN_PROJECTION_AXES), config.MAX_PROJECTION_AXES)
    whitening = Whitening.fit(x, config.PROJECTION_DAMPING, max_axes, rng)
    # A layer that reduces the dimension keeps the axes of highest variance.
    if out_features <= whitening.axes.shape[0]:
        rotation = sample_orthogonal(rng, out_features, out_features, x)
        weight = rotation @ whitening.axes[:out_features, :]
    else:
        weight = sample_orthogonal(rng, out_features, context.in_features, x)
    layer = standardize_outputs(whitening.transform(weight), x, context.has_bias)
    return standardizer.fold_into(layer.scale_outputs(std))


def init_mirrored_pca(context: LinearContext, rng: Rng) -> Affine:
    """Return whitened principal axes; before a rectifier, in ± pairs that preserve the input.

    The axes are those of `context.inputs`, and `rng` mixes them if there are too few.
    The idea is from Jordan, "94% on CIFAR-10 in 3.29 seconds on a single GPU" (2024).
    """
    xp = get_namespace(context.inputs)
    input_std = compute_pooled_std(context.inputs)
    x = (context.inputs - xp.mean(context.inputs, axis=0)) / input_std
    out_features = context.out_features
    direction_count = (out_features + 1) // 2 if context.activation in RECTIFIERS else out_features
    variances, axes = compute_principal_axes(x, direction_count, rng)
    epsilon = config.INPUT_PCA_EPSILON if context.is_input_layer else config.HIDDEN_PCA_EPSILON
    axes = axes / xp.sqrt(variances + epsilon)[:, None]
    axis_count = axes.shape[0]
    mixtures = normalize_rows(sample_normal(rng, (direction_count - axis_count, axis_count), x))
    weight = xp.concat([axes, mixtures @ axes])
    weight = xp.concat([weight, -weight])[:out_features, :] / input_std
    layer = standardize_outputs(weight, context.inputs, context.has_bias or context.is_normalized)
    return layer.scale_outputs(config.TARGET_ACTIVATION_STD)
