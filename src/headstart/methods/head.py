"""Solve an output layer by ridge regression, followed by logistic regression for classes."""

import math
from dataclasses import replace

from headstart.core.arrays import Rng, asarray_like, clamp_min, get_namespace
from headstart.core.linalg import Affine, Standardizer, compute_principal_axes, sample_orthogonal
from headstart.core.logistic import Logistic
from headstart.core.moments import Moments
from headstart.core.ridge import Ridge
from headstart.methods.contexts import HeadContext

# The most features that are solved for jointly, keyed by whether the backbone will be trained.
MAX_GRAM_FEATURES = {True: 512, False: 4096}
# With more outputs, logistic regression costs more than the training steps that it saves.
MAX_LOGISTIC_OUTPUTS = 256
# A wider head is solved on this fraction of `MAX_GRAM_FEATURES` principal axes ...
_PRINCIPAL_AXES_FRACTION = 0.25
_PRINCIPAL_AXES_ROWS = 2048
# ... and on at most this many directions that correlate with the targets.
_MAX_TARGET_DIRECTIONS = 64
# Added to the cross-validation error of a penalty whose solution exceeds `max_norm`.
_INFEASIBLE_ERROR = 1e30
# The relative cross-validation error that float32 features leave on an exactly linear target.
_ROUNDING_ERROR = 2e-6


def solve_head(
    context: HeadContext, rng: Rng, max_norm: float = math.inf, step_count: int = 0
) -> Affine:
    """Fit the output layer to the targets.

    Args:
        context: The layer's inputs and targets.
        rng: Used only where `context.moments` is `None`, to find a subspace.
        max_norm: Bound on the root mean square row norm of the weight, on standardized features.
        step_count: For classes, the conjugate-gradient steps that follow the ridge fit.
    """
    moments = context.moments
    if moments is None:
        return _solve_in_subspace(context, rng, max_norm, step_count)
    xp = get_namespace(context.inputs)
    loss = context.targets.loss
    ridge = Ridge(moments if context.has_bias else moments.to_uncentered(), context.backbone_trains)
    output_weights = ridge.compute_output_weights(loss)
    errors = ridge.compute_gcv_errors(output_weights)
    if loss.is_regression:
        is_infeasible = ridge.compute_weight_norms(output_weights) > max_norm
        errors = errors + _INFEASIBLE_ERROR * asarray_like(is_infeasible, errors)
        # Errors at the level of rounding tie, and the least penalty then gives the exact solution.
        errors = errors if context.backbone_trains else clamp_min(errors, _ROUNDING_ERROR)
        coefficients = ridge.solve_coefficients(ridge.penalties[xp.argmin(errors)])
        return ridge.to_affine(coefficients, ridge.moments.y_mean, context.inputs)
    penalty = ridge.penalties[xp.argmin(errors)]
    logistic = Logistic(context.inputs, context.targets, moments, ridge, penalty, context.has_bias)
    logistic.calibrate_logit_scale()
    logistic.minimize_loss(step_count)
    logistic.clip_weight_norm(max_norm)
    return ridge.to_affine(logistic.coefficients, logistic.intercept, context.inputs)


def _solve_in_subspace(context: HeadContext, rng: Rng, max_norm: float, step_count: int) -> Affine:
    """Run `solve_head` on the leading principal axes and the target correlations outside them."""
    xp = get_namespace(context.inputs)
    standardizer = Standardizer.fit(context.inputs, context.has_bias, context.backbone_trains)
    x = standardizer.transform(context.inputs)
    row_count = x.shape[0]
    max_axes = int(MAX_GRAM_FEATURES[context.backbone_trains] * _PRINCIPAL_AXES_FRACTION)
    axes = compute_principal_axes(x[:_PRINCIPAL_AXES_ROWS, :], max_axes, rng)[1]
    # A rotation equalizes the axes' variances, so that standardizing them does not whiten.
    axes = sample_orthogonal(rng, axes.shape[0], axes.shape[0], x) @ axes
    leading = x @ axes.T
    remainder = x - leading @ axes
    sketch = context.targets.compute_sketch(_MAX_TARGET_DIRECTIONS, rng, x)
    directions = sketch.T @ remainder / row_count
    # Each row's own target is subtracted from its features, to prevent target leakage.
    leakage = xp.sum(remainder * remainder, axis=1)[:, None] * sketch / row_count
    features = xp.concat([leading, remainder @ directions.T - leakage], axis=1)
    if row_count <= 2 * axes.shape[0]:
        features = leading
        directions = directions[:0, :]
    moments = Moments.from_batch(features, context.targets)
    reduced = replace(context, moments=moments, inputs=features)
    layer = solve_head(reduced, rng, max_norm, step_count)
    return standardizer.fold_into(Affine(layer.weight @ xp.concat([axes, directions]), layer.bias))
