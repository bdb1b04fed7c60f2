"""`headstart evaluate`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from headstart.cli import metrics
from headstart.cli.console import print_table
from headstart.cli.inputs import ModelInputs, load_single_target_model, open_inputs
from headstart.cli.metadata import get_target_name
from headstart.cli.parsing.labels import ClassLabelParser, RegressionTargetParser
from headstart.tables import TableModel
from headstart.tables.parsing.messages import format_count, format_list, quote_value
from headstart.tables.parsing.table import ParsedTable

# A larger confusion matrix does not fit a terminal, so the text report lists its top entries.
_MAX_PRINTED_MATRIX_CLASSES = 30
_MAX_PRINTED_MISCLASSIFICATIONS = 20
_MAX_LABELS_IN_ERROR = 4
# Four decimals would show too few digits below the first bound, and needless ones from the second.
_MIN_FIXED_POINT_MAGNITUDE = 0.01
_MIN_INTEGER_MAGNITUDE = 1000
# From here on, float64 does not resolve every integer digit.
_MAX_INTEGER_MAGNITUDE = 1e15
_TITLE_BY_KEY = {
    "rows": "Rows",
    "r2": "R²",
    "rmse": "Root mean squared error",
    "baseline_rmse": "  mean baseline",
    "mae": "Mean absolute error",
    "median_absolute_error": "Median absolute error",
    "accuracy": "Accuracy",
    "baseline_accuracy": "  majority-class baseline",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro F1",
    "log_loss": "Log loss",
    "roc_auc": "ROC AUC",
}


def run_command(arguments: Namespace) -> None:
    """Print a model's metrics on a table that has the target.

    Args:
        arguments: The parsed flags of `evaluate`.
    """
    model = load_single_target_model(arguments.model)
    with open_inputs(model, arguments, require_target=True) as inputs:
        if model.classes is None:
            result = _evaluate_regression(model, inputs)
        else:
            result = _evaluate_classification(model, inputs, force_matrix=arguments.json)
    if arguments.json:
        print(json.dumps({"task": model.task, **result}))
        return
    rows = [
        (title, _format_metric(result[key]))
        for key, title in _TITLE_BY_KEY.items()
        if key in result
    ]
    print_table(rows, align_right=True)
    if "misclassifications" in result:
        _print_misclassifications(result)
    elif "classes" in result:
        _print_class_report(result)


def _iter_labeled_batches(
    inputs: ModelInputs, target_parser: ClassLabelParser | RegressionTargetParser
) -> Iterator[tuple[ParsedTable, np.ndarray]]:
    """Yield the features and parsed targets of each batch, dropping rows without a target."""
    labeled_count = 0
    dropped_count = 0
    for features, chunk in inputs.iter_batches():
        targets = target_parser.parse_cells(inputs.get_target_cells(chunk), chunk.line_numbers)
        has_target = ~np.isnan(targets)
        labeled_count += int(has_target.sum())
        dropped_count += int((~has_target).sum())
        if has_target.all():
            yield features, targets
        elif has_target.any():
            yield features.select_rows(has_target), targets[has_target]
    if not labeled_count:
        raise ValueError(
            f"{inputs.table.name} has no row with a value for the target, "
            f"{quote_value(target_parser.name)}; use `headstart predict` for an unlabeled table"
        )
    if dropped_count:
        inputs.table.notes.append(
            f"dropped {format_count(dropped_count, 'row')} with a missing target"
        )


def _evaluate_regression(model: TableModel, inputs: ModelInputs) -> dict[str, Any]:
    target_name = get_target_name(model)
    target_format = inputs.metadata.get_column_format(target_name, "number")
    target_parser = RegressionTargetParser(target_name, inputs.table, target_format)
    batches = [
        (targets, np.ravel(model.predict(features)))
        for features, targets in _iter_labeled_batches(inputs, target_parser)
    ]
    y_true, y_pred = map(np.concatenate, zip(*batches, strict=True))
    return {"rows": len(y_true), **metrics.compute_regression_metrics(y_true, y_pred)}


def _evaluate_classification(
    model: TableModel, inputs: ModelInputs, *, force_matrix: bool
) -> dict[str, Any]:
    """Compute the classification metrics; a label unseen in training is a misclassification.

    Args:
        model: The classifier.
        inputs: The table, opened with `require_target=True`.
        force_matrix: Whether to compute the confusion matrix even if it is too large to print.

    Returns:
        The metrics by JSON key, with either "confusion_matrix" or "misclassifications".
    """
    target_name = get_target_name(model)
    target_format = inputs.metadata.get_column_format(target_name, "text")
    model_labels = inputs.metadata.class_labels or []
    class_count = len(model_labels)
    target_parser = ClassLabelParser(
        target_name, inputs.table, target_format, np.asarray(model.classes), model_labels
    )
    batches = [
        _classify_batch(model, features, targets.astype(np.int64), class_count)
        for features, targets in _iter_labeled_batches(inputs, target_parser)
    ]
    y_true, y_pred, true_class_probabilities, last_class_probabilities = map(
        np.concatenate, zip(*batches, strict=True)
    )

    labels = target_parser.labels
    if unseen_labels := labels[class_count:]:
        if y_true.min() >= class_count:
            raise ValueError(
                "the target has only labels unseen in training "
                f"({format_list(unseen_labels, _MAX_LABELS_IN_ERROR)}); the model's classes are "
                f"{format_list(model_labels, _MAX_LABELS_IN_ERROR)}"
            )
        inputs.table.notes.append(
            f"counted labels unseen in training as misclassified: {format_list(unseen_labels)}"
        )
    result = metrics.compute_classification_metrics(
        y_true, y_pred, true_class_probabilities.astype(np.float64), labels
    )
    if len(labels) == 2:
        result["roc_auc"] = metrics.compute_roc_auc(y_true == 1, last_class_probabilities)
    if force_matrix or len(labels) <= _MAX_PRINTED_MATRIX_CLASSES:
        result["confusion_matrix"] = metrics.compute_confusion_matrix(y_true, y_pred, len(labels))
    else:
        result["misclassifications"] = metrics.count_misclassifications(
            y_true, y_pred, _MAX_PRINTED_MISCLASSIFICATIONS
        )
    return {"rows": len(y_true), **result}


def _classify_batch(
    model: TableModel, features: ParsedTable, y_true: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Predict a batch, keeping only what the metrics need from its probability matrix.

    Args:
        model: The classifier.
        features: Shape `(row_count, feature_count)`.
        y_true: Class indices of shape `(row_count,)`; from `class_count` on, unseen labels.
        class_count: The number of classes that the model predicts.

    Returns:
        `y_true`, the predicted class, the true class's probability (0 if unseen) and the last
        class's probability, each of shape `(row_count,)`.
    """
    probabilities = model.predict_proba(features)
    is_seen = y_true < class_count
    true_class_probabilities = probabilities[np.arange(len(y_true)), y_true % class_count] * is_seen
    y_pred = probabilities.argmax(axis=1)
    return y_true, y_pred, true_class_probabilities, probabilities[:, -1].copy()


def _format_metric(value: float | None) -> str:
    if value is None:
        return "undefined"
    if isinstance(value, int) or _MIN_INTEGER_MAGNITUDE <= abs(value) < _MAX_INTEGER_MAGNITUDE:
        return f"{value:,.0f}"
    if value == 0 or _MIN_FIXED_POINT_MAGNITUDE <= abs(value) < _MIN_INTEGER_MAGNITUDE:
        return f"{value:.4f}"
    return f"{value:.4g}"


def _print_misclassifications(result: dict[str, Any]) -> None:
    labels = result["labels"]
    rows = [
        (labels[true_index], labels[predicted_index], row_count)
        for (true_index, predicted_index), row_count in result["misclassifications"]
    ]
    print("\nMost frequent misclassifications (--json has the full confusion matrix)")
    print_table([("true", "predicted", "rows"), *rows], align_right=True)


def _print_class_report(result: dict[str, Any]) -> None:
    labels = result["labels"]
    metric_rows = [
        (label, *map(_format_metric, class_metrics.values()))
        for label, class_metrics in result["classes"].items()
    ]
    print()
    print_table([("Class", "precision", "recall", "F1", "rows"), *metric_rows], align_right=True)
    matrix_rows = [
        (label, *counts) for label, counts in zip(labels, result["confusion_matrix"], strict=True)
    ]
    print("\nConfusion matrix (rows: true class, columns: predicted class)")
    print_table([("", *labels), *matrix_rows], align_right=True)
