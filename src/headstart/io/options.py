"""Options that override what the reader detects."""

from dataclasses import dataclass

from headstart.tables.parsing.options import ParseOptions


@dataclass(frozen=True, kw_only=True)
class ReadOptions(ParseOptions):
    """How to read a table file. An option that is None is detected from the file.

    Attributes:
        separator: The field separator: one character, or "whitespace" for runs of it.
        header: Whether the table has a row of column names.
        skip_rows: The number of leading rows to discard before any detection.
        encoding: The encoding of a text file.
        sheet: The name of the workbook sheet.
    """

    separator: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    encoding: str = "utf-8-sig"
    sheet: str | None = None
