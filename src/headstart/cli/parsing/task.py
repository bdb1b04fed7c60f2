"""Decide whether a target of a few distinct integers holds classes or counts."""

import re

import numpy as np

from headstart.core.losses import Task
from headstart.io.table import TableReader
from headstart.tables.parsing.messages import quote_value
from headstart.tables.preprocessing.target import infer_task

_CLASS_NAME_REGEX = re.compile(
    r"\b(class|classes|label|category|type|kind|group|cluster|digit|code|status|species|id)\b"
)
_COUNT_NAME_REGEX = re.compile(
    r"^(n|num|number|no|nr|nb|total) \w|^#|\b(counts?|cnt|qty|quantity|frequency|times|amount)\b"
)
# Counts thin out toward their maximum, whereas codes have comparable frequencies.
_MAX_TAIL_TO_MODE_RATIO = 0.125
# Fewer values that start above 1 are more likely a rating scale, such as 3 to 9.
_MIN_DISTINCT_LARGE_COUNTS = 11


def resolve_integer_task(table: TableReader, name: str, values: np.ndarray) -> Task:
    """Infer the task of a numeric target, with a note if integers are taken for classes.

    Args:
        table: Receives the note.
        name: The target's name.
        values: The targets, shape `(row_count,)`, without missing values.

    Raises:
        ValueError: If the values are distributed like counts, and `name` does not decide.
    """
    task = infer_task(values, out_features=None)
    if task != "classification":
        return task
    distinct_values, row_counts = np.unique(values, return_counts=True)
    words = " ".join(re.findall(r"#|[A-Z]?[a-z]+|[A-Z]+|\d+", name)).lower()
    if len(distinct_values) <= 2 or _CLASS_NAME_REGEX.search(words):
        return task
    description = (
        f"the target, {quote_value(name)}, has {len(distinct_values)} distinct integers from "
        f"{distinct_values[0]:g} to {distinct_values[-1]:g}"
    )
    if _COUNT_NAME_REGEX.search(words):
        table.notes.append(
            f"{description}, read as counts; pass --task classification if they are classes"
        )
        return "regression"
    starts_like_counts = distinct_values[0] in (0, 1) or (
        distinct_values[0] > 1 and len(distinct_values) >= _MIN_DISTINCT_LARGE_COUNTS
    )
    if starts_like_counts and row_counts[-1] <= _MAX_TAIL_TO_MODE_RATIO * row_counts.max():
        raise ValueError(
            f"{description}, distributed like counts; pass --task regression if they are counts, "
            "or --task classification if they are classes"
        )
    table.notes.append(
        f"{description}, read as classes; pass --task regression if they are counts or amounts"
    )
    return task
