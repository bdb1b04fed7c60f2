"""The classifier."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, compute_class_weight, compute_sample_weight
from sklearn.utils.metaestimators import available_if

from headstart.core.losses import Task
from headstart.sklearn.base import BaseMLP


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, BaseMLP):
    """Dense networks for classification, with the parameters of scikit-learn's `MLPClassifier`.

    X may contain text, dates, missing values and numbers of any scale. y has one label per row, or
    one column of 0 and 1 per label. Layer sizes and training length are chosen from the data.

    Args:
        n_estimators: The number of networks that are averaged.
        class_weight: A dict from label to weight, or "balanced".
        dropout: The dropout rate of the hidden layers.
        init: An initializer from `headstart.methods`, or its name.

    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> MLPClassifier(random_state=0).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    class_weight: Any = field(default=None, kw_only=True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def classes_(self) -> np.ndarray:
        classes = self.model_.classes
        return np.arange(self.n_outputs_) if classes is None else classes

    def _get_task(self, y: np.ndarray) -> Task:
        if y.dtype.kind == "f" and np.isfinite(y).all() and (y % 1).any():
            raise ValueError(
                "Unknown label type: continuous. For a continuous target use MLPRegressor; for "
                "labels, pass integers or strings."
            )
        return "multilabel" if y.ndim == 2 else "classification"

    def _compute_class_weights(self, y: np.ndarray, y_train: np.ndarray, classes: Any) -> Any:
        if self.class_weight is None:
            return None
        if y.ndim == 2:
            return compute_sample_weight(self.class_weight, y)
        labels = np.unique(y_train if classes is None else classes)
        if isinstance(self.class_weight, dict):
            # `compute_class_weight` converts a label such as "0" to an integer before the lookup.
            weights = _look_up_class_weights(self.class_weight, labels.tolist())
        else:
            weights = compute_class_weight(self.class_weight, classes=labels, y=y_train)
        return weights[pd.Index(labels).get_indexer(y)]

    @available_if(BaseMLP._check_incremental_solver)
    def partial_fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        classes: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Train for one epoch, keeping the optimizer's state between calls.

        Args:
            X: A DataFrame, array or sparse matrix, shape (n_samples, n_features).
            y: Shape (n_samples,) or (n_samples, n_outputs).
            sample_weight: Non-negative, shape (n_samples,).
            classes: Every label. Required on the first call.
            X_val: Validation rows, on which the best weights so far are chosen and calibrated.
            y_val: Their labels.
        """
        if isinstance(self.class_weight, str):
            raise ValueError(
                f"partial_fit cannot estimate class_weight={self.class_weight!r} from one batch. "
                "Pass class_weight as a dict."
            )
        if not hasattr(self, "model_"):
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes={classes!r} is not the same as before: {self.classes_!r}.")
        classes = self.classes_ if classes is None else classes
        return self._partial_fit(X, y, sample_weight, X_val, y_val, classes=classes)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict probabilities, calibrated on the validation rows if there were any.

        Args:
            X: Shape (n_samples, n_features). A DataFrame is matched by column name.

        Returns:
            Shape (n_samples, n_classes), in the order of `classes_`.
        """
        X = self._validate_table(X)
        return self.model_.predict_proba(X)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba(X)`, shape (n_samples, n_classes), all finite."""
        return np.log(self.predict_proba(X).clip(np.finfo(np.float64).tiny))


def _look_up_class_weights(class_weight: dict[Any, float], labels: list[Any]) -> np.ndarray:
    """Return the weight of each of `labels`, or 1 if it has none and no key is misspelled."""
    unweighted_labels = [label for label in labels if label not in class_weight]
    if unweighted_labels and not class_weight.keys() <= set(labels):
        raise ValueError(f"The classes, {unweighted_labels}, are not in class_weight.")
    return np.array([class_weight.get(label, 1) for label in labels], np.float64)
