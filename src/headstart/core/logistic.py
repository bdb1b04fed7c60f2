"""Logistic regression that is warm-started from a ridge fit to one-hot labels."""

import math

from headstart.core.arrays import (
    TINY,
    Array,
    asarray_like,
    clamp_max,
    clamp_min,
    get_namespace,
    make_zeros,
)
from headstart.core.losses import Loss
from headstart.core.moments import Moments
from headstart.core.ridge import Ridge
from headstart.core.targets import Targets

# Pseudo-counts that keep the logits finite for absent classes and for separable data.
_PRIOR_PSEUDO_COUNT = 0.5
_LABEL_SMOOTHING_PSEUDO_COUNT = 2
# One scalar needs few rows, and safeguarded Newton iterations converge quickly.
_CALIBRATION_ROWS = 2048
_CALIBRATION_STEPS = 8
# One iteration raises the logit scale s to at most `4 s + 8`.
_MAX_SCALE_GROWTH = 4
_MAX_SCALE_INCREMENT = 8
# Bounds the leave-one-out correction of a row whose leverage is near 1.
_MIN_LEVERAGE_COMPLEMENT = 0.02
# The minimum L2 penalty on the summed cross-entropy.
_MIN_L2_PENALTY = 0.3
# Bounds the Fletcher-Reeves coefficient, since the line search is inexact.
_MAX_CONJUGATE_COEFFICIENT = 2.0
# The largest root mean square change of the logits in one step.
_MAX_LOGIT_CHANGE = 2
_MIN_NORM = 1e-12
_MIN_SQUARED_NORM = 1e-30


def compute_prior_logits(frequencies: Array, row_count: int, loss: Loss) -> tuple[Array, Array]:
    """Return smoothed class frequencies and the logits that predict them, each (out_features,).

    Args:
        frequencies: The mean of the encoded targets, shape (out_features,).
        row_count: The number of rows in that mean.
        loss: One of the cross-entropies.
    """
    xp = get_namespace(frequencies)
    class_count = frequencies.shape[0] if loss.is_multiclass else 2
    prior = frequencies * row_count + _PRIOR_PSEUDO_COUNT
    prior = prior / (row_count + _PRIOR_PSEUDO_COUNT * class_count)
    log_prior = xp.log(prior)
    return prior, log_prior - (xp.mean(log_prior) if loss.is_multiclass else xp.log1p(-prior))


class Logistic:
    """The logits `ridge.transform(x) @ coefficients + intercept`, improved in place.

    Attributes:
        coefficients: Shape (in_features, out_features).
        intercept: Shape (out_features,).
    """

    def __init__(
        self,
        inputs: Array,
        targets: Targets,
        moments: Moments,
        ridge: Ridge,
        penalty: Array,
        has_bias: bool,
    ) -> None:
        """Set the coefficients to the ridge solution and the intercept to the prior log-odds.

        Args:
            inputs: A sample of the rows, shape (row_count, in_features).
            targets: Of `inputs`.
            moments: Centered moments of all rows.
            ridge: The decomposition of all rows.
            penalty: The scalar ridge penalty.
            has_bias: If false, the intercept stays zero.
        """
        self._xp = get_namespace(inputs)
        self._loss = targets.loss
        self._has_bias = has_bias
        self._row_count = row_count = moments.row_count
        self._x = x = ridge.transform(inputs)
        self._preconditioner = asarray_like(1 / (ridge.variances + penalty), x)
        self._y_mean = asarray_like(ridge.moments.y_mean, x)
        prior, log_odds = compute_prior_logits(moments.y_mean, row_count, self._loss)
        prior, log_odds = asarray_like(prior, x), asarray_like(log_odds, x)
        smoothed = targets.to_matrix(x) * row_count + _LABEL_SMOOTHING_PSEUDO_COUNT * prior
        self._targets = smoothed / (row_count + _LABEL_SMOOTHING_PSEUDO_COUNT)
        self._baseline_intercept = log_odds * float(has_bias)
        self._penalty = asarray_like(penalty, x)
        self._logit_scale = asarray_like(1.0, x)
        self.coefficients = asarray_like(ridge.solve_coefficients(penalty), x)
        self.intercept = self._baseline_intercept

    def calibrate_logit_scale(self) -> None:
        """Scale the ridge scores to minimize the leave-one-out cross-entropy."""
        xp = self._xp
        x = self._x[:_CALIBRATION_ROWS, :]
        targets = self._targets[:_CALIBRATION_ROWS, :]
        scores = x @ self.coefficients
        leverage = (x * x) @ self._preconditioner / self._row_count
        residual = targets - self._y_mean - scores
        correction = leverage / clamp_min(1 - leverage, _MIN_LEVERAGE_COMPLEMENT)
        scores = scores - residual * correction[:, None]
        # Newton's method overshoots on imbalanced classes, so it is bracketed.
        scale = make_zeros((), x)
        lower = make_zeros((), x)
        upper = asarray_like(math.inf, x)
        for _ in range(_CALIBRATION_STEPS):
            probabilities = self._loss.predict(self.intercept + scale * scores)
            step = self._compute_newton_step(targets, probabilities, scores)
            lower = xp.where(step > 0, scale, lower)
            upper = xp.where(step < 0, scale, upper)
            proposal = xp.minimum(scale + step, _MAX_SCALE_GROWTH * scale + _MAX_SCALE_INCREMENT)
            is_bracketed = (proposal >= lower) & (proposal <= upper)
            scale = xp.where(is_bracketed, proposal, (lower + upper) / 2)
        self._logit_scale = scale
        self.coefficients = self.coefficients * scale

    def minimize_loss(self, step_count: int) -> None:
        """Take `step_count` conjugate-gradient steps, preconditioned by the ridge fit."""
        xp = self._xp
        x = self._x
        # The ridge penalty, converted from the scale of the labels to that of the logits.
        penalty = self._penalty / clamp_min(self._logit_scale, 1.0) + _MIN_L2_PENALTY / x.shape[0]
        logits = x @ self.coefficients + self.intercept
        direction = 0 * self.coefficients
        intercept_direction = 0 * self.intercept
        previous_squared_norm = asarray_like(1.0, x)
        for _ in range(step_count):
            probabilities = self._loss.predict(logits)
            residual = self._targets - probabilities
            descent = x.T @ residual / x.shape[0] - penalty * self.coefficients
            preconditioned = descent * self._preconditioner[:, None]
            intercept_descent = xp.mean(residual, axis=0) * float(self._has_bias)
            squared_norm = xp.sum(preconditioned * descent)
            squared_norm = squared_norm + xp.sum(intercept_descent * intercept_descent)
            beta = clamp_max(squared_norm / previous_squared_norm, _MAX_CONJUGATE_COEFFICIENT)
            previous_squared_norm = clamp_min(squared_norm, _MIN_SQUARED_NORM)
            direction = preconditioned + beta * direction
            intercept_direction = intercept_descent + beta * intercept_direction
            logit_change = x @ direction + intercept_direction
            step = self._compute_newton_step(
                self._targets,
                probabilities,
                logit_change,
                slope=-penalty * xp.sum(direction * self.coefficients),
                curvature=penalty * xp.sum(direction**2),
            )
            logits = logits + step * logit_change
            self.coefficients = self.coefficients + step * direction
            self.intercept = self.intercept + step * intercept_direction

    def clip_weight_norm(self, max_norm: float) -> None:
        """Interpolate toward the constant baseline until the RMS row norm is at most `max_norm`."""
        xp = self._xp
        norm = xp.sqrt(xp.sum(self.coefficients**2) / self.coefficients.shape[1])
        fraction = clamp_max(max_norm / clamp_min(norm, _MIN_NORM), 1.0)
        self.coefficients = fraction * self.coefficients
        self.intercept = fraction * self.intercept + (1 - fraction) * self._baseline_intercept

    def _compute_newton_step(
        self,
        targets: Array,
        probabilities: Array,
        logit_change: Array,
        slope: Array = 0,
        curvature: Array = 0,
    ) -> Array:
        """Return the scalar Newton step of the cross-entropy along a direction.

        Args:
            targets: Shape (row_count, out_features).
            probabilities: The current predictions, same shape.
            logit_change: The direction, same shape.
            slope: The penalty's negative derivative along the direction.
            curvature: The penalty's second derivative along the direction.
        """
        xp = self._xp
        row_count = logit_change.shape[0]
        weighted = probabilities * logit_change
        mean = xp.sum(weighted, axis=1) if self._loss.is_multiclass else weighted
        curvature = curvature + (xp.sum(weighted * logit_change) - xp.sum(mean * mean)) / row_count
        slope = slope + (xp.sum(targets * logit_change) - xp.sum(weighted)) / row_count
        # Without a bound, the step diverges where the curvature vanishes.
        change_rms = xp.sqrt(xp.mean(logit_change * logit_change))
        max_step = _MAX_LOGIT_CHANGE / clamp_min(change_rms, _MIN_NORM)
        return xp.maximum(xp.minimum(slope / clamp_min(curvature, TINY), max_step), -max_step)
