"""Options that override what the parser infers, and its view of the table that it reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from headstart.tables.parsing.cells import MISSING_TOKENS, NUMERIC_MISSING_TOKENS


class OptionFormatter(Protocol):
    """Formats an option's name, and optionally a value, as the user would type it."""

    def __call__(self, name: str, value: object = None) -> str: ...


def format_keyword(name: str, value: object = None) -> str:
    """Format an option as a Python keyword argument.

    Args:
        name: The name of the option's field.
        value: The value to suggest, or None to name only the option.

    Returns:
        Text such as "header=False" or "separator=...".
    """
    return f"{name}={'...' if value is None else repr(value)}"


@dataclass(frozen=True, kw_only=True)
class ParseOptions:
    """How to parse cells. An option that is None is inferred.

    Attributes:
        decimal: The decimal mark, "." or ",".
        date_order: "day-first" or "month-first".
        missing: Additional tokens that denote a missing value.
        keep_na: Whether "NA", "null" and similar tokens are always categories in a text column.
        format_option: Formats the option that a message recommends, so that each interface can
            show its own syntax.
    """

    decimal: str | None = None
    date_order: str | None = None
    missing: Sequence[str] = ()
    keep_na: bool = False
    format_option: OptionFormatter = format_keyword

    @property
    def declared_tokens(self) -> frozenset[str]:
        """The entries of `missing`, trimmed and in lowercase."""
        return frozenset(token.strip().lower() for token in self.missing)

    def get_missing_tokens(self, *, is_text: bool) -> frozenset[str]:
        """Get the tokens that denote a missing target.

        Args:
            is_text: Whether the target holds text rather than numbers.

        Returns:
            The lowercase tokens, including the empty string.
        """
        if is_text:
            default_tokens = frozenset({""}) if self.keep_na else MISSING_TOKENS
        else:
            default_tokens = NUMERIC_MISSING_TOKENS
        return default_tokens | self.declared_tokens


class CellSource(Protocol):
    """The table that cells come from: a file, or a DataFrame.

    Attributes:
        notes: Messages for the user about what was skipped or reinterpreted. Parsers append.
        accepts_options: Whether the user can set `options`, so that messages may recommend them.
    """

    notes: list[str]
    accepts_options: bool

    @property
    def options(self) -> ParseOptions: ...

    def format_location(self, line_number: int) -> str:
        """Format the position of the row with `line_number` for a message."""

    def infer_decimal_mark(self, training_mark: str | None) -> str | None:
        """Infer the mark for an ambiguous cell such as 1.234, or None if that is not possible."""
