"""The preprocessor for DataFrames and dense arrays."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from headstart.tables.parsing.frames import FrameSource
from headstart.tables.parsing.options import CellSource
from headstart.tables.parsing.table import ParsedColumn, ParsedTable
from headstart.tables.preprocessing import inputs
from headstart.tables.preprocessing.association import TargetProbe
from headstart.tables.preprocessing.column import Column, count_packed_bytes
from headstart.tables.preprocessing.inference import infer_columns
from headstart.tables.preprocessing.piecewise_linear import PiecewiseLinearEncoder
from headstart.tables.preprocessing.ranges import FeatureRanges
from headstart.tables.preprocessing.scaling import RobustScaler
from headstart.tables.preprocessing.schema import ColumnReader, Schema, TableParser
from headstart.tables.preprocessing.target_scores import ScoreTargets, fit_target_scores
from headstart.tables.warnings import warn_about_data

# Numbers are scaled in cache-sized chunks of rows. Column-major data needs longer chunks to be
# read sequentially.
_CHUNK_ELEMENTS = 2**16
_MIN_ROW_MAJOR_CHUNK_ROWS = 8
_MIN_COLUMN_MAJOR_CHUNK_ROWS = 512
# A binary feature counts as one effective feature once a tenth of the rows set it.
_EFFECTIVE_FEATURES_PER_FREQUENCY = 10
# The rounding error allowed in the sum of a column's category frequencies.
_FREQUENCY_SUM_TOLERANCE = 1e-5


@dataclass(frozen=True)
class EncodedTable:
    """Preprocessed rows in compact form. Indexing expands them to float32 features.

    Attributes:
        preprocessor: Defines the expansion.
        scaled_numbers: Shape (row_count, numeric_feature_count).
        packed_bits: The missing indicators, then each column's binary features, shape
            (row_count, byte_count).
        raw_numbers: For new rows, the `numbers` that `_scale_and_pack` received.
    """

    preprocessor: "TablePreprocessor"
    scaled_numbers: np.ndarray
    packed_bits: np.ndarray
    raw_numbers: Any = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scaled_numbers), self.preprocessor.feature_count

    def __getitem__(self, row_indices: Any) -> np.ndarray:
        preprocessor = self.preprocessor
        numbers = self.scaled_numbers[row_indices]
        if preprocessor.feature_count == numbers.shape[1]:
            return numbers
        features = np.empty((preprocessor.feature_count, len(numbers)), np.float32)
        features[: numbers.shape[1]] = numbers.T
        binary_start = preprocessor._expand_numbers(features)
        if binary_start < preprocessor.feature_count:
            bits = np.unpackbits(self.packed_bits[row_indices], axis=1).T[preprocessor.bit_indices]
            binary_features = features[binary_start:]
            np.subtract(bits, preprocessor.binary_means[:, None], out=binary_features)
            for feature_slice, is_unseen in self._unseen_categories:
                binary_features[feature_slice, is_unseen[row_indices]] = 0
        return features.T

    def scale_without_clipping(self, row_indices: np.ndarray) -> np.ndarray:
        """Return those rows of `scaled_numbers` as they were before clipping. NaN is missing."""
        preprocessor = self.preprocessor
        if isinstance(self.raw_numbers, list):
            numbers = _stack_rows(self.raw_numbers, row_indices, len(row_indices))
        else:
            numbers = self.raw_numbers[row_indices][:, preprocessor._numeric_column_indices]
        with np.errstate(over="ignore"):
            return (numbers - preprocessor.scaler.center) * preprocessor.scaler.gain

    @cached_property
    def _unseen_categories(self) -> list[tuple[slice, np.ndarray]]:
        """For each one-hot column with unseen values, its binary features and a mask of the rows.

        If every training row set one of a column's features, the weights were never fitted to a
        row that sets none. Such a row gets the features' means instead.
        """
        feature_slices, byte_ranges = self.preprocessor._exhaustive_one_hot_columns
        if not feature_slices:
            return []
        # The last range may end at the last byte, which `reduceat` expresses by omitting the end.
        edges = byte_ranges[byte_ranges < self.packed_bits.shape[1]]
        is_unseen = np.bitwise_or.reduceat(self.packed_bits, edges, axis=1)[:, ::2] == 0
        indices = np.flatnonzero(is_unseen.any(axis=0))
        return [(feature_slices[index], is_unseen[:, index]) for index in indices]


@dataclass(frozen=True)
class TablePreprocessor:
    """Maps a table to the network's input features.

    The features are, in order: scaled numbers, the softsign of each heavy-tailed number, the
    piecewise-linear encodings, then centered binary features.

    Attributes:
        columns: The fitted type of each input column.
        has_names: Whether the training table had column names.
        schema: The columns' formats and distribution.
        scaler: Scales the numeric features.
        piecewise_encoder: Expands some of the scaled numbers.
        binary_means: The frequency of each binary feature, shape (binary_feature_count,).
    """

    columns: list[Column]
    has_names: bool
    schema: Schema
    scaler: RobustScaler
    piecewise_encoder: PiecewiseLinearEncoder
    binary_means: np.ndarray

    @classmethod
    def fit(
        cls,
        X: Any,
        sample_indices: np.ndarray,
        probe: TargetProbe,
        score_targets: ScoreTargets | None,
        *,
        expand: bool,
        incremental: bool,
    ) -> tuple["TablePreprocessor", EncodedTable]:
        """Fit a preprocessor, with an empty piecewise-linear encoder.

        Args:
            X: A DataFrame, array or `ParsedTable`, shape (row_count, column_count). All rows
                determine the columns' types and ranges.
            sample_indices: The rows that determine the scales and frequencies.
            probe: Tests against the target before anything is discarded.
            score_targets: If given, text and rare categories get target scores.
            expand: Whether a heavy-tailed number may get a second feature.
            incremental: Whether more rows will follow.

        Returns:
            The preprocessor, and `X` transformed by it.
        """
        parsed, columns = infer_columns(inputs.parse_training_table(X), probe, incremental)
        cross_fitted: dict[int, list[np.ndarray]] = {}
        if score_targets is not None:
            columns, cross_fitted = fit_target_scores(columns, parsed.columns, score_targets)
        numbers, bits = _encode_columns(columns, parsed.columns, cross_fitted)
        minimums = np.array([np.fmin.reduce(values) for values in numbers], np.float64)
        maximums = np.array([np.fmax.reduce(values) for values in numbers], np.float64)
        _check_finite(columns, np.isinf(minimums) | np.isinf(maximums))
        samples = _stack_rows(numbers, sample_indices, len(sample_indices))
        with np.errstate(over="ignore"):
            scaler = RobustScaler.fit(
                samples, minimums, maximums, expand=expand, incremental=incremental
            )

        piecewise_encoder = PiecewiseLinearEncoder.fit(samples, np.arange(0))
        schema = Schema.fit(parsed, columns, incremental)
        uncentered = cls(columns, parsed.has_names, schema, scaler, piecewise_encoder, np.empty(0))
        table = uncentered._scale_and_pack(
            numbers if parsed.matrix is None else parsed.matrix, bits, parsed.row_count
        )
        sample_bits = np.unpackbits(table.packed_bits[sample_indices], axis=1)
        binary_means = sample_bits[:, uncentered.bit_indices].mean(axis=0).astype(np.float32)
        preprocessor = replace(uncentered, binary_means=binary_means)
        return preprocessor, replace(table, preprocessor=preprocessor, raw_numbers=None)

    @cached_property
    def feature_count(self) -> int:
        return (
            len(self.scaler.center)
            + len(self.scaler.heavy_tail_indices)
            + self.piecewise_encoder.feature_count
            + len(self.bit_indices)
        )

    @property
    def effective_feature_count(self) -> float:
        """The number of features, without expansions, and with rare binary ones discounted."""
        binary_counts = np.minimum(_EFFECTIVE_FEATURES_PER_FREQUENCY * self.binary_means, 1)
        return len(self.scaler.center) + float(binary_counts.sum())

    @property
    def has_piecewise_features(self) -> bool:
        return self.piecewise_encoder.feature_count > 0

    @cached_property
    def missing_indicator_indices(self) -> np.ndarray:
        """The numeric features that have a missing indicator."""
        return np.flatnonzero(
            [is_set for column in self.columns for is_set in column.missing_indicator_mask]
        )

    @property
    def feature_columns(self) -> np.ndarray:
        """The index of the column that each feature comes from, shape (feature_count,)."""
        indices = np.arange(len(self.columns))
        numeric = indices.repeat([column.numeric_feature_count for column in self.columns])
        derived_indices = (
            self.scaler.heavy_tail_indices,
            self.piecewise_encoder.source_indices,
            self.missing_indicator_indices,
        )
        binary = indices.repeat([column.binary_feature_count for column in self.columns])
        return np.concatenate([numeric, numeric[np.concatenate(derived_indices)], binary])

    @cached_property
    def bit_indices(self) -> np.ndarray:
        """Each binary feature's index in the packed bits, where each column starts a new byte."""
        bit_counts = [column.binary_feature_count for column in self.columns]
        indices: list[int] = []
        start = 0
        for bit_count in (len(self.missing_indicator_indices), *bit_counts):
            indices += range(start, start + bit_count)
            start += 8 * count_packed_bytes(bit_count)
        return np.array(indices, np.int64)

    @cached_property
    def _exhaustive_one_hot_columns(self) -> tuple[list[slice], np.ndarray]:
        """The columns in which every training row set one binary feature.

        Returns:
            The binary features of each, and the start and stop of its packed bytes, shape
            (column_count, 2).
        """
        feature_slices = []
        stop = len(self.missing_indicator_indices)
        for column in self.columns:
            feature_slice = slice(stop, stop + column.binary_feature_count)
            stop = feature_slice.stop
            frequency_sum = self.binary_means[feature_slice].sum() if column.is_one_hot else 0
            if frequency_sum > 1 - _FREQUENCY_SUM_TOLERANCE:
                feature_slices.append(feature_slice)
        byte_ranges = [self.bit_indices[each][[0, -1]] // 8 + [0, 1] for each in feature_slices]
        return feature_slices, np.array(byte_ranges)

    @cached_property
    def _reader(self) -> ColumnReader:
        return ColumnReader(self.columns, self.schema)

    @cached_property
    def _numeric_column_indices(self) -> np.ndarray | slice | None:
        """The used columns, or None unless each is one number that needs no parsing."""
        has_tokens = any(column.binary_feature_count for column in self.columns)
        if has_tokens or not self._reader.plain_indices.issuperset(self._reader.used_indices):
            return None
        is_used = np.array([column.is_used for column in self.columns])
        return slice(None) if is_used.all() else np.flatnonzero(is_used)

    @cached_property
    def ranges(self) -> FeatureRanges:
        """The training range of the columns' values. It is valid if `schema` has a profile."""
        return FeatureRanges.from_columns(self.columns, self.scaler)

    def _expand_numbers(self, features_t: np.ndarray) -> int:
        """Fill in the features that derive from the scaled numbers, and return where they end.

        Args:
            features_t: Shape (feature_count, row_count), starting with the scaled numbers.
        """
        softsign_start = len(self.scaler.center)
        piecewise_start = softsign_start + len(self.scaler.heavy_tail_indices)
        binary_start = piecewise_start + self.piecewise_encoder.feature_count
        if softsign_start < piecewise_start:
            self.scaler.apply_softsign(features_t, features_t[softsign_start:piecewise_start])
        if piecewise_start < binary_start:
            self.piecewise_encoder.transform(features_t, features_t[piecewise_start:binary_start])
        return binary_start

    def replace_numbers(self, features: np.ndarray, indices: np.ndarray, values: Any) -> np.ndarray:
        """Return a copy of `features` with other scaled numbers, and what derives from them.

        Args:
            features: Shape (row_count, feature_count).
            indices: The numeric features to replace.
            values: A scalar, or shape (row_count, len(indices)).
        """
        features_t = features.T.copy()
        features_t[indices] = np.transpose(values)
        self._expand_numbers(features_t)
        return features_t.T

    def create_parser(self, source: CellSource) -> TableParser:
        """Return a parser that converts the chunks of `source` to arguments for `transform`."""
        return TableParser(self._reader, source)

    def transform(self, X: Any) -> EncodedTable:
        """Preprocess rows, with one `DataWarning` if they differ from the training table.

        Args:
            X: A DataFrame, array or sparse matrix, shape (row_count, column_count). Columns are
                matched by name if both it and the training table have names, else by position.
                A `ParsedTable` comes from `create_parser`, whose caller reports the differences.

        Returns:
            Features of shape (row_count, feature_count).
        """
        if isinstance(X, ParsedTable):
            return self._scale_and_pack(*_encode_columns(self.columns, X.columns), X.row_count)
        source = FrameSource()
        parser = self.create_parser(source)
        row_count = X.shape[0]
        expects_numbers = self._numeric_column_indices is not None
        X = inputs.align_columns(
            X, self.columns, self._reader.names, self._label_kind, expects_numbers
        )
        if expects_numbers and inputs.is_numeric_array(X):
            parser.inspect_matrix(X, self._numeric_column_indices)
            table = self._scale_and_pack(X, [], row_count)
        else:
            column_values = X if isinstance(X, list) else inputs.split_prediction_columns(X)
            table = self.transform(parser.parse_chunk(column_values, np.arange(row_count)))
        warn_about_data([*source.notes, *parser.list_notes(), *parser.list_drift_messages()])
        return table

    @property
    def _label_kind(self) -> inputs.LabelKind:
        if self.has_names:
            return "name"
        return "integer" if self.schema.has_integer_labels else "position"

    def _scale_and_pack(self, numbers: Any, bits: list[np.ndarray], row_count: int) -> EncodedTable:
        """Scale the numeric features, and prepend their missing indicators to the bits.

        Args:
            numbers: One array of shape (row_count,) per numeric feature, or the user's numeric
                array of shape (row_count, column_count), dropped columns included.
            bits: Each column's packed binary features, shape (row_count, byte_count).
            row_count: The number of rows.
        """
        indicator_indices = self.missing_indicator_indices
        scaled = np.empty((row_count, len(self.scaler.center)), np.float32)
        indicators = np.zeros((row_count, count_packed_bytes(len(indicator_indices))), np.uint8)
        is_row_major = not isinstance(numbers, list) and numbers.flags.c_contiguous
        min_rows = _MIN_ROW_MAJOR_CHUNK_ROWS if is_row_major else _MIN_COLUMN_MAJOR_CHUNK_ROWS
        chunk_rows = max(min_rows, _CHUNK_ELEMENTS // max(1, scaled.shape[1]))
        for start in range(0, row_count, chunk_rows):
            row_slice = slice(start, start + chunk_rows)
            scaled_chunk = scaled[row_slice]
            if isinstance(numbers, list):
                chunk = _stack_rows(numbers, row_slice, len(scaled_chunk))
            else:
                chunk = numbers[row_slice, self._numeric_column_indices]
            with np.errstate(over="ignore"):
                self.scaler.transform(chunk, scaled_chunk)
            if not np.isfinite(chunk).all():
                _check_finite(self.columns, np.isinf(chunk).any(axis=0))
                is_missing = np.isnan(chunk)
                scaled_chunk[is_missing] = 0
                indicators[row_slice] = np.packbits(is_missing[:, indicator_indices], axis=1)
        packed_bits = np.hstack([indicators, *bits]) if bits else indicators
        return EncodedTable(self, scaled, packed_bits, numbers)


def _encode_columns(
    columns: list[Column],
    column_values: list[ParsedColumn],
    cross_fitted: dict[int, list[np.ndarray]] | None = None,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return every unscaled numeric feature, and each column's packed binary features.

    `cross_fitted` has, by column index, numeric features to use instead of encoding the values.
    """
    numbers = []
    bits = []
    for index, (column, values) in enumerate(zip(columns, column_values, strict=True)):
        if cross_fitted and index in cross_fitted:
            numbers += cross_fitted[index]
        elif column.numeric_feature_count:
            numbers += column.encode_numeric(values)
        if column.binary_feature_count:
            bits.append(column.encode_binary(values))
    return numbers, bits


def _stack_rows(numbers: list[np.ndarray], row_indices: Any, row_count: int) -> np.ndarray:
    """Gather `row_indices` of each vector into a float64 matrix, (row_count, len(numbers))."""
    selected = [values[row_indices] for values in numbers]
    return np.array(selected, np.float64).reshape(-1, row_count).T


def _check_finite(columns: list[Column], is_infinite: np.ndarray) -> None:
    """Raise `ValueError`, naming the column, if `is_infinite` is set for any numeric feature."""
    if is_infinite.any():
        names = [column.name for column in columns for _ in range(column.numeric_feature_count)]
        raise ValueError(
            f"Column {names[is_infinite.argmax()]!r} contains infinity. Replace it with a number, "
            "or leave those values empty."
        )
