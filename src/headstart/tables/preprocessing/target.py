"""Target encoders: one class per task.

`y` is the user's target. `Y` is its encoding: class indices of shape (row_count,), or a float32
matrix of shape (row_count, out_features). `logits` has shape (out_features, row_count).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from headstart.core.losses import LOSSES, Loss, SquaredError, Task, get_loss
from headstart.network.architecture import MAX_OUT_FEATURES
from headstart.network.targets import predict_class_indices, predict_label_indicators

# An integer target with more distinct values than this is inferred to be continuous.
_MAX_INFERRED_CLASSES = 20
_MIN_DIVISOR = 1e-300
# A constant target gets a scale so small, relative to its value, that any output predicts it.
_CONSTANT_TARGET_SCALE = 1e-6
# A non-negative target that is skewed by more than this is an amount, which cannot be negative.
_MIN_AMOUNT_SKEWNESS = 0.5


@dataclass(frozen=True)
class TargetOptions:
    """What is known about the target besides its values.

    Attributes:
        task: None infers it from the values.
        out_features: The size of the output layer, if the user fixed it.
        classes: Every label, if the first rows may not contain them all.
        allow_constant: Whether a continuous target may have only one value.
        incremental: Whether more rows will follow.
        loss_name: The loss of a continuous target, or None for squared error.
    """

    task: Task | None
    out_features: int | None
    classes: Any
    allow_constant: bool
    incremental: bool
    loss_name: str | None = None


@dataclass(frozen=True)
class TargetEncoder(ABC):
    """Converts between the user's target and the network's outputs, and scores predictions.

    Attributes:
        name: The name of the target column, if it had one.
        out_features: The size of the output layer.
        task: The task's name, in options, reports and model files.
        metric: The name of what `compute_score` returns.
    """

    name: str | None
    out_features: int

    task: ClassVar[Task]
    metric: ClassVar[str] = "accuracy"

    @classmethod
    @abstractmethod
    def fit(
        cls, name: str | None, values: np.ndarray, row_indices: np.ndarray, options: TargetOptions
    ) -> Self:
        """Fit an encoder.

        Args:
            name: The name of the target column.
            values: The validated `y`, shape (row_count,) or (row_count, target_count).
            row_indices: The rows whose sample weight is not zero.
            options: What else is known about the target.
        """

    @property
    def loss(self) -> Loss:
        return get_loss(self.task, self.out_features)

    def get_classes(self) -> np.ndarray | None:
        """Return the sorted labels if each row has exactly one, else None."""
        return None

    def adapt_to(self, y: Any) -> Self:
        """Return an encoder with the same encoding whose predictions can reach the targets `y`."""
        return self

    @abstractmethod
    def transform(self, y: Any) -> np.ndarray:
        """Validate `y` and return `Y`."""

    @abstractmethod
    def predict_encoded(self, logits: np.ndarray) -> np.ndarray:
        """Return the most likely `Y` for `logits`."""

    @abstractmethod
    def compute_baseline_prediction(self, Y: np.ndarray) -> np.ndarray:
        """Return the constant row of `Y` that scores best."""

    def predict(self, logits: np.ndarray) -> np.ndarray:
        """Return the most likely `y` for `logits`."""
        return self.predict_encoded(logits)

    def predict_proba(self, logits: np.ndarray) -> np.ndarray:
        """Return float64 probabilities, (row_count, class_count). `logits` may be overwritten."""
        return self.loss.predict_inplace(logits.astype(np.float64, copy=False)).T

    def compute_score(
        self, Y: np.ndarray, Y_predicted: np.ndarray, sample_weight: np.ndarray
    ) -> float:
        """Return the `metric` of `Y_predicted`, weighted by `sample_weight` (row_count,)."""
        is_correct = (Y_predicted == Y).reshape(len(Y), -1).all(axis=1)
        return float(np.average(is_correct, weights=sample_weight))

    def _validate_matrix(self, y: Any) -> np.ndarray:
        matrix = _to_float_matrix(_validate_values(y))
        if matrix.shape[1] != self.out_features:
            raise ValueError(
                f"y has {matrix.shape[1]} columns, but the model has {self.out_features}."
            )
        return matrix


@dataclass(frozen=True)
class ClassEncoder(TargetEncoder):
    """One label per row. `classes` holds the sorted labels, shape (class_count,)."""

    classes: np.ndarray

    task = "classification"

    @classmethod
    def fit(
        cls, name: str | None, values: np.ndarray, row_indices: np.ndarray, options: TargetOptions
    ) -> Self:
        classes = _find_classes(values if options.classes is None else np.asarray(options.classes))
        has_one_logit = len(classes) == 2 and options.out_features != 2
        return cls(name, 1 if has_one_logit else len(classes), classes)

    def get_classes(self) -> np.ndarray:
        return self.classes

    def transform(self, y: Any) -> np.ndarray:
        labels = _validate_values(y)
        if labels.ndim != 1:
            raise ValueError(f"y must have one label per row, but has shape {labels.shape}.")
        class_indices = pd.Index(self.classes).get_indexer(labels)
        if (class_indices < 0).any():
            raise ValueError(
                f"y has the label {labels[class_indices < 0].tolist()[0]!r}, which is not among "
                "the model's classes. Fit a new model, or drop those rows."
            )
        return class_indices

    def predict_encoded(self, logits: np.ndarray) -> np.ndarray:
        return predict_class_indices(logits)

    def compute_baseline_prediction(self, Y: np.ndarray) -> np.ndarray:
        return np.asarray(np.bincount(Y).argmax())

    def predict(self, logits: np.ndarray) -> np.ndarray:
        return self.classes[self.predict_encoded(logits)]

    def predict_proba(self, logits: np.ndarray) -> np.ndarray:
        if self.out_features == 1:
            logits = np.concatenate([-logits, logits])
        return super().predict_proba(logits)


@dataclass(frozen=True)
class MultilabelEncoder(TargetEncoder):
    """One column of 0 and 1 per label."""

    task = "multilabel"

    @classmethod
    def fit(
        cls, name: str | None, values: np.ndarray, row_indices: np.ndarray, options: TargetOptions
    ) -> Self:
        return cls(name, _to_float_matrix(values[row_indices]).shape[1])

    def transform(self, y: Any) -> np.ndarray:
        matrix = self._validate_matrix(y)
        if not np.isin(matrix, (0, 1)).all():
            raise ValueError("A multilabel y must contain only 0 and 1, with one column per label.")
        return matrix.astype(np.float32)

    def predict_encoded(self, logits: np.ndarray) -> np.ndarray:
        return predict_label_indicators(logits)

    def compute_baseline_prediction(self, Y: np.ndarray) -> np.ndarray:
        return Y.mean(axis=0, dtype=float).round()


@dataclass(frozen=True)
class ContinuousEncoder(TargetEncoder):
    """Continuous targets, encoded as (y − center) / scale.

    That standardizes them or, for a loss with a logarithmic link, gives them a mean of 1.

    Attributes:
        center: Shape (out_features,).
        scale: Shape (out_features,).
        loss_name: A key of `LOSSES`.
        non_negative_indices: The targets whose predictions are clipped at 0: counts and amounts.
    """

    center: np.ndarray
    scale: np.ndarray
    loss_name: str = SquaredError.name
    non_negative_indices: Sequence[int] = ()

    task = "regression"
    metric = "r2"

    @classmethod
    def fit(
        cls, name: str | None, values: np.ndarray, row_indices: np.ndarray, options: TargetOptions
    ) -> Self:
        matrix = _to_float_matrix(values[row_indices])
        # Dividing by the largest value first keeps the squares from overflowing.
        max_abs = np.maximum(abs(matrix).max(axis=0), _MIN_DIVISOR)
        normalized = matrix / max_abs
        center = normalized.mean(axis=0) * max_abs
        std = normalized.std(axis=0) * max_abs
        if not std.any() and not options.allow_constant:
            raise ValueError(_describe_constant_target(values))
        constant_scale = (
            np.maximum(max_abs, 1) if options.incremental else _CONSTANT_TARGET_SCALE * max_abs
        )
        scale = np.where(std, std, constant_scale)
        loss = LOSSES[options.loss_name or SquaredError.name]
        loss.check_targets(matrix)
        skewness = np.mean(((normalized - center / max_abs) / (scale / max_abs)) ** 3, axis=0)
        is_count_or_amount = (matrix % 1 == 0).all(axis=0) | (skewness > _MIN_AMOUNT_SKEWNESS)
        is_non_negative = is_count_or_amount & (matrix.min(axis=0) >= 0)
        if loss.output_activation == "exp":
            scale = np.where(center, center, 1)
            center = np.zeros_like(center)
            is_non_negative[:] = True
        non_negative_indices = np.flatnonzero(is_non_negative).tolist()
        return cls(name, matrix.shape[1], center, scale, loss.name, non_negative_indices)

    @property
    def loss(self) -> Loss:
        return LOSSES[self.loss_name]

    def adapt_to(self, y: Any) -> Self:
        minimums = self._validate_matrix(y).min(axis=0, initial=0)
        indices = [index for index in self.non_negative_indices if minimums[index] >= 0]
        return replace(self, non_negative_indices=indices)

    def transform(self, y: Any) -> np.ndarray:
        matrix = self._validate_matrix(y)
        self.loss.check_targets(matrix)
        return ((matrix - self.center) / self.scale).astype(np.float32)

    def predict_encoded(self, logits: np.ndarray) -> np.ndarray:
        return np.maximum(self.loss.predict(logits.T), (self._minimums - self.center) / self.scale)

    def compute_baseline_prediction(self, Y: np.ndarray) -> np.ndarray:
        return Y.mean(axis=0, dtype=float)

    def decode(self, Y: np.ndarray) -> np.ndarray:
        """Map `Y` to values of shape (row_count,), or (row_count, out_features) if it is not 1."""
        values = np.maximum(Y * self.scale + self.center, self._minimums)
        return values[:, 0] if self.out_features == 1 else values

    @cached_property
    def _minimums(self) -> np.ndarray:
        minimums = np.full(self.out_features, -np.inf)
        minimums[list(self.non_negative_indices)] = 0
        return minimums

    def predict(self, logits: np.ndarray) -> np.ndarray:
        return self.decode(self.loss.predict(logits.T))

    def predict_proba(self, logits: np.ndarray) -> np.ndarray:
        raise ValueError("A regression model predicts values, not probabilities.")

    def compute_score(
        self, Y: np.ndarray, Y_predicted: np.ndarray, sample_weight: np.ndarray
    ) -> float:
        Y = Y.astype(np.float64)
        mean = np.average(Y, axis=0, weights=sample_weight)
        variance = np.average((Y - mean) ** 2, axis=0, weights=sample_weight)
        squared_error = np.average((Y_predicted - Y) ** 2, axis=0, weights=sample_weight)
        r2 = np.where(variance > 0, 1 - squared_error / np.maximum(variance, _MIN_DIVISOR), 0)
        return float(np.mean(r2))


TARGET_ENCODERS: dict[Task, type[TargetEncoder]] = {
    ClassEncoder.task: ClassEncoder,
    MultilabelEncoder.task: MultilabelEncoder,
    ContinuousEncoder.task: ContinuousEncoder,
}


def fit_target_encoder(y: Any, row_indices: np.ndarray, options: TargetOptions) -> TargetEncoder:
    """Fit the encoder of the given or inferred task.

    Args:
        y: Shape (row_count,) or (row_count, target_count).
        row_indices: The rows whose sample weight is not zero. Only they determine the scale.
        options: What else is known about the target.
    """
    name = str(y.name) if isinstance(y, pd.Series) and y.name is not None else None
    values = _validate_values(y)
    task = options.task or infer_task(values, options.out_features)
    return TARGET_ENCODERS[task].fit(name, values, row_indices, options)


def _validate_values(y: Any) -> np.ndarray:
    """Return `y` as an array without missing values. A single column becomes a vector."""
    if isinstance(getattr(y, "dtype", None), pd.CategoricalDtype):
        y = np.asarray(y, dtype=object)  # Categories are labels, even if they are numbers.
    values = np.asarray(y)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.dtype.kind == "c":
        raise ValueError("Complex data not supported: split y into two real columns.")
    if values.ndim not in (1, 2) or values.dtype.kind in "mM":
        raise ValueError("y must contain labels or real numbers, with one row for each row of X.")
    if values.ndim == 2 and values.shape[1] > MAX_OUT_FEATURES:
        raise ValueError(
            f"y has {values.shape[1]:,} columns, and the limit is {MAX_OUT_FEATURES:,}."
        )
    if missing_count := int(pd.isna(values).sum()):
        raise ValueError(
            f"y contains NaN or other missing values ({missing_count:,}). Drop those rows."
        )
    if values.dtype.kind == "f" and np.isinf(values).any():
        raise ValueError("y contains infinity. Drop those rows.")
    return values


def infer_task(values: np.ndarray, out_features: int | None) -> Task:
    """Infer the task from the validated `y`, and from the output size if the user fixed it."""
    if values.ndim == 2:
        return "multilabel" if np.isin(values, (0, 1)).all() else "regression"
    unique_count = len(pd.unique(values))
    if values.dtype.kind not in "fiu" or (out_features or 1) > 1:
        return "classification"
    is_integer = (values % 1 == 0).all()
    max_classes = min(_MAX_INFERRED_CLASSES, len(values) / 2)
    has_few_values = unique_count <= 2 or (out_features is None and unique_count <= max_classes)
    return "classification" if is_integer and has_few_values else "regression"


def _find_classes(labels: np.ndarray) -> np.ndarray:
    classes = pd.unique(labels.ravel()).astype(labels.dtype)
    if len(classes) < 2:
        raise ValueError(_describe_constant_target(classes))
    if len(classes) > MAX_OUT_FEATURES:
        raise ValueError(
            f"The target has {len(classes):,} classes, and the limit is {MAX_OUT_FEATURES:,}. "
            "Check that it is the right column, or treat it as a regression."
        )
    try:
        return np.sort(classes)
    except TypeError:
        raise ValueError("The labels mix text and numbers. Convert all of them to text.") from None


def _to_float_matrix(values: np.ndarray) -> np.ndarray:
    try:
        matrix = values.astype(np.float64).reshape(len(values), -1)
    except (TypeError, ValueError) as error:
        raise ValueError(f"This task needs a numeric target ({error}).") from None
    if not np.isfinite(matrix).all():
        raise ValueError("y contains NaN or infinity. Drop those rows.")
    return matrix


def _describe_constant_target(values: np.ndarray) -> str:
    return (
        f"The target has only one value, {values[:1].tolist()[0]!r}: one class or one number "
        "leaves nothing to learn. Check that it is the right column."
    )
