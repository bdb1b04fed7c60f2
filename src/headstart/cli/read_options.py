"""Translate between command-line flags and the options of `headstart.io`."""

from argparse import Namespace

from headstart.io.options import ReadOptions


def build_read_options(arguments: Namespace) -> ReadOptions:
    """Collect the file-format flags.

    Args:
        arguments: The parsed flags of `train`, `predict` or `evaluate`.

    Returns:
        Options under which the reader's messages recommend flags.
    """
    return ReadOptions(
        separator=arguments.separator,
        header=arguments.header,
        skip_rows=arguments.skip_rows,
        decimal=arguments.decimal,
        date_order=arguments.date_order,
        missing=arguments.missing,
        keep_na=arguments.keep_na,
        encoding=arguments.encoding,
        sheet=arguments.sheet,
        format_option=format_flag,
    )


def format_flag(name: str, value: object = None) -> str:
    """Format a read option as the flag that sets it.

    Args:
        name: The name of a `ReadOptions` field.
        value: The value to suggest, or None to name only the flag.

    Returns:
        Text such as "--sheet", "--no-header" or "--encoding cp1252".
    """
    flag_name = name.replace("_", "-")
    if value is False:
        return f"--no-{flag_name}"
    if value is None or value is True:
        return f"--{flag_name}"
    return f"--{flag_name} {value}"
