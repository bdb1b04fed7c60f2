"""Read an entire training table into memory, inferring each column's type from its cells."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from headstart.cli.parsing.buffer import ColumnBuffer
from headstart.cli.parsing.roles import parse_groups, parse_weights, resolve_column
from headstart.cli.parsing.target import TargetColumn, check_label_case, parse_target
from headstart.cli.parsing.task import resolve_integer_task
from headstart.core.losses import Task
from headstart.io.limits import MAX_CELLS
from headstart.io.table import TableReader
from headstart.tables.parsing.messages import format_count, format_list, quote_value
from headstart.tables.parsing.table import ParsedTable
from headstart.tables.preprocessing.identifiers import ROW_INDEX_DETAIL

# Discounts the estimated row count, so that a table just below the limit is not rejected.
_ROW_ESTIMATE_DISCOUNT = 0.98
_MAX_TOKENS_IN_NOTE = 3


@dataclass(frozen=True)
class ColumnOptions:
    """The user's choices about columns, each identified by its name or 1-based number.

    Attributes:
        target: The column to predict, or None for the last.
        text: Columns to read as categories even if they are numeric.
        ignore: Columns to exclude.
        weight: The column of sample weights, if any.
        group: The column of validation groups, if any.
        task: "classification", "regression", or None to infer it.
        has_fixed_layers: Whether the user gave the output size, which then implies the task.
        label_case: "keep", "ignore" or None; see `parse_target`.
    """

    target: str | None = None
    text: Collection[str] = ()
    ignore: Collection[str] = ()
    weight: str | None = None
    group: str | None = None
    task: Task | None = None
    has_fixed_layers: bool = False
    label_case: str | None = None


@dataclass
class TrainingTable:
    """A parsed training table.

    Attributes:
        X: The features of the rows that have a target, shape `(row_count, feature_count)`.
        y: The targets of those rows, shape `(row_count,)`.
        weights: Their sample weights, or None.
        groups: Their validation groups, or None.
        task: The task, or None if the model infers it.
        target: The target column, including the rows where it is missing.
        column_names: All columns in file order, including the target and ignored columns.
        has_header: Whether the file has column names.
        ignored_columns: The names of the columns that the user excluded.
        excluded_columns: The reason for each other column that is not a feature, by name.
    """

    X: ParsedTable
    y: pd.Series
    weights: np.ndarray | None
    groups: np.ndarray | None
    task: Task | None
    target: TargetColumn
    column_names: list[str]
    has_header: bool
    ignored_columns: list[str]
    excluded_columns: dict[str, str]


class _ColumnRoles(NamedTuple):
    """The indices of the columns that `ColumnOptions` names; `row_index` is from the file."""

    target: int
    weight: int | None
    group: int | None
    text: set[int]
    ignored: set[int]
    row_index: set[int]


def read_training_table(table: TableReader, options: ColumnOptions) -> TrainingTable:
    """Read and parse every row of a table.

    Args:
        table: A table opened with `rereadable=True`; notes are appended to it.
        options: The target, and the columns to exclude or read as text.

    Returns:
        The features and the target.

    Raises:
        ValueError: If the table is too large or ambiguous, or lacks rows, features or a target.
    """
    _check_cell_limit(table, int(_ROW_ESTIMATE_DISCOUNT * table.estimated_row_count))
    names = table.column_names
    roles = _assign_roles(table, options)
    unread_indices = roles.ignored | roles.row_index
    special_indices = {
        index for index in (roles.target, roles.weight, roles.group) if index is not None
    }
    buffers, line_numbers = _read_columns(
        table,
        [index for index in range(len(names)) if index not in unread_indices],
        roles.text | special_indices,
    )
    cells = {index: buffers.pop(index).pop_cells() for index in special_indices}
    target_name = names[roles.target]
    task = "classification" if roles.target in roles.text else options.task
    target = parse_target(
        table, target_name, cells[roles.target], line_numbers, task, options.label_case
    )
    labeled_rows = _select_labeled_rows(table, target)
    y = target.values[labeled_rows].reset_index(drop=True)

    # Trailing separators and the margins of a sheet produce empty columns without a heading.
    padding_indices = {
        index for index, buffer in buffers.items() if not table.headings[index] and buffer.is_empty
    }
    features = {
        buffer.name: buffer.pop_column(line_numbers, force_text=index in roles.text)
        for index, buffer in buffers.items()
        if index not in padding_indices
    }
    if not features:
        raise ValueError(
            f"{table.name} has no column besides the target, {quote_value(target_name)}; "
            "if its fields were not split, pass --separator"
        )
    if options.label_case is None:
        check_label_case(target, list(features.values()))
    if task is None and y.dtype.kind == "f" and not options.has_fixed_layers:
        task = resolve_integer_task(table, target_name, y.to_numpy())

    excluded_columns = {names[index]: ROW_INDEX_DETAIL for index in sorted(roles.row_index)}
    weights = None
    groups = None
    if roles.weight is not None:
        excluded_columns[names[roles.weight]] = "used by --weight"
        row_indices = np.arange(len(line_numbers))[labeled_rows]
        weight_cells = cells[roles.weight].take(row_indices)
        weights = parse_weights(table, names[roles.weight], weight_cells, line_numbers[row_indices])
    if roles.group is not None:
        excluded_columns[names[roles.group]] = "used by --group"
        groups = parse_groups(table, cells[roles.group])[labeled_rows]
    pa.default_memory_pool().release_unused()
    generated_names = [names[0]] if table.has_header and not table.headings[0] else []
    X = ParsedTable(
        [*features], [*features.values()], len(line_numbers), generated_names=generated_names
    )
    return TrainingTable(
        X=X.select_rows(labeled_rows),
        y=y,
        weights=weights,
        groups=groups,
        task=task,
        target=target,
        column_names=[name for index, name in enumerate(names) if index not in padding_indices],
        has_header=table.has_header,
        ignored_columns=[names[index] for index in sorted(roles.ignored)],
        excluded_columns=excluded_columns,
    )


def _assign_roles(table: TableReader, options: ColumnOptions) -> _ColumnRoles:
    """Resolve the columns of `options`. The default target is the last column without a role."""
    text = {resolve_column(table, column, "--text") for column in options.text}
    ignored = {resolve_column(table, column, "--ignore") for column in options.ignore}
    weight = None if options.weight is None else resolve_column(table, options.weight, "--weight")
    group = None if options.group is None else resolve_column(table, options.group, "--group")
    reserved = {*ignored, weight, group, *table.row_index_columns}
    candidates = [index for index in range(len(table.column_names)) if index not in reserved]
    target = _select_target(table, options.target, candidates)
    for flag, indices in (("--ignore", ignored), ("--weight", {weight}), ("--group", {group})):
        if target in indices:
            name = quote_value(table.column_names[target])
            raise ValueError(f"the target, {name}, is also in {flag}")
    ignored -= {weight, group}
    row_index = set(table.row_index_columns) - {target, weight, group, *text, *ignored}
    return _ColumnRoles(target, weight, group, text, ignored, row_index)


def _read_columns(
    table: TableReader, column_indices: list[int], text_indices: set[int]
) -> tuple[dict[int, ColumnBuffer], np.ndarray]:
    """Buffer columns, with a second pass for those that only started as numbers.

    Args:
        table: The table to read.
        column_indices: The columns to read.
        text_indices: The columns to store as text even if they are numeric.

    Returns:
        The buffers by column index, and the line numbers, of shape `(row_count,)`.
    """
    names = table.column_names
    buffers = {
        index: ColumnBuffer(names[index], table, allow_numeric=index not in text_indices)
        for index in column_indices
    }
    line_numbers = _fill_buffers(table, buffers)
    reread_buffers = {
        index: ColumnBuffer(names[index], table, allow_numeric=False)
        for index, buffer in buffers.items()
        if buffer.needs_reread
    }
    if reread_buffers:
        _fill_buffers(table, reread_buffers)
    return buffers | reread_buffers, line_numbers


def _fill_buffers(table: TableReader, buffers: dict[int, ColumnBuffer]) -> np.ndarray:
    """Append every chunk to `buffers`, keyed by column index, and return the line numbers."""
    line_number_chunks = []
    row_count = 0
    for chunk in table.iter_chunks():
        line_number_chunks.append(chunk.line_numbers)
        row_count += len(chunk)
        _check_cell_limit(table, row_count)
        for index, buffer in buffers.items():
            buffer.append_cells(chunk.columns[index], chunk.line_numbers)
    if not row_count:
        raise ValueError(
            f"{table.name} has column names but no rows; pass --no-header if that line is data"
        )
    return np.concatenate(line_number_chunks)


def _check_cell_limit(table: TableReader, row_count: int) -> None:
    column_count = len(table.column_names)
    if row_count * column_count > MAX_CELLS:
        raise ValueError(
            f"{table.name} exceeds the limit of {MAX_CELLS:,} cells for training; "
            f"train on a sample of at most {MAX_CELLS // column_count:,} rows"
        )


def _select_target(table: TableReader, target: str | None, used_indices: list[int]) -> int:
    """Resolve `target`, defaulting to the last of `used_indices` that has a heading or a value."""
    if target is not None:
        return resolve_column(table, target, "--target")
    for index in reversed(used_indices):
        if table.headings[index] or not table.is_empty_in_head[index]:
            return index
    return len(table.column_names) - 1


def _select_labeled_rows(table: TableReader, target: TargetColumn) -> np.ndarray | slice:
    """Return a mask of the rows that have a target, or a slice, which avoids a copy, if all do."""
    has_target = target.values.notna().to_numpy()
    if has_target.all():
        return slice(None)
    if not has_target.any():
        raise ValueError(
            f"the target, {quote_value(target.values.name)}, has no values; select another "
            "column with --target"
        )
    note = f"dropped {format_count(int((~has_target).sum()), 'row')} with a missing target"
    if tokens := [token for token in target.list_missing_tokens() if token]:
        note += f" ({format_list(tokens, _MAX_TOKENS_IN_NOTE)}; --keep-na reads these as labels)"
    table.notes.append(note)
    return has_target
