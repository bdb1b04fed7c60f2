"""The losses, behind one interface that the initializers and the dense network share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from headstart.core.activations import log_softmax, sigmoid, sigmoid_inplace
from headstart.core.arrays import Array, asarray_like, clamp_min, get_namespace, make_range
from headstart.core.calibration import Calibration, fit_platt_scaling, fit_shrinkage_slope

Task: TypeAlias = Literal["classification", "multilabel", "regression"]

# Smaller exponents change no sum, and their exponentials lead to slow denormal numbers.
_MIN_LOG_PROBABILITY = -40.0
_MIN_PROBABILITY = 1e-12
# The same bound for the in-place kernels, whose results the backward pass makes smaller still.
_MIN_KERNEL_EXPONENT = -30
_LOG_EPSILON = 1e-30
# Keeps the predictions of a logarithmic link, and their squares, finite in float32.
_MAX_ABS_LOG_MEAN = 30
# Added to a target, relative to the mean, before the logarithm that an initializer regresses on.
_LOG_TARGET_OFFSET = 0.3
# Targets are clipped to these quantiles, so that outliers do not dominate an initializer's fit.
_WINSORIZING_QUANTILES = (0.05, 0.95)


@dataclass(frozen=True)
class Loss(ABC):
    """A loss as a function of the logits, with the output activation that belongs to it.

    In every method, `logits` has shape (row_count, out_features), and `targets` holds class
    indices of shape (row_count,) or values of shape (row_count, out_features).

    The dense network uses the methods on NumPy arrays. Their `logits_t` and `targets_t` are
    transposed, shape (out_features, row_count), with classes one-hot. Their "row loss" is the
    negative log-likelihood of one row: summed over the outputs, and halved for squared error.

    Attributes:
        name: Identifies the loss in options and model files.
        output_activation: The name of the function that `predict` applies.
        is_regression: The targets are continuous, in arbitrary units.
        is_multiclass: The outputs compete in a softmax, and the targets are class indices.
    """

    name: ClassVar[str]
    output_activation: ClassVar[str]
    is_regression: ClassVar[bool] = False
    is_multiclass: ClassVar[bool] = False

    def encode_targets(self, targets: Array, out_features: int, reference: Array) -> Array:
        """Return `targets` as (row_count, out_features), in the dtype of `reference`."""
        xp = get_namespace(reference)
        return asarray_like(xp.reshape(targets, (targets.shape[0], -1)), reference)

    @abstractmethod
    def predict(self, logits: Array) -> Array:
        """Return the probabilities or values that `logits` predict, in the same shape."""

    @abstractmethod
    def compute_loss(self, logits: Array, targets: Array) -> Array:
        """Return the mean loss of `logits` on `targets`, as a scalar."""

    @abstractmethod
    def compute_baseline_loss(self, targets: Array, reference: Array) -> Array:
        """Return the loss of the best constant prediction, in the dtype of `reference`."""

    def compute_error(self, logits: Array, targets: Array) -> Array:
        """Return the error rate of `logits` on `targets`; for regression, the mean loss."""
        return self.compute_loss(logits, targets)

    @abstractmethod
    def compute_loss_and_gradient_inplace(
        self, logits_t: np.ndarray, targets_t: np.ndarray
    ) -> np.ndarray:
        """Return the row losses, shape (row_count,). Overwrite `logits_t` with their gradient."""

    @abstractmethod
    def compute_baseline_row_loss(self, targets: np.ndarray) -> float:
        """Return the mean row loss of the best constant prediction."""

    def compute_constant_logits(self, targets_t: np.ndarray) -> np.ndarray:
        """Return the logits that predict the mean of `targets_t`, shape (out_features,)."""
        return targets_t.mean(axis=1)

    def predict_inplace(self, logits_t: np.ndarray) -> np.ndarray:
        """Overwrite `logits_t` with the probabilities or values that it predicts, and return it."""
        logits_t[:] = self.predict(logits_t.T).T
        return logits_t

    def check_targets(self, targets: np.ndarray) -> None:
        """Raise `ValueError` if continuous `targets` are outside the domain of the loss."""
        return None

    def linearize_targets(self, targets: np.ndarray) -> np.ndarray:
        """Map continuous `targets` to values whose least-squares fit approximates the logits."""
        return targets

    def fit_calibration(
        self,
        logits_t: np.ndarray,
        targets_t: np.ndarray,
        sample_weight: np.ndarray,
        fits_scale: bool = True,
    ) -> Calibration:
        """Return the map that calibrates the logits. By default, it is the identity.

        Args:
            logits_t: The logits of validation rows.
            targets_t: Their targets.
            sample_weight: Shape (row_count,), with mean 1.
            fits_scale: If false, only the bias is fitted.
        """
        return Calibration(1.0, np.zeros(len(logits_t)))


class SquaredError(Loss):
    """Mean squared error."""

    name = "squared_error"
    output_activation = "linear"
    is_regression = True

    def predict(self, logits: Array) -> Array:
        return logits

    def compute_loss(self, logits: Array, targets: Array) -> Array:
        values = self.encode_targets(targets, logits.shape[1], logits)
        return get_namespace(logits).mean((logits - values) ** 2)

    def compute_baseline_loss(self, targets: Array, reference: Array) -> Array:
        xp = get_namespace(reference)
        return xp.mean(xp.var(targets, axis=0))

    def compute_loss_and_gradient_inplace(
        self, logits_t: np.ndarray, targets_t: np.ndarray
    ) -> np.ndarray:
        logits_t -= targets_t
        return 0.5 * np.einsum("ij,ij->j", logits_t, logits_t)

    def compute_baseline_row_loss(self, targets: np.ndarray) -> float:
        return float(targets.var(axis=0).sum() / 2)

    def fit_calibration(
        self,
        logits_t: np.ndarray,
        targets_t: np.ndarray,
        sample_weight: np.ndarray,
        fits_scale: bool = True,
    ) -> Calibration:
        slope = fit_shrinkage_slope(logits_t, targets_t, sample_weight) if fits_scale else 1.0
        return Calibration(slope, np.zeros(len(logits_t)))


class AbsoluteError(Loss):
    """Mean absolute error, which the conditional median minimizes."""

    name = "absolute_error"
    output_activation = "linear"
    is_regression = True

    def predict(self, logits: Array) -> Array:
        return logits

    def compute_loss(self, logits: Array, targets: Array) -> Array:
        values = self.encode_targets(targets, logits.shape[1], logits)
        return get_namespace(logits).mean(abs(logits - values))

    def compute_baseline_loss(self, targets: Array, reference: Array) -> Array:
        xp = get_namespace(reference)
        return xp.mean(abs(targets - xp.sort(targets, axis=0)[targets.shape[0] // 2, ...]))

    def compute_loss_and_gradient_inplace(
        self, logits_t: np.ndarray, targets_t: np.ndarray
    ) -> np.ndarray:
        logits_t -= targets_t
        row_losses = abs(logits_t).sum(axis=0)
        np.sign(logits_t, out=logits_t)
        return row_losses

    def compute_baseline_row_loss(self, targets: np.ndarray) -> float:
        return float(self.compute_baseline_loss(targets, targets)) * targets.shape[1]

    def linearize_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets.clip(
            *np.quantile(targets, _WINSORIZING_QUANTILES, axis=0).astype(targets.dtype)
        )


class _Deviance(Loss):
    """Half the deviance of a distribution whose mean is the exponential of the logit."""

    output_activation = "exp"
    is_regression = True

    @abstractmethod
    def _compute_deviance_and_gradient(self, means: Array, values: Array) -> tuple[Array, Array]:
        """Return half of each element's deviance, and its derivative in the logit."""

    def predict(self, logits: Array) -> Array:
        xp = get_namespace(logits)
        return xp.exp(xp.clip(logits, -_MAX_ABS_LOG_MEAN, _MAX_ABS_LOG_MEAN))

    def compute_loss(self, logits: Array, targets: Array) -> Array:
        values = self.encode_targets(targets, logits.shape[1], logits)
        deviances, _ = self._compute_deviance_and_gradient(self.predict(logits), values)
        return get_namespace(logits).mean(deviances)

    def compute_baseline_loss(self, targets: Array, reference: Array) -> Array:
        xp = get_namespace(reference)
        means = clamp_min(xp.mean(targets, axis=0), _LOG_EPSILON)
        return xp.mean(self._compute_deviance_and_gradient(means, targets)[0])

    def compute_loss_and_gradient_inplace(
        self, logits_t: np.ndarray, targets_t: np.ndarray
    ) -> np.ndarray:
        means = self.predict(logits_t)
        deviances, logits_t[:] = self._compute_deviance_and_gradient(means, targets_t)
        return deviances.sum(axis=0)

    def compute_baseline_row_loss(self, targets: np.ndarray) -> float:
        return float(self.compute_baseline_loss(targets, targets)) * targets.shape[1]

    def linearize_targets(self, targets: np.ndarray) -> np.ndarray:
        means = targets.mean(axis=0) + _LOG_EPSILON
        logarithms = np.log(targets / means + _LOG_TARGET_OFFSET)
        return logarithms - logarithms.mean(axis=0) + np.log(means)


class PoissonDeviance(_Deviance):
    """For counts and rates: the variance is proportional to the mean."""

    name = "poisson"

    def _compute_deviance_and_gradient(self, means: Array, values: Array) -> tuple[Array, Array]:
        log_ratios = get_namespace(means).log(values / means + _LOG_EPSILON)
        return values * log_ratios + means - values, means - values

    def check_targets(self, targets: np.ndarray) -> None:
        if (targets < 0).any():
            raise ValueError(
                f'loss="poisson" needs targets of 0 or more, but y contains {targets.min():g}. '
                'Use loss="squared_error".'
            )


class GammaDeviance(_Deviance):
    """For positive amounts: the standard deviation is proportional to the mean."""

    name = "gamma"

    def _compute_deviance_and_gradient(self, means: Array, values: Array) -> tuple[Array, Array]:
        ratios = values / means
        return ratios - 1 - get_namespace(means).log(ratios + _LOG_EPSILON), 1 - ratios

    def check_targets(self, targets: np.ndarray) -> None:
        if (targets <= 0).any():
            raise ValueError(
                f'loss="gamma" needs targets above 0, but y contains {targets.min():g}. Use '
                'loss="poisson" if there are zeros, or loss="squared_error".'
            )


class _LogLoss(Loss):
    """What the two cross-entropies share."""

    def compute_baseline_row_loss(self, targets: np.ndarray) -> float:
        if targets.ndim == 1:
            frequencies = np.bincount(targets) / len(targets)
        else:
            frequencies = np.r_[targets.mean(axis=0), 1 - targets.mean(axis=0)]
        return float(-(frequencies * np.log(frequencies + _LOG_EPSILON)).sum())

    def compute_constant_logits(self, targets_t: np.ndarray) -> np.ndarray:
        frequencies = (targets_t.sum(axis=1) + 0.5) / (targets_t.shape[1] + 1)
        return np.log(frequencies if self.is_multiclass else frequencies / (1 - frequencies))

    def fit_calibration(
        self,
        logits_t: np.ndarray,
        targets_t: np.ndarray,
        sample_weight: np.ndarray,
        fits_scale: bool = True,
    ) -> Calibration:
        return fit_platt_scaling(
            logits_t,
            targets_t,
            sample_weight,
            self.predict_inplace,
            is_multiclass=self.is_multiclass,
            fits_scale=fits_scale,
        )


class BinaryCrossEntropy(_LogLoss):
    """Cross-entropy of independent sigmoid outputs: two classes on one logit, or multilabel."""

    name = "binary_cross_entropy"
    output_activation = "sigmoid"

    def predict(self, logits: Array) -> Array:
        return sigmoid(logits)

    def compute_loss(self, logits: Array, targets: Array) -> Array:
        xp = get_namespace(logits)
        values = self.encode_targets(targets, logits.shape[1], logits)
        return xp.mean(xp.logaddexp(xp.zeros_like(logits), logits) - values * logits)

    def compute_baseline_loss(self, targets: Array, reference: Array) -> Array:
        xp = get_namespace(reference)
        out_features = 1 if targets.ndim == 1 else targets.shape[1]
        mean = xp.mean(self.encode_targets(targets, out_features, reference), axis=0)
        frequencies = clamp_min(xp.stack([mean, 1 - mean]), _MIN_PROBABILITY)
        return -xp.sum(frequencies * xp.log(frequencies)) / out_features

    def compute_error(self, logits: Array, targets: Array) -> Array:
        is_positive = self.encode_targets(targets, logits.shape[1], logits) > 0.5
        return get_namespace(logits).mean(asarray_like((logits > 0) != is_positive, logits))

    def compute_loss_and_gradient_inplace(
        self, logits_t: np.ndarray, targets_t: np.ndarray
    ) -> np.ndarray:
        exponents = (-abs(logits_t)).clip(_MIN_KERNEL_EXPONENT, 0)
        softplus = logits_t.clip(0, np.inf) + np.log(1 + np.exp(exponents))
        row_losses = (softplus - targets_t * logits_t).sum(axis=0)
        sigmoid_inplace(logits_t, out=logits_t)
        logits_t -= targets_t
        return row_losses

    def predict_inplace(self, logits_t: np.ndarray) -> np.ndarray:
        # Unlike the faster `sigmoid`, this does not round small probabilities to zero.
        return np.exp(-np.logaddexp(0, -logits_t), out=logits_t)


class CrossEntropy(_LogLoss):
    """Cross-entropy of a softmax over the outputs."""

    name = "cross_entropy"
    output_activation = "softmax"
    is_multiclass = True

    def encode_targets(self, targets: Array, out_features: int, reference: Array) -> Array:
        return asarray_like(targets[:, None] == make_range(out_features, targets), reference)

    def predict(self, logits: Array) -> Array:
        return get_namespace(logits).exp(clamp_min(log_softmax(logits), _MIN_LOG_PROBABILITY))

    def compute_loss(self, logits: Array, targets: Array) -> Array:
        row_indices = make_range(targets.shape[0], logits)
        return -get_namespace(logits).mean(log_softmax(logits)[row_indices, targets])

    def compute_baseline_loss(self, targets: Array, reference: Array) -> Array:
        xp = get_namespace(reference)
        frequencies = asarray_like(xp.unique_counts(targets).counts, reference) / targets.shape[0]
        return -xp.sum(frequencies * xp.log(frequencies))

    def compute_error(self, logits: Array, targets: Array) -> Array:
        xp = get_namespace(logits)
        return xp.mean(asarray_like(xp.argmax(logits, axis=1) != targets, logits))

    def compute_loss_and_gradient_inplace(
        self, logits_t: np.ndarray, targets_t: np.ndarray
    ) -> np.ndarray:
        logits_t -= logits_t.max(axis=0)
        target_logits = np.einsum("ij,ij->j", logits_t, targets_t)
        np.exp(logits_t.clip(_MIN_KERNEL_EXPONENT, 0, out=logits_t), out=logits_t)
        normalizer = logits_t.sum(axis=0)
        logits_t /= normalizer
        logits_t -= targets_t
        return np.log(normalizer) - target_logits

    def predict_inplace(self, logits_t: np.ndarray) -> np.ndarray:
        logits_t -= logits_t.max(axis=0)
        np.exp(logits_t, out=logits_t)
        logits_t /= logits_t.sum(axis=0)
        return logits_t


# The default loss of each value of `Network(output=...)`.
OUTPUT_LOSSES: dict[str, Loss] = {
    loss.output_activation: loss
    for loss in (BinaryCrossEntropy(), CrossEntropy(), SquaredError(), PoissonDeviance())
}
LOSSES: dict[str, Loss] = {
    loss.name: loss for loss in (*OUTPUT_LOSSES.values(), AbsoluteError(), GammaDeviance())
}
REGRESSION_LOSSES = tuple(name for name, loss in LOSSES.items() if loss.is_regression)


def get_loss(task: Task, out_features: int) -> Loss:
    """Return the default loss of `task` for a model with `out_features` outputs."""
    if task == "regression":
        return SquaredError()
    if task == "classification" and out_features > 1:
        return CrossEntropy()
    return BinaryCrossEntropy()
