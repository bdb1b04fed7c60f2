"""The commands and their flags. Imports only the standard library, so that --help is fast."""

import argparse
import math
import re
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

from headstart import __version__

# Duplicated from `headstart.network`, which imports NumPy; a test checks that they are equal.
OPTIMIZERS = ("auto", "preconditioned", "adam", "gd", "sgd", "lbfgs")
ACTIVATIONS = ("auto", "relu", "tanh", "sigmoid", "silu", "identity")
INITIALIZERS = ("auto", "ideal", "head", "lsuv", "swim", "he", "xavier", "uniform")
LOSSES = ("squared_error", "absolute_error", "poisson", "gamma")

# A larger --num_iters is more likely a typing error than intended. The docs list this limit.
_MAX_STEPS = 10_000_000
_SEPARATOR_BY_NAME = {
    "comma": ",",
    "semicolon": ";",
    "tab": "\t",
    "\\t": "\t",
    "space": "whitespace",
}
_EXAMPLES = """examples:
  headstart train -i xor.txt -n 3000 -l 2,4,1 -o xor.model
  headstart train -i houses.csv --target price -o houses.model --plot loss.png
  headstart predict -m houses.model -i new.csv > predictions.csv
  headstart evaluate -m houses.model -i test.csv --json"""


class UsageError(Exception):
    """An unknown command, or a missing or invalid flag."""


class _ArgumentParser(argparse.ArgumentParser):
    """Raises `UsageError` instead of printing the usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line.

    Args:
        argv: The arguments after the program name, or None for `sys.argv[1:]`.

    Returns:
        The flag values, with the command's name in `command`.

    Raises:
        UsageError: If the command line is invalid.
    """
    return _build_parser().parse_args(argv)


def _parse_number(text: str, number_type: type[int | float], allow_zero: bool) -> float:
    """Parse a finite, positive `number_type`, or zero if `allow_zero`."""
    try:
        value = number_type(text)
    except ValueError:
        value = math.nan
    if 0 < value < math.inf or (allow_zero and value == 0):
        return value
    sign = "non-negative" if allow_zero else "positive"
    noun = "integer" if number_type is int else "number"
    raise argparse.ArgumentTypeError(f"must be a {sign} {noun}, not {text!r}")


_parse_nonnegative_int = partial(_parse_number, number_type=int, allow_zero=True)
_parse_positive_int = partial(_parse_number, number_type=int, allow_zero=False)
_parse_nonnegative_float = partial(_parse_number, number_type=float, allow_zero=True)
_parse_positive_float = partial(_parse_number, number_type=float, allow_zero=False)


def _parse_step_count(text: str) -> float:
    step_count = _parse_positive_int(text)
    if step_count > _MAX_STEPS:
        raise argparse.ArgumentTypeError(f"must be at most {_MAX_STEPS:,}, not {text!r}")
    return step_count


def _parse_probability(text: str) -> float:
    probability = _parse_positive_float(text)
    if probability >= 1:
        raise argparse.ArgumentTypeError(f"must be above 0 and below 1, as in 0.9; not {text!r}")
    return probability


def _parse_threshold(text: str) -> tuple[str | None, float]:
    label, separator, probability = text.rpartition("=")
    return label if separator else None, _parse_probability(probability)


def _parse_layer_sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r" *[1-9]\d*( *, *[1-9]\d*)+ *", text):
        raise argparse.ArgumentTypeError(
            f"must be two or more positive integers, input layer first, as in 2,4,1; not {text!r}"
        )
    return tuple(int(size) for size in text.split(","))


def _parse_separator(text: str) -> str:
    if text in _SEPARATOR_BY_NAME:
        return _SEPARATOR_BY_NAME[text]
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise argparse.ArgumentTypeError("must be comma, semicolon, tab, space or one character")
    return text


def _parse_encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an encoding; try cp1252") from None
    return text


def _add_table_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i", "--in_path", "--in-path", required=True, metavar="TABLE",
        help="CSV or other delimited text, JSON Lines, a workbook, Parquet or Feather, "
        "compressed or not; - for standard input",
    )  # fmt: skip
    add_flag = parser.add_argument_group("file format (rarely needed)").add_argument
    add_flag(
        "--separator", type=_parse_separator, help="comma, semicolon, tab, space or one character"
    )
    add_flag("--header", action="store_true", default=None, help="the table has column names")
    add_flag("--no-header", action="store_false", dest="header", help="it has no column names")
    add_flag(
        "--skip-rows", type=_parse_nonnegative_int, default=0, metavar="N",
        help="number of rows to skip above the table",
    )  # fmt: skip
    add_flag("--decimal", choices=(".", ","), metavar="MARK", help="decimal mark: . or ,")
    add_flag("--date-order", choices=("day-first", "month-first"), help="how to parse 01/02/2024")
    add_flag(
        "--missing", action="append", default=[], metavar="TEXT",
        help="additional token that denotes a missing value; repeatable",
    )  # fmt: skip
    add_flag("--keep-na", action="store_true", help="read NA, null, etc. as text, not as missing")
    add_flag(
        "--encoding", type=_parse_encoding, default="utf-8-sig",
        help="encoding of a text file (default: UTF-8)",
    )  # fmt: skip
    add_flag("--sheet", metavar="NAME", help="workbook sheet (default: the first with a table)")


def _add_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", "--model", "--model_path", required=True, help="model file written by `train -o`"
    )


def _add_output_flag(parser: argparse.ArgumentParser, metavar: str, help_text: str) -> None:
    parser.add_argument("-o", "--out_path", "--out-path", metavar=metavar, help=help_text)


def _add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    _add_table_flags(parser)
    _add_output_flag(parser, "MODEL", "model file to write; without it, nothing is saved")
    add_flag = parser.add_argument
    add_flag(
        "--target", metavar="COLUMN",
        help="name or 1-based number of the column to predict (default: the last)",
    )  # fmt: skip
    add_flag(
        "--task", choices=("classification", "regression"), help="default: inferred from the target"
    )
    add_flag("--loss", choices=LOSSES, help="regression loss; implies --task regression")
    add_flag("--plot", metavar="FILE", help="save the loss curve (png, svg, pdf or jpg)")
    add_flag("--seed", type=_parse_nonnegative_int, default=0, help="random seed (default: 0)")
    add_flag("-q", "--quiet", action="store_true", help="print only the result")

    add_flag = parser.add_argument_group("columns").add_argument
    add_flag(
        "--ignore", action="append", default=[], metavar="COLUMN",
        help="exclude a column; repeatable",
    )  # fmt: skip
    add_flag(
        "--text", action="append", default=[], metavar="COLUMN",
        help="read a numeric column as categories; repeatable",
    )  # fmt: skip
    add_flag("--weight", metavar="COLUMN", help="column of sample weights")
    add_flag(
        "--group", metavar="COLUMN",
        help="keep rows with the same value on one side of the validation split",
    )  # fmt: skip
    add_flag("--label-case", choices=("keep", "ignore"), help="keep: a and A are different classes")

    add_flag = parser.add_argument_group("network (by default, chosen from the data)").add_argument
    add_flag(
        "-l", "--layers", type=_parse_layer_sizes, metavar="SIZES",
        help="size of every layer, input first, as in 2,4,1",
    )  # fmt: skip
    add_flag(
        "-n", "--num_iters", "--num-iters", type=_parse_step_count, metavar="N",
        help="number of optimizer steps",
    )  # fmt: skip
    add_flag(
        "-a", "--alpha", type=_parse_positive_float, metavar="RATE",
        help="learning rate; without --optimizer, selects plain gradient descent",
    )  # fmt: skip
    add_flag(
        "--n-estimators", "--n_estimators", type=_parse_positive_int, metavar="N",
        help="number of networks to average",
    )  # fmt: skip
    add_flag("--optimizer", choices=OPTIMIZERS)
    add_flag("--init", choices=INITIALIZERS, default="auto", help="weight initialization method")
    add_flag("--activation", choices=ACTIVATIONS, default="auto", help="hidden-layer activation")
    add_flag("--l2", type=_parse_nonnegative_float, metavar="LAMBDA", help="L2 weight penalty")
    add_flag(
        "--check-gradient", action="store_true",
        help="check backpropagation against a numerical gradient before training",
    )  # fmt: skip


def _add_predict_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_flag(parser)
    _add_table_flags(parser)
    _add_output_flag(parser, "CSV", "file to write (default: standard output)")
    add_flag = parser.add_argument
    add_flag(
        "--id", action="append", default=[], metavar="COLUMN",
        help="copy a column to the output; repeatable",
    )  # fmt: skip
    add_flag("-p", "--probabilities", action="store_true", help="add each class's probability")
    add_flag(
        "--threshold", type=_parse_threshold, metavar="[LABEL=]P",
        help="predict LABEL (default: the second of two classes) from probability P",
    )  # fmt: skip
    add_flag(
        "--interval", type=_parse_probability, metavar="COVERAGE",
        help="add a prediction interval with this coverage, such as 0.9",
    )  # fmt: skip


def _build_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog="headstart",
        description="Train a neural network on a table, and predict with it.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"headstart {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=summary.capitalize() + ".")

    _add_train_flags(add_command("train", "train a model on a table"))
    _add_predict_flags(add_command("predict", "write a prediction for each row of a table"))

    evaluate_parser = add_command("evaluate", "score a model on a table that has the target")
    _add_model_flag(evaluate_parser)
    _add_table_flags(evaluate_parser)
    _add_json_flag(evaluate_parser)

    info_parser = add_command("info", "describe a model file")
    _add_model_flag(info_parser)
    _add_json_flag(info_parser)

    demo_parser = add_command("demo", "compare data-driven and random initialization")
    demo_parser.add_argument(
        "--text", action="store_true", help="train a small GPT instead of a digit classifier"
    )
    demo_parser.add_argument("--plot", default="headstart-demo.png", help="default: %(default)s")
    return parser
