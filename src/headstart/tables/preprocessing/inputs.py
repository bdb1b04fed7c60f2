"""Access to the user's table, which is a DataFrame, a NumPy array or a sparse matrix."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from headstart.tables.parsing.cells import normalize_name
from headstart.tables.parsing.frames import FrameSource, infer_frame_column
from headstart.tables.parsing.table import ParsedTable
from headstart.tables.preprocessing.column import Column

MAX_COLUMNS = 50_000
# What identified the columns of the training table.
LabelKind = Literal["name", "integer", "position"]

# Up to this size, copying a numeric DataFrame is faster than extracting each of its columns.
_MAX_COPIED_FRAME_ELEMENTS = 2**21
# Reading down a column of a wide array touches a new memory page for every element, so arrays up
# to this size are transposed first.
_MAX_TRANSPOSED_ARRAY_ELEMENTS = 2**24
# Extracting a DataFrame's column costs as much as extracting this many of its cells by row.
_MAX_ROWS_READ_BY_ROW = 4
_MAX_NAMES_IN_MESSAGE = 10


def is_sparse(X: Any) -> bool:
    """Return whether `X` is a SciPy sparse matrix, without importing SciPy."""
    return hasattr(X, "tocsr")


def has_column_names(X: Any) -> bool:
    """Return whether `X` is a DataFrame whose column labels are not integers."""
    return isinstance(X, pd.DataFrame) and X.columns.dtype.kind not in "iu"


def has_integer_labels(X: Any) -> bool:
    """Return whether `X` is a DataFrame whose column labels are distinct integers."""
    return isinstance(X, pd.DataFrame) and X.columns.dtype.kind in "iu" and X.columns.is_unique


def is_numeric_array(X: Any) -> bool:
    """Return whether `X` is a NumPy array of floats, integers or booleans."""
    return isinstance(X, np.ndarray) and X.dtype.kind in "fiub"


def to_table(X: Any) -> Any:
    """Convert the user's input to a DataFrame, a sparse matrix or a plain array.

    Args:
        X: One of those, an Arrow or Polars table, or nested lists, of shape
            (row_count, column_count). A `ParsedTable` is returned unchanged.
    """
    if isinstance(X, ParsedTable | pd.DataFrame):
        return X
    if hasattr(X, "to_pandas"):
        X = X.to_pandas()
    if isinstance(X, np.ndarray):
        X = np.asarray(np.ma.filled(X.astype(float), np.nan) if np.ma.isMaskedArray(X) else X)
    elif not isinstance(X, pd.DataFrame) and not is_sparse(X):
        array = np.asarray(X)
        X = np.asarray(X, dtype=object) if array.dtype.kind == "U" else array
    if X.ndim != 2:
        raise ValueError(
            f"X must be two-dimensional, but it has shape {X.shape}. Reshape your data with "
            "X.reshape(-1, 1) for one column, or X.reshape(1, -1) for one row."
        )
    return X


def to_array_if_small(X: Any) -> Any:
    """Return a small, all-numeric DataFrame as an array, and any other `X` unchanged."""
    if not isinstance(X, pd.DataFrame) or X.size > _MAX_COPIED_FRAME_ELEMENTS:
        return X
    dtypes = X.dtypes.to_numpy()
    is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "fi" for dtype in dtypes)
    return X.to_numpy() if is_numeric else X


def split_columns(X: Any) -> list[Any]:
    """Return the columns of a DataFrame or array `X`, each of shape (row_count,)."""
    if isinstance(X, pd.DataFrame):
        return [values for _, values in X.items()]
    return list(np.ascontiguousarray(X.T) if X.size <= _MAX_TRANSPOSED_ARRAY_ELEMENTS else X.T)


def split_prediction_columns(X: Any) -> list[Any]:
    """Like `split_columns`, but a very short DataFrame gives lists, which is faster."""
    if not isinstance(X, pd.DataFrame) or not 0 < len(X) <= _MAX_ROWS_READ_BY_ROW:
        return split_columns(X)
    rows = [X.iloc[index] for index in range(len(X))]
    if any(row.dtype != np.dtype(object) for row in rows):  # a common dtype can round integers
        return split_columns(X)
    return [list(cells) for cells in zip(*(row.to_numpy() for row in rows), strict=True)]


def parse_training_table(X: Any) -> ParsedTable:
    """Infer the column formats of `X`, a DataFrame or an array, unless it is already parsed."""
    if X.shape[1] > MAX_COLUMNS:
        raise ValueError(
            f"The table has {X.shape[1]:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Drop some, or pass a sparse matrix."
        )
    if isinstance(X, ParsedTable):
        return X
    has_names = has_column_names(X)
    has_labels = has_integer_labels(X)
    labels = X.columns if has_names or has_labels else range(1, X.shape[1] + 1)
    names = [str(label) for label in labels]
    if len(set(names)) < len(names):
        duplicate_name = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"Two columns are named {duplicate_name!r}. Rename one.")
    X = to_array_if_small(X)
    source = FrameSource()
    columns = [
        infer_frame_column(name, values, source)
        for name, values in zip(names, split_columns(X), strict=True)
    ]
    matrix = X if is_numeric_array(X) else None
    return ParsedTable(names, columns, len(X), has_names, has_labels, (), source.notes, matrix)


def align_columns(
    X: Any, columns: list[Column], names: list[str], label_kind: LabelKind, expects_numbers: bool
) -> Any:
    """Put the columns of a new table in training order.

    Args:
        X: A DataFrame, array or sparse matrix. It is matched by position unless it has labels of
            `label_kind`; integer labels must also include those of the training table.
        columns: The columns that the model was trained on.
        names: Their names.
        label_kind: What identified them.
        expects_numbers: Whether every used column is a number that needs no parsing.

    Returns:
        A DataFrame or an array with exactly those columns, or a list with an entry for each.
    """
    if is_sparse(X):
        X = X.toarray()
    if label_kind == "name" and has_column_names(X) and X.columns.tolist() != names:
        return _select_columns_by_name(X, columns)
    if label_kind == "integer" and has_integer_labels(X):
        labels = list(map(str, X.columns.tolist()))
        if labels != names and set(labels).issuperset(names):
            return _select_columns_by_name(X, columns)
    if X.shape[1] != len(columns):
        raise ValueError(
            f"The table has {X.shape[1]} columns, but the model was trained on "
            f"{len(columns)}. Without names, they are matched by position."
        )
    if isinstance(X, pd.DataFrame) and len(X) <= _MAX_ROWS_READ_BY_ROW:
        # Listing the dtypes would take longer than converting so few rows.
        array = X.to_numpy() if expects_numbers else None
        return array if is_numeric_array(array) else X
    return to_array_if_small(X)


def _select_columns_by_name(X: pd.DataFrame, columns: list[Column]) -> list[Any]:
    """Find the training columns in a DataFrame, by exact name or else by canonical name.

    Args:
        X: A table that may have other columns too, in any order.
        columns: The columns that the model was trained on.

    Returns:
        One Series or list per element of `columns`, or None for a dropped column that is absent.

    Raises:
        ValueError: A used column is absent or ambiguous.
    """
    training_names = {column.name for column in columns}
    by_name: dict[str, list[Any]] = {}
    by_canonical_name: dict[str, list[Any]] = {}
    for name, values in zip(X.columns.tolist(), split_prediction_columns(X), strict=True):
        by_name.setdefault(str(name), []).append(values)
        if str(name) not in training_names:
            by_canonical_name.setdefault(normalize_name(str(name)), []).append(values)

    selected = []
    absent_names = []
    ambiguous_names = []
    for column in columns:
        matches = by_name.get(column.name) or by_canonical_name.get(normalize_name(column.name))
        selected.append(matches[0] if matches else None)
        if column.is_used and not matches:
            absent_names.append(column.name)
        elif column.is_used and matches and len(matches) > 1:
            ambiguous_names.append(column.name)
    if names := absent_names or ambiguous_names:
        listed_names = ", ".join(map(repr, names[:_MAX_NAMES_IN_MESSAGE]))
        if len(names) > _MAX_NAMES_IN_MESSAGE:
            listed_names += ", …"
        raise ValueError(
            f"The table has {'no' if absent_names else 'more than one'} column named "
            f"{listed_names}. It needs one of each column that the model was trained on."
        )
    return selected
