"""Replacements for scikit-learn's MLP estimators that take raw tables and need no tuning."""

from headstart.sklearn.classifier import MLPClassifier
from headstart.sklearn.regressor import MLPRegressor
from headstart.tables.warnings import DataWarning

__all__ = ["DataWarning", "MLPClassifier", "MLPRegressor"]
