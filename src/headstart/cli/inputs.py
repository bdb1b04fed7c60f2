"""Match a new table to the columns of a trained model, and parse it in batches."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from headstart.cli.console import print_notes
from headstart.cli.metadata import CliMetadata, get_target_name
from headstart.cli.read_options import build_read_options
from headstart.io.files import open_table
from headstart.io.source import Chunk
from headstart.io.table import TableReader
from headstart.tables import TableModel
from headstart.tables.parsing.messages import format_count, format_list
from headstart.tables.parsing.table import ParsedTable
from headstart.tables.preprocessing import TablePreprocessor

# Bounds the size of a batch's `(row_count, output_count)` prediction array.
_MAX_OUTPUTS_PER_BATCH = 2_000_000


class ModelInputs:
    """Parses a table into the features that a model was trained on.

    Args:
        model: The trained model.
        metadata: The model's command-line metadata.
        table: The open table.
        require_target: Whether the table must also contain the target column.

    Raises:
        ValueError: If the table's columns do not match the model's.
    """

    def __init__(
        self, model: TableModel, metadata: CliMetadata, table: TableReader, *, require_target: bool
    ) -> None:
        self.table = table
        self.metadata = metadata
        self._target_name = get_target_name(model)
        self._batch_size = max(1, _MAX_OUTPUTS_PER_BATCH // model.layers[-1])
        self._feature_names = [column.name for column in model.columns]
        self._preprocessor = preprocessor = model.preprocessor
        self._parser = preprocessor.create_parser(table)
        required_names = [column.name for column in model.columns if column.is_used]
        if require_target:
            required_names.append(self._target_name)
        if table.has_header and metadata.has_header and self._can_match_by_name(required_names):
            self._column_indices = self._match_by_name(required_names)
        else:
            self._column_indices = self._match_by_position(required_names)

    def iter_batches(self) -> Iterator[tuple[ParsedTable, Chunk]]:
        """Iterate over the table once, then append notes about unparsable cells to it.

        Yields:
            A batch's parsed columns, and its unparsed cells.
        """
        indices = [self._column_indices.get(name) for name in self._feature_names]
        for chunk in self.table.iter_chunks():
            cells = [None if index is None else chunk.columns[index] for index in indices]
            features = self._parser.parse_chunk(cells, chunk.line_numbers)
            if len(chunk) <= self._batch_size:
                yield features, chunk
                continue
            for start in range(0, len(chunk), self._batch_size):
                row_slice = slice(start, start + self._batch_size)
                yield features.select_rows(row_slice), chunk.slice_rows(row_slice)
        self.table.notes += self._parser.list_notes()

    def list_drift_messages(self) -> list[str]:
        """Return a message for each column whose values so far differ from those in training."""
        return self._parser.list_drift_messages()

    def get_target_cells(self, chunk: Chunk) -> pa.Array:
        """Get the target column of a batch; requires `require_target`.

        Args:
            chunk: The unparsed cells that `iter_batches` yielded.

        Returns:
            The target's cells.
        """
        return chunk.columns[self._column_indices[self._target_name]]

    def _can_match_by_name(self, required_names: list[str]) -> bool:
        """Test whether the model's names are labels, rather than the positions in an array."""
        preprocessor = self._preprocessor
        if isinstance(preprocessor, TablePreprocessor) and preprocessor.schema.has_integer_labels:
            return all(self.table.find_column(name) is not None for name in required_names)
        return preprocessor.has_names

    def _match_by_name(self, required_names: list[str]) -> dict[str, int]:
        """Map each of `required_names` to the index of the table's column with that name."""
        table = self.table
        indices = {name: table.find_column(name) for name in required_names}
        if absent_names := [name for name, index in indices.items() if index is None]:
            noun = "column" if len(absent_names) == 1 else "columns"
            message = (
                f"{table.name} lacks the {noun} {format_list(absent_names)}; "
                f"it has {format_list(table.column_names)}"
            )
            if len(absent_names) == len(required_names):
                message += "; if its first row is data, pass --no-header"
            raise ValueError(message)
        # The reader renames a duplicate "x" to "x (2)"; either could be the model's column.
        new_names = set(table.column_names) - set(self.metadata.column_names)
        if duplicate_names := [name for name in required_names if f"{name} (2)" in new_names]:
            raise ValueError(
                f"{table.name} has two columns named {format_list(duplicate_names)}; rename one"
            )
        return {name: index for name, index in indices.items() if index is not None}

    def _match_by_position(self, required_names: list[str]) -> dict[str, int]:
        """Map the training columns to indices; the target may be absent unless it is required."""
        table = self.table
        training_names = self.metadata.column_names
        names_by_count = {len(training_names): training_names}
        if self._target_name not in required_names:
            feature_names = [name for name in training_names if name != self._target_name]
            names_by_count[len(feature_names)] = feature_names

        column_count = len(table.column_names)
        while (
            column_count not in names_by_count
            and column_count > 0
            and table.is_empty_in_head[column_count - 1]
        ):
            column_count -= 1  # an empty last column comes from a trailing separator
        if column_count in names_by_count:
            return {name: index for index, name in enumerate(names_by_count[column_count])}

        headerless_table = "it has" if self.metadata.has_header else "the training table had"
        message = (
            f"{table.name} has {format_count(len(table.column_names), 'column')}, matched by "
            f"position because {headerless_table} no header; expected "
            f"{' or '.join(map(str, sorted(names_by_count)))}: {format_list(training_names)}"
        )
        if len(names_by_count) > 1:
            message += ", with or without the target"
        raise ValueError(message)


@contextmanager
def open_inputs(
    model: TableModel, arguments: Namespace, *, require_target: bool
) -> Iterator[ModelInputs]:
    """Open the input table of `predict` or `evaluate`, and print its notes on success.

    Args:
        model: The trained model. Its `--missing` and `--keep-na` apply in addition to the flags.
        arguments: The parsed flags.
        require_target: Whether the table must also contain the target column.

    Yields:
        The table, matched to the model's columns.
    """
    metadata = CliMetadata.from_model(model)
    options = build_read_options(arguments)
    options = replace(
        options,
        missing=[*metadata.missing_tokens, *options.missing],
        keep_na=metadata.keep_na or options.keep_na,
    )
    used_names = [column.name for column in model.columns if column.is_used]
    expected_names = used_names if metadata.has_header else []
    with open_table(
        arguments.in_path, options, expected_names, assume_header=metadata.has_header
    ) as table:
        inputs = ModelInputs(model, metadata, table, require_target=require_target)
        yield inputs
    print_notes(table.notes)
    print_notes(inputs.list_drift_messages(), "warning")


def load_single_target_model(path: str) -> TableModel:
    """Load a model for `predict` or `evaluate`.

    Args:
        path: The model file.

    Returns:
        The model.

    Raises:
        ValueError: If the model has several targets.
    """
    model = TableModel.load(path)
    if model.task == "multilabel" or (model.task == "regression" and model.layers[-1] > 1):
        raise ValueError(
            f"{path} predicts several targets and the command line supports one; use it from Python"
        )
    return model
