"""Linear algebra that several initializers share."""

from dataclasses import dataclass

from headstart.core.arrays import (
    Array,
    Rng,
    asarray_like,
    clamp_min,
    get_namespace,
    sample_normal,
    to_float64,
)

# No standardized value of the sample exceeds this magnitude, which bounds a sparse column's gain.
MAX_STANDARD_SCORE = 8.0
# A standard deviation below this fraction of the values' magnitude is float32 rounding error.
_CONSTANT_TOLERANCE = 1e-6
# Scales stay this far above the smallest normal number, so that their inverses remain finite.
_MIN_SCALE_IN_SMALLEST_NORMALS = 1e4
# Up to this many columns, an exact eigendecomposition is as fast as a randomized one.
_MAX_EXACT_EIGH_FEATURES = 64
# Extra random vectors of the range finder (Halko, Martinsson and Tropp, 2011).
_OVERSAMPLING = 8


@dataclass(frozen=True)
class Affine:
    """The map `x @ weight.T + bias`.

    Attributes:
        weight: Shape (out_features, in_features).
        bias: Shape (out_features,).
    """

    weight: Array
    bias: Array

    def __call__(self, x: Array) -> Array:
        return x @ self.weight.T + self.bias

    def scale_outputs(self, factor: Array) -> "Affine":
        """Return the map with outputs multiplied by `factor`: a scalar or (out_features,)."""
        xp = get_namespace(self.weight)
        column = xp.reshape(asarray_like(factor, self.weight), (-1, 1))
        return Affine(self.weight * column, self.bias * factor)

    def concat_outputs(self, other: "Affine") -> "Affine":
        """Return the map with the outputs of `self` followed by those of `other`."""
        xp = get_namespace(self.weight)
        return Affine(xp.concat([self.weight, other.weight]), xp.concat([self.bias, other.bias]))


@dataclass(frozen=True)
class Standardizer:
    """Maps each column to zero mean and at most unit variance.

    Attributes:
        center: Shape (in_features,).
        inverse_scale: Shape (in_features,); zero for a constant column.
    """

    center: Array
    inverse_scale: Array

    @classmethod
    def fit(cls, x: Array, with_mean: bool = True, shared_scale: bool = False) -> "Standardizer":
        """Estimate the center and scale of each column.

        Args:
            x: Shape (row_count, in_features).
            with_mean: Subtract the mean. If false, the scale is the root mean square.
            shared_scale: The columns share a unit, so none gets less than the mean scale.
        """
        xp = get_namespace(x)
        # Dividing by the largest magnitude first keeps the squares of 1e±30 in range.
        max_abs = xp.max(xp.abs(x), axis=0)
        max_abs = xp.where(max_abs > 0, max_abs, xp.ones_like(max_abs))
        scaled = x / max_abs
        center = xp.mean(scaled, axis=0) * float(with_mean)
        scaled = scaled - center
        max_deviation = xp.max(xp.abs(scaled), axis=0)
        std = xp.sqrt(xp.mean(scaled * scaled, axis=0))
        std = xp.maximum(std, max_deviation / MAX_STANDARD_SCORE)
        limits = xp.finfo(x.dtype)
        value_range = xp.max(scaled, axis=0) - xp.min(scaled, axis=0) * float(with_mean)
        varies = (value_range > 4 * limits.eps) | ((max_deviation > 0) & (not with_mean))
        min_scale = _MIN_SCALE_IN_SMALLEST_NORMALS * float(limits.smallest_normal)
        scale = clamp_min(std * max_abs, min_scale)
        if shared_scale:
            scale = xp.maximum(scale, xp.mean(scale))
        return cls(center * max_abs, xp.astype(varies, x.dtype) / scale)

    def transform(self, x: Array) -> Array:
        """Standardize `x` of shape (row_count, in_features)."""
        return (x - self.center) * self.inverse_scale

    def fold_into(self, layer: Affine) -> Affine:
        """Convert `layer`, a map on standardized columns, to the same map on raw columns."""
        weight = layer.weight * self.inverse_scale
        return Affine(weight, layer.bias - weight @ self.center)


def compute_column_std(x: Array) -> Array:
    """Return the standard deviation of each column of `x`, with 1 for a constant column."""
    xp = get_namespace(x)
    centered = x - xp.mean(x, axis=0)
    std = xp.sqrt(xp.mean(centered * centered, axis=0))
    varies = std > _CONSTANT_TOLERANCE * xp.abs(x[0, ...])
    return xp.where(varies, std, xp.ones_like(std))


def compute_pooled_std(x: Array) -> Array:
    """Return one standard deviation of all columns of `x` about their means; 1 if constant."""
    xp = get_namespace(x)
    centered = x - xp.mean(x, axis=0)
    max_abs = clamp_min(xp.max(xp.abs(centered)), float(xp.finfo(x.dtype).smallest_normal))
    std = max_abs * xp.sqrt(xp.mean((centered / max_abs) ** 2))
    varies = std > _CONSTANT_TOLERANCE * xp.max(xp.abs(x[0, ...]))
    return xp.where(varies, std, xp.ones_like(std))


def standardize_outputs(weight: Array, x: Array, has_bias: bool = True) -> Affine:
    """Scale `weight` and choose a bias so that the outputs have zero mean and pooled variance 1.

    Args:
        weight: Shape (out_features, in_features).
        x: The layer's inputs, shape (row_count, in_features).
        has_bias: If false, the mean cannot be removed and counts toward the variance.
    """
    xp = get_namespace(x)
    outputs = x @ weight.T
    layer = Affine(weight, -xp.mean(outputs, axis=0))
    std = compute_pooled_std(outputs if has_bias else xp.concat([outputs, -outputs]))
    return layer.scale_outputs(1 / std)


def normalize_rows(x: Array) -> Array:
    """Scale `x` to unit norm along its last axis; zero rows stay zero."""
    xp = get_namespace(x)
    norm = xp.linalg.vector_norm(x, axis=-1, keepdims=True)
    return x / xp.where(norm > 0, norm, xp.ones_like(norm))


def sample_orthogonal(rng: Rng, row_count: int, column_count: int, reference: Array) -> Array:
    """Sample a (row_count, column_count) matrix that is orthonormal along its shorter side.

    The result has the dtype and device of `reference`.
    """
    xp = get_namespace(reference)
    shape = max(row_count, column_count), min(row_count, column_count)
    q, r = xp.linalg.qr(sample_normal(rng, shape, reference))
    q = xp.where(xp.linalg.diagonal(r) < 0, -q, q)
    return q if row_count >= column_count else q.T


def compute_principal_axes(x: Array, max_axes: int, rng: Rng) -> tuple[Array, Array]:
    """Compute the leading eigenpairs of the second-moment matrix of `x`, largest first.

    Args:
        x: Shape (row_count, in_features). It is not centered here.
        max_axes: The maximum number of eigenpairs.
        rng: Used by the randomized range finder, which keeps the cost linear in `in_features`.

    Returns:
        Eigenvalues of shape (axis_count,) and axes of shape (axis_count, in_features).
    """
    xp = get_namespace(x)
    basis = None
    if x.shape[1] > max(2 * max_axes, _MAX_EXACT_EIGH_FEATURES):
        test_vectors = sample_normal(rng, (x.shape[1], max_axes + _OVERSAMPLING), x)
        basis = xp.linalg.qr(x.T @ (x @ test_vectors))[0]
        x = x @ basis
    values, vectors = xp.linalg.eigh(to_float64(x.T @ x) / x.shape[0])
    values = asarray_like(clamp_min(xp.flip(values)[:max_axes], 0.0), x)
    vectors = asarray_like(xp.flip(vectors, axis=1)[:, :max_axes], x)
    return values, (vectors if basis is None else basis @ vectors).T


def compute_squared_distances(a: Array, b: Array) -> Array:
    """Return the (m, n) squared Euclidean distances between the m rows of `a` and n of `b`."""
    xp = get_namespace(a)
    return clamp_min(xp.sum(a * a, axis=1)[:, None] - 2 * (a @ b.T) + xp.sum(b * b, axis=1), 0.0)
