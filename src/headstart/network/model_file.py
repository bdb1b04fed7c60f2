"""The model file: named arrays in safetensors, with a JSON description in its metadata."""

import json
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

FORMAT_VERSION = 2

StrPath = str | os.PathLike[str]
Record = dict[str, Any]
Arrays = dict[str, np.ndarray]


@contextmanager
def write_atomically(path: StrPath) -> Iterator[Path]:
    """Replace a file completely or not at all.

    Args:
        path: The destination. A device or a pipe is written to directly.

    Yields:
        A temporary path. It replaces `path` if the block succeeds, and is deleted otherwise.
    """
    if Path(path).exists() and not Path(path).is_file():
        yield Path(path)
        return
    destination = Path(path).resolve()
    if not destination.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path}: the directory {destination.parent} does not exist."
        )
    temporary_path = destination.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        temporary_path.touch(exist_ok=False)
        if destination.exists():
            temporary_path.chmod(destination.stat().st_mode)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(destination)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_format_version(version: int, source: StrPath) -> None:
    """Raise `ValueError`, naming `source`, if `version` is newer than this release reads."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source} has model format {version}, which is newer than this release reads "
            f"({FORMAT_VERSION}). Upgrade headstart."
        )


def _compute_checksum(description_json: str, arrays: Arrays, *, covers_layout: bool = True) -> str:
    """Checksum the contents. Version 1 did not cover the arrays' names, dtypes and shapes."""
    checksum = zlib.crc32(description_json.encode())
    for name in sorted(arrays):
        array = arrays[name]
        if covers_layout:
            checksum = zlib.crc32(f"{name} {array.dtype.name} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.tobytes(), checksum)
    return str(checksum)


def _convert_to_json(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"A model file cannot store {value!r}, of type {type(value).__name__}.")
    return value.tolist()


def write_model(path: StrPath, description: Record, arrays: Arrays) -> None:
    """Write a model file atomically.

    Args:
        path: The destination.
        description: JSON-serializable data, in which NumPy scalars and arrays are allowed.
        arrays: Finite numeric arrays of any shape, by name.
    """
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError("The model has NaN or infinite weights, so it was not saved.")
    description_json = json.dumps(description, allow_nan=False, default=_convert_to_json)
    metadata = {
        "format": "headstart",
        "format_version": str(FORMAT_VERSION),
        "model": description_json,
        "crc32": _compute_checksum(description_json, arrays),
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(arrays, metadata))


@contextmanager
def read_model(path: StrPath) -> Iterator[tuple[Record, Arrays]]:
    """Read and verify a model file.

    Args:
        path: A file that `write_model` wrote.

    Yields:
        The description and the arrays. A `LookupError`, `TypeError` or `ValueError` in the block
        is reported as a damaged file.
    """
    Path(path).open("rb").close()  # Raises the usual OSError for a missing or unreadable file.
    advice = "Copy it again from its source, or train the model again."
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "headstart":
                raise ValueError(f"{path} is a safetensors file, but not a headstart model.")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(f"{path} is damaged or is not a model file ({error}). {advice}") from None
    version = metadata.get("format_version", "")
    if version.isdecimal():
        check_format_version(int(version), path)
    description_json = metadata.get("model", "")
    checksum = _compute_checksum(description_json, arrays, covers_layout=version != "1")
    if metadata.get("crc32") != checksum:
        raise ValueError(f"{path} is damaged: its checksum does not match. {advice}")
    try:
        yield json.loads(description_json), arrays
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). {advice}") from None
