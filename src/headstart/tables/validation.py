"""The calibration and scoring of a model on validation rows."""

from dataclasses import dataclass, field

import numpy as np

from headstart.core.calibration import Calibration
from headstart.core.losses import Loss
from headstart.network.architecture import Architecture
from headstart.network.dataset import ArrayDataset
from headstart.network.engine import MLPEngine
from headstart.network.targets import to_output_layout
from headstart.tables.data import TrainingData
from headstart.tables.preprocessing import TargetEncoder

_MIN_LOSS = 1e-30


@dataclass(frozen=True)
class ValidationResult:
    """A copy of some weights, and their calibrated performance on a dataset.

    Attributes:
        theta: The weights, before calibration, shape (parameter_count,).
        logit_scale: The factor on the logits that calibrates them.
        row_losses: Each row's weighted loss after calibration, shape (row_count,).
        score: Accuracy or R², before calibration.
        logit_bias: What calibration adds after that factor, shape (out_features,) or (1,).
    """

    theta: np.ndarray
    logit_scale: float
    row_losses: np.ndarray
    score: float
    logit_bias: np.ndarray = field(default_factory=lambda: np.zeros(1))

    @property
    def calibration(self) -> Calibration:
        return Calibration(self.logit_scale, self.logit_bias)

    @property
    def loss(self) -> float:
        return float(self.row_losses.mean())

    def compute_improvement(self, other: "ValidationResult") -> tuple[float, float]:
        """Compare with `other`, which was evaluated on the same rows.

        Returns:
            The fraction by which the loss is below that of `other`, and its standard error.
        """
        improvements = (other.row_losses - self.row_losses) / max(other.loss, _MIN_LOSS)
        return float(improvements.mean()), float(improvements.std() / np.sqrt(len(improvements)))


@dataclass(frozen=True)
class Score:
    """The figure that is reported after training.

    Attributes:
        metric: "accuracy" or "r2".
        value: The model's score.
        baseline: The score of always predicting the most frequent class, or the mean.
        row_count: The number of rows scored.
        is_validation: Whether those were validation rows, rather than training rows.
    """

    metric: str
    value: float
    baseline: float
    row_count: int
    is_validation: bool

    @property
    def metric_name(self) -> str:
        """The metric as messages write it."""
        return "R²" if self.metric == "r2" else self.metric


def _smooth_targets(loss: Loss, logits: np.ndarray, dataset: ArrayDataset) -> np.ndarray:
    # Platt's smoothing, by one row in the whole set, keeps the scale finite if no row is wrong.
    label_smoothing = 0.0 if loss.is_regression else 1 / (len(dataset) + 1)
    return to_output_layout(dataset.targets, logits, label_smoothing)


def fit_calibration(
    loss: Loss, logits: np.ndarray, dataset: ArrayDataset, fits_scale: bool = True
) -> Calibration:
    """Apply `Loss.fit_calibration` to the `logits` of `dataset`, (out_features, row_count)."""
    targets = _smooth_targets(loss, logits, dataset)
    return loss.fit_calibration(logits, targets, dataset.row_weights, fits_scale)


def evaluate_weights(
    architecture: Architecture, theta: np.ndarray, dataset: ArrayDataset, target: TargetEncoder
) -> ValidationResult:
    """Calibrate and score a network.

    Args:
        architecture: The shape and loss of the network.
        theta: Its weights, shape (parameter_count,).
        dataset: The rows to calibrate and score on.
        target: Defines the score.
    """
    loss = architecture.loss
    engine = MLPEngine(architecture, theta, requires_grad=False)
    logits = engine.compute_logits(dataset.X, dataset.row_indices)
    calibration = fit_calibration(loss, logits, dataset)
    row_weights = dataset.row_weights
    score = target.compute_score(dataset.targets, target.predict_encoded(logits), row_weights)
    row_losses = loss.compute_loss_and_gradient_inplace(
        calibration.apply(logits), _smooth_targets(loss, logits, dataset)
    )
    return ValidationResult(
        theta.copy(), calibration.scale, row_losses * row_weights, score, calibration.bias
    )


def compute_baseline_loss(target: TargetEncoder, dataset: ArrayDataset) -> float:
    """Return the loss of the best constant prediction on `dataset`, as a positive divisor."""
    return max(target.loss.compute_baseline_row_loss(dataset.targets), _MIN_LOSS)


def compute_score(
    target: TargetEncoder, data: TrainingData, dataset: ArrayDataset, logits: np.ndarray
) -> Score:
    """Score predictions, beside the constant prediction that is best on the training rows.

    Args:
        target: Defines the score.
        data: The rows of the latest training.
        dataset: The rows to score.
        logits: Their predictions, shape (out_features, row_count).
    """
    Y = dataset.targets
    constant = np.broadcast_to(target.compute_baseline_prediction(data.train.targets), Y.shape)
    value = target.compute_score(Y, target.predict_encoded(logits), dataset.row_weights)
    baseline = target.compute_score(Y, constant, dataset.row_weights)
    return Score(target.metric, value, baseline, len(dataset), data.validation is not None)
