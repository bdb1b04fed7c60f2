"""Sufficient statistics of a linear model. They can be summed over batches and processes."""

from dataclasses import dataclass, replace

from headstart.core.arrays import (
    TINY_FLOAT64,
    Array,
    asarray_like,
    clamp_min,
    get_namespace,
    segment_sum,
    to_float64,
)
from headstart.core.targets import Targets

# Up to this many classes, a product with a one-hot matrix is faster than a segment sum.
_MAX_ONE_HOT_CLASSES = 128


@dataclass(frozen=True)
class Moments:
    """Means and centered sums of products of features x and targets y, in float64.

    Attributes:
        row_count: The number of rows summed.
        x_mean: Shape (in_features,).
        y_mean: Shape (out_features,).
        xx: Shape (in_features, in_features).
        xy: Shape (in_features, out_features).
        yy: The diagonal only, shape (out_features,).
        max_deviation: Each feature's largest distance from its batch mean, shape (in_features,).
    """

    row_count: int
    x_mean: Array
    y_mean: Array
    xx: Array
    xy: Array
    yy: Array
    max_deviation: Array

    @classmethod
    def from_batch(cls, x: Array, targets: Targets) -> "Moments":
        """Compute the moments of `x`, shape (row_count, in_features), and its `targets`."""
        xp = get_namespace(x)
        row_count = x.shape[0]
        # The large products run in the dtype of x, on values scaled into [-1, 1].
        scaled = x - x[0, :]
        offset = xp.mean(scaled, axis=0)
        scaled -= offset
        max_deviation = xp.max(xp.abs(scaled), axis=0)
        x_scale = clamp_min(max_deviation, float(xp.finfo(x.dtype).smallest_normal))
        scaled /= x_scale
        x_scale = to_float64(x_scale)
        out_features = targets.out_features
        if targets.loss.is_multiclass and out_features > _MAX_ONE_HOT_CLASSES:
            class_counts = segment_sum(targets.values, xp.ones_like(x[:, 0]), out_features)
            y_mean = to_float64(class_counts) / row_count
            yy = row_count * y_mean * (1 - y_mean)
            xy = to_float64(segment_sum(targets.values, scaled, out_features).T)
        else:
            y = to_float64(targets.to_matrix(x))
            y_mean = xp.mean(y, axis=0)
            y = y - y_mean
            yy = xp.sum(y * y, axis=0)
            y_scale = clamp_min(xp.sqrt(yy), TINY_FLOAT64)
            xy = to_float64(scaled.T @ asarray_like(y / y_scale, x)) * y_scale
        return cls(
            row_count=row_count,
            x_mean=to_float64(x[0, :]) + to_float64(offset),
            y_mean=y_mean,
            xx=to_float64(scaled.T @ scaled) * x_scale * x_scale[:, None],
            xy=xy * x_scale[:, None],
            yy=yy,
            max_deviation=to_float64(max_deviation),
        )

    def __add__(self, other: "Moments") -> "Moments":
        """Pool two sets of rows with the update of Chan, Golub and LeVeque."""
        row_count = self.row_count + other.row_count
        fraction = other.row_count / row_count
        x_delta = other.x_mean - self.x_mean
        y_delta = other.y_mean - self.y_mean
        weight = self.row_count * fraction
        return Moments(
            row_count,
            self.x_mean + fraction * x_delta,
            self.y_mean + fraction * y_delta,
            self.xx + other.xx + weight * x_delta[:, None] * x_delta,
            self.xy + other.xy + weight * x_delta[:, None] * y_delta,
            self.yy + other.yy + weight * y_delta * y_delta,
            get_namespace(x_delta).maximum(self.max_deviation, other.max_deviation),
        )

    def to_uncentered(self) -> "Moments":
        """Return the moments about the origin, for a layer that has no bias."""
        return replace(
            self,
            x_mean=0 * self.x_mean,
            y_mean=0 * self.y_mean,
            xx=self.xx + self.row_count * self.x_mean[:, None] * self.x_mean,
            xy=self.xy + self.row_count * self.x_mean[:, None] * self.y_mean,
            yy=self.yy + self.row_count * self.y_mean * self.y_mean,
        )
