"""The base class of the two estimators."""

import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_regressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from headstart.core.losses import Task
from headstart.methods import Method
from headstart.network.format import (
    create_pickle_state,
    decode_method,
    encode_method,
    upgrade_pickle_state,
)
from headstart.network.model_file import Record, StrPath
from headstart.sklearn.fitted import FittedAttributes
from headstart.sklearn.parameters import create_settings
from headstart.tables import Settings, TableModel, diagnostics
from headstart.tables.checkpoint import decode_incremental_state, encode_incremental_state
from headstart.tables.data import validate_sample_weight
from headstart.tables.format import decode_model_pickle, encode_model_pickle
from headstart.tables.incremental import IncrementalState
from headstart.tables.migration import migrate_incremental_state
from headstart.tables.model import ValidationData
from headstart.tables.preprocessing.inputs import has_column_names, is_sparse, to_table
from headstart.tables.warnings import warn_about_data

_JSON_PARAMETER_TYPES = str | int | float | np.number | np.bool_ | tuple | list


class _FitInputs(NamedTuple):
    """The validated data of one call, in the order that `TableModel.prepare_data` takes."""

    X: Any
    y: Any
    sample_weight: Any
    validation_data: ValidationData | None


@dataclass(eq=False, repr=False)
class BaseMLP(FittedAttributes, BaseEstimator):
    """The parameters are scikit-learn's. One that is None or "auto" is chosen from the data."""

    hidden_layer_sizes: Any = "auto"
    activation: str = "auto"
    _: KW_ONLY
    n_estimators: int | str = "auto"
    solver: str = "auto"
    init: str | Method = "auto"
    alpha: float | None = None
    dropout: float | None = None
    batch_size: int | str = "auto"
    learning_rate: str = "auto"
    learning_rate_init: float | None = None
    power_t: float = 0.5
    max_iter: int | None = None
    max_fun: int | None = None
    shuffle: bool = True
    random_state: Any = None
    tol: float | None = None
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float | None = None
    nesterovs_momentum: bool | None = None
    beta_1: float | None = None
    beta_2: float | None = None
    epsilon: float | None = None
    early_stopping: bool | str = "auto"
    validation_fraction: float | None = None
    n_iter_no_change: float | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __getstate__(self) -> Record:
        attributes = dict(super().__getstate__())
        model = attributes.pop("model_", None)
        incremental_state = attributes.pop("_incremental_state", None)
        if "init" in attributes:
            attributes["init"] = encode_method(attributes["init"])
        return create_pickle_state(
            attributes=attributes,
            model=model and encode_model_pickle(model),
            incremental=incremental_state and encode_incremental_state(incremental_state, model),
        )

    def __setstate__(self, state: Record) -> None:
        state = upgrade_pickle_state(state, _migrate_estimator)
        super().__setstate__(state["attributes"])
        self.init = decode_method(self.init)
        if state["model"] is not None:
            self.model_ = decode_model_pickle(TableModel, state["model"])
            record = state["incremental"]
            self._incremental_state = record and decode_incremental_state(record, self.model_)

    def _get_task(self, y: np.ndarray) -> Task:
        """Return the task for the validated `y`, or raise if this estimator cannot fit it."""
        raise NotImplementedError

    def _compute_class_weights(self, y: np.ndarray, y_train: np.ndarray, classes: Any) -> Any:
        """Return the weight that each row's label gives it, shape (n_samples,), or None.

        Args:
            y: The labels to weight.
            y_train: The training labels, whose frequencies "balanced" uses.
            classes: Every label, or None for those in `y_train`.
        """
        return None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Fit the preprocessing and train the networks.

        Args:
            X: A DataFrame, array or sparse matrix, shape (n_samples, n_features).
            y: Shape (n_samples,) or (n_samples, n_outputs).
            sample_weight: Non-negative, shape (n_samples,).
            groups: Labels of shape (n_samples,). The rows of a group stay on one side of every
                validation split.
            X_val: Validation rows to use instead of splitting some off from `X`.
            y_val: Their targets.

        Returns:
            The estimator. After an error it is unchanged.
        """
        resumes = self.warm_start and hasattr(self, "model_")
        settings, inputs = self._validate_fit_arguments(X, y, sample_weight, X_val, y_val, resumes)
        if resumes:
            model = self.model_.replace_settings(settings)
            data = model.prepare_additional_data(*inputs, groups=groups)
        else:
            model = TableModel(settings)
            data = model.prepare_data(*inputs, groups=groups, resumable=self.warm_start)
        # With warm_start, a later call validates on the same rows, so they must stay unseen.
        model.train(data, refit=not self.warm_start)
        self._set_model(model)
        notes = [] if resumes else _list_preprocessing_notes(model)
        warn_about_data([*notes, *diagnostics.list_score_warnings(model)])
        if model.log.reached_limit and not settings.is_preconditioned:
            message = f"Training had not converged after {self.n_iter_} epochs. Raise max_iter."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _partial_fit(
        self, X: Any, y: Any, sample_weight: Any, X_val: Any, y_val: Any, classes: Any = None
    ) -> Self:
        model = getattr(self, "model_", None)
        settings, inputs = self._validate_fit_arguments(
            X, y, sample_weight, X_val, y_val, model is not None, classes
        )
        state = getattr(self, "_incremental_state", None) or IncrementalState()
        self._set_model(state.partial_fit(model, settings, *inputs, classes), state)
        if model is None or self.model_.preprocessor is not model.preprocessor:
            warn_about_data(_list_preprocessing_notes(self.model_))
        return self

    def _check_incremental_solver(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError("The lbfgs solver needs all rows at once: it has no partial_fit.")
        return True

    def _validate_fit_arguments(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        X_val: Any,
        y_val: Any,
        resumes: bool,
        classes: Any = None,
    ) -> tuple[Settings, _FitInputs]:
        """Convert the parameters and the arguments of `fit` or `partial_fit`.

        If the call `resumes` training, `X` must match the table that the model was fitted on.
        """
        if (X_val is None) != (y_val is None):
            raise ValueError("Pass both X_val and y_val, or neither.")
        X = self._validate_table(X) if resumes else to_table(X)
        targets: Any = self._validate_targets(y)
        task = self._get_task(targets)
        settings = create_settings(self.get_params(deep=False), task, X_val is not None)
        validation_data = None
        if X_val is not None:
            y_val = self._validate_targets(y_val)
            validation_data = (X_val, y_val, self._compute_class_weights(y_val, targets, classes))
        class_weights = self._compute_class_weights(targets, targets, classes)
        if class_weights is not None and sample_weight is not None:
            sample_weight = class_weights * validate_sample_weight(sample_weight, len(targets))
        elif class_weights is not None:
            sample_weight = class_weights
        if isinstance(y, pd.Series):  # The model file records its name.
            targets = pd.Series(targets, name=y.name)
        return settings, _FitInputs(X, targets, sample_weight, validation_data)

    def _validate_targets(self, y: Any) -> np.ndarray:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        y = y.toarray() if is_sparse(y) else np.asarray(y)
        return column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y

    def _validate_table(self, X: Any) -> Any:
        """Check `X` against the training table. If both have names, the model matches by name."""
        if not hasattr(self, "model_"):
            check_is_fitted(self)
        X = to_table(X)
        has_names = self.model_.preprocessor.has_names
        if has_column_names(X) != has_names or not (has_names or X.shape[1] == self.n_features_in_):
            validate_data(self, X, reset=False, skip_check_array=True)
        return X

    def _set_model(
        self, model: TableModel, incremental_state: IncrementalState | None = None
    ) -> None:
        self.model_ = model
        self._incremental_state = incremental_state
        names = [column.name for column in model.columns]
        self.n_features_in_ = len(names)
        if model.preprocessor.has_names:
            self.feature_names_in_ = np.array(names, dtype=object)
        else:
            self.__dict__.pop("feature_names_in_", None)

    def predict(self, X: Any) -> np.ndarray:
        """Predict labels or values.

        Args:
            X: Shape (n_samples, n_features). A DataFrame is matched by column name.

        Returns:
            Shape (n_samples,), or (n_samples, n_outputs) if `y` had several columns.
        """
        X = self._validate_table(X)
        return self.model_.predict(X)

    def save(self, path: StrPath) -> None:
        """Write a model file to `path`, for `load` and the command line. It contains no code."""
        check_is_fitted(self)
        self.model_.metadata["parameters"] = {
            name: value
            for name, value in self.get_params(deep=False).items()
            if isinstance(value, _JSON_PARAMETER_TYPES) and value != np.inf
        }
        self.model_.save(path)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a model file.

        Args:
            path: A file that `save` or `headstart train` wrote.

        Returns:
            A fitted estimator. Parameters that were objects have their default values.
        """
        model = TableModel.load(path)
        estimator = cls()
        if model.target.loss.is_regression != is_regressor(estimator):
            raise ValueError(
                f"{path} contains a {model.task} model, which {cls.__name__} cannot load."
            )
        for name, value in model.metadata.get("parameters", {}).items():
            estimator.set_params(**{name: tuple(value) if isinstance(value, list) else value})
        estimator._set_model(model)
        return estimator


def _list_preprocessing_notes(model: TableModel) -> list[str]:
    return [*diagnostics.list_dropped_columns(model), *diagnostics.list_column_notes(model)]


def _migrate_estimator(attributes: Record) -> Record:
    """Convert the `attributes` that release 0.1.0 pickled to the current pickle state."""
    attributes = dict(attributes)
    model = attributes.pop("model_", None)  # It has already migrated itself.
    stream = attributes.pop("_stream", None)
    return create_pickle_state(
        attributes=attributes,
        model=model and encode_model_pickle(model),
        incremental=stream and migrate_incremental_state(stream),
    )
