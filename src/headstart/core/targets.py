"""Training targets, paired with the loss that scores predictions of them."""

from dataclasses import dataclass, replace

from headstart.core.arrays import Array, Rng, get_namespace, sample_normal
from headstart.core.linalg import Standardizer
from headstart.core.losses import Loss, Task, get_loss


@dataclass(frozen=True)
class Targets:
    """The targets of a set of rows.

    Attributes:
        task: With `out_features`, it selects the loss.
        values: Class indices of shape (row_count,), or floats of shape (row_count, out_features).
        out_features: The number of model outputs.
    """

    task: Task
    values: Array
    out_features: int

    def __len__(self) -> int:
        return int(self.values.shape[0])

    def __getitem__(self, row_indices: Array) -> "Targets":
        return replace(self, values=self.values[row_indices])

    @property
    def loss(self) -> Loss:
        """The loss that scores predictions of these targets."""
        return get_loss(self.task, self.out_features)

    def to_matrix(self, reference: Array) -> Array:
        """Return shape (row_count, out_features), with the dtype and device of `reference`."""
        return self.loss.encode_targets(self.values, self.out_features, reference)

    def compute_sketch(self, max_columns: int, rng: Rng, reference: Array) -> Array:
        """Encode the targets in a bounded number of centered columns.

        Args:
            max_columns: With more outputs than this, a random projection is applied.
            rng: Draws the projection.
            reference: Gives the dtype and device.

        Returns:
            Shape (row_count, min(out_features, max_columns)).
        """
        xp = get_namespace(reference)
        projection_shape = self.out_features, max_columns
        if self.loss.is_multiclass and self.out_features > max_columns:
            sketch = sample_normal(rng, projection_shape, reference)[self.values]
        else:
            sketch = self.to_matrix(reference)
            if self.loss.is_regression:
                sketch = Standardizer.fit(sketch).transform(sketch)
            if self.out_features > max_columns:
                sketch = sketch @ sample_normal(rng, projection_shape, reference)
        return sketch - xp.mean(sketch, axis=0)

    def compute_loss(self, logits: Array) -> Array:
        """Return the mean loss of `logits`, which has shape (row_count, out_features)."""
        return self.loss.compute_loss(logits, self.values)

    def compute_baseline_loss(self, reference: Array) -> Array:
        """Return the loss of the best constant prediction, in the dtype of `reference`."""
        return self.loss.compute_baseline_loss(self.values, reference)

    def compute_error(self, logits: Array) -> Array:
        """Return the error rate or mean squared error of (row_count, out_features) `logits`."""
        return self.loss.compute_error(logits, self.values)
