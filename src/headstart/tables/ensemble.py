"""Several networks whose logits are averaged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from itertools import product
from typing import Any

import numpy as np

from headstart.core.calibration import Calibration
from headstart.core.losses import Loss
from headstart.network import Network
from headstart.network.architecture import MAX_PARAMETERS
from headstart.network.dataset import ArrayDataset, Matrix
from headstart.network.engine import MLPEngine, compute_small_batch_logits
from headstart.network.targets import to_output_layout
from headstart.tables.preprocessing.rules import RuleEncoder

# Prediction on more rows uses float32. On fewer, casting the weights costs more than it saves.
_MAX_FLOAT64_ROWS = 256
# The preprocessed features are expanded once for all members, in chunks of this size.
_CHUNK_ELEMENTS = 2**18
_MIN_CHUNK_ROWS = 256
_MAX_CHUNK_ROWS = 2048

# The candidate weights are proportional to products of these, one factor for each variant.
_RELATIVE_WEIGHTS = (0.02, 0.15, 0.45, 1.0)
# Bounds the time of evaluating each candidate.
_MAX_EVALUATED_LOGITS = 2**15
_MIN_LOSS = 1e-30


@dataclass(frozen=True)
class Member:
    """One network of an ensemble.

    Attributes:
        network: Its inputs are the preprocessed features, then those of `rules`.
        rules: The features that only this member has, if any.
        weight: Its factor in the average. The weights of an ensemble sum to 1.
    """

    network: Network
    rules: RuleEncoder | None = None
    weight: float = 1.0

    def expand_features(self, X: np.ndarray) -> np.ndarray:
        """Map preprocessed features, shape (row_count, feature_count), to the network's inputs."""
        return X if self.rules is None else self.rules.append_features(X)

    @cached_property
    def _layer_views(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(weight[:, 1:], weight[:, :1]) for weight in self.network.weights]

    def __getstate__(self) -> dict[str, Any]:
        # Copies of the cached views would no longer follow the weights.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def compute_small_batch_logits(self, X: np.ndarray) -> np.ndarray:
        """Map a few rows of preprocessed features to float64 logits, (out_features, row_count)."""
        inputs = self.expand_features(X)
        return compute_small_batch_logits(self._layer_views, self.network.activation, inputs)

    def create_predictor(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from a batch of preprocessed features to logits, in float32.

        The logits have shape (out_features, row_count), and the next call overwrites them.
        """
        theta = self.network.theta.astype(np.float32)
        engine = MLPEngine(self.network.architecture, theta, requires_grad=False)
        return lambda X: engine.forward(self.expand_features(X))

    def compute_feature_influences(self, X: np.ndarray) -> np.ndarray:
        """Return the variance that each feature of `X` gives the first layer, (feature_count,)."""
        squared_norms = np.square(self.network.weights[0][:, 1:]).sum(axis=0)
        influences = squared_norms * self.expand_features(X).var(axis=0)
        own_influences, rule_influences = np.split(influences, [X.shape[1]])
        if self.rules is not None:
            for source_indices in self.rules.source_indices:
                np.add.at(own_influences, source_indices, rule_influences)
        return own_influences


def check_ensemble_size(member_count: int, network: Network) -> None:
    """Raise `ValueError` if `member_count` networks like `network` have too many weights."""
    if member_count * network.parameter_count > MAX_PARAMETERS:
        raise ValueError(
            f"n_estimators={member_count} networks of {network.parameter_count:,} weights each "
            f"exceed the limit of {MAX_PARAMETERS:,} weights. Use fewer or smaller networks."
        )


def create_network_like(
    network: Network,
    layer_sizes: tuple[int, ...],
    rng: np.random.Generator,
    activation: str | None = None,
) -> Network:
    """Return a network of `layer_sizes`, with random weights. Other options are `network`'s."""
    return Network(
        layer_sizes,
        activation or network.activation,
        network.output,
        network.l2,
        rng,
        init=network.init,
        loss=network.loss,
    )


def apply_calibration(network: Network, calibration: Calibration) -> None:
    """Fold `calibration` into the last layer of `network`."""
    network.weights[-1][:] *= calibration.scale
    network.weights[-1][:, 0] += calibration.bias


def compute_logits(
    members: Sequence[Member], X: Matrix, row_indices: np.ndarray | None = None
) -> np.ndarray:
    """Return the weighted sum of the members' logits, shape (out_features, row_count).

    Args:
        members: The networks.
        X: Preprocessed features, shape (total_rows, feature_count).
        row_indices: The rows to use, shape (row_count,). By default, all of them.
    """
    row_count = X.shape[0] if row_indices is None else len(row_indices)
    if row_count <= _MAX_FLOAT64_ROWS:
        features = X[slice(None) if row_indices is None else row_indices]
        terms = (member.weight * member.compute_small_batch_logits(features) for member in members)
        return reduce(np.add, terms)
    predictors = [member.create_predictor() for member in members]
    layer_sizes = members[0].network.layers
    chunk_rows = min(max(_CHUNK_ELEMENTS // max(layer_sizes), _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)
    logits = np.zeros((layer_sizes[-1], row_count), np.float32)
    for start in range(0, row_count, chunk_rows):
        chunk = slice(start, start + chunk_rows)
        features = X[chunk if row_indices is None else row_indices[chunk]]
        for member, predict in zip(members, predictors, strict=True):
            logits[:, chunk] += member.weight * predict(features)
    return logits


def fit_variant_weights(
    variant_logits: np.ndarray, dataset: ArrayDataset, loss: Loss
) -> np.ndarray:
    """Weight several predictions of the same validation rows.

    The result is the posterior mean over a grid of weights. It is near equal weights unless the
    rows show a significant difference, so a small validation set does no harm.

    Args:
        variant_logits: Shape (variant_count, out_features, row_count).
        dataset: The rows that were predicted.
        loss: The networks' loss.

    Returns:
        Positive weights that sum to 1, shape (variant_count,).
    """
    variant_count, out_features, _ = variant_logits.shape
    rows = slice(None, None, 1 + out_features * len(dataset) // _MAX_EVALUATED_LOGITS)
    variant_logits = np.ascontiguousarray(variant_logits[:, :, rows])
    targets_t = to_output_layout(dataset.targets[rows], variant_logits[0])
    row_weights = dataset.row_weights[rows]

    grid = np.array(list(product(_RELATIVE_WEIGHTS, repeat=variant_count)))
    grid = grid[grid.max(axis=1) == 1]
    grid /= grid.sum(axis=1, keepdims=True)
    mean_losses = np.empty(len(grid))
    for index, weights in enumerate(grid.astype(variant_logits.dtype)):
        logits = np.tensordot(weights, variant_logits, axes=1)
        row_losses = loss.compute_loss_and_gradient_inplace(logits, targets_t)
        mean_losses[index] = np.average(row_losses, weights=row_weights)
    if loss.is_regression:  # The noise level is unknown, and takes its most likely value.
        mean_losses = np.log(mean_losses.clip(_MIN_LOSS)) / 2
    likelihoods = np.exp(len(row_weights) * (mean_losses.min() - mean_losses))
    return likelihoods @ grid / likelihoods.sum()
