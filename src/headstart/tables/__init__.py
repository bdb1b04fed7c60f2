"""The table model that the estimators and the command line share."""

from headstart.tables.data import TrainingData
from headstart.tables.model import TableModel
from headstart.tables.settings import Settings

__all__ = ["Settings", "TableModel", "TrainingData"]
