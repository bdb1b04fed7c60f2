"""The warning that the estimators raise about their data."""

import inspect
import warnings
from collections.abc import Sequence

# A wide table can produce one message per column.
_MAX_MESSAGES = 10
_INTERNAL_PACKAGES = ("headstart", "sklearn")


class DataWarning(UserWarning):
    """Data was dropped or reinterpreted, differs from the training table, or was not learned."""


def warn_about_data(messages: Sequence[str]) -> None:
    """Raise one `DataWarning` for all `messages`, if any, attributed to the user's code."""
    if not messages:
        return
    lines = list(messages[:_MAX_MESSAGES])
    if len(messages) > _MAX_MESSAGES:
        lines.append(f"and {len(messages) - _MAX_MESSAGES:,} more")
    stack_level = 1
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _INTERNAL_PACKAGES:
        frame = frame.f_back
        stack_level += 1
    warnings.warn("\n".join(lines), DataWarning, stacklevel=stack_level)
