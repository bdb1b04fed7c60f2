"""Partial whitening, which damps the directions of highest input variance."""

from dataclasses import dataclass

from headstart.core.arrays import TINY, Array, Rng, clamp_min, get_namespace
from headstart.core.linalg import compute_principal_axes


@dataclass(frozen=True)
class Whitening:
    """Multiplies weight rows by (I + C / λ)^-½, for the input covariance C.

    Only the leading axes of C are computed, so the cost is linear in `in_features`.

    Attributes:
        axes: Shape (axis_count, in_features).
        factors: The multiplier along each axis, shape (axis_count,).
    """

    axes: Array
    factors: Array

    @classmethod
    def fit(cls, centered: Array, damping: float, max_axes: int, rng: Rng) -> "Whitening":
        """Estimate the whitening from a sample.

        Args:
            centered: Inputs with zero column means, shape (row_count, in_features).
            damping: λ as a multiple of the mean eigenvalue of C. Smaller values whiten more.
            max_axes: The maximum number of axes to damp.
            rng: For the randomized eigendecomposition.
        """
        xp = get_namespace(centered)
        variances, axes = compute_principal_axes(centered, max_axes, rng)
        damping_variance = clamp_min(damping * xp.mean(centered * centered), TINY)
        factors = (1 + variances / damping_variance) ** -0.5
        # The remaining axes have an implicit factor of 1, so the last computed one must match it.
        return cls(axes, factors if axes.shape[0] == axes.shape[1] else factors / factors[-1])

    def transform(self, weight: Array) -> Array:
        """Whiten `weight` of shape (out_features, in_features)."""
        return weight - (weight @ self.axes.T * (1 - self.factors)) @ self.axes
