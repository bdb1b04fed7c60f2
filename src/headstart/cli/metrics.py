"""Evaluation metrics as JSON-serializable values. An undefined metric is None."""

from collections import Counter
from typing import Any

import numpy as np

# Keeps the log loss finite when a true class has probability 0.
_MIN_PROBABILITY = 1e-15


def compute_regression_metrics(y_true: np.ndarray, y_pred: np.ndarray) -> dict[str, Any]:
    """Compute the regression metrics of `evaluate`.

    Args:
        y_true: Targets, shape `(row_count,)`.
        y_pred: Predictions, shape `(row_count,)`.

    Returns:
        The metrics by JSON key. "r2" is None if the target is constant.
    """
    errors = y_pred - y_true
    mean_squared_error = float(np.mean(errors**2))
    return {
        "r2": 1 - mean_squared_error / float(y_true.var()) if np.ptp(y_true) else None,
        "rmse": mean_squared_error**0.5,
        "mae": float(np.abs(errors).mean()),
        "median_absolute_error": float(np.median(np.abs(errors))),
        "baseline_rmse": float(y_true.std()),
    }


def compute_classification_metrics(
    y_true: np.ndarray, y_pred: np.ndarray, true_class_probabilities: np.ndarray, labels: list[str]
) -> dict[str, Any]:
    """Compute the classification metrics of `evaluate`.

    Args:
        y_true: True classes as indices into `labels`, shape `(row_count,)`.
        y_pred: Predicted classes as indices into `labels`, shape `(row_count,)`.
        true_class_probabilities: The predicted probability of each row's true class, shape
            `(row_count,)`.
        labels: The text of each class.

    Returns:
        The metrics by JSON key.
    """
    correct_counts = np.bincount(y_true[y_true == y_pred], minlength=len(labels))
    true_counts = np.bincount(y_true, minlength=len(labels))
    predicted_counts = np.bincount(y_pred, minlength=len(labels))
    precision = correct_counts / np.maximum(predicted_counts, 1)
    recall = correct_counts / np.maximum(true_counts, 1)
    f1 = 2 * correct_counts / np.maximum(true_counts + predicted_counts, 1)
    return {
        "accuracy": float(correct_counts.sum() / len(y_true)),
        "baseline_accuracy": float(true_counts.max() / len(y_true)),
        "balanced_accuracy": float(recall[true_counts > 0].mean()),
        "macro_f1": float(f1[true_counts + predicted_counts > 0].mean()),
        "log_loss": float(-np.log(np.maximum(true_class_probabilities, _MIN_PROBABILITY)).mean()),
        "classes": {
            label: {
                "precision": float(precision[index]),
                "recall": float(recall[index]),
                "f1": float(f1[index]),
                "rows": int(true_counts[index]),
            }
            for index, label in enumerate(labels)
        },
        "labels": labels,
    }


def compute_confusion_matrix(
    y_true: np.ndarray, y_pred: np.ndarray, class_count: int
) -> list[list[int]]:
    """Count the rows for each pair of a true and a predicted class.

    Args:
        y_true: True class indices, shape `(row_count,)`.
        y_pred: Predicted class indices, shape `(row_count,)`.
        class_count: The number of classes.

    Returns:
        Counts of shape `(class_count, class_count)`, indexed by true and then predicted class.
    """
    counts = np.bincount(y_true * class_count + y_pred, minlength=class_count**2)
    return counts.reshape(class_count, class_count).tolist()


def count_misclassifications(
    y_true: np.ndarray, y_pred: np.ndarray, max_pairs: int
) -> list[tuple[tuple[int, int], int]]:
    """Count the most frequent misclassifications.

    Args:
        y_true: True class indices, shape `(row_count,)`.
        y_pred: Predicted class indices, shape `(row_count,)`.
        max_pairs: The maximum length of the result.

    Returns:
        `((true_index, predicted_index), row_count)` tuples, most frequent first.
    """
    is_misclassified = y_true != y_pred
    pairs = zip(y_true[is_misclassified].tolist(), y_pred[is_misclassified].tolist(), strict=True)
    return Counter(pairs).most_common(max_pairs)


def compute_roc_auc(is_positive: np.ndarray, scores: np.ndarray) -> float | None:
    """Compute the probability that a positive row outscores a negative one; ties count half.

    Args:
        is_positive: Boolean array of shape `(row_count,)`.
        scores: Scores of the positive class, shape `(row_count,)`.

    Returns:
        The area under the ROC curve, or None if only one class is present.
    """
    positive_scores = scores[is_positive]
    negative_scores = np.sort(scores[~is_positive])
    if not len(positive_scores) or not len(negative_scores):
        return None
    lower_count = negative_scores.searchsorted(positive_scores, "left").sum()
    lower_or_tied_count = negative_scores.searchsorted(positive_scores, "right").sum()
    pair_count = len(positive_scores) * len(negative_scores)
    return float((lower_count + lower_or_tied_count) / (2 * pair_count))
