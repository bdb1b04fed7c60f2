"""`auto`'s rules for hidden linear layers."""

from dataclasses import replace

from headstart.core.activations import ACTIVATIONS, RECTIFIERS
from headstart.core.arrays import (
    TINY,
    Array,
    Rng,
    asarray_like,
    clamp_max,
    clamp_min,
    get_namespace,
    make_identity,
    make_range,
    make_zeros,
    sample_integers,
    sample_normal,
    to_device_of,
)
from headstart.core.linalg import (
    Affine,
    Standardizer,
    compute_column_std,
    compute_pooled_std,
    normalize_rows,
    sample_orthogonal,
    standardize_outputs,
)
from headstart.core.selection import select_features_forward
from headstart.core.whitening import Whitening
from headstart.methods.auto import config
from headstart.methods.auto.projections import (
    init_mirrored_pca,
    init_residual_output,
    init_whitened_projection,
)
from headstart.methods.contexts import LinearContext


def init_linear(context: LinearContext, rng: Rng) -> Affine:
    """Select and apply the rule for the hidden layer that `context` describes."""
    if context.is_residual_output:
        return init_residual_output(context, rng)
    if context.is_reused and not context.is_input_layer:
        return _init_non_expansive(context, rng)
    if context.is_per_position and (context.activation == "identity" or context.in_residual_branch):
        is_input = context.is_input_layer
        std = config.TARGET_ACTIVATION_STD if is_input else config.HIDDEN_PROJECTION_STD
        return init_whitened_projection(context, std, rng)
    # A linear stem must preserve its input, which selected units with bounded gains would not.
    is_stem = context.is_input_layer and context.activation == "identity"
    if context.bounds_gain and is_stem and context.out_features >= context.in_features:
        return init_whitened_projection(context, config.TARGET_ACTIVATION_STD, rng)
    if not _should_preserve_input(context):
        return _init_data_anchored(context, rng)
    # A smooth rectifier, or ReLU on centered inputs, would attenuate the signal at every layer.
    if context.activation in RECTIFIERS and (context.is_normalized or context.activation != "relu"):
        layer = _init_mirrored_discriminants(context, rng)
        return layer.scale_outputs(_get_activation_scale(context))
    return _init_near_identity(context, rng)


def _should_preserve_input(context: LinearContext) -> bool:
    # After dropout, a unit that copies a single input would lose it whenever it is dropped.
    if context.is_input_layer or context.in_residual_branch or context.follows_dropout:
        return False
    is_regression = context.targets is not None and context.targets.loss.is_regression
    is_smooth = context.activation in RECTIFIERS - {"relu"} and not context.is_normalized
    if (
        context.bounds_gain
        and is_regression
        and is_smooth
        and context.depth < config.MIN_MIRRORED_REGRESSION_DEPTH
    ):
        return False
    is_wide = context.out_features >= context.in_features >= config.MIN_IDENTITY_FEATURES
    return is_wide and context.depth >= config.MIN_IDENTITY_DEPTH


def _get_activation_scale(context: LinearContext) -> float:
    return config.ACTIVATION_SCALES.get(context.activation, 1.0)


def _init_mirrored_discriminants(context: LinearContext, rng: Rng) -> Affine:
    """Return ± pairs of ridge discriminants, followed by ± pairs of principal axes."""
    if not context.targets:
        return init_mirrored_pca(context, rng)
    xp = get_namespace(context.inputs)
    standardizer = Standardizer.fit(context.inputs, shared_scale=True)
    x = standardizer.transform(context.inputs)
    max_pairs = context.out_features // config.UNITS_PER_DISCRIMINANT
    sketch = context.targets.compute_sketch(max_pairs, rng, x)
    whitening = Whitening.fit(x[: config.WHITENING_ROWS, :], *config.DISCRIMINANT_WHITENING, rng)
    weight = _solve_discriminants(x, sketch, whitening)
    layer = standardize_outputs(xp.concat([weight, -weight]), x)
    layer = standardizer.fold_into(layer.scale_outputs(config.TARGET_ACTIVATION_STD))
    remainder = replace(context, out_features=context.out_features - 2 * sketch.shape[1])
    return layer.concat_outputs(init_mirrored_pca(remainder, rng))


def _init_non_expansive(context: LinearContext, rng: Rng) -> Affine:
    """Return an orthogonal layer of gain at most 1, since it may be applied to its own output."""
    x = context.inputs
    weight = sample_orthogonal(rng, context.out_features, context.in_features, x)
    gain = clamp_max(1 / compute_pooled_std(x), 1.0)
    return Affine(weight * gain, make_zeros(context.out_features, x))


def _init_near_identity(context: LinearContext, rng: Rng) -> Affine:
    """Return the identity plus noise, so that a deep network initially acts as a shallow one."""
    x = context.inputs
    xp = get_namespace(x)
    in_features = context.in_features
    mean = xp.mean(x, axis=0)
    input_std = compute_pooled_std(x)
    noise_std = config.LINEAR_IDENTITY_NOISE / in_features**0.5
    noise = sample_normal(rng, (in_features, in_features), x) * noise_std
    weight = make_identity(in_features, x) + noise
    # Nonnegative inputs pass through ReLU unchanged; others are shifted above its threshold.
    output_mean = xp.where(xp.min(x) < 0, input_std, mean) if context.activation == "relu" else 0
    gain = config.HIDDEN_LAYER_STD * _get_activation_scale(context) / input_std
    if context.bounds_gain and context.activation == "relu":
        gain = clamp_max(gain, config.MAX_IDENTITY_GAIN)
    layer = Affine(weight, output_mean - weight @ mean).scale_outputs(gain)
    if context.out_features == in_features:
        return layer
    remainder = replace(context, out_features=context.out_features - in_features)
    return layer.concat_outputs(_init_data_anchored(remainder, rng))


def _init_data_anchored(context: LinearContext, rng: Rng) -> Affine:
    """Return units whose activation thresholds lie near data points.

    A narrow layer selects its units from a pool of candidates, by forward selection.
    """
    xp = get_namespace(context.inputs)
    standardizer = Standardizer.fit(
        context.inputs, context.has_bias, shared_scale=not context.is_input_layer
    )
    x = standardizer.transform(context.inputs)
    targets = context.targets
    sketch = targets.compute_sketch(config.MAX_TARGET_COLUMNS, rng, x) if targets else None
    is_narrow = context.out_features <= config.MAX_SELECTED_UNITS
    uses_pool = sketch is not None and is_narrow and not context.in_residual_branch
    unit_count = config.CANDIDATE_POOL_SIZE if uses_pool else context.out_features
    weight = _sample_directions(x, sketch, unit_count, context.is_input_layer, uses_pool, rng)
    outputs = x @ weight.T
    output_std = compute_column_std(outputs)
    if not uses_pool:
        max_abs = xp.max(xp.abs(outputs), axis=0)
        output_std = xp.maximum(output_std, max_abs / config.MAX_PRE_ACTIVATION_SCORE)
    if context.bounds_gain:
        gains = config.MAX_CANDIDATE_GAINS if is_narrow else config.MAX_GAINS
        max_gain = gains[not context.is_input_layer]
        output_std = xp.maximum(output_std, xp.linalg.vector_norm(weight, axis=1) / max_gain)
    thresholds = _sample_thresholds(context, outputs, output_std, uses_pool, rng)
    std = config.INPUT_LAYER_STD if context.is_input_layer else config.HIDDEN_LAYER_STD
    gain = std * _get_activation_scale(context)
    layer = Affine(weight / output_std[:, None], -thresholds).scale_outputs(gain)
    if uses_pool:
        features = ACTIVATIONS[context.activation](outputs * (gain / output_std) + layer.bias)
        penalty = config.SELECTION_PENALTY / x.shape[0]
        selected = select_features_forward(features, sketch, context.out_features, penalty)
        selected = to_device_of(selected, x)
        layer = Affine(layer.weight[selected], layer.bias[selected])
    return standardizer.fold_into(layer)


def _sample_thresholds(
    context: LinearContext, outputs: Array, output_std: Array, uses_pool: bool, rng: Rng
) -> Array:
    """Return each unit's activation threshold in standard deviations, from one random row.

    Args:
        outputs: The centered pre-activations, shape (row_count, unit_count).
        output_std: Their scale, shape (unit_count,).
        uses_pool: The units are candidates for selection.
    """
    row_count, unit_count = outputs.shape
    anchor_rows = sample_integers(rng, row_count, unit_count, outputs)
    scores = outputs[anchor_rows, make_range(unit_count, outputs)] / output_std
    scores = clamp_max(clamp_min(scores, -config.MAX_ANCHOR_SCORE), config.MAX_ANCHOR_SCORE)
    fraction = config.CANDIDATE_ANCHOR_FRACTION if uses_pool else config.ANCHOR_FRACTION
    thresholds = fraction * scores
    if context.activation in RECTIFIERS and not uses_pool:
        shift = config.HIDDEN_THRESHOLD_SHIFT
        if context.is_input_layer:
            ratio = (context.in_features / context.out_features) ** 0.5
            shift = config.INPUT_THRESHOLD_SHIFT * max(1 - config.OVERCOMPLETENESS_SLOPE * ratio, 0)
        thresholds = thresholds + shift
    return thresholds * float(context.has_bias and not context.is_normalized)


def _sample_directions(
    x: Array, sketch: Array | None, unit_count: int, is_input_layer: bool, uses_pool: bool, rng: Rng
) -> Array:
    """Sample linear discriminants, single input columns and partly whitened noise.

    Args:
        x: Standardized inputs, shape (row_count, in_features).
        sketch: Encoded targets of shape (row_count, target_count), if there are any.
        uses_pool: The units are candidates for selection.

    Returns:
        Shape (unit_count, in_features).
    """
    xp = get_namespace(x)
    in_features = x.shape[1]
    if uses_pool:
        damping, max_axes = config.CANDIDATE_WHITENING
        discriminant_fraction, column_fraction = config.CANDIDATE_DIRECTION_FRACTIONS
    else:
        damping, max_axes = config.INPUT_WHITENING if is_input_layer else config.HIDDEN_WHITENING
        discriminant_fraction, column_fraction = config.DIRECTION_FRACTIONS
    whitening = Whitening.fit(x[: config.WHITENING_ROWS, :], damping, max_axes, rng)
    noise = normalize_rows(whitening.transform(sample_normal(rng, (unit_count, in_features), x)))
    parts = []
    if sketch is not None:
        discriminant_count = round(unit_count * discriminant_fraction)
        # Cubed coefficients are sparse, so each unit contrasts only a few classes.
        mixtures = sample_normal(rng, (discriminant_count, sketch.shape[1]), x) ** 3
        discriminants = normalize_rows(mixtures @ _solve_discriminants(x, sketch, whitening))
        # Noise keeps the units distinct where there is only one target.
        noise_norm = asarray_like(rng.random((discriminant_count, 1)) ** 2, x)
        parts.append(discriminants + noise_norm * noise[:discriminant_count, :])
    if is_input_layer and in_features <= unit_count:
        column_count = int(unit_count * column_fraction)
        permutation = to_device_of(rng.permutation(in_features), x)
        columns = permutation[make_range(column_count, x) % in_features]
        signs = xp.sign(sample_normal(rng, (column_count, 1), x))
        parts.append(signs * asarray_like(columns[:, None] == make_range(in_features, x), x))
    return xp.concat([*parts, noise[sum(part.shape[0] for part in parts) :, :]])


def _solve_discriminants(x: Array, sketch: Array, whitening: Whitening) -> Array:
    """Solve the ridge regression of each target on the inputs.

    Args:
        x: Standardized inputs, shape (row_count, in_features).
        sketch: Encoded targets, shape (row_count, target_count).
        whitening: Applied twice, it approximates the inverse covariance of wide inputs.

    Returns:
        Shape (target_count, in_features).
    """
    xp = get_namespace(x)
    row_count, in_features = x.shape
    if in_features > config.MAX_DISCRIMINANT_FEATURES:
        return whitening.transform(whitening.transform(sketch.T @ x))
    gram = x.T @ x
    # The penalty grows with the ratio of features to rows, as does the variance of the fit.
    relative_penalty = config.MIN_DISCRIMINANT_PENALTY + (in_features / row_count) ** 3
    penalty = relative_penalty * clamp_min(xp.linalg.trace(gram) / in_features, TINY)
    return xp.linalg.solve(gram + penalty * make_identity(in_features, x), x.T @ sketch).T
