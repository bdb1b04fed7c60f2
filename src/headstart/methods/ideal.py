"""IDEAL: Nicolas Rojas, "Data driven initialization for neural network models" (2024).

docs/methods.md lists the differences from its reference code.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from headstart.core.arrays import (
    Array,
    Rng,
    asarray_like,
    clamp_min,
    compute_quantiles,
    get_namespace,
    make_identity,
    make_range,
    make_zeros,
    sample_indices,
    sample_normal,
    to_device_of,
    to_float64,
)
from headstart.core.linalg import Affine, Standardizer, compute_squared_distances, normalize_rows
from headstart.core.targets import Targets
from headstart.methods.base import Method
from headstart.methods.contexts import (
    ConvContext,
    HeadContext,
    LinearContext,
    RecurrentContext,
    RecurrentWeights,
)
from headstart.methods.head import solve_head
from headstart.methods.lsuv import LSUV
from headstart.methods.thresholds import compute_thresholds

# Distances are measured against a sample of this many rows, which keeps the cost linear.
_REFERENCE_ROWS = 512
# The head's masks and projections have shape (row_count, class_count).
_MAX_CLASSES = 4096
# The logit of a class that is absent from the data.
_ABSENT_CLASS_BIAS = -10.0
# The norm of the noise that breaks the symmetry between duplicate units.
_DUPLICATE_NOISE_NORM = 0.3
# The ridge penalty for each row, which keeps the systems of small segments solvable.
_LEAST_SQUARES_PENALTY = 1e-3


@dataclass(frozen=True)
class IDEAL(Method):
    """Each unit separates a class from the others near one of its support vectors.

    For regression, each unit is the least-squares line of one segment of the data.

    Args:
        weights_method: The statistic that gives the center of a class.
        bias_method: The threshold rule for classes whose projections overlap.
    """

    name = "ideal"
    tasks = ("classification", "regression")
    refits_recurrence = True
    weights_method: Literal["mean", "median"] = "mean"
    bias_method: Literal["mean", "quadratic"] = "mean"

    def __post_init__(self) -> None:
        if self.weights_method not in ("mean", "median"):
            raise ValueError(f'weights_method is "mean" or "median", not {self.weights_method!r}.')
        if self.bias_method not in ("mean", "quadratic"):
            raise ValueError(f'bias_method is "mean" or "quadratic", not {self.bias_method!r}.')

    def init_linear(self, context: LinearContext, rng: Rng) -> Affine:
        targets = context.targets
        if targets is None:
            return LSUV().init_linear(context, rng)
        standardizer = Standardizer.fit(context.inputs)
        x = standardizer.transform(context.inputs)
        if targets.loss.is_regression:
            layer = _fit_segments(x, targets, context.out_features, rng)
        else:
            layer = self._fit_voronoi_cells(x, targets.values, context.out_features, rng)
        return standardizer.fold_into(layer)

    def init_head(self, context: HeadContext, rng: Rng) -> Affine:
        if context.targets.loss.is_regression:
            return solve_head(context, rng)
        if context.targets.out_features > _MAX_CLASSES:
            raise ValueError(f'"ideal" takes at most {_MAX_CLASSES} classes. Use method="auto".')
        xp = get_namespace(context.inputs)
        standardizer = Standardizer.fit(context.inputs)
        positive = context.targets.to_matrix(context.inputs) > 0
        layer = self._fit_separators(standardizer.transform(context.inputs), positive, ~positive)
        absent_bias = xp.full_like(layer.bias, _ABSENT_CLASS_BIAS)
        bias = xp.where(xp.any(positive, axis=0), layer.bias, absent_bias)
        return standardizer.fold_into(Affine(layer.weight, bias))

    def init_conv(self, context: ConvContext, rng: Rng) -> Affine:
        image_targets = context.image_targets
        if image_targets is None or context.targets is None or image_targets.loss.is_regression:
            return self.init_linear(context, rng)
        xp = get_namespace(context.inputs)
        classes = xp.unique_values(image_targets.values)[: context.out_features]
        medians = [_compute_median(context.images[image_targets.values == c]) for c in classes]
        tiles = xp.stack([_split_tiles(median, context.kernel_size) for median in medians])
        tile_indices = make_range(tiles.shape[0] * tiles.shape[1], tiles)
        tile_labels = classes[tile_indices // max(tiles.shape[1], 1)]
        tiles = xp.reshape(tiles, (-1, context.in_features))
        varies = xp.max(tiles, axis=1) > xp.min(tiles, axis=1)
        if not xp.any(varies):
            return self.init_linear(context, rng)
        tiles = tiles[varies]
        tile_labels = tile_labels[varies]
        tiles = normalize_rows(tiles - xp.mean(tiles, axis=1, keepdims=True))
        reference = sample_indices(rng, tiles.shape[0], _REFERENCE_ROWS, tiles)
        correlations = xp.abs(tiles @ tiles[reference].T)
        selected = _select_support_vectors(
            correlations, tile_labels, tile_labels[reference], context.out_features
        )
        weight = normalize_rows(_perturb_duplicates(tiles[selected], tiles.shape[0], rng))
        positive = context.targets.values[:, None] == tile_labels[selected]
        projections = context.inputs @ weight.T
        thresholds = compute_thresholds(projections, positive, ~positive, self.bias_method)
        return Affine(weight, -thresholds)

    def init_recurrent(self, context: RecurrentContext, rng: Rng) -> RecurrentWeights:
        steps = context.last_steps if context.last_steps.targets is not None else context.steps
        gate_context = replace(steps, out_features=context.hidden_size)
        gates = [self.init_linear(gate_context, rng) for _ in range(context.gate_count)]
        xp = get_namespace(steps.inputs)
        weight = xp.concat([gate.weight for gate in gates])
        bias = xp.concat([gate.bias for gate in gates])
        state_weight = make_zeros((context.steps.out_features, context.state_size), steps.inputs)
        return RecurrentWeights(Affine(weight, bias), state_weight)

    def _fit_voronoi_cells(self, x: Array, labels: Array, out_features: int, rng: Rng) -> Affine:
        """Fit one separator in the Voronoi cell of each of `out_features` support vectors.

        Args:
            x: Standardized inputs, shape (row_count, in_features).
            labels: Class indices, shape (row_count,).
        """
        xp = get_namespace(x)
        reference = sample_indices(rng, x.shape[0], _REFERENCE_ROWS, x)
        distances = xp.sqrt(compute_squared_distances(x, x[reference]))
        selected = _select_support_vectors(distances, labels, labels[reference], out_features)
        nearest = xp.argmin(compute_squared_distances(x, x[selected]), axis=1)
        # Units whose support vectors coincide share a cell.
        in_cell = nearest[:, None] == nearest[selected]
        same_class = labels[:, None] == labels[selected]
        positive = (in_cell & same_class) | (make_range(x.shape[0], x)[:, None] == selected)
        negative = in_cell & ~same_class
        negative = xp.where(xp.any(negative, axis=0), negative, ~same_class)
        layer = self._fit_separators(x, positive, negative)
        return Affine(_perturb_duplicates(layer.weight, x.shape[0], rng), layer.bias)

    def _fit_separators(self, x: Array, positive: Array, negative: Array) -> Affine:
        """Fit one unit for each column of the (row_count, out_features) masks."""
        weight = self._compute_centers(x, positive) - self._compute_centers(x, negative)
        weight = normalize_rows(weight)
        thresholds = compute_thresholds(x @ weight.T, positive, negative, self.bias_method)
        return Affine(weight, -thresholds)

    def _compute_centers(self, x: Array, masks: Array) -> Array:
        """Return the (out_features, in_features) centers of the rows in each column of `masks`."""
        xp = get_namespace(x)
        if self.weights_method == "mean":
            weights = asarray_like(masks, x)
            return weights.T @ x / clamp_min(xp.sum(weights, axis=0), 1.0)[:, None]
        groups = (x[masks[:, unit]] for unit in range(masks.shape[1]))
        return xp.stack(
            [_compute_median(group) if group.shape[0] else 0 * x[0, :] for group in groups]
        )


def _compute_median(x: Array) -> Array:
    return compute_quantiles(x, (0.5,))[0]


def _select_support_vectors(
    distances: Array, labels: Array, reference_labels: Array, count: int
) -> Array:
    """Select, round-robin over the classes, the rows of least mean distance to other classes.

    Args:
        distances: Shape (row_count, reference_count).
        labels: Shape (row_count,).
        reference_labels: Shape (reference_count,).
        count: The number of row indices to return. They repeat if it exceeds `row_count`.
    """
    xp = get_namespace(distances)
    other_class = asarray_like(labels[:, None] != reference_labels, distances)
    other_count = clamp_min(xp.sum(other_class, axis=1), 1.0)
    order = xp.argsort(xp.sum(distances * other_class, axis=1) / other_count)
    order = order[xp.argsort(labels[order], stable=True)]
    class_start = xp.searchsorted(labels[order], labels[order])
    rank_in_class = make_range(order.shape[0], order) - class_start
    order = order[xp.argsort(rank_in_class, stable=True)]
    return order[make_range(count, order) % order.shape[0]]


def _perturb_duplicates(weight: Array, distinct_count: int, rng: Rng) -> Array:
    """Add noise to the rows of `weight` after the first `distinct_count`, which repeat those."""
    is_duplicate = asarray_like(make_range(weight.shape[0], weight) >= distinct_count, weight)
    noise = normalize_rows(sample_normal(rng, tuple(weight.shape), weight))
    return weight + is_duplicate[:, None] * _DUPLICATE_NOISE_NORM * noise


def _split_tiles(image: Array, kernel_size: tuple[int, ...]) -> Array:
    """Split a (channels, *size) `image` into (tile_count, channels * kernel elements)."""
    xp = get_namespace(image)
    channels = image.shape[0]
    ndim = len(kernel_size)
    counts = [size // width for size, width in zip(image.shape[1:], kernel_size, strict=True)]
    pairs = list(zip(counts, kernel_size, strict=True))
    image = image[(slice(None), *(slice(count * width) for count, width in pairs))]
    image = xp.reshape(image, (channels, *(size for pair in pairs for size in pair)))
    image = xp.permute_dims(image, (*range(1, 2 * ndim, 2), 0, *range(2, 2 * ndim + 1, 2)))
    return xp.reshape(image, (math.prod(counts), channels * math.prod(kernel_size)))


def _fit_segments(x: Array, targets: Targets, out_features: int, rng: Rng) -> Affine:
    """Order the rows of `x` by a global linear fit, and fit one unit to each segment of them."""
    xp = get_namespace(x)
    row_count = x.shape[0]
    y = targets.compute_sketch(out_features, rng, x)
    global_slopes = _solve_least_squares(x[None, ...], y[None, ...])[0, ...]
    layers = []
    for column in range(y.shape[1]):
        segment_count = len(range(column, out_features, y.shape[1]))
        predictions = x @ global_slopes[:, column]
        # Segments overlap slightly, so that they have equal sizes and cover every row.
        size = min(row_count, max(math.ceil(row_count / segment_count), 2))
        offsets = [
            round(segment * (row_count - size) / max(segment_count - 1, 1))
            for segment in range(segment_count)
        ]
        members = xp.argsort(predictions)[to_device_of(offsets, x)[:, None] + make_range(size, x)]
        centered = x[members] - xp.mean(x[members], axis=1, keepdims=True)
        residual = (y[:, column] - predictions)[members][..., None]
        residual = residual - xp.mean(residual, axis=1, keepdims=True)
        correction = _solve_least_squares(centered, residual)[..., 0]
        slopes = normalize_rows(global_slopes[:, column] + correction)
        layers.append(Affine(slopes, -xp.min((x[members] @ slopes[..., None])[..., 0], axis=1)))
    weight = _perturb_duplicates(xp.concat([layer.weight for layer in layers]), row_count, rng)
    return Affine(weight, xp.concat([layer.bias for layer in layers]))


def _solve_least_squares(x: Array, y: Array) -> Array:
    """Solve a batch of ridge problems in float64, in primal or dual form, whichever is smaller.

    Args:
        x: Shape (batch, row_count, in_features).
        y: Shape (batch, row_count, target_count).

    Returns:
        Shape (batch, in_features, target_count), in the dtype of `x`.
    """
    xp = get_namespace(x)
    reference = x
    x = to_float64(x)
    y = to_float64(y)
    row_count, in_features = x.shape[1:]
    ridge = _LEAST_SQUARES_PENALTY * row_count * make_identity(min(row_count, in_features), x)
    if in_features <= row_count:
        return asarray_like(xp.linalg.solve(x.mT @ x + ridge, x.mT @ y), reference)
    return asarray_like(x.mT @ xp.linalg.solve(x @ x.mT + ridge, y), reference)
