"""Imports of optional dependencies."""

from importlib import import_module
from types import ModuleType


def import_extra(name: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        name: The top-level package, which is also the name of the extra that installs it.

    Raises:
        ModuleNotFoundError: If the package is not installed. The message has the install command.
    """
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ModuleNotFoundError(
            f"This part of headstart needs {name}. Install it with `pip install {name}`, "
            f'or with `pip install ".[{name}]"` in a checkout of headstart.',
            name=name,
        ) from None
