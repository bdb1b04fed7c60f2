"""Calibration of a model's outputs by one factor and one bias per output, on validation rows.

`logits_t` and `targets_t` have shape (out_features, row_count), and `sample_weight` has shape
(row_count,) and mean 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# A Newton step is shortened to these changes, which prevents overshooting.
_MAX_NEWTON_STEPS = 16
_MAX_RELATIVE_SCALE_STEP = 0.5
_MAX_BIAS_STEP = 2.0
# Newton's method stops after a step of this fraction of those limits.
_STEP_TOLERANCE = 0.03
# The priors matter where the validation rows include few errors, or few rows of a class.
# That of the scale has mean 1, and widens in proportion above 1.
_SCALE_PRIOR_STD = 1.0
# An accurate model's bias rests on its few errors, and its mean probability is nearly right anyway.
# So the prior narrows with the square of the Brier score, relative to that of a constant.
_MAX_BIAS_PRIOR_STD = 2.0
_MIN_BIAS_PRIOR_STD = 0.02
# With more outputs, each has too few validation rows to estimate its bias from.
_MAX_OUTPUTS_WITH_BIAS = 32

# The standard deviation of the slope's prior, whose mean is 1.
_SLOPE_PRIOR_STD = 0.3
# A positive slope preserves the order of the predictions.
_MIN_SLOPE = 0.05
_EPSILON = 1e-30


class Calibration(NamedTuple):
    """The map from logits z to `scale` · z + `bias`. The bias has shape (out_features,)."""

    scale: float
    bias: np.ndarray

    def apply(self, logits_t: np.ndarray) -> np.ndarray:
        """Return a calibrated copy of `logits_t`."""
        return (self.scale * logits_t + self.bias[:, None]).astype(logits_t.dtype, copy=False)


def fit_platt_scaling(
    logits_t: np.ndarray,
    targets_t: np.ndarray,
    sample_weight: np.ndarray,
    predict: Callable[[np.ndarray], np.ndarray],
    *,
    is_multiclass: bool,
    fits_scale: bool,
) -> Calibration:
    """Minimize the cross-entropy by Newton's method (Platt; Guo et al.).

    The bias makes each class's mean probability equal its frequency.

    Args:
        logits_t: The uncalibrated logits.
        targets_t: Target probabilities.
        sample_weight: The weight of each row.
        predict: Maps logits to probabilities. It may overwrite its argument.
        is_multiclass: Whether `predict` is a softmax, rather than independent sigmoids.
        fits_scale: If false, the scale is 1.
    """
    out_features = len(logits_t)
    bias_count = out_features if out_features <= _MAX_OUTPUTS_WITH_BIAS else 0
    # The parameters are the scale, then the biases.
    free = slice(0 if fits_scale else 1, 1 + bias_count)
    calibration = Calibration(1.0, np.zeros(out_features))
    bias_std = _choose_bias_prior_std(predict(logits_t.copy()), targets_t, sample_weight)
    for _ in range(_MAX_NEWTON_STEPS):
        scale, bias = calibration
        probabilities = predict(calibration.apply(logits_t))
        residuals = (probabilities - targets_t) * sample_weight
        gradient = np.r_[np.vdot(residuals, logits_t), residuals.sum(axis=1)].astype(float)
        scale_std = _SCALE_PRIOR_STD * max(scale, 1)
        gradient[0] += (scale - 1) / scale_std**2
        gradient[1:] += bias / bias_std**2

        hessian = _compute_hessian(
            logits_t, probabilities, sample_weight, is_multiclass, bias_count
        )
        prior_stds = np.r_[scale_std, np.full(bias_count, bias_std)]
        hessian += np.diag(prior_stds**-2)
        step = np.zeros_like(gradient)
        step[free] = -np.linalg.solve(hessian[free, free], gradient[free])
        if scale + step[0] < _MIN_SLOPE and scale < 2 * _MIN_SLOPE:
            free = slice(1, free.stop)  # The scale has reached its bound.
            continue
        length = max(
            abs(step[0]) / (scale * _MAX_RELATIVE_SCALE_STEP), abs(step[1:]).max() / _MAX_BIAS_STEP
        )
        step /= max(length, 1)
        calibration = Calibration(float(scale + step[0]), bias + step[1:])
        if length < _STEP_TOLERANCE:
            break
    return calibration


def _choose_bias_prior_std(
    probabilities: np.ndarray, targets_t: np.ndarray, sample_weight: np.ndarray
) -> float:
    frequencies = np.average(targets_t, axis=1, weights=sample_weight, keepdims=True)
    model_error, constant_error = (
        np.square(targets_t - predicted).sum(axis=0) @ sample_weight
        for predicted in (probabilities, frequencies)
    )
    relative_error = min(float(model_error) / (float(constant_error) + _EPSILON), 1)
    return max(_MAX_BIAS_PRIOR_STD * relative_error**2, _MIN_BIAS_PRIOR_STD)


def _compute_hessian(
    logits_t: np.ndarray,
    probabilities: np.ndarray,
    sample_weight: np.ndarray,
    is_multiclass: bool,
    bias_count: int,
) -> np.ndarray:
    """Return the cross-entropy's Hessian in the scale and the first `bias_count` biases."""
    weighted = probabilities * sample_weight
    expected_logits = probabilities * logits_t
    if is_multiclass:
        expected_logits = expected_logits.sum(axis=0)
    covariances = weighted * (logits_t - expected_logits)
    products = (weighted[:bias_count] @ probabilities[:bias_count].T).astype(float)
    hessian = np.empty((1 + bias_count, 1 + bias_count))
    hessian[0, 0] = max(np.vdot(covariances, logits_t), 0)
    hessian[0, 1:] = hessian[1:, 0] = covariances[:bias_count].sum(axis=1)
    hessian[1:, 1:] = np.diag(weighted[:bias_count].sum(axis=1))
    hessian[1:, 1:] -= products if is_multiclass else np.diag(products.diagonal())
    return hessian


def fit_shrinkage_slope(
    logits_t: np.ndarray, targets_t: np.ndarray, sample_weight: np.ndarray
) -> float:
    """Regress centered targets on their predictions, with a prior that the slope is 1.

    Args:
        logits_t: The predictions.
        targets_t: The targets.
        sample_weight: The weight of each row.

    Returns:
        The slope, at most 1, so that overfitted predictions shrink toward the mean.
    """
    residuals = targets_t - logits_t
    residual_variance = ((residuals * residuals) @ sample_weight).mean() / len(sample_weight)
    ridge = residual_variance / _SLOPE_PRIOR_STD**2
    covariance = ((residuals * logits_t) @ sample_weight).sum()
    variance = ((logits_t * logits_t) @ sample_weight).sum()
    return float(np.clip(1 + covariance / (variance + ridge + _EPSILON), _MIN_SLOPE, 1))
