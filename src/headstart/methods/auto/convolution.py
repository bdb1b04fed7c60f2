"""`auto`'s rules for convolutions."""

import math
from dataclasses import replace

from headstart.core.arrays import (
    TINY,
    Rng,
    asarray_like,
    clamp_min,
    get_namespace,
    make_range,
    sample_normal,
)
from headstart.core.linalg import Affine, compute_pooled_std
from headstart.methods.auto import config
from headstart.methods.auto.projections import (
    init_mirrored_pca,
    init_residual_output,
    init_whitened_projection,
)
from headstart.methods.contexts import ConvContext


def init_conv(context: ConvContext, rng: Rng) -> Affine:
    """Select and apply the rule for the convolution that `context` describes."""
    if context.is_residual_output and not context.is_normalized:
        return init_residual_output(replace(context, is_per_position=False), rng)
    if context.is_input_layer and context.activation == "identity":
        return init_whitened_projection(context, config.TARGET_ACTIVATION_STD, rng)
    rule = _init_near_identity if _should_preserve_input(context) else init_mirrored_pca
    layer = rule(context, rng)
    if context.is_input_layer or not context.is_normalized:
        return layer
    xp = get_namespace(layer.weight)
    norm = xp.sqrt(xp.mean(xp.sum(layer.weight * layer.weight, axis=1)))
    return layer.scale_outputs(config.NORMALIZED_FILTER_NORM / clamp_min(norm, TINY))


def _should_preserve_input(context: ConvContext) -> bool:
    # An identity filter discards most positions under a stride, and is a no-op when depthwise.
    is_depthwise = context.in_features == math.prod(context.kernel_size)
    if is_depthwise or context.is_strided or context.is_input_layer or context.follows_dropout:
        return False
    return context.is_normalized or context.depth >= config.MIN_CONV_IDENTITY_DEPTH


def _init_near_identity(context: ConvContext, rng: Rng) -> Affine:
    """Return filters that each copy the kernel center of one channel, plus noise."""
    x = context.inputs
    xp = get_namespace(x)
    in_features = context.in_features
    kernel_elements = math.prod(context.kernel_size)
    center_index = 0
    for size in context.kernel_size:
        center_index = center_index * size + size // 2
    copy_count = min(context.out_features, in_features // kernel_elements)
    source_indices = make_range(copy_count, x) * kernel_elements + center_index
    noise_std = config.CONV_IDENTITY_NOISE / in_features**0.5
    noise = sample_normal(rng, (copy_count, in_features), x) * noise_std
    weight = asarray_like(source_indices[:, None] == make_range(in_features, x), x) + noise
    layer = Affine(weight, -(noise @ xp.mean(x, axis=0)))
    layer = layer.scale_outputs(config.TARGET_ACTIVATION_STD / compute_pooled_std(x))
    if copy_count == context.out_features:
        return layer
    remainder = replace(context, out_features=context.out_features - copy_count)
    return layer.concat_outputs(init_mirrored_pca(remainder, rng))
