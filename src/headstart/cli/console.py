"""Terminal output: messages on standard error, and aligned tables on standard output."""

import sys
from collections.abc import Iterable, Sequence

# A wide table can produce one note per column.
_MAX_NOTES = 10


def escape_for_terminal(value: object) -> str:
    """Make untrusted text, such as a cell, safe to print.

    Args:
        value: The object to convert to text.

    Returns:
        A single line in which control characters are backslash-escaped.
    """
    line = " ".join(str(value).splitlines())
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in line
    )


def print_to_stderr(message: str) -> None:
    """Print a single line to standard error, prefixed with the program name.

    Args:
        message: The text; it may contain untrusted cells.
    """
    print(f"headstart: {escape_for_terminal(message)}", file=sys.stderr)


def print_notes(notes: list[str], label: str = "note") -> None:
    """Print the first `_MAX_NOTES` notes to standard error, and the count of the others.

    Args:
        notes: Messages about what was skipped or reinterpreted in a table.
        label: The word before each message.
    """
    for note in notes[:_MAX_NOTES]:
        print_to_stderr(f"{label}: {note}")
    if len(notes) > _MAX_NOTES:
        print_to_stderr(f"{label}: {len(notes) - _MAX_NOTES:,} more {label}s omitted")


def print_table(
    rows: Iterable[Sequence[object]], *, align_right: bool = False, indent: int = 0
) -> None:
    """Print rows as aligned columns.

    Args:
        rows: Rows of equal length.
        align_right: Whether the columns after the first are right-aligned.
        indent: The number of spaces before each line.
    """
    escaped_rows = [[escape_for_terminal(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]
    pad_cell = str.rjust if align_right else str.ljust
    for first_cell, *other_cells in escaped_rows:
        line = "  ".join([first_cell.ljust(widths[0]), *map(pad_cell, other_cells, widths[1:])])
        print(" " * indent + line.rstrip())
