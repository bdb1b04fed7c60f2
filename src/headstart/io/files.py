"""Open a path or standard input as a table, detecting the format from its magic bytes."""

import io
import re
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from headstart.io import STANDARD_STREAM
from headstart.io.delimited import DelimitedSource
from headstart.io.limits import MAX_SPOOLED_BYTES, MAX_WORKBOOK_BYTES
from headstart.io.options import ReadOptions
from headstart.io.source import Source
from headstart.io.streams import SpooledStream, open_decompressed, open_zip_member
from headstart.io.table import TableReader

_MAGIC_LENGTH = 512
_ZIP_MAGIC = b"PK\x03\x04"
_WORKBOOK_MAGICS = (_ZIP_MAGIC, b"\xd0\xcf\x11\xe0")  # ZIP (xlsx, xlsb, ods) and OLE2 (xls)
_PARQUET_MAGIC = b"PAR1"
_FEATHER_MAGIC = b"ARROW1"
_JSON_LINES_REGEX = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*["}]')
# Formats that would otherwise be misread as delimited text, with what to do instead.
_UNSUPPORTED_FORMATS = {
    rb"(?s).{257}ustar[\0 ]": "a tar archive; extract the table",
    rb'(\xef\xbb\xbf)?\s*\[\s*\{\s*"': "a JSON array; save it as JSON Lines, one object per line",
}


@contextmanager
def open_table(
    path: str,
    options: ReadOptions,
    expected_names: Collection[str] = (),
    *,
    assume_header: bool = True,
    rereadable: bool = False,
) -> Iterator[TableReader]:
    """Open delimited text, JSON Lines, a workbook, Parquet or Feather, compressed or not.

    Args:
        path: The path of a file or of a directory of Parquet files, or "-" for standard input.
        options: Overrides for what is otherwise detected.
        expected_names: Column names that identify the sheet, the separator and the header row.
        assume_header: Whether the first row is a header when the content is inconclusive.
        rereadable: Whether the rows will be iterated more than once. A pipe is then copied to a
            temporary file as it is read.

    Yields:
        The open table.

    Raises:
        ValueError: If the file is empty, malformed, ambiguous or above a size limit.
    """
    is_stdin = path == STANDARD_STREAM
    name = "standard input" if is_stdin else path
    with ExitStack() as stack:
        source: Source
        if not is_stdin and Path(path).is_dir():
            from headstart.io.columnar import ParquetDirectorySource

            source = ParquetDirectorySource(path)
        else:
            path_or_descriptor = sys.stdin.fileno() if is_stdin else Path(path)
            file = stack.enter_context(open(path_or_descriptor, "rb", closefd=not is_stdin))
            stream = _decompress(file, name, stack)
            source = _create_source(stream, name, options, expected_names, rereadable, stack)
        yield TableReader(source, name, options, expected_names, assume_header)


def _peek_magic(stream: io.BufferedReader) -> bytes:
    return stream.peek(_MAGIC_LENGTH)[:_MAGIC_LENGTH]


def _make_seekable(stream: io.BufferedReader, name: str, stack: ExitStack) -> io.BufferedReader:
    """Return `stream` if it is seekable, and otherwise a copy that `stack` deletes."""
    if stream.seekable():
        return stream
    is_workbook = _peek_magic(stream).startswith(_WORKBOOK_MAGICS)
    max_bytes = MAX_WORKBOOK_BYTES if is_workbook else MAX_SPOOLED_BYTES
    spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    return io.BufferedReader(SpooledStream(stream, spool, name, max_bytes))


def _decompress(stream: io.BufferedReader, name: str, stack: ExitStack) -> io.BufferedReader:
    """Return the contents of a compressed `stream`, or the same bytes if it is not compressed."""
    magic = _peek_magic(stream)
    if not magic.startswith(_ZIP_MAGIC):
        return open_decompressed(stream, magic, name) or stream
    stream = _make_seekable(stream, name, stack)
    if member := open_zip_member(stream, name):
        return member
    stream.seek(0)
    return stream


def _create_source(
    stream: io.BufferedReader,
    name: str,
    options: ReadOptions,
    expected_names: Collection[str],
    rereadable: bool,
    stack: ExitStack,
) -> Source:
    """Create the source for the format that the first bytes of `stream` identify.

    The other arguments are those of `open_table`; `stack` deletes any temporary file.
    """
    magic = _peek_magic(stream)
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, magic):
            raise ValueError(f"{name} is {description}")
    # Each format's library is imported only for a file that needs it.
    if magic.startswith(_WORKBOOK_MAGICS):
        from headstart.io.workbook import WorkbookSource

        stream = _make_seekable(stream, name, stack)
        return WorkbookSource(stream, _count_bytes(stream), name, options, expected_names)
    if magic.startswith((_PARQUET_MAGIC, _FEATHER_MAGIC)):
        from headstart.io.columnar import FeatherSource, ParquetSource

        source_class = ParquetSource if magic.startswith(_PARQUET_MAGIC) else FeatherSource
        return source_class(_make_seekable(stream, name, stack), name)
    if _JSON_LINES_REGEX.match(magic):
        from headstart.io.json_lines import JsonLinesSource

        return JsonLinesSource(stream, name)
    byte_count = _count_bytes(stream) if stream.seekable() else 0
    if rereadable:
        stream = _make_seekable(stream, name, stack)
    return DelimitedSource(stream, byte_count, name, options, expected_names)


def _count_bytes(stream: io.BufferedReader) -> int:
    position = stream.tell()
    byte_count = stream.seek(0, io.SEEK_END)
    stream.seek(position)
    return byte_count
