"""Parse the target column of a training table as numbers or class labels."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from headstart.cli.parsing.labels import normalize_label
from headstart.io.table import TableReader
from headstart.tables.parsing.cells import NUMERIC_MISSING_TOKENS, to_numpy, trim_cells
from headstart.tables.parsing.durations import convert_to_seconds
from headstart.tables.parsing.formats import ColumnFormat
from headstart.tables.parsing.messages import format_list, quote_value
from headstart.tables.parsing.numbers import NumberParser
from headstart.tables.parsing.options import ParseOptions
from headstart.tables.parsing.patterns import is_number
from headstart.tables.parsing.table import ParsedColumn
from headstart.tables.parsing.text import parse_verbatim_text
from headstart.tables.preprocessing.association import TargetProbe, compute_ranks

# Up to this many distinct values are plausible as classes, whatever the row count.
_SMALL_CLASS_COUNT = 20
# Above this ratio of distinct labels to rows, the column is an identifier or free text.
_MAX_DISTINCT_LABEL_FRACTION = 0.9
# This many recurring letters in both cases suggest an alphabet, in which case may be significant.
_MIN_AMBIGUOUS_CASE_LETTERS = 3
# A token such as NA that reaches both thresholds is too frequent to drop without confirmation.
_FREQUENT_TOKEN_MIN_COUNT = 10
_FREQUENT_TOKEN_ONE_IN = 5
# Many columns are tested for a difference between spellings, so each test is strict.
_MAX_PROBED_FEATURES = 50
_MIN_CASE_Z_SCORE = 5
_BOOLEAN_LABELS = {"YES", "NO", "TRUE", "FALSE"}
# Leading zeros, or more digits than float64 represents exactly.
_NUMERIC_CODE_PATTERN = r"^(0\d+|\d{16,})$"


@dataclass
class TargetColumn:
    """The parsed target.

    Attributes:
        values: Floats or categories, one per row, with NaN for missing targets.
        cells: The trimmed text of each row.
        column_format: The format to store in the model.
    """

    values: pd.Series
    cells: pa.Array
    column_format: ColumnFormat

    def format_classes(self, classes: np.ndarray) -> list[str]:
        """Format classes as the file writes them.

        Args:
            classes: Distinct entries of `values`, shape `(class_count,)`.

        Returns:
            Each class's most frequent text, such as "TRUE" for 1.0.
        """
        if isinstance(self.values.dtype, pd.CategoricalDtype):
            return [str(label) for label in classes]
        pairs = pd.DataFrame({"value": self.values, "cell": self.cells.to_pandas()})
        pair_counts = pairs.groupby(["value", "cell"], sort=False).size()
        # In ascending order of frequency, so that the most frequent text of a value is kept.
        text_by_value = dict(pair_counts.sort_values(ascending=False, kind="stable").index[::-1])
        return [text_by_value[float(value)] for value in classes]

    def list_missing_tokens(self) -> list[str]:
        """Return the distinct texts of the rows whose target is missing."""
        return pc.unique(self.cells.filter(self.values.isna().to_numpy())).to_pylist()


def parse_target(
    table: TableReader,
    name: str,
    cells: pa.Array,
    line_numbers: np.ndarray,
    task: str | None,
    label_case: str | None,
) -> TargetColumn:
    """Parse the entire target column.

    Args:
        table: The table that contains the column; notes are appended to it.
        name: The column's name.
        cells: The cell of every row.
        line_numbers: Each cell's line number, shape `(len(cells),)`.
        task: "classification" for labels, "regression" for numbers, or None to infer the type.
        label_case: "keep" for case-sensitive labels, "ignore" for case-insensitive labels, or None
            to ignore case unless that is ambiguous.

    Returns:
        The target. If it is numeric and `task` is None, the model still infers the task.

    Raises:
        ValueError: If the cells are invalid for `task`, or ambiguous.
    """
    if pa.types.is_duration(cells.type):
        cells = pa.array(convert_to_seconds(cells), from_pandas=True)
    text = trim_cells(cells)
    if task != "classification":
        parser = _create_number_parser(name, table)
        column = parser.try_parse_cells(cells, line_numbers)
        if task == "regression" or (column is not None and not _are_numeric_labels(text, parser)):
            if column is None:
                parser = _create_number_parser(name, table)
                column = parser.parse_cells(cells, line_numbers)
            if parser.unparsable_count:
                raise ValueError(
                    f"{parser.first_unparsable} is not a number, but the target is numeric; "
                    "correct it, declare it with --missing, or pass --task classification"
                )
            return TargetColumn(pd.Series(column.numbers, name=name), text, parser.get_format())
    labels = _parse_labels(table, name, text, label_case)
    max_class_count = max(_SMALL_CLASS_COUNT, _MAX_DISTINCT_LABEL_FRACTION * labels.notna().sum())
    if task is None and len(labels.categories) > max_class_count:
        raise ValueError(
            f"the target, {quote_value(name)}, has a distinct label in nearly every row; select "
            "another column with --target, or pass --task classification to use it regardless"
        )
    column_format = ColumnFormat("text", keep_case=label_case == "keep")
    return TargetColumn(pd.Series(labels, name=name), text, column_format)


def check_label_case(target: TargetColumn, features: list[ParsedColumn]) -> None:
    """Raise `ValueError` if `features` predict which spelling of a merged label a row has.

    Args:
        target: The target, parsed without `--label-case`.
        features: The other columns, with one value per row of `target`.
    """
    if not isinstance(target.values.dtype, pd.CategoricalDtype):
        return
    label_codes = target.values.cat.codes.to_numpy()
    spellings = parse_verbatim_text(target.cells, ParseOptions())
    groups = np.where(label_codes < 0, -1, spellings.compute_groups())
    if len(pd.unique(groups)) == len(pd.unique(label_codes)):
        return
    row_indices = np.flatnonzero(label_codes >= 0)
    for column in features[:_MAX_PROBED_FEATURES]:
        if column.format.kind == "date":
            continue  # spelling habits change over time
        responses = column.compute_groups() if column.is_text else compute_ranks(column.numbers)
        if (
            TargetProbe(responses, row_indices).score_groups(groups, label_codes)
            > _MIN_CASE_Z_SCORE
        ):
            pairs = pd.DataFrame(
                {"label": label_codes, "key": np.array(spellings.keys)[spellings.codes]}
            )
            variants = pairs.iloc[row_indices].drop_duplicates().groupby("label")["key"].agg(list)
            raise ValueError(
                f"the target, {quote_value(target.values.name)}, has labels that differ only in "
                f"case, such as {format_list(max(variants, key=len))}, and the other columns tell "
                "them apart; pass --label-case keep if they are different classes, or "
                "--label-case ignore"
            )


def _create_number_parser(name: str, table: TableReader) -> NumberParser:
    parser = NumberParser(name, table)
    parser.accepts_bounds = False  # the true value of a censored target is unknown
    return parser


def _are_numeric_labels(text: pa.Array, parser: NumberParser) -> bool:
    """Test whether cells that `parser` accepted are codes (007) or categories (1, 2, 3+)."""
    if pc.any(pc.match_substring_regex(text, _NUMERIC_CODE_PATTERN)).as_py():
        return len(pc.unique(text)) <= max(len(text) / 2, _SMALL_CLASS_COUNT)
    has_nonnumeric_text = bool(parser.unparsable_count or parser.unit)
    return has_nonnumeric_text and len(pc.unique(text)) <= _SMALL_CLASS_COUNT


def _parse_labels(
    table: TableReader, name: str, text: pa.Array, label_case: str | None
) -> pd.Categorical:
    """Map each cell to the most frequent variant of its label, or to NaN if it is missing.

    The arguments are those of `parse_target`, with `text` the trimmed cells.
    """
    encoded = text.dictionary_encode()
    variants = encoded.dictionary.to_pylist()
    codes = to_numpy(encoded.indices)
    variant_counts = Counter(dict(zip(variants, np.bincount(codes).tolist(), strict=True)))
    missing_labels = _find_missing_labels(table, name, variant_counts)

    keys = {
        variant: normalize_label(variant, keep_case=label_case == "keep")
        for variant in variants
        if variant not in missing_labels
    }
    label_by_key: dict[str, str] = {}
    for variant, _ in variant_counts.most_common():
        if variant in keys:
            label_by_key.setdefault(keys[variant], variant)
    if merged := [variant for variant, key in keys.items() if label_by_key[key] != variant]:
        example_variant = quote_value(merged[0])
        example_label = quote_value(label_by_key[keys[merged[0]]])
        letter_count = sum(len(variant) == 1 and variant_counts[variant] > 1 for variant in merged)
        if label_case is None and letter_count >= _MIN_AMBIGUOUS_CASE_LETTERS:
            raise ValueError(
                f"the target, {quote_value(name)}, has labels that differ only in case, such as "
                f"{example_variant} and {example_label}; pass --label-case keep if they are "
                "different classes, or --label-case ignore"
            )
        table.notes.append(
            f"read the label {example_variant} as {example_label}"
            + (f", and merged {len(merged) - 1} more" if len(merged) > 1 else "")
            + ("" if label_case else "; --label-case keep makes labels case-sensitive")
        )
    labels = pd.Categorical([label_by_key.get(keys.get(variant, "")) for variant in variants])
    return labels.take(codes)


def _find_missing_labels(table: TableReader, name: str, cell_counts: Counter[str]) -> set[str]:
    """Find the cells that denote a missing target, given that NA or None may be a class.

    Args:
        table: The table whose options list the missing-value tokens.
        name: The target's name in messages.
        cell_counts: The row count of each distinct trimmed cell.

    Returns:
        A subset of the keys of `cell_counts`.

    Raises:
        ValueError: If a default missing-value token is frequent enough to be a class.
    """
    options = table.options
    labels = [cell for cell in cell_counts if cell.lower() not in NUMERIC_MISSING_TOKENS]
    is_text = options.keep_na or not (labels and all(map(is_number, labels)))
    missing_tokens = options.get_missing_tokens(is_text=is_text)
    missing_labels = {cell for cell in cell_counts if cell.lower() in missing_tokens}
    declared_tokens = {"", *(token.strip().lower() for token in options.missing)}
    ambiguous = {cell for cell in missing_labels if is_text and cell.lower() not in declared_tokens}

    # Among uppercase codes such as EU and APAC, NA is a code too.
    are_codes = len(labels) > 0 and all(re.fullmatch("[A-Z]{2,5}", label) for label in labels)
    if "NA" in ambiguous and are_codes and _BOOLEAN_LABELS.isdisjoint(labels):
        return missing_labels - {"NA"}
    frequent_count = max(_FREQUENT_TOKEN_MIN_COUNT, cell_counts.total() / _FREQUENT_TOKEN_ONE_IN)
    for cell in sorted(ambiguous):
        if cell_counts[cell] >= frequent_count:
            raise ValueError(
                f"{quote_value(cell)} occurs in {cell_counts[cell]:,} rows of the target, "
                f"{quote_value(name)}; pass --keep-na if it is a label, or "
                f"--missing {quote_value(cell)} to drop those rows"
            )
    return missing_labels
