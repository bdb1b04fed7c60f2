"""Spreadsheets (xlsx, xls, xlsb, ods), read by calamine."""

from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any, BinaryIO

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from headstart.io.header import MAX_PREAMBLE_ROWS, Layout
from headstart.io.limits import MAX_WORKBOOK_BYTES
from headstart.io.options import ReadOptions
from headstart.io.source import HEAD_ROW_COUNT, Chunk, Source, compute_chunk_row_count
from headstart.tables.parsing.cells import normalize_name
from headstart.tables.parsing.messages import format_list, quote_value

_BYTES_PER_MEGABYTE = 10**6
_DIGITS_PER_GROUP = 3


class WorkbookSource(Source):
    """One sheet of a workbook, with every cell converted to a string.

    Args:
        stream: The seekable binary file.
        byte_count: The file's size.
        name: The file's name in messages.
        options: The sheet to read and the number of rows to skip.
        expected_names: Column names that identify the sheet if `options.sheet` is None.
    """

    def __init__(
        self,
        stream: BinaryIO,
        byte_count: int,
        name: str,
        options: ReadOptions,
        expected_names: Collection[str],
    ) -> None:
        if byte_count > MAX_WORKBOOK_BYTES:
            raise ValueError(
                f"{name} exceeds the limit of {MAX_WORKBOOK_BYTES // _BYTES_PER_MEGABYTE} MB for "
                "a workbook; save the sheet as CSV or Parquet"
            )
        try:
            workbook = CalamineWorkbook.from_filelike(stream)
            sheet_names = _list_candidate_sheets(workbook, name, options.sheet)
            sheets = (
                workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
                for sheet_name in sheet_names
            )
            self._sheet = _find_table_sheet(sheets, expected_names)
        except CalamineError as error:
            raise ValueError(
                f"{name} cannot be read as a workbook ({error}); export the table as CSV"
            ) from None
        if self._sheet is not None and len(sheet_names) > 1:
            self.notes = (
                f"read the sheet {quote_value(self._sheet.name)}; "
                f"pass {options.format_option('sheet')} to select another",
            )
        self._skip_rows = options.skip_rows
        head_values = list(islice(self._iter_rows(), HEAD_ROW_COUNT))
        self.head_rows = [list(map(_format_cell, row)) for row in head_values]
        self.head_text_cells = [
            [cell for cell in row if isinstance(cell, str)] for row in head_values
        ]
        self.estimated_row_count = 0 if self._sheet is None else self._sheet.height

    def iter_chunks(self, layout: Layout) -> Iterator[Chunk]:
        numbered_rows = enumerate(self._iter_rows(), self._skip_rows + 1)
        # An empty row is skipped like an empty line of text, unless the table has one column.
        is_single_column = self._sheet.width == 1
        data_rows = (
            (row_number, row)
            for row_number, row in islice(numbered_rows, layout.data_start, None)
            if is_single_column or row.count("") < len(row)
        )
        while block := list(islice(data_rows, compute_chunk_row_count(layout.column_count))):
            rows = [list(map(_format_cell, row)) for _, row in block]
            yield Chunk.from_rows(rows, [row_number for row_number, _ in block])

    def _iter_rows(self) -> Iterator[list[object]]:
        return islice(() if self._sheet is None else self._sheet.iter_rows(), self._skip_rows, None)


def _format_cell(value: object) -> str:
    """Format a cell as a spreadsheet displays it, so that it is parsed like a CSV field."""
    if not isinstance(value, float):
        return str(value).upper() if isinstance(value, bool) else str(value)
    text = repr(value).removesuffix(".0")
    # A fourth decimal prevents the float 1.234 from being parsed as the digit-grouped 1234.
    has_three_decimals = text[-_DIGITS_PER_GROUP - 1 : -_DIGITS_PER_GROUP] == "."
    return text + "0" if has_three_decimals and 1 <= abs(value) < 10**_DIGITS_PER_GROUP else text


def _list_candidate_sheets(
    workbook: CalamineWorkbook, file_name: str, requested_name: str | None
) -> list[str]:
    """List the sheet that matches `requested_name`, or all visible sheets if it is None."""
    if requested_name is None:
        return [
            sheet.name
            for sheet in workbook.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible
        ]
    for sheet_name in workbook.sheet_names:
        if normalize_name(sheet_name) == normalize_name(requested_name):
            return [sheet_name]
    raise ValueError(
        f"{file_name} has no sheet {quote_value(requested_name)}, "
        f"only {format_list(workbook.sheet_names)}"
    )


def _find_table_sheet(sheets: Iterator[CalamineSheet], expected_names: Collection[str]) -> Any:
    """Find the first sheet that holds a table rather than a cover page.

    Args:
        sheets: The candidates, loaded lazily.
        expected_names: Column names, one of which must occur in the sheet's first rows. If empty,
            any sheet with at least two rows and two columns qualifies.

    Returns:
        That sheet, otherwise the first non-empty sheet, otherwise None.
    """
    expected_keys = {normalize_name(name) for name in expected_names}
    first_nonempty = None
    for sheet in sheets:
        if sheet.start is None:
            continue
        if expected_keys:
            head_cells = map(str, chain(*islice(sheet.iter_rows(), MAX_PREAMBLE_ROWS)))
            if expected_keys.intersection(map(normalize_name, head_cells)):
                return sheet
        elif min(sheet.height, sheet.width) > 1:
            return sheet
        first_nonempty = first_nonempty or sheet
    return first_nonempty
