"""Parquet files, directories of them, and Feather files, read by Arrow."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from headstart.io.header import Layout
from headstart.io.source import Chunk, Source, compute_chunk_row_count
from headstart.tables.parsing.frames import to_cells

# Without a read buffer, or with pre-buffering, Arrow loads entire row groups into memory.
_READ_BUFFER_BYTES = 1 << 16
_UNNAMED_INDEX_PREFIX = "__index_level_"


class _ArrowSource(Source):
    """A file with an Arrow schema. Numbers, dates and durations keep their types.

    Args:
        name: The file's name in messages.
    """

    has_schema = True
    format_name = "Parquet"

    def __init__(self, name: str) -> None:
        self._name = name
        # The first conversion of a period registers pandas' extension types with Arrow.
        pa.array(pd.PeriodIndex([], freq="D"))

    @abstractmethod
    def _iter_batches(self, row_count: int) -> Iterator[pa.RecordBatch]:
        """Iterate over the rows in file order, in batches of at most `row_count`."""

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise ValueError(
                f"{self._name} cannot be read as {self.format_name} ({error}); export it again"
            ) from None

    def _select_columns(self, schema: pa.Schema, leading_names: list[str]) -> None:
        """Set the columns: without an unnamed index, and with `leading_names` first."""
        names = schema.names
        metadata = schema.pandas_metadata or {}
        self._column_indices = sorted(
            (
                index
                for index, name in enumerate(names)
                if not name.startswith(_UNNAMED_INDEX_PREFIX)
            ),
            key=lambda index: names[index] not in leading_names,
        )
        self.head_rows = [[names[index] for index in self._column_indices]]
        self.index_names = [name for name in metadata.get("index_columns", []) if name in names]
        self._categorical_names = {
            column.get("field_name")
            for column in metadata.get("columns", [])
            if column.get("pandas_type") == "categorical"
        }

    def infer_decimal_mark(self, training_mark: str | None) -> str:
        return "."

    def iter_chunks(self, layout: Layout) -> Iterator[Chunk]:
        row_offset = 0
        with self._translate_errors():
            for batch in filter(
                len, self._iter_batches(compute_chunk_row_count(layout.column_count))
            ):
                columns = []
                for index, name in zip(self._column_indices, self.head_rows[0], strict=True):
                    cells = _convert_column(batch.column(index))
                    is_categorical = name in self._categorical_names
                    columns.append(cells.dictionary_encode() if is_categorical else cells)
                yield Chunk(columns, np.arange(len(batch)) + row_offset + 1)
                row_offset += len(batch)


class ParquetSource(_ArrowSource):
    """A Parquet file, given its seekable `stream` and its `name` in messages."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        super().__init__(name)
        with self._translate_errors():
            self._file = parquet.ParquetFile(
                stream, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False
            )
        self._select_columns(self._file.schema_arrow, [])
        self.estimated_row_count = self._file.metadata.num_rows

    def _iter_batches(self, row_count: int) -> Iterator[pa.RecordBatch]:
        return self._file.iter_batches(row_count, use_threads=False)


class FeatherSource(_ArrowSource):
    """A Feather (Arrow IPC) file, given its seekable `stream` and its `name` in messages."""

    format_name = "Feather"

    def __init__(self, stream: BinaryIO, name: str) -> None:
        super().__init__(name)
        with self._translate_errors():
            self._file = pa.ipc.open_file(stream)
        self._select_columns(self._file.schema, [])
        self.estimated_row_count = 0

    def _iter_batches(self, row_count: int) -> Iterator[pa.RecordBatch]:
        for batch in map(self._file.get_batch, range(self._file.num_record_batches)):
            for start in range(0, len(batch), row_count):
                yield batch.slice(start, row_count)


class ParquetDirectorySource(_ArrowSource):
    """The Parquet files under the directory `path`, in the order of their paths.

    Directories named `key=value` become the first columns, so that none is the default target.
    """

    def __init__(self, path: str) -> None:
        from pyarrow import dataset

        super().__init__(path)
        with self._translate_errors():
            discovered = dataset.dataset(path, format="parquet", partitioning="hive")
            if not discovered.files:
                raise ValueError(f"{path} is a directory without Parquet files; pass a file")
            # Discovery uses only the first file's columns, and reads the key 007 as 7.
            schemas = [fragment.physical_schema for fragment in discovered.get_fragments()]
            schema = pa.unify_schemas(schemas, promote_options="permissive")
            keys = [name for name in discovered.schema.names if name not in schema.names]
            key_schema = pa.schema([(key, pa.string()) for key in keys])
            self._dataset = dataset.dataset(
                sorted(discovered.files),
                pa.unify_schemas([schema, key_schema]),
                format="parquet",
                partitioning=dataset.partitioning(key_schema, flavor="hive"),
                partition_base_dir=path,
            )
            self.estimated_row_count = self._dataset.count_rows()
        self._select_columns(self._dataset.schema, keys)

    def _iter_batches(self, row_count: int) -> Iterator[pa.RecordBatch]:
        for fragment in self._dataset.get_fragments():
            yield from fragment.to_batches(
                schema=self._dataset.schema, batch_size=row_count, use_threads=False
            )


def _convert_column(cells: pa.Array) -> pa.Array:
    """Keep numbers, dates, times and durations, and convert other types to their text in a CSV."""
    data_type = cells.type
    if pa.types.is_dictionary(data_type):
        return _convert_column(cells.dictionary).take(cells.indices).dictionary_encode()
    if isinstance(data_type, pa.BaseExtensionType):
        return to_cells(cells.to_pandas())
    is_number = pa.types.is_integer(data_type) or data_type in (pa.float32(), pa.float64())
    if is_number or (pa.types.is_temporal(data_type) and not pa.types.is_interval(data_type)):
        return cells
    try:
        return cells.cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # lists, structs, binary data
        return pa.nulls(len(cells), pa.string())
