"""Conversion between the user's `y`, training targets and predictions."""

from typing import Any

import numpy as np

from headstart.core.losses import Loss, Task
from headstart.network.architecture import Architecture
from headstart.network.checks import validate_matrix


def count_classes(out_features: int) -> int:
    """Return the number of classes that `out_features` logits distinguish: one logit has two."""
    return max(out_features, 2)


def encode_targets(
    y: Any, architecture: Architecture, known_classes: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Validate `y` against the output layer.

    Args:
        y: Labels or values of shape (row_count,), or a matrix of shape (row_count, out_features).
        architecture: The source of the loss and of `out_features`.
        known_classes: The sorted labels from an earlier call, if any.

    Returns:
        Class indices, shape (row_count,), or a matrix, shape (row_count, out_features); and the
        label of each class, which is None for continuous and multilabel targets.
    """
    y = np.asarray(y)
    loss = architecture.loss
    out_features = architecture.layer_sizes[-1]
    if y.ndim == 2 and y.shape[1] == 1 and (out_features > 1 or y.dtype.kind not in "fiub"):
        y = y[:, 0]
    has_soft_labels = y.dtype.kind == "f" and out_features == 1 and ((y > 0) & (y < 1)).any()
    if y.ndim == 1 and not loss.is_regression and not has_soft_labels:
        return _encode_labels(y, count_classes(out_features), known_classes)

    Y = validate_matrix("y", y[:, None] if y.ndim == 1 else y, out_features, "outputs")
    if loss.is_regression:
        loss.check_targets(Y)
        return Y, None
    if ((Y < 0) | (Y > 1)).any():
        raise ValueError(
            f'With output="{loss.output_activation}", y must be in [0, 1]. For continuous targets '
            'use output="linear".'
        )
    if out_features == 1 or np.allclose(Y.sum(axis=1), 1):
        return Y, np.arange(count_classes(out_features)) if known_classes is None else known_classes
    if loss.is_multiclass:
        raise ValueError(
            'With output="softmax", each row of y must sum to 1. For multilabel targets use '
            'output="sigmoid".'
        )
    return Y, None


def _encode_labels(
    y: np.ndarray, class_count: int, known_classes: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the class index of each label in `y`, shape (row_count,), and the sorted classes."""
    if any(label is None or label != label for label in set(y.tolist())):
        raise ValueError("y has missing labels. Drop those rows.")
    labels = np.unique(y)
    candidates = (
        known_classes,
        labels if len(labels) == class_count else None,
        np.arange(class_count) if y.dtype.kind in "fiu" else None,
    )
    for classes in candidates:
        if classes is not None and set(labels.tolist()) <= set(classes.tolist()):
            return np.searchsorted(classes, y), classes
    raise ValueError(
        f"y has {len(labels)} distinct labels, from {labels[:1].tolist()} to "
        f"{labels[-1:].tolist()}, but the output layer has {class_count} classes. Change the last "
        f"layer size, or number the classes from 0 to {class_count - 1}."
    )


def to_initializer_targets(Y: np.ndarray, loss: Loss) -> tuple[Task, np.ndarray]:
    """Convert training targets for an initializer, which takes no soft labels.

    Args:
        Y: Shape (row_count,) or (row_count, out_features), from `encode_targets`.
        loss: The network's loss.

    Returns:
        The task, and class indices of shape (row_count,) or a matrix shaped like `Y`.
    """
    if loss.is_regression:
        return "regression", loss.linearize_targets(Y)
    if Y.ndim == 1:
        return "classification", Y
    if Y.shape[1] == 1:
        return "classification", Y[:, 0].round()
    if np.allclose(Y.sum(axis=1), 1):
        return "classification", Y.argmax(axis=1)
    return "multilabel", Y.round()


def to_output_layout(Y: np.ndarray, logits: np.ndarray, label_smoothing: float = 0.0) -> np.ndarray:
    """Convert targets to the shape and dtype of the logits.

    Args:
        Y: A matrix, shape (row_count, out_features), or class indices, shape (row_count,), which
            become one-hot.
        logits: Shape (out_features, row_count). Its values are not read.
        label_smoothing: The fraction of each target that is spread evenly over the classes.
    """
    out_features = len(logits)
    if Y.ndim == 2 or out_features == 1:
        targets = np.ascontiguousarray(Y.T, dtype=logits.dtype).reshape(logits.shape)
    else:
        targets = np.zeros_like(logits)
        targets[Y, np.arange(len(Y))] = 1
    if not label_smoothing:
        return targets
    return targets * (1 - label_smoothing) + label_smoothing / count_classes(out_features)


def predict_class_indices(logits: np.ndarray) -> np.ndarray:
    """Map `logits` (out_features, row_count) to the most likely classes, shape (row_count,)."""
    return logits.argmax(axis=0) if len(logits) > 1 else (logits[0] > 0).astype(np.int64)


def predict_label_indicators(logits: np.ndarray) -> np.ndarray:
    """Map multilabel `logits` (out_features, row_count) to 0 or 1, in the transposed shape."""
    return (logits.T > 0).astype(np.int64)
