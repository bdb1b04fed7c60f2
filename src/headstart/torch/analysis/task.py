"""Infer the task from the targets, and validate the targets against it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headstart.core.losses import Task
from headstart.torch.analysis.layout import IGNORE_INDEX, OutputLayout
from headstart.torch.analysis.outputs import SOFTMAX_ACTIVATIONS

# For a single output, integer targets with more distinct values than this are continuous.
_MAX_AMBIGUOUS_CLASSES = 20
# In a floating-point dtype, integer values suggest classes only if there are two of them.
_MAX_AMBIGUOUS_FLOAT_CLASSES = 2
# Allows for probabilities that were rounded, or stored in half precision.
_ROW_SUM_TOLERANCE = 1e-2
# Sorting fewer labels than this takes no noticeable time.
_MIN_HISTOGRAM_LABELS = 2**14


@dataclass(frozen=True)
class TargetSummary:
    """The properties of `y` that determine the task. `a | b` summarizes both sets of targets.

    Attributes:
        values: The smallest few distinct values and the largest, except `IGNORE_INDEX`.
            For non-integer targets, only the extremes of each batch.
        is_integer_valued: No value has a fractional part.
        has_float_dtype: Some batch has a floating-point dtype.
        rows_sum_to_one: Axis 1 has several entries, and they sum to 1.
    """

    values: frozenset[float] = frozenset()
    is_integer_valued: bool = True
    has_float_dtype: bool = False
    rows_sum_to_one: bool = True

    @classmethod
    def from_targets(cls, y: Tensor) -> "TargetSummary":
        """Summarize the targets of one batch.

        Args:
            y: Shape (rows, ...).
        """
        if y.numel() == 0:
            return cls()
        has_float_dtype = y.is_floating_point()
        is_integer_valued = not has_float_dtype or bool((y == y.round()).all())
        values = _find_distinct_values(y) if is_integer_valued else torch.stack(torch.aminmax(y))
        has_columns = y.ndim > 1 and y.shape[1] > 1
        return cls(
            values=_truncate_values(set(values.tolist()) - {IGNORE_INDEX}),
            is_integer_valued=is_integer_valued,
            has_float_dtype=has_float_dtype,
            rows_sum_to_one=has_columns and bool(((y.sum(1) - 1).abs() < _ROW_SUM_TOLERANCE).all()),
        )

    def __or__(self, other: "TargetSummary") -> "TargetSummary":
        return TargetSummary(
            values=_truncate_values({*self.values, *other.values}),
            is_integer_valued=self.is_integer_valued and other.is_integer_valued,
            has_float_dtype=self.has_float_dtype or other.has_float_dtype,
            rows_sum_to_one=self.rows_sum_to_one and other.rows_sum_to_one,
        )

    @property
    def is_in_unit_interval(self) -> bool:
        """Whether all values are between 0 and 1, inclusive."""
        return all(0 <= value <= 1 for value in self.values)


def _find_distinct_values(y: Tensor) -> Tensor:
    """Return `y.unique()`, with a histogram in place of the sort for many labels of few values."""
    if y.dtype == torch.long and y.numel() >= _MIN_HISTOGRAM_LABELS:
        minimum, maximum = map(int, torch.aminmax(y))
        if maximum - minimum < y.numel():
            return torch.bincount(y.flatten() - minimum).nonzero()[:, 0] + minimum
    return y.unique()


def infer_task(summary: TargetSummary, layout: OutputLayout, activation: str | None) -> Task:
    """Return the task that the targets imply, or raise `ValueError` if it is ambiguous.

    Args:
        summary: Describes `y`.
        layout: Relates `y` to the output.
        activation: The function that the model applies to its logits, if any.
    """
    if layout.has_class_indices or (activation in SOFTMAX_ACTIVATIONS and summary.rows_sum_to_one):
        return "classification"
    if summary.is_integer_valued and summary.is_in_unit_interval:
        is_one_hot = summary.rows_sum_to_one and activation != "sigmoid"
        return "classification" if layout.out_features == 1 or is_one_hot else "multilabel"
    if summary.is_in_unit_interval and activation == "sigmoid":
        return "regression"
    value_count = len(summary.values)
    max_classes = (
        _MAX_AMBIGUOUS_FLOAT_CLASSES if summary.has_float_dtype else _MAX_AMBIGUOUS_CLASSES
    )
    if layout.out_features == 1 and summary.is_integer_valued and 1 < value_count <= max_classes:
        raise ValueError(
            f"Cannot infer task: y has {value_count} distinct integer values and the model has "
            'out_features=1. Pass task="regression", or task="classification" with classes '
            "numbered from 0 and, for more than two, one output for each class."
        )
    if summary.is_in_unit_interval and summary.rows_sum_to_one:
        raise ValueError(
            "Cannot infer task: the rows of y sum to 1, so they may be class probabilities or "
            'continuous targets. Pass task="regression" or task="classification".'
        )
    return "regression"


def check_targets(summary: TargetSummary, layout: OutputLayout, task: Task) -> None:
    """Raise `ValueError` unless the targets are valid for a task.

    Args:
        summary: Describes `y`.
        layout: Relates `y` to the output.
        task: The inferred task, or the user's `task=`.
    """
    if task == "classification":
        _check_class_labels(summary, layout)
    elif layout.has_class_indices:
        raise ValueError(
            f"The model has out_features={layout.out_features} but y has one value for each row. "
            f'For task="{task}", y needs one column for each output.'
        )
    elif task == "multilabel" and not summary.is_in_unit_interval:
        raise ValueError(
            'For task="multilabel", y must be 0 or 1. For other values, pass task="regression".'
        )


def _check_class_labels(summary: TargetSummary, layout: OutputLayout) -> None:
    out_features = layout.out_features
    if not layout.has_class_indices and out_features > 1:
        if not (summary.is_in_unit_interval and summary.rows_sum_to_one):
            raise ValueError(
                "y has a column for each output, but its rows are not one-hot. "
                'Pass class indices, or task="multilabel" or task="regression".'
            )
        return
    if not summary.is_integer_valued:
        raise ValueError(
            f"y has non-integer values, so it cannot be class labels for out_features="
            f"{out_features}. For regression, the model needs one output for each column of y."
        )
    class_count = max(out_features, 2)  # A single logit represents two classes.
    for label in sorted(summary.values, reverse=True):
        if not 0 <= label < class_count:
            raise ValueError(
                f"y has the label {label:g}, outside the range for out_features={out_features}. "
                f"Number the classes from 0 to {class_count - 1}, or increase out_features."
            )
    if len(summary.values) < 2:
        cause = "only one class" if summary.values else f"no label except {IGNORE_INDEX}"
        raise ValueError(
            f"y has {cause}. Pass rows of at least two classes, "
            "and shuffle a loader that has no length."
        )


def _truncate_values(values: set[float]) -> frozenset[float]:
    """Keep enough values to know the range, and whether the count exceeds the class limit."""
    ordered = sorted(values)
    return frozenset(ordered[:_MAX_AMBIGUOUS_CLASSES] + ordered[-1:])
