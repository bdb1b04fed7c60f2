"""scikit-learn's fitted attributes, as views of the model."""

from typing import Any

import numpy as np

from headstart.network.migration import register_pickled_classes
from headstart.tables import TableModel

# The output activations that scikit-learn names differently.
_SKLEARN_ACTIVATION_NAMES = {"sigmoid": "logistic", "linear": "identity"}

# Release 0.1.0 pickled `coefs_` and `intercepts_` as this class.
register_pickled_classes({__name__: ["_Views"]}, placeholder=list)


class _WeightViews(list[np.ndarray]):
    """Views of the model's weights. As in scikit-learn, assigning an item changes the model."""

    def __setitem__(self, index: Any, values: Any) -> None:
        is_slice = isinstance(index, slice)
        views = self[index] if is_slice else [self[index]]
        arrays = values if is_slice else [values]
        expected_shapes = [view.shape for view in views]
        shapes = [np.shape(array) for array in arrays]
        if shapes != expected_shapes:
            raise ValueError(f"These weights must have shapes {expected_shapes}, not {shapes}.")
        for view, array in zip(views, arrays, strict=True):
            view[...] = array

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class FittedAttributes:
    """A mixin of properties. They raise `AttributeError` until `model_` is set."""

    model_: TableModel

    @property
    def coefs_(self) -> list[np.ndarray]:
        """One (in_features, out_features) matrix per layer. Inputs are after preprocessing."""
        return _WeightViews(matrix[:, 1:].T for matrix in self.model_.network.weights)

    @coefs_.setter
    def coefs_(self, matrices: list[np.ndarray]) -> None:
        self.coefs_[:] = matrices

    @property
    def intercepts_(self) -> list[np.ndarray]:
        """One bias vector per layer, shape (out_features,)."""
        return _WeightViews(matrix[:, 0] for matrix in self.model_.network.weights)

    @intercepts_.setter
    def intercepts_(self, vectors: list[np.ndarray]) -> None:
        self.intercepts_[:] = vectors

    @property
    def n_estimators_(self) -> int:
        """The number of networks. `coefs_`, `intercepts_` and the losses describe the first."""
        return len(self.model_.members)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Permutation importances on validation rows, shape (n_features_in_,). They sum to 1."""
        if self.model_.feature_importances is None:
            raise AttributeError(
                "feature_importances_ is measured by fit, but this model was last trained by "
                "partial_fit or by release 0.1.0."
            )
        return self.model_.feature_importances

    @property
    def n_layers_(self) -> int:
        return len(self.model_.layers)

    @property
    def n_outputs_(self) -> int:
        return self.model_.layers[-1]

    @property
    def out_activation_(self) -> str:
        output = self.model_.network.output
        return _SKLEARN_ACTIVATION_NAMES.get(output, output)

    @property
    def n_iter_(self) -> int:
        """The number of epochs so far. The last may be unfinished."""
        return len(self.model_.log.epoch_losses)

    @property
    def t_(self) -> int:
        return self.model_.log.samples_seen

    @property
    def loss_curve_(self) -> list[float]:
        return self.model_.log.epoch_losses

    @property
    def loss_(self) -> float:
        return self.loss_curve_[-1]

    @property
    def best_loss_(self) -> float:
        return min(self.loss_curve_)

    @property
    def validation_scores_(self) -> list[float] | None:
        """Accuracy or R² at each evaluation on the validation rows."""
        return self.model_.log.validation_scores or None

    @property
    def best_validation_score_(self) -> float | None:
        return max(self.model_.log.validation_scores, default=None)
