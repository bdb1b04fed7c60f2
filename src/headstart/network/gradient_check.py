"""Comparison of backpropagation with central differences."""

import numpy as np

from headstart.network.architecture import Architecture
from headstart.network.dataset import ArrayDataset
from headstart.network.engine import MLPEngine

_STEP_SIZE = 1e-4
# Each checked weight costs two passes, so rows and weights are sampled.
_MAX_ROWS = 32
_MAX_WEIGHTS_PER_LAYER = 40
_BIASES_PER_LAYER = 3
# The check runs at perturbed weights: at a minimum the gradient is only rounding error, and a
# data-dependent initialization puts ReLU's threshold exactly on some rows.
_PERTURBATION_STD = 0.01
_MIN_NORM = 1e-300


def compute_gradient_error(
    architecture: Architecture, theta: np.ndarray, dataset: ArrayDataset, l2_penalty: float
) -> float:
    """Compare the analytic gradient with the numeric one, on a sample of rows and weights.

    Args:
        architecture: The shape of the network.
        theta: Shape (parameter_count,). It is not modified.
        dataset: The rows to sample from.
        l2_penalty: The coefficient of the penalty, λ / row_count.

    Returns:
        ‖numeric − analytic‖ / ‖numeric + analytic‖.
    """
    rng = np.random.default_rng(0)
    dataset = dataset.sample_rows(_MAX_ROWS, rng)
    theta = theta.astype(np.float64) + rng.normal(scale=_PERTURBATION_STD, size=len(theta))
    engine = MLPEngine(architecture, theta, requires_grad=True)
    _, gradient = engine.compute_loss_and_gradient(dataset, l2_penalty)

    def evaluate_offset(index: int, offset: float) -> tuple[float, list[bytes]]:
        """Return the loss with `offset` added to one weight, and which units are positive."""
        original = theta[index]
        theta[index] += offset
        loss, _ = engine.compute_loss_and_gradient(dataset, l2_penalty)
        theta[index] = original
        return loss, [(activations > 0).tobytes() for activations in engine.layer_inputs[1:]]

    derivatives = []
    for indices in architecture.split_layers(np.arange(len(theta))):
        sample_size = min(indices.size, _MAX_WEIGHTS_PER_LAYER)
        sampled_indices = rng.choice(indices.ravel(), sample_size, replace=False)
        for index in {*sampled_indices, *indices[:_BIASES_PER_LAYER, 0]}:
            upper_loss, upper_signs = evaluate_offset(index, _STEP_SIZE)
            lower_loss, lower_signs = evaluate_offset(index, -_STEP_SIZE)
            # A difference across ReLU's threshold is the derivative of neither side.
            if architecture.activation != "relu" or upper_signs == lower_signs:
                derivatives.append(((upper_loss - lower_loss) / (2 * _STEP_SIZE), gradient[index]))
    numeric, analytic = np.transpose(derivatives)
    norm = np.linalg.norm(numeric + analytic) + _MIN_NORM
    return float(np.linalg.norm(numeric - analytic) / norm)
