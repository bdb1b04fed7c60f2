"""Validate output paths before any work is done."""

import os
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from headstart.io import STANDARD_STREAM

_PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def check_output_path(flag: str, path: str, protected_paths: Mapping[str, str | None]) -> None:
    """Check that a file can be written without overwriting the command's other files.

    Args:
        flag: The flag that `path` was passed to, for messages.
        path: The output path.
        protected_paths: The other files by description, such as "the input"; None is skipped.

    Raises:
        ValueError: If `path` is protected, not a regular file, or not writable.
    """
    if path == STANDARD_STREAM or Path(path).is_dir() or path.endswith(("/", os.sep)):
        raise ValueError(f"{flag} requires a file name, not {path!r}")
    resolved_path = Path(path).resolve()
    for description, protected_path in protected_paths.items():
        if protected_path and (
            Path(protected_path).resolve() == resolved_path or _is_same_file(path, protected_path)
        ):
            raise ValueError(f"{flag} {path} would overwrite {description}; choose another path")
        if protected_path and resolved_path.is_relative_to(Path(protected_path).resolve()):
            raise ValueError(f"{flag} {path} is inside {description}; choose another path")
    if not resolved_path.parent.is_dir():
        raise ValueError(
            f"{flag} {path}: directory {Path(path).parent} does not exist; create it first"
        )
    is_writable_file = resolved_path.is_file() and os.access(resolved_path, os.W_OK)
    if resolved_path.exists() and not is_writable_file:
        raise ValueError(f"{flag} {path} is read-only or not a regular file; choose another path")
    try:
        tempfile.TemporaryFile(dir=resolved_path.parent).close()
    except OSError as error:
        raise ValueError(
            f"{flag} {path}: its directory is not writable ({error.strerror}); choose another path"
        ) from None


def check_plot_path(path: str, protected_paths: Mapping[str, str | None]) -> None:
    """Check the value of `--plot`.

    Args:
        path: The output path.
        protected_paths: As for `check_output_path`.

    Raises:
        ValueError: If `path` fails `check_output_path` or has an unsupported extension.
    """
    check_output_path("--plot", path, protected_paths)
    if Path(path).suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot {path}: the name must end in one of {', '.join(_PLOT_SUFFIXES)}")


def check_standard_output(input_path: str) -> None:
    """Reject `predict -i a.csv >> a.csv`, which would read its own output indefinitely.

    Args:
        input_path: The input table's path, or "-" for standard input.

    Raises:
        ValueError: If standard output is redirected to that file.
    """
    if _is_same_file(sys.stdout, input_path):
        raise ValueError("standard output is redirected to the input file; choose another file")


@contextmanager
def attribute_errors_to(path: str) -> Iterator[None]:
    """Set the file name of any `OSError`, which otherwise names a temporary file or none.

    Args:
        path: The output path as the user typed it.
    """
    try:
        yield
    except OSError as error:
        error.filename = path
        raise


def _stat_file(file: str | TextIO) -> os.stat_result | None:
    with suppress(OSError):
        return Path(file).stat() if isinstance(file, str) else os.fstat(file.fileno())
    return None


def _is_same_file(output: str | TextIO, input_path: str) -> bool:
    """Test whether `output` and `input_path`, which may be "-", are the same regular file."""
    output_stat = _stat_file(output)
    input_stat = _stat_file(sys.stdin if input_path == STANDARD_STREAM else input_path)
    if output_stat is None or input_stat is None:
        return False
    return stat.S_ISREG(input_stat.st_mode) and os.path.samestat(output_stat, input_stat)
