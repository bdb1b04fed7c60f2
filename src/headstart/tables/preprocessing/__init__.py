"""Conversion of a table's columns to features, and of its target to training targets."""

from headstart.tables.preprocessing.column import Column
from headstart.tables.preprocessing.dense import TablePreprocessor
from headstart.tables.preprocessing.sparse import SparsePreprocessor
from headstart.tables.preprocessing.target import TargetEncoder

Preprocessor = TablePreprocessor | SparsePreprocessor

__all__ = ["Column", "Preprocessor", "SparsePreprocessor", "TablePreprocessor", "TargetEncoder"]
