"""IDEAL's rules for the threshold at which a unit crosses zero."""

import math

import numpy as np

from headstart.core.arrays import Array, asarray_like, clamp_min, get_namespace, make_range

_QUANTILE_LEVELS = np.array([0.0, 0.05, 0.5, 0.95, 1.0])
# Maps the five quantiles to the least-squares coefficients (a, b, c) of au² + bu + c.
_QUANTILES_TO_PARABOLA = np.linalg.pinv(np.vander(_QUANTILE_LEVELS, 3))


def compute_thresholds(projections: Array, positive: Array, negative: Array, rule: str) -> Array:
    """Compute the threshold between the positive and negative rows of each unit.

    Args:
        projections: Shape (row_count, out_features).
        positive: Mask of the rows that should lie above the threshold, same shape.
        negative: Mask of the rows that should lie below it, same shape.
        rule: "mean" or "quadratic". It applies where the two sides overlap.

    Returns:
        Shape (out_features,).
    """
    xp = get_namespace(projections)
    has_both = xp.any(positive, axis=0) & xp.any(negative, axis=0)
    # A unit with an empty side uses all rows for both, which puts the threshold at their center.
    positive = positive | ~has_both
    negative = negative | ~has_both
    infinity = xp.full_like(projections, math.inf)
    min_positive = xp.min(xp.where(positive, projections, infinity), axis=0)
    max_negative = xp.max(xp.where(negative, projections, -infinity), axis=0)
    overlap = (projections >= min_positive) & (projections <= max_negative)
    positive_count, positive_sum = _count_and_sum(projections, overlap & positive)
    negative_count, negative_sum = _count_and_sum(projections, overlap & negative)
    thresholds = (
        positive_sum * negative_count / positive_count
        + negative_sum * positive_count / negative_count
    ) / (negative_count + positive_count)
    if rule == "quadratic":
        crossing, has_crossing = _find_crossing(
            _fit_quantile_parabola(projections, positive),
            _fit_quantile_parabola(projections, negative),
        )
        crossing = xp.minimum(xp.maximum(crossing, min_positive), max_negative)
        thresholds = xp.where(has_crossing, crossing, thresholds)
    return xp.where(min_positive > max_negative, (min_positive + max_negative) / 2, thresholds)


def _count_and_sum(projections: Array, mask: Array) -> tuple[Array, Array]:
    """Return each column's number of masked rows (at least 1) and their sum."""
    xp = get_namespace(projections)
    weights = asarray_like(mask, projections)
    return clamp_min(xp.sum(weights, axis=0), 1.0), xp.sum(weights * projections, axis=0)


def _fit_quantile_parabola(projections: Array, mask: Array) -> Array:
    """Return (3, out_features) coefficients of the quantile function of the masked rows."""
    xp = get_namespace(projections)
    ordered = xp.sort(xp.where(mask, projections, xp.full_like(projections, math.inf)), axis=0)
    last_index = xp.sum(asarray_like(mask, projections), axis=0) - 1
    position = asarray_like(_QUANTILE_LEVELS, projections)[:, None] * last_index
    columns = make_range(projections.shape[1], projections)
    lower = ordered[xp.astype(xp.floor(position), xp.int64), columns]
    upper = ordered[xp.astype(xp.ceil(position), xp.int64), columns]
    quantiles = lower + (position - xp.floor(position)) * (upper - lower)
    return asarray_like(_QUANTILES_TO_PARABOLA, projections) @ quantiles


def _find_crossing(positive: Array, negative: Array) -> tuple[Array, Array]:
    """Solve Q₁(u) = Q₀(1 - u) for u in [0, 1].

    Args:
        positive: Coefficients of Q₁, shape (3, out_features).
        negative: Coefficients of Q₀, same shape.

    Returns:
        Q₁(u), and whether a solution exists; each of shape (out_features,).
    """
    xp = get_namespace(positive)
    a = positive[0, :] - negative[0, :]
    b = positive[1, :] + 2 * negative[0, :] + negative[1, :]
    c = positive[2, :] - xp.sum(negative, axis=0)
    discriminant = b * b - 4 * a * c
    # This form of the roots stays accurate as `a` approaches zero.
    q = -(b + xp.copysign(xp.sqrt(clamp_min(discriminant, 0.0)), b)) / 2
    ones = xp.ones_like(q)
    small_root, large_root = (
        xp.where(denominator != 0, numerator / xp.where(denominator != 0, denominator, ones), -ones)
        for numerator, denominator in ((c, q), (q, a))
    )
    u = xp.where((small_root >= 0) & (small_root <= 1), small_root, large_root)
    has_crossing = (discriminant >= 0) & (u >= 0) & (u <= 1)
    u = xp.where(has_crossing, u, xp.zeros_like(u))
    return (positive[0, :] * u + positive[1, :]) * u + positive[2, :], has_crossing
