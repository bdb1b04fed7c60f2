"""Argument validation."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


class InvalidParameterError(ValueError):
    """An invalid argument. A caller that exposes it under another name can raise it again.

    Attributes:
        parameter: The name of the parameter.
        requirement: What the value must be, such as "a positive number".
        value: The value that was passed.
    """

    def __init__(self, parameter: str, requirement: str, value: Any) -> None:
        super().__init__(parameter, requirement, value)
        self.parameter = parameter
        self.requirement = requirement
        self.value = value

    def __str__(self) -> str:
        return f"{self.parameter} must be {self.requirement}, not {self.value!r}."


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Raise `InvalidParameterError` for parameter `name` unless `value` is in `choices`."""
    if value not in tuple(choices):
        raise InvalidParameterError(name, f"one of {', '.join(map(repr, choices))}", value)


def check_integer(name: str, value: Any, min_value: int = 1) -> None:
    """Raise for parameter `name` unless `value` is None or an integer of at least `min_value`."""
    if value is not None and not (isinstance(value, Integral) and int(value) >= min_value):
        raise InvalidParameterError(name, f"an integer of at least {min_value}", value)


def check_number(
    name: str, value: Any, *, allow_zero: bool = False, upper_bound: float = math.inf
) -> None:
    """Raise `InvalidParameterError` unless `value` is None or a positive real number.

    Args:
        name: The parameter's name, for the message.
        value: The argument.
        allow_zero: Whether 0 is valid too.
        upper_bound: An exclusive upper bound.
    """
    if value is None:
        return
    if isinstance(value, Real) and 0 <= float(value) < upper_bound and (allow_zero or value != 0):
        return
    requirement = "a number of 0 or more" if allow_zero else "a number above 0"
    if upper_bound < math.inf:
        requirement += f" and below {upper_bound:g}"
    raise InvalidParameterError(name, requirement, value)


def validate_matrix(name: str, values: Any, column_count: int, column_role: str) -> np.ndarray:
    """Convert an argument to a finite floating-point matrix.

    Args:
        name: The parameter's name, for messages.
        values: Array-like of shape (row_count, column_count).
        column_count: The required number of columns.
        column_role: What the columns are to the network, such as "inputs", for messages.

    Returns:
        A float32 or float64 array, which is `values` itself if it already is one.
    """
    try:
        matrix = np.asarray(values)
        if matrix.dtype not in (np.float32, np.float64):
            matrix = matrix.astype(
                np.float64, casting="unsafe" if matrix.dtype == object else "safe"
            )
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be a matrix of real numbers. For text columns use headstart.sklearn."
        ) from None
    if matrix.ndim != 2 or matrix.shape[1] != column_count:
        raise ValueError(
            f"{name} has shape {matrix.shape}, but the network has {column_count} {column_role}: "
            f"pass an array of shape (rows, {column_count})."
        )
    if not np.isfinite(matrix).all():
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        raise ValueError(
            f"{name} has NaN or infinity in row {row}, column {column}. Fill or drop such values."
        )
    return matrix
