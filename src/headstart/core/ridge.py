"""Ridge regression for a grid of penalties, from one eigendecomposition."""

from headstart.core.arrays import TINY_FLOAT64, Array, asarray_like, clamp_min, get_namespace
from headstart.core.linalg import MAX_STANDARD_SCORE, Affine
from headstart.core.losses import Loss
from headstart.core.moments import Moments

# Penalties on the mean squared error of standardized features, in thirds of a decade.
_PENALTIES = [10 ** (step / 3) for step in range(-18, 13)]
# A standard deviation below this fraction of the mean is float32 rounding error.
_CONSTANT_TOLERANCE = 1e-7
# Keeps the inverse of a feature's scale finite in float32.
_MIN_SCALE = 1e-34
# Overcounting the degrees of freedom guards against interpolation (Kim and Gu, 2004).
_DEGREES_OF_FREEDOM_FACTOR = 1.4
# Lower bounds on the numerator and denominator of the cross-validation error.
_MIN_RESIDUAL_FRACTION = 1e-7
_MIN_FREE_ROW_FRACTION = 1e-6


class Ridge:
    """Solves in the eigenbasis of the standardized features, where they are uncorrelated.

    Attributes:
        variances: Of the features in the eigenbasis, shape (in_features,).
        axes: Maps centered features to the eigenbasis, shape (in_features, in_features).
        covariances: Between eigenbasis and targets, shape (in_features, out_features).
        penalties: The grid, shape (penalty_count,).
    """

    def __init__(self, moments: Moments, shared_scale: bool = False) -> None:
        """Decompose the feature covariance.

        Args:
            moments: Of the features and targets.
            shared_scale: The features share a unit, so none gets less than half the mean scale.
        """
        xp = self._xp = get_namespace(moments.xx)
        self.moments = moments
        std = xp.sqrt(xp.linalg.diagonal(moments.xx) / moments.row_count)
        scale = xp.maximum(std, moments.max_deviation / MAX_STANDARD_SCORE)
        if shared_scale:
            scale = xp.maximum(scale, xp.mean(scale) / 2)
        varies = std > _CONSTANT_TOLERANCE * xp.abs(moments.x_mean)
        inverse_scale = asarray_like(varies, scale) / clamp_min(scale, _MIN_SCALE)
        correlation = moments.xx * inverse_scale * inverse_scale[:, None] / moments.row_count
        variances, axes = xp.linalg.eigh(correlation)
        self.variances = clamp_min(variances, 0.0)
        self.axes = axes * inverse_scale[:, None]
        self.covariances = self.axes.T @ moments.xy / moments.row_count
        self.penalties = asarray_like(_PENALTIES, scale)

    def compute_output_weights(self, loss: Loss) -> Array:
        """Return (out_features,) weights that make the targets of `loss` count equally."""
        variance = self.moments.yy / self.moments.row_count
        if not loss.is_regression:
            return self._xp.ones_like(variance)
        return asarray_like(variance > 0, variance) / clamp_min(variance, TINY_FLOAT64)

    def compute_gcv_errors(self, output_weights: Array) -> Array:
        """Compute the generalized cross-validation error (Golub, Heath and Wahba, 1979).

        Args:
            output_weights: A weight for each output's squared error, shape (out_features,).

        Returns:
            Shape (penalty_count,), scaled so that predicting the mean has an error of about 1.
        """
        row_count = self.moments.row_count
        damped = self.variances + self.penalties[:, None]
        signal = self.covariances**2 @ output_weights
        explained = ((2 * damped - self.variances) / damped**2) @ signal
        total = clamp_min(self.moments.yy @ output_weights / row_count, TINY_FLOAT64)
        hat_trace = self._xp.sum(self.variances / damped, axis=1)
        degrees_of_freedom = 1 + _DEGREES_OF_FREEDOM_FACTOR * hat_trace
        residual_fraction = clamp_min(1 - explained / total, _MIN_RESIDUAL_FRACTION)
        free_fraction = clamp_min(1 - degrees_of_freedom / row_count, _MIN_FREE_ROW_FRACTION)
        return residual_fraction / free_fraction**2

    def compute_weight_norms(self, output_weights: Array) -> Array:
        """Compute the root mean square row norm of each solution, on standardized features.

        Args:
            output_weights: A weight for each output's squared norm, shape (out_features,).

        Returns:
            Shape (penalty_count,).
        """
        damped = self.variances + self.penalties[:, None]
        signal = self.covariances**2 @ output_weights
        return self._xp.sqrt(damped**-2 @ signal / output_weights.shape[0])

    def solve_coefficients(self, penalty: Array) -> Array:
        """Return the (in_features, out_features) eigenbasis solution for a scalar `penalty`."""
        return self.covariances / (self.variances + penalty)[:, None]

    def transform(self, x: Array) -> Array:
        """Map `x` of shape (row_count, in_features) to the eigenbasis."""
        return (x - asarray_like(self.moments.x_mean, x)) @ asarray_like(self.axes, x)

    def to_affine(self, coefficients: Array, intercept: Array, reference: Array) -> Affine:
        """Return `transform(x) @ coefficients + intercept` as a map on the raw features.

        Args:
            coefficients: Shape (in_features, out_features).
            intercept: Shape (out_features,).
            reference: Gives the dtype and device.
        """
        weight = (self.axes @ asarray_like(coefficients, self.axes)).T
        bias = asarray_like(intercept, weight) - weight @ self.moments.x_mean
        return Affine(asarray_like(weight, reference), asarray_like(bias, reference))
