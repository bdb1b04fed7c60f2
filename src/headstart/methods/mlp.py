"""Initialize a multilayer perceptron from arrays."""

from collections.abc import Sequence

from headstart.core.activations import ACTIVATIONS
from headstart.core.arrays import Array, Rng, get_namespace, sample_indices
from headstart.core.linalg import Affine
from headstart.core.losses import Task
from headstart.core.moments import Moments
from headstart.core.targets import Targets
from headstart.methods.base import Method
from headstart.methods.contexts import HeadContext, LinearContext
from headstart.methods.head import MAX_GRAM_FEATURES
from headstart.methods.random import He
from headstart.methods.registry import resolve_method

# Sample sizes. Hidden layers need only low-order statistics, so they get fewer rows.
_HEAD_ROWS = 4096
_BACKBONE_ROWS = 2048


def init_mlp(
    method: str | Method,
    X: Array,
    y: Array,
    sizes: Sequence[int],
    *,
    activation: str,
    task: Task,
    rng: Rng,
) -> list[Affine]:
    """Fit each layer to a sample of the rows.

    Args:
        method: An initializer or its name.
        X: Shape (row_count, sizes[0]).
        y: Class indices of shape (row_count,), or values of shape (row_count, sizes[-1]).
        sizes: The layer sizes, from input to output.
        activation: Of the hidden layers; a key in `ACTIVATIONS`.
        task: Selects the loss that the output layer is fitted to.
        rng: The only source of randomness.

    Returns:
        `len(sizes) - 1` layers, from input to output.
    """
    method = resolve_method(method)
    method.check_task(task)
    xp = get_namespace(X)
    row_indices = sample_indices(rng, X.shape[0], _HEAD_ROWS, X)
    x = X[row_indices]
    y = y[row_indices]
    if task == "classification":
        y = xp.astype(xp.reshape(y, (-1,)), xp.int64)
    targets = Targets(task, y, sizes[-1])
    backbone_method = method if method.fits_backbone else He()
    depth = len(sizes) - 1
    layers = []
    for index, out_features in enumerate(sizes[1:-1]):
        context = LinearContext(
            x[:_BACKBONE_ROWS, :],
            out_features,
            activation,
            targets[:_BACKBONE_ROWS],
            is_input_layer=index == 0,
            depth=depth,
        )
        layers.append(backbone_method.init_linear(context, rng))
        x = ACTIVATIONS[activation](layers[-1](x))
    if not method.solves_head:
        return [*layers, method.init_linear(LinearContext(x, sizes[-1]), rng)]
    backbone_trains = depth > 1
    has_moments = x.shape[1] <= MAX_GRAM_FEATURES[backbone_trains]
    moments = Moments.from_batch(x, targets) if has_moments else None
    head_context = HeadContext(moments, x, targets, backbone_trains=backbone_trains, depth=depth)
    return [*layers, method.init_head(head_context, rng)]
