"""What the command line stores in a model file about the training table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from headstart.tables import TableModel
from headstart.tables.parsing.formats import ColumnFormat

# Field name to key in the model file. Released files contain these keys, so neither a key nor its
# meaning ever changes, and a new field needs a default.
_STORED_KEYS = {
    "column_names": "order",
    "has_header": "had_header",
    "ignored_columns": "ignored",
    "excluded_columns": "excluded",
    "column_formats": "spellings",
    "missing_tokens": "missing",
    "keep_na": "keep_na",
    "class_labels": "labels",
    "prediction_decimals": "decimals",
}


@dataclass
class CliMetadata:
    """How the training table was read, and how predictions are written.

    Attributes:
        column_names: All columns in file order, including the target and ignored columns.
        has_header: Whether the training table had column names.
        ignored_columns: The columns passed to `--ignore`.
        excluded_columns: The reason for each other column that is not a feature, by name.
        column_formats: The target's format, by name. Version 1 has the features' formats too.
        missing_tokens: The tokens passed to `--missing`.
        keep_na: The value of `--keep-na`.
        class_labels: The text of each class in the training table, or None for regression.
        prediction_decimals: The decimals to round a predicted number to, or None for no rounding.
    """

    column_names: list[str] = field(default_factory=list)
    has_header: bool = True
    ignored_columns: list[str] = field(default_factory=list)
    excluded_columns: dict[str, str] = field(default_factory=dict)
    column_formats: dict[str, ColumnFormat] = field(default_factory=dict)
    missing_tokens: list[str] = field(default_factory=list)
    keep_na: bool = False
    class_labels: list[str] | None = None
    prediction_decimals: int | None = None

    def to_record(self) -> dict[str, Any]:
        """Serialize the metadata.

        Returns:
            A JSON-serializable dictionary with the model file's keys.
        """
        record = {key: getattr(self, name) for name, key in _STORED_KEYS.items()}
        record[_STORED_KEYS["column_formats"]] = {
            name: column_format.to_record() for name, column_format in self.column_formats.items()
        }
        return record

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Deserialize the metadata.

        Args:
            record: The result of `to_record`. Unknown keys are ignored.

        Returns:
            The metadata, with defaults for absent keys.
        """
        values = {name: record[key] for name, key in _STORED_KEYS.items() if key in record}
        values["column_formats"] = {
            name: ColumnFormat.from_record(format_record)
            for name, format_record in values.get("column_formats", {}).items()
        }
        return cls(**values)

    @classmethod
    def from_model(cls, model: TableModel) -> Self:
        """Read a model's metadata.

        Args:
            model: A model saved by the command line or from Python.

        Returns:
            The metadata. A model saved from Python has none, so its column names and class labels
            are derived from the model.
        """
        metadata = cls.from_record(model.metadata)
        if not metadata.column_names:
            feature_names = [column.name for column in model.columns]
            metadata.column_names = [*feature_names, get_target_name(model)]
        if metadata.class_labels is None and model.classes is not None:
            metadata.class_labels = [str(label) for label in model.classes]
        return metadata

    def get_column_format(self, name: str, default_kind: str) -> ColumnFormat:
        """Get a column's format in the training table.

        Args:
            name: The column's name.
            default_kind: The kind to assume for a model saved from Python.

        Returns:
            The stored format, or the default format of `default_kind`.
        """
        return self.column_formats.get(name) or ColumnFormat(default_kind)


def get_target_name(model: TableModel) -> str:
    """Get the name of a model's target column.

    Args:
        model: A fitted model.

    Returns:
        The name, or "target" if the model was fitted on an unnamed array.
    """
    return model.target_name or "target"
