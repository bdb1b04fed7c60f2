"""Reduce the norm of a linear map, and change its outputs as little as possible."""

from headstart.core.arrays import TINY, Array, Rng, asarray_like, clamp_min, get_namespace
from headstart.core.linalg import compute_principal_axes

# The remaining axes are treated as one, with the variance that the weight's part along them has.
_MAX_AXES = 48
# The penalties that are tried, relative to the largest variance: 24 for each of 9 decades.
_PENALTIES = [10 ** (step / 24) for step in range(-168, 49)]


class RidgePath:
    """The ridge regressions of a linear map's own outputs on its inputs, for any penalty.

    Each is the map of its norm that is closest in outputs. It keeps the components along the
    inputs' axes of high variance, which uniform scaling would shrink as much as the others.
    """

    def __init__(self, x: Array, weight: Array, rng: Rng) -> None:
        """Decompose the weight.

        Args:
            x: Inputs of shape (row_count, in_features), centered if the map has a bias.
            weight: Shape (out_features, in_features).
            rng: For the randomized eigendecomposition.
        """
        xp = self._xp = get_namespace(x)
        # Both are normalized, so that the squares of unscaled data stay in range.
        x = x / clamp_min(xp.max(xp.abs(x)), TINY)
        self._weight_scale = clamp_min(xp.max(xp.abs(weight)), TINY)
        weight = weight / self._weight_scale
        variances, self._axes = compute_principal_axes(x, _MAX_AXES, rng)
        self._coefficients = weight @ self._axes.T
        self._remainder = weight - self._coefficients @ self._axes
        remainder_square = xp.sum(self._remainder**2)
        remainder_variance = xp.sum((x @ self._remainder.T) ** 2) / x.shape[0]
        remainder_variance = remainder_variance / clamp_min(remainder_square, TINY)
        self._squares = xp.concat([xp.sum(self._coefficients**2, axis=0), remainder_square[None]])
        self._variances = xp.concat([variances, remainder_variance[None]])
        penalties = asarray_like(_PENALTIES, x) * clamp_min(variances[0], TINY)
        self._factors = self._variances / (self._variances + penalties[:, None])

    def shrink_weight(self, norm_fraction: float) -> tuple[Array, Array]:
        """Return the weight with about `norm_fraction` of the original norm.

        The second result is the scalar regression slope of its outputs on the original ones.
        """
        xp = self._xp
        excess = self._factors**2 @ self._squares - norm_fraction**2 * xp.sum(self._squares)
        factors = self._factors[xp.argmin(xp.abs(excess))]
        weight = self._coefficients * factors[:-1] @ self._axes + factors[-1] * self._remainder
        output_variances = self._squares * self._variances
        slope = factors @ output_variances / clamp_min(xp.sum(output_variances), TINY)
        return weight * self._weight_scale, slope
