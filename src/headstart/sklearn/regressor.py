"""The regressor."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from headstart.core.losses import REGRESSION_LOSSES, Task
from headstart.network.checks import check_choice
from headstart.sklearn.base import BaseMLP


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, BaseMLP):
    """Dense networks for regression, with the parameters of scikit-learn's `MLPRegressor`.

    X may contain text, dates, missing values and numbers of any scale. y has one column or several,
    of any scale. Layer sizes and training length are chosen from the data.

    Args:
        n_estimators: The number of networks that are averaged.
        loss: "squared_error", "poisson", "gamma" or "absolute_error".
        dropout: The dropout rate of the hidden layers.
        init: An initializer from `headstart.methods`, or its name.

    >>> from sklearn.datasets import make_friedman1
    >>> X, y = make_friedman1(1000, random_state=0)
    >>> MLPRegressor(random_state=0).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    loss: str = field(default="squared_error", kw_only=True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _get_task(self, y: np.ndarray) -> Task:
        check_choice("loss", self.loss, REGRESSION_LOSSES)
        return "regression"

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Predict conformal intervals, which are wider where the error is larger.

        Args:
            X: Shape (n_samples, n_features). A DataFrame is matched by column name.
            coverage: The probability that an interval contains the target of a new row.

        Returns:
            Lower and upper bounds, shape (n_samples, 2), or (n_samples, n_outputs, 2) if `y` had
            several columns.
        """
        X = self._validate_table(X)
        return self.model_.predict_interval(X, coverage)

    @available_if(BaseMLP._check_incremental_solver)
    def partial_fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, X_val: Any = None, y_val: Any = None
    ) -> Self:
        """Train for one epoch, keeping the optimizer's state between calls.

        Args:
            X: A DataFrame, array or sparse matrix, shape (n_samples, n_features).
            y: Shape (n_samples,) or (n_samples, n_outputs).
            sample_weight: Non-negative, shape (n_samples,).
            X_val: Validation rows, on which the best weights so far are chosen.
            y_val: Their targets.
        """
        return self._partial_fit(X, y, sample_weight, X_val, y_val)
