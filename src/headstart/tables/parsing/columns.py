"""Choose the parser of a column: from its cells in training, and from its format afterward."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from headstart.tables.parsing.base import ValueParser
from headstart.tables.parsing.dates import DateParser
from headstart.tables.parsing.durations import DurationParser
from headstart.tables.parsing.formats import ColumnFormat
from headstart.tables.parsing.messages import format_count
from headstart.tables.parsing.numbers import NumberParser
from headstart.tables.parsing.options import CellSource
from headstart.tables.parsing.table import ParsedColumn
from headstart.tables.parsing.text import CategoryMatcher, TextParser, parse_verbatim_text

_VALUE_PARSERS: dict[str, type[ValueParser]] = {
    "number": NumberParser,
    "date": DateParser,
    "time": DurationParser,
    "duration": DurationParser,
}


def infer_column(
    name: str, cells: pa.Array, line_numbers: np.ndarray, source: CellSource
) -> ParsedColumn:
    """Infer the format of a training column, and parse it.

    Args:
        name: The column's name in messages.
        cells: The entire column, as strings or of its own type. A dictionary type is text.
        line_numbers: Each cell's line number, shape `(len(cells),)`.
        source: The table that contains the column.

    Returns:
        The column. Text is verbatim, since the target decides which spellings are merged.

    Raises:
        AmbiguousFormatError: If the decimal mark or the date order cannot be determined.
    """
    if pa.types.is_dictionary(cells.type):
        return parse_verbatim_text(cells, source.options)
    parsers = [DateParser(name, source), DurationParser(name, source)]
    number_parser = NumberParser(name, source)
    if pa.types.is_duration(cells.type) or pa.types.is_time(cells.type):
        return parsers[1].parse_cells(cells, line_numbers)
    numbers = number_parser.try_parse_cells(cells, line_numbers)
    if numbers is not None and number_parser.is_conclusive:
        return numbers
    for parser in () if number_parser.has_padded_codes else parsers:
        if column := parser.try_parse_cells(cells, line_numbers):
            is_better = parser.unparsable_count < number_parser.unparsable_count
            return column if numbers is None or is_better else numbers
    if numbers is not None and not number_parser.has_padded_codes:
        return numbers

    text = parse_verbatim_text(cells, source.options)
    for failed_parser in (number_parser, *parsers) if numbers is None else ():
        if 0 < failed_parser.unparsable_count < failed_parser.nonmissing_count / 2:
            note = (
                f"{failed_parser.first_unparsable} is not a {failed_parser.kind}; with "
                f"{format_count(failed_parser.unparsable_count, 'unparsable cell')}, the column "
                "was read as text"
            )
            if source.accepts_options:
                note += f" (see {source.options.format_option('missing')})"
            return replace(text, note=note)
    return replace(text, alternative=numbers)


def create_parser(
    name: str, source: CellSource, training_format: ColumnFormat, matcher: CategoryMatcher | None
) -> ValueParser | TextParser:
    """Create the parser that applies a training column's format to another table.

    Args:
        name: The column's name in messages.
        source: The table to parse.
        training_format: The column's format in the training table.
        matcher: Holds the column's categories, or None if it is not categorical.
    """
    if training_format.kind == "text" or training_format.part:
        return TextParser(source, training_format, matcher)
    return _VALUE_PARSERS[training_format.kind](name, source, training_format)
