"""The state that `partial_fit` keeps between calls."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from headstart.core.losses import SquaredError
from headstart.network.dataset import ArrayDataset
from headstart.tables.data import append_rules, validate_sample_weight
from headstart.tables.fit_loop import FitLoop
from headstart.tables.model import TableModel, ValidationData
from headstart.tables.preprocessing.inputs import is_sparse
from headstart.tables.settings import Settings

# Fewer rows say too little about a column's scale, so until then each call refits from scratch.
_MIN_PREPROCESSOR_ROWS = 64
_MIN_POOLED_ROWS = 1000

# X, the targets and the sample weights.
WeightedRows = tuple[Any, Any, np.ndarray]


def _normalize_settings(settings: Settings) -> Settings:
    """Return `settings` without the differences that a running optimizer is independent of."""
    loss = None if settings.loss == SquaredError.name else settings.loss
    return replace(settings, seed=None, loss=loss, optimizer=settings.resolved_optimizer)


class ValidationPool:
    """The latest distinct validation batches. One small batch is too few rows to compare on."""

    def __init__(self) -> None:
        # Keyed by content, so that a batch that is passed in every epoch is stored once.
        self._batches: dict[tuple[bytes, bytes], WeightedRows] = {}

    @property
    def batches(self) -> list[WeightedRows]:
        """The batches, oldest first."""
        return list(self._batches.values())

    def add_batch(
        self, X: np.ndarray, Y: np.ndarray, sample_weight: np.ndarray | None, replace_all: bool
    ) -> bool:
        """Add a batch, and evict the oldest ones that the pool no longer needs.

        Args:
            X: Features, shape (row_count, feature_count).
            Y: Encoded targets, shape (row_count,) or (row_count, out_features).
            sample_weight: Shape (row_count,), or None.
            replace_all: Whether to evict all other batches.

        Returns:
            Whether the set of rows changed.
        """
        previous_keys = list(self._batches)
        if replace_all:
            self._batches.clear()
        if sample_weight is None:
            sample_weight = np.ones(len(Y))
        self._batches[X.tobytes(), Y.tobytes()] = (X, Y, sample_weight)
        while sum(len(targets) for _, targets, _ in self.batches[1:]) >= _MIN_POOLED_ROWS:
            del self._batches[next(iter(self._batches))]
        return list(self._batches) != previous_keys

    def to_dataset(self) -> ArrayDataset | None:
        """Return all pooled rows, or None if there are none."""
        if not self._batches:
            return None
        X, Y, sample_weight = map(np.concatenate, zip(*self.batches, strict=True))
        return ArrayDataset(X, Y, np.arange(len(Y)), sample_weight)


@dataclass
class IncrementalState:
    """Trains a model one epoch per call.

    Attributes:
        fit_loops: The loop of each member in the previous call, with its optimizer.
        exported_thetas: The weights that each gave its network, shape (parameter_count,).
        buffered_rows: All rows so far, while they are too few to fit the preprocessor on.
        validation_pool: The rows on which the best weights are chosen.
    """

    fit_loops: list[FitLoop] = field(default_factory=list)
    exported_thetas: list[np.ndarray] = field(default_factory=list)
    buffered_rows: WeightedRows | None = None
    validation_pool: ValidationPool = field(default_factory=ValidationPool)

    def get_resumable_loops(self, model: TableModel) -> list[FitLoop]:
        """Return `fit_loops`, unless the user has assigned weights of `model` since they ran."""
        thetas = (member.network.theta for member in model.members)
        return self.fit_loops if all(map(np.array_equal, thetas, self.exported_thetas)) else []

    def record_exported_weights(self, model: TableModel) -> None:
        """Remember the weights of `model`, so that a later assignment can be detected."""
        self.exported_thetas = [member.network.theta.copy() for member in model.members]

    def partial_fit(
        self,
        model: TableModel | None,
        settings: Settings,
        X: Any,
        y: Any,
        sample_weight: Any,
        validation_data: ValidationData | None,
        classes: Any,
    ) -> TableModel:
        """Train for one epoch.

        Args:
            model: The model so far, or None on the first call.
            settings: The hyperparameters. A change restarts the optimizer.
            X: A DataFrame, array or sparse matrix, shape (row_count, column_count).
            y: Shape (row_count,) or (row_count, target_count).
            sample_weight: Shape (row_count,), or None.
            validation_data: Validation rows to use instead of splitting some off.
            classes: Every label, for classification.

        Returns:
            The trained model, which may be a new object.
        """
        fit_loops = []
        if model is None or self.buffered_rows is not None:
            X, y, sample_weight = self._prepend_buffered_rows(X, y, sample_weight)
            model = TableModel(settings)
            data = model.prepare_data(
                X, y, sample_weight, validation_data, classes=classes, incremental=True
            )
            self.validation_pool = ValidationPool()
            self.buffered_rows = None
            if X.shape[0] < _MIN_PREPROCESSOR_ROWS:
                self.buffered_rows = (X.copy(), y.copy(), sample_weight)
        else:
            if _normalize_settings(settings) == _normalize_settings(model.settings):
                fit_loops = self.get_resumable_loops(model)
            else:
                model = model.replace_settings(settings)
            data = model.prepare_additional_data(
                X, y, sample_weight, validation_data, incremental=True
            )
        fit_loops = fit_loops or model.create_incremental_loops(data)

        has_new_rows = data.validation is not None and self.validation_pool.add_batch(
            *data.validation.get_batch(), replace_all=validation_data is not None
        )
        validation = self.validation_pool.to_dataset()
        for member, fit_loop in zip(model.members, fit_loops, strict=True):
            member_validation = validation and append_rules(validation, member.rules)
            if has_new_rows and member_validation is not None:
                fit_loop.reevaluate_best(member_validation)
            fit_loop.partial_fit_epoch(append_rules(data.train, member.rules), member_validation)
        model.export_incremental_weights(fit_loops)
        self.fit_loops = fit_loops
        self.record_exported_weights(model)
        return model

    def _prepend_buffered_rows(self, X: Any, y: Any, sample_weight: Any) -> WeightedRows:
        weights = np.ones(len(y))
        if sample_weight is not None:
            weights = validate_sample_weight(sample_weight, len(y)).copy()
        if self.buffered_rows is None:
            return X, y, weights
        buffered_X, buffered_y, buffered_weights = self.buffered_rows
        if is_sparse(buffered_X) or is_sparse(X):
            from scipy.sparse import csr_array, vstack

            X = vstack([csr_array(buffered_X), csr_array(X)])
        elif isinstance(buffered_X, pd.DataFrame):
            X = X[buffered_X.columns] if isinstance(X, pd.DataFrame) else X
            X = pd.concat([buffered_X, pd.DataFrame(X, columns=buffered_X.columns)])
        else:
            X = np.concatenate([buffered_X, X])
        return X, np.concatenate([buffered_y, y]), np.concatenate([buffered_weights, weights])
