"""Delimited text files, parsed in blocks of lines.

Arrow parses a block that has one row per line. The `csv` module, which is several times slower,
parses a block with anything that Arrow has no option for: spaces before quotes, rows of unequal
length, and line numbers of rows that span lines.
"""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice, takewhile
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from headstart.io.header import Layout, Row
from headstart.io.limits import MAX_LINE_CHARACTERS
from headstart.io.options import ReadOptions
from headstart.io.separator import (
    WHITESPACE,
    collapse_whitespace,
    create_csv_reader,
    detect_separator,
    get_delimiter,
)
from headstart.io.source import HEAD_ROW_COUNT, Chunk, Source, compute_chunk_row_count
from headstart.tables.parsing.cells import NUMERIC_MISSING_TOKENS
from headstart.tables.parsing.messages import format_count, quote_value
from headstart.tables.parsing.patterns import is_number

# The head of a wide table is truncated to keep detection fast, but it must extend past the titles.
_MAX_HEAD_CHARACTERS = 300_000
_MIN_HEAD_LINES = 9
# Bounds the memory of one block when lines are long.
_MAX_BLOCK_CHARACTERS = 64_000_000
# The line count is estimated from samples across the file, whose first lines may be atypical.
_SAMPLE_COUNT = 16
_SAMPLE_BYTES = 1 << 18
_COMMENT_PREFIXES = ("# ", "#\n")
_JSON_OBJECT_REGEX = re.compile(r'\s*\{\s*".*\},?\s*$')
# Lines inside quotes are rows if this fraction of them have the table's fields. Without a numeric
# field as evidence, a few lines of prose can have the right number of commas by chance.
_MIN_MERGED_ROW_FRACTION = 0.8
_MIN_MERGED_TEXT_LINES = 4


class DelimitedSource(Source):
    """A CSV or other delimited text file.

    Args:
        stream: The binary file. If it is not seekable, its rows can be iterated only once.
        byte_count: The file's size, or 0 if unknown.
        name: The file's name in messages.
        options: The encoding, the separator and the number of lines to skip.
        expected_names: Column names that identify the separator if `options.separator` is None.
    """

    row_noun = "line"

    def __init__(
        self,
        stream: BinaryIO,
        byte_count: int,
        name: str,
        options: ReadOptions,
        expected_names: Collection[str],
    ) -> None:
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        self._name = name
        self._options = options
        self.estimated_row_count = _estimate_line_count(stream, byte_count)
        self._text_stream = io.TextIOWrapper(stream, encoding=options.encoding)
        self._head_lines = self._read_head_lines()
        self._mean_line_length = sum(map(len, self._head_lines)) // max(1, len(self._head_lines))
        self._offset_after_head = self._text_stream.tell() if stream.seekable() else None

        # Octave and many instruments write leading comments. A single one may be NumPy's header.
        comments = takewhile(lambda line: line.startswith(_COMMENT_PREFIXES), self._head_lines)
        comment_count = len(list(comments))
        if comment_count > 1:
            self._head_lines[:comment_count] = ["\n"] * comment_count
            self.notes = (f"skipped {comment_count} comment lines above the data",)
        if (
            sum(map(bool, map(_JSON_OBJECT_REGEX.match, self._head_lines)))
            > len(self._head_lines) / 2
        ):
            raise ValueError(f"{name} is JSON Lines after other text; delete its first lines")
        self.separator = options.separator or detect_separator(
            self._head_lines or [""], expected_names
        )

        self.head_rows = []
        # The index in `_head_lines` at which each row starts; a quoted field may span lines.
        self._row_line_indices = [0]
        reader = create_csv_reader(self._head_lines, self.separator)
        for row in reader:
            self.head_rows.append(row)
            self._row_line_indices.append(reader.line_num)
        self.head_text_cells = self.head_rows

    def iter_chunks(self, layout: Layout) -> Iterator[Chunk]:
        if self._offset_after_head is not None:
            self._text_stream.seek(self._offset_after_head)
        column_count = layout.column_count
        block_length = min(
            compute_chunk_row_count(column_count) * self._mean_line_length, _MAX_BLOCK_CHARACTERS
        )
        first_line_index = self._row_line_indices[layout.data_start]
        block = "".join(self._head_lines[first_line_index:])
        line_offset = self._options.skip_rows + first_line_index
        while block := block + self._read_text(block_length):
            if chunk := self._parse_with_arrow(block, column_count, line_offset):
                line_count = len(chunk)
            else:
                chunk, line_count = self._parse_with_csv_module(block, column_count, line_offset)
            block = ""
            line_offset += line_count
            if chunk:
                yield chunk

    def _read_head_lines(self) -> list[str]:
        skip_rows = self._options.skip_rows
        lines = []
        character_count = 0
        for line in islice(iter(self._read_text, ""), skip_rows, skip_rows + HEAD_ROW_COUNT):
            lines.append(line)
            character_count += len(line)
            if character_count > _MAX_HEAD_CHARACTERS and len(lines) >= _MIN_HEAD_LINES:
                break
        return lines

    def _read_text(self, character_count: int = 0) -> str:
        """Read `character_count` characters plus the rest of the line; "" at the end of file."""
        try:
            text = self._text_stream.read(character_count)
            line_remainder = self._text_stream.readline(MAX_LINE_CHARACTERS + 1)
        except UnicodeError:
            format_option = self._options.format_option
            raise ValueError(
                f"{self._name} is not {self._options.encoding.removesuffix('-sig')} text or "
                "a supported binary format; save it as CSV UTF-8, or pass its encoding: "
                f"{format_option('encoding', 'cp1252')} for Excel's plain CSV, "
                f"{format_option('encoding', 'utf-16')} for its Unicode text"
            ) from None
        if len(line_remainder) > MAX_LINE_CHARACTERS:
            raise ValueError(
                f"{self._name} has a line that exceeds the limit of {MAX_LINE_CHARACTERS:,} "
                "characters; write one row per line"
            )
        return text + line_remainder

    def _parse_with_arrow(self, block: str, column_count: int, line_offset: int) -> Chunk | None:
        """Parse a block on the fast path.

        Args:
            block: Complete lines of the file.
            column_count: The number of fields that each row must have.
            line_offset: The number of lines in the file before `block`.

        Returns:
            The rows, or None unless every line is exactly one row of `column_count` fields.
        """
        delimiter = get_delimiter(self.separator)
        text = collapse_whitespace(block) if self.separator == WHITESPACE else block
        last_line = text[text.rfind("\n", 0, -1) + 1 :]
        # Arrow treats a quote after a space as a literal, and cannot read beyond the block.
        if '"' in text and (f'{delimiter} "' in text or last_line.count('"') % 2):
            return None
        encoded = text.encode()
        column_names = [str(index) for index in range(column_count)]
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(encoded),
                arrow_csv.ReadOptions(
                    column_names=column_names, use_threads=False, block_size=len(encoded) + 1
                ),
                # In a single-column table, an empty line is a missing value.
                arrow_csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=column_count > 1),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(column_names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        line_count = np.count_nonzero(np.frombuffer(encoded, np.uint8)[:-1] == ord("\n")) + 1
        if len(table) != line_count:
            return None
        columns = [column.chunk(0) for column in table.combine_chunks().columns]
        return Chunk(columns, np.arange(len(table)) + line_offset + 1)

    def _parse_with_csv_module(
        self, block: str, column_count: int, line_offset: int
    ) -> tuple[Chunk, int]:
        """Parse any block, reading beyond it if its last row continues.

        Args:
            block: Complete lines of the file.
            column_count: The number of fields that each row must have.
            line_offset: The number of lines in the file before `block`.

        Returns:
            The rows, and the number of lines consumed.
        """
        lines = io.StringIO(block).readlines()

        def iter_lines() -> Iterator[str]:
            yield from lines
            for line in iter(self._read_text, ""):
                lines.append(line)
                yield line

        reader = create_csv_reader(iter_lines(), self.separator)
        rows = []
        line_numbers = []
        while (line_index := reader.line_num) < len(lines):
            line_number = line_offset + line_index + 1
            try:
                row = next(reader)
                if reader.line_num > line_index + 1:
                    # An unmatched quote would silently merge the following rows into one field.
                    record = [line.rstrip() + "\n" for line in lines[line_index : reader.line_num]]
                    next(create_csv_reader(record, self.separator, strict=True))
                    _reject_merged_rows(record, row, self.separator)
            except csv.Error:
                raise ValueError(
                    f"{self._name}, line {line_number}: a quote opens here and is not closed; "
                    'enclose the field in quotes and double the quotes inside it ("")'
                ) from None
            if len(row) != column_count:
                row = self._resize_row(row, column_count, line_number)
            if row:
                rows.append(row)
                line_numbers.append(line_number)
        return Chunk.from_rows(rows, line_numbers), len(lines)

    def _resize_row(self, row: Row, column_count: int, line_number: int) -> Row:
        """Resize a row whose field count is not `column_count`, if no value is lost.

        Returns:
            The row without its trailing empty fields, or [] for an empty line to skip.

        Raises:
            ValueError: If the row has too few fields or too many values.
        """
        if not "".join(row).strip():
            return [""] if column_count == 1 else []
        if len(row) > column_count and not "".join(row[column_count:]).strip():
            return row[:column_count]
        line = get_delimiter(self.separator).join(row)
        raise ValueError(
            f"{self._name}, line {line_number}: {format_count(len(row), 'field')}, expected "
            f"{column_count} (the line starts {quote_value(line)}); correct or delete the line, "
            f"or pass {self._options.format_option('separator')} if the columns were split "
            "incorrectly"
        )


def _reject_merged_rows(lines: list[str], row: Row, separator: str) -> None:
    """Raise `csv.Error` if two stray quotes made one `row` of `lines` that are each a row."""
    numeric_indices = [index for index, cell in enumerate(row) if is_number(cell.strip())]
    is_long = len(lines) >= _MIN_MERGED_TEXT_LINES
    if len(row) == 1 or not (numeric_indices or separator == "\t" or is_long):
        return
    missing_tokens = NUMERIC_MISSING_TOKENS if is_long else frozenset()

    def is_row(line: str) -> bool:
        fields: Row = next(create_csv_reader([line.replace('"', "'")], separator), [])
        if len(fields) != len(row):
            return False
        cells = (fields[index].strip().lower() for index in numeric_indices)
        return all(is_number(cell) or cell in missing_tokens for cell in cells)

    if sum(map(is_row, lines)) >= _MIN_MERGED_ROW_FRACTION * len(lines):
        raise csv.Error


def _estimate_line_count(stream: BinaryIO, byte_count: int) -> int:
    """Estimate the line count without changing the stream position; 0 for a pipe."""
    if not (byte_count and stream.seekable()):
        return 0
    original_offset = stream.tell()
    sample = b""
    for offset in range(0, byte_count, max(byte_count // _SAMPLE_COUNT, _SAMPLE_BYTES)):
        stream.seek(offset)
        sample += stream.read(_SAMPLE_BYTES)
    stream.seek(original_offset)
    return byte_count * max(sample.count(b"\n"), sample.count(b"\r")) // len(sample)
