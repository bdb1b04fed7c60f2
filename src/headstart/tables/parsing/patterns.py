"""Regular expressions that recognize formatted numbers, dates and durations.

Separator and header detection use them to distinguish values from names; the column parsers use
them to extract the parts of a value. Each is valid in both Python's `re` and Arrow's RE2.
"""

import re

DECIMAL_MARKS = (".", ",")
CURRENCY_PATTERN = "[$€£¥₹₩₽₺₪]"

MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_YEAR_FIRST = r"\d{4}(?:[./-]\d\d?[./-]\d\d?|-\d\d)"
# With dots and a two-digit year, only 01.02.24 is a date: 1.2.24 is more likely a version.
_YEAR_LAST = r"(?:\d\d?[/-]\d\d?[/-](?:\d\d)?|\d\d?\.\d\d?\.\d\d|\d\d\.\d\d\.)\d\d"
_MONTH = rf"(?:{'|'.join(MONTH_NAMES)})(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_NAMED_MONTH = (
    rf"(?:[a-z]{{3,9}},? )??(?:(?:{_DAY}[ /-]?{_MONTH}|{_MONTH}[ /-]{_DAY}[ ,/-])[ ,/-]*"
    rf"\d\d(?:\d\d)?|{_MONTH}[ /-]\d{{4}}|\d{{4}}[ /-]{_MONTH}(?:[ /-]\d\d?)?)"
)
# Quarters, ISO weeks, months, and the weeks that pandas writes as a range of dates.
_PERIOD = (
    r"(?:19|20)\d\d[ -]?(?:q[1-4]|[wm]\d\d)|(?:q[1-4][ /-]?|\d\d?/)(?:19|20)\d\d"
    r"|\d{4}-\d\d-\d\d/\d{4}-\d\d-\d\d"
)
DATE_REGEX = re.compile(
    rf"(?i)^(?P<date>{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED_MONTH}|{_PERIOD})"
    r"(?:[ t,]+(?P<time>\d\d?(?::\d\d| ?[ap]\.?m).{0,24}|(?:\d\d){1,3}z?))?$"
)
CLOCK_DURATION_REGEX = re.compile(
    r"^(?P<sign>-?)(?:(?P<days>\d+) days?,? \+?)?(?P<first>\d{1,6}):(?P<second>\d\d(?:[.,]\d+)?)"
    r"(?::(?P<third>\d\d(?:[.,]\d+)?))?$"
)


def build_number_pattern(decimal_mark: str, unit_pattern: str) -> str:
    """Build the pattern of a number such as 1,234.5, 1,23,456, -$12, 12 kg, (5) or 5-.

    Args:
        decimal_mark: "." or ","; the other character is then a digit-group separator.
        unit_pattern: The suffixes to accept in addition to "%" and currency symbols.

    Returns:
        An anchored pattern with the groups `opening`, `prefix`, `sign`, `digits`, `exponent`,
        `suffix` and `closing`, in that order.
    """
    group = "[, '’]" if decimal_mark == "." else "[. '’]"
    mark = re.escape(decimal_mark)
    integer = rf"\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"
    return (
        rf"^(?P<opening>[(+−-]?)(?:(?P<prefix>[a-z]{{0,2}}{CURRENCY_PATTERN}) ?)?(?P<sign>[(−-]?)"
        rf"(?P<digits>(?:{integer})(?:{mark}\d+|{mark})?|{mark}\d+)(?P<exponent>(?:e[+-]?\d+)?)"
        rf" ?(?P<suffix>%|{CURRENCY_PATTERN}|{unit_pattern})?(?P<closing>[)-]?)$"
    )


_UNITLESS_NUMBER_REGEXES = {
    mark: re.compile(build_number_pattern(mark, unit_pattern="%"), re.IGNORECASE | re.ASCII)
    for mark in DECIMAL_MARKS
}


def find_valid_decimal_marks(cell: str) -> list[str]:
    """Find the decimal marks under which a cell is a number without a physical unit.

    Args:
        cell: The trimmed text of one cell.

    Returns:
        A subset of `DECIMAL_MARKS`: both for "1,234", one for "1.5", none for "abc".
    """
    cell = cell.replace("\xa0", " ").replace("\u202f", " ")
    if cell.endswith(","):
        return []
    return [mark for mark, regex in _UNITLESS_NUMBER_REGEXES.items() if regex.match(cell)]


def is_number(cell: str) -> bool:
    """Test whether a cell is a number without a physical unit.

    Args:
        cell: The trimmed text of one cell.

    Returns:
        True if it is a number under either decimal mark.
    """
    return bool(find_valid_decimal_marks(cell))


def is_date(cell: str) -> bool:
    """Test whether a cell has the syntax of a date, with or without a time.

    Args:
        cell: The trimmed text of one cell.

    Returns:
        True if it matches `DATE_REGEX`; the day and month are not range-checked.
    """
    return bool(DATE_REGEX.match(cell))
