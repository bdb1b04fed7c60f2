"""`headstart predict`."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from headstart.cli.console import print_notes
from headstart.cli.csv_output import format_cells, format_numbers, format_text_field, join_lines
from headstart.cli.inputs import load_single_target_model, open_inputs
from headstart.cli.metadata import CliMetadata
from headstart.cli.parsing.roles import resolve_column
from headstart.cli.paths import attribute_errors_to, check_output_path, check_standard_output
from headstart.io import STANDARD_STREAM
from headstart.network import write_atomically
from headstart.tables import TableModel
from headstart.tables.parsing.cells import canonicalize_value
from headstart.tables.parsing.messages import format_list, quote_value
from headstart.tables.parsing.table import ParsedTable

# About the resolution of float32, in which large batches are predicted.
_PROBABILITY_DECIMALS = 8


class _RegressionWriter:
    """Formats the predictions of a regression `model`, as the parsed flags request."""

    def __init__(self, model: TableModel, metadata: CliMetadata, arguments: Namespace) -> None:
        if arguments.probabilities or arguments.threshold is not None:
            flag = "--probabilities" if arguments.probabilities else "--threshold"
            raise ValueError(f"{flag} requires a classifier, and this is a regression model")
        if arguments.interval is not None:
            model.check_has_intervals()
        self._model = model
        self._decimals = metadata.prediction_decimals
        self._coverage = arguments.interval
        self.headings = ["prediction", *(["lower", "upper"] if self._coverage else [])]

    def predict_fields(self, features: ParsedTable) -> list[pa.Array]:
        """Return the prediction and any interval, as arrays of CSV text."""
        columns = [np.ravel(self._model.predict(features))]
        if self._coverage:
            columns.append(self._model.predict_interval(features, self._coverage))
        return [format_numbers(values, self._decimals) for values in columns]


class _ClassificationWriter:
    """Formats the predictions of a classifier `model`, as the parsed flags request."""

    def __init__(self, model: TableModel, metadata: CliMetadata, arguments: Namespace) -> None:
        if arguments.interval is not None:
            raise ValueError(
                "--interval requires a regression model, and this is a classifier; pass "
                "--probabilities for its uncertainty"
            )
        labels = metadata.class_labels or []
        self._model = model
        self._label_fields = pa.array(map(format_text_field, labels), pa.string())
        self._has_probabilities = arguments.probabilities
        self._threshold = None
        if arguments.threshold is not None:
            label, probability = arguments.threshold
            self._threshold = (_find_threshold_class(labels, label), probability)
        self.headings = ["prediction"]
        if arguments.probabilities:
            self.headings += [f"probability_{label}" for label in labels]

    def predict_fields(self, features: ParsedTable) -> list[pa.Array]:
        """Return the label and any probabilities, as arrays of CSV text."""
        probabilities = self._model.predict_proba(features)
        scores = probabilities
        if self._threshold is not None:
            index, min_probability = self._threshold
            scores = probabilities.copy()
            scores[:, index] = np.where(probabilities[:, index] >= min_probability, np.inf, -np.inf)
        fields = [self._label_fields.take(scores.argmax(axis=1))]
        if self._has_probabilities:
            fields.append(format_numbers(probabilities, _PROBABILITY_DECIMALS))
        return fields


def run_command(arguments: Namespace) -> None:
    """Write one CSV row of predictions for each row of a table.

    Args:
        arguments: The parsed flags of `predict`.
    """
    output_path = _resolve_output_path(arguments)
    model = load_single_target_model(arguments.model)
    metadata = CliMetadata.from_model(model)
    writer_class = _RegressionWriter if metadata.class_labels is None else _ClassificationWriter
    writer = writer_class(model, metadata, arguments)
    with (
        open_inputs(model, arguments, require_target=False) as inputs,
        _open_output(output_path) as output,
    ):
        id_indices = [resolve_column(inputs.table, column, "--id") for column in arguments.id]
        id_names = [inputs.table.column_names[index] for index in dict.fromkeys(id_indices)]
        if duplicate_names := [name for name in id_names if name in writer.headings]:
            raise ValueError(
                f"--id {format_list(duplicate_names)} has the name of an output column; rename it"
            )
        # The header is written with the first batch, so that an early error produces no output.
        pending_header = ",".join(map(format_text_field, [*id_names, *writer.headings])) + "\n"
        for features, chunk in inputs.iter_batches():
            id_fields = [format_cells(chunk.columns[index]) for index in dict.fromkeys(id_indices)]
            lines = join_lines([*id_fields, *writer.predict_fields(features)])
            output.write((pending_header + lines).encode())
            pending_header = ""
        output.write(pending_header.encode())


def _find_threshold_class(labels: list[str], label: str | None) -> int:
    """Return the index of `label` in `labels`; by default, the second of two classes."""
    if label is None and len(labels) == 2:
        print_notes(
            [
                f"--threshold applies to the probability of {quote_value(labels[1])}; pass "
                "--threshold LABEL=PROBABILITY to select the class"
            ]
        )
        return 1
    if label in labels:
        return labels.index(label)
    keys = list(map(canonicalize_value, labels))
    if label is None or keys.count(canonicalize_value(label)) != 1:
        raise ValueError(
            f"--threshold must be LABEL=PROBABILITY, with one of the labels {format_list(labels)}"
        )
    return keys.index(canonicalize_value(label))


def _resolve_output_path(arguments: Namespace) -> str | None:
    """Validate the destination, and return its path, or None for standard output."""
    path = arguments.out_path
    if path in (None, STANDARD_STREAM, "/dev/stdout"):
        check_standard_output(arguments.in_path)
        return None
    if not (Path(path).is_char_device() or Path(path).is_fifo()):
        protected_paths = {"the input": arguments.in_path, "the model": arguments.model}
        check_output_path("-o", path, protected_paths)
    return path


@contextmanager
def _open_output(path: str | None) -> Iterator[BinaryIO]:
    """Open `path` for an atomic write, or standard output if it is None."""
    if path is None:
        yield sys.stdout.buffer
        return
    with (
        attribute_errors_to(path),
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        yield file
