"""Text summaries of a model, for `train` and `info`."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from headstart.cli.console import escape_for_terminal, print_table
from headstart.cli.metadata import CliMetadata, get_target_name
from headstart.tables import TableModel
from headstart.tables.diagnostics import describe_backtest
from headstart.tables.parsing.messages import format_count, format_list

# These keep the output of `train` short.
_MAX_LISTED_COLUMNS = 100
_LOSS_ROW_COUNT = 6
_MAX_IMPORTANT_COLUMNS = 10
_MIN_LISTED_IMPORTANCE = 0.005


class ColumnSummary(NamedTuple):
    """One input column, as `train` and `info` list it."""

    name: str
    kind: str
    detail: str


def summarize_columns(model: TableModel) -> list[ColumnSummary]:
    """Summarize a model's input columns.

    Args:
        model: A prepared or trained model.

    Returns:
        The model's columns, followed by those that the command line excluded.
    """
    summaries = [ColumnSummary(column.name, column.kind, column.detail) for column in model.columns]
    metadata = CliMetadata.from_model(model)
    reasons = dict.fromkeys(metadata.ignored_columns, "by --ignore") | metadata.excluded_columns
    return summaries + [ColumnSummary(name, "left out", reason) for name, reason in reasons.items()]


def list_important_columns(model: TableModel) -> list[tuple[str, float]]:
    """Return the name and importance of each column of a trained `model`, highest first."""
    if model.feature_importances is None:
        return []
    names = (column.name for column in model.columns)
    pairs = zip(names, model.feature_importances.tolist(), strict=True)
    return sorted(pairs, key=lambda pair: -pair[1])


def print_important_columns(model: TableModel) -> None:
    """Print the columns that a trained `model` depends on most, if it has importances."""
    rows = [
        (name, f"{importance:.0%}")
        for name, importance in list_important_columns(model)[:_MAX_IMPORTANT_COLUMNS]
        if importance >= _MIN_LISTED_IMPORTANCE
    ]
    if rows:
        print("Most important columns:")
        print_table(rows, align_right=True, indent=2)


def print_model_summary(model: TableModel, *, list_all_columns: bool = False) -> None:
    """Print the row count, target, task, column types and layer sizes.

    Args:
        model: A prepared or trained model.
        list_all_columns: Whether to list every column of a wide table. Otherwise the columns of
            the most frequent kind are only counted, since a wrong type is usually a rare one.
    """
    metadata = CliMetadata.from_model(model)
    columns = summarize_columns(model)
    task = model.task
    if labels := metadata.class_labels:
        task += f", {format_count(len(labels), 'class', 'classes')}: {format_list(labels)}"
    print(f"Rows:    {model.row_count:,}{'' if metadata.has_header else ', no header'}")
    print(escape_for_terminal(f"Target:  {get_target_name(model)}"))
    print(escape_for_terminal(f"Task:    {task}"))
    print(f"Columns: {len(columns):,}")
    if len(columns) > _MAX_LISTED_COLUMNS and not list_all_columns:
        common_kind, common_count = Counter(column.kind for column in columns).most_common(1)[0]
        aggregate = ColumnSummary(
            format_count(common_count, "column"), common_kind, "`headstart info` lists them"
        )
        columns = [aggregate, *(column for column in columns if column.kind != common_kind)]
    print_table(columns, indent=2)
    layer_sizes = "-".join(map(str, model.layers))
    description = f"{layer_sizes}, {format_count(model.network.parameter_count, 'parameter')}"
    if model.member_count > 1:
        description += f"; the first of {model.member_count} that are averaged"
    print(f"Network: {description}")


def print_loss_history(model: TableModel) -> None:
    """Print the training loss at evenly spaced entries of the history.

    Args:
        model: A trained model.
    """
    steps = model.history.steps
    losses = model.history.cost
    indices = np.unique(np.linspace(0, len(steps) - 1, _LOSS_ROW_COUNT).round().astype(int))
    rows = [("", f"{steps[index]:,}", f"{losses[index]:.4g}") for index in indices if steps]
    print_table([("", "step", "loss"), *rows], align_right=True)


def print_score(model: TableModel) -> None:
    """Print the validation or training score and its constant baseline, if the model has a score.

    Args:
        model: A trained model.
    """
    score = model.score
    if score is None:
        return
    baseline = "mean" if score.metric == "r2" else "majority-class"
    split = "Validation" if score.is_validation else "Training"
    caveat = "" if score.is_validation else ", no validation split"
    print(
        f"{split} {score.metric_name}: {score.value:.4f} on "
        f"{format_count(score.row_count, 'row')}{caveat} "
        f"({baseline} baseline: {score.baseline:z.4f})"
    )
    if model.backtest is not None:
        print(escape_for_terminal(f"Backtest: {describe_backtest(model.backtest)}"))
