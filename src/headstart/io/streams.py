"""Byte streams that decompress a file, or make a pipe seekable as its data arrives."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

import pyarrow as pa

from headstart.tables.parsing.messages import format_list

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda stream: pa.CompressedInputStream(stream, "zstd"),
}
_DECOMPRESSION_ERRORS = (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
# Files that identify a ZIP archive as an Office Open XML or OpenDocument workbook.
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype"}
_COPY_BYTES = 1 << 20


class _DecompressedStream(io.RawIOBase):
    """Reads `stream` once, and reports corrupt data as an error in the file `name`."""

    def __init__(self, stream: Any, name: str) -> None:
        self._stream = stream
        self._name = name

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._stream.readinto(buffer)
        except _DECOMPRESSION_ERRORS as error:
            raise ValueError(
                f"{self._name} cannot be decompressed ({error}); copy it again from its source"
            ) from None


class SpooledStream(io.RawIOBase):
    """A seekable view of a pipe. It reads no further than its consumer, which checks the limits.

    Args:
        stream: The pipe.
        spool: An empty temporary file, which keeps what has been read.
        name: The pipe's name in messages.
        max_bytes: The limit on its size.
    """

    def __init__(self, stream: BinaryIO, spool: BinaryIO, name: str, max_bytes: int) -> None:
        self._stream = stream
        self._spool = spool
        self._name = name
        self._max_bytes = max_bytes
        self._spooled_bytes = 0
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self._extend_spool():
            pass
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._spooled_bytes}
        if origins[whence] + offset < 0:
            raise OSError(f"cannot seek before the start of {self._name}")
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        while self._position >= self._spooled_bytes and self._extend_spool():
            pass
        self._spool.seek(self._position)
        data = self._spool.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _extend_spool(self) -> bool:
        """Copy the next block from the pipe, and return whether there was one."""
        block = self._stream.read(_COPY_BYTES)
        if self._spooled_bytes + len(block) > self._max_bytes:
            raise ValueError(
                f"{self._name} exceeds the limit of {self._max_bytes // 10**6:,} MB for piped or "
                "compressed input; pass the path of an uncompressed file"
            )
        self._spool.seek(self._spooled_bytes)
        self._spooled_bytes += self._spool.write(block)
        return bool(block)


def open_decompressed(stream: BinaryIO, magic: bytes, name: str) -> io.BufferedReader | None:
    """Decompress `stream`, the file `name`, or return None if `magic` is no compressed format."""
    for pattern, open_stream in _DECOMPRESSORS.items():
        if re.match(pattern, magic):
            return io.BufferedReader(_DecompressedStream(open_stream(stream), name))
    return None


def open_zip_member(stream: BinaryIO, name: str) -> io.BufferedReader | None:
    """Open the only file in the seekable ZIP archive `stream`, or return None for a workbook."""
    try:
        archive = zipfile.ZipFile(stream)
    except zipfile.BadZipFile:
        return None  # the workbook reader reports it
    if _WORKBOOK_MEMBERS.intersection(archive.namelist()):
        return None
    # macOS adds hidden files.
    paths = [path for path in archive.namelist() if not re.search(r"/$|(^|/)\.[^/]*$", path)]
    if len(paths) != 1:
        raise ValueError(
            f"{name} must contain exactly one file, but it has {format_list(paths) or 'none'}; "
            "extract the table"
        )
    try:
        return io.BufferedReader(_DecompressedStream(archive.open(paths[0]), name))
    except (RuntimeError, zipfile.BadZipFile) as error:  # encrypted, or an unsupported method
        raise ValueError(f"{name} cannot be decompressed ({error}); extract the table") from None
