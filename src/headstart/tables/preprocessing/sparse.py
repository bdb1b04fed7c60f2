"""The preprocessor for sparse matrices, which are made dense one batch at a time."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from headstart.network.architecture import MAX_IN_FEATURES
from headstart.tables.parsing.formats import PLAIN_NUMBER_FORMAT
from headstart.tables.parsing.options import CellSource
from headstart.tables.parsing.table import ParsedTable
from headstart.tables.preprocessing.column import Column
from headstart.tables.preprocessing.numeric import NumericColumn
from headstart.tables.preprocessing.schema import ColumnReader, Schema, TableParser

# A column whose largest value is below this counts as all zero.
_MIN_MAX_ABS = 1e-300
# Later values are clipped at this multiple of the training maximum.
_MAX_SCALED_ABS = 100


@dataclass(frozen=True)
class EncodedSparseMatrix:
    """A scaled float32 CSR matrix. Indexing returns dense rows."""

    matrix: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    def __getitem__(self, row_indices: Any) -> np.ndarray:
        return self.matrix[row_indices].toarray()


@dataclass(frozen=True)
class SparsePreprocessor:
    """Scales each column to [−1, 1], without centering.

    Attributes:
        gain: The factor on each column, shape (feature_count,).
    """

    gain: np.ndarray

    has_names: ClassVar[bool] = False
    has_piecewise_features: ClassVar[bool] = False

    @classmethod
    def fit(cls, X: Any) -> tuple["SparsePreprocessor", EncodedSparseMatrix]:
        """Fit to a sparse `X`, shape (row_count, feature_count). Return it transformed too."""
        if X.shape[1] > MAX_IN_FEATURES:
            raise ValueError(
                f"The sparse matrix has {X.shape[1]:,} columns, and the limit is "
                f"{MAX_IN_FEATURES:,}. Keep fewer, for example with the vectorizer's max_features "
                "or n_features."
            )
        max_abs = abs(_to_finite_csr(X)).max(axis=0).toarray().ravel()
        preprocessor = cls(1 / np.where(max_abs > _MIN_MAX_ABS, max_abs, 1))
        return preprocessor, preprocessor.transform(X)

    @property
    def feature_count(self) -> int:
        return len(self.gain)

    @property
    def effective_feature_count(self) -> float:
        return self.feature_count

    @property
    def feature_columns(self) -> np.ndarray:
        return np.arange(self.feature_count)

    @property
    def columns(self) -> list[Column]:
        return [NumericColumn(str(position)) for position in range(1, self.feature_count + 1)]

    def create_parser(self, source: CellSource) -> TableParser:
        """Return a parser that converts the chunks of `source` to arguments for `transform`."""
        schema = Schema([PLAIN_NUMBER_FORMAT] * self.feature_count)
        return TableParser(ColumnReader(self.columns, schema), source)

    def transform(self, X: Any) -> EncodedSparseMatrix:
        """Scale a sparse or dense `X`, shape (row_count, feature_count)."""
        if X.shape[1] != self.feature_count:
            raise ValueError(
                f"The table has {X.shape[1]} columns, but the model was trained on "
                f"{self.feature_count}."
            )
        if isinstance(X, ParsedTable):
            X = np.column_stack([column.numbers for column in X.columns])
        matrix = _to_finite_csr(X)
        scaled = matrix.data * self.gain[matrix.indices]
        matrix.data = scaled.clip(-_MAX_SCALED_ABS, _MAX_SCALED_ABS).astype(np.float32)
        return EncodedSparseMatrix(matrix)


def _to_finite_csr(X: Any) -> Any:
    from scipy import sparse

    matrix = sparse.csr_array(X, dtype=np.float64)
    if not np.isfinite(matrix.data).all():
        raise ValueError("The sparse matrix contains NaN or infinity. Fill or drop those values.")
    return matrix
