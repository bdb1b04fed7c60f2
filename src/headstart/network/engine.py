"""The forward and backward passes.

Activations have shape (features, row_count), and each layer's input has a leading row of ones. A
layer is then the single product z = Θa, and its gradient the single product δaᵀ.
"""

import numpy as np

from headstart.network.activations import ACTIVATIONS
from headstart.network.architecture import Architecture
from headstart.network.dataset import ArrayDataset, Matrix
from headstart.network.noise import Dropout
from headstart.network.targets import to_output_layout

# Large datasets are processed in chunks whose widest layer fits in the processor's cache, but
# with enough rows for efficient matrix products.
_CHUNK_ELEMENTS = 2**18
_MIN_CHUNK_ROWS = 256


def compute_small_batch_logits(
    layers: list[tuple[np.ndarray, np.ndarray]], activation: str, X: np.ndarray
) -> np.ndarray:
    """Run the forward pass without an engine, whose buffers cost more than a few rows do.

    Args:
        layers: Each layer's weights, (out_features, in_features), and biases, (out_features, 1).
        activation: A key of `ACTIVATIONS`.
        X: Shape (row_count, in_features).

    Returns:
        Shape (out_features, row_count).
    """
    z = X.T.astype(np.float64)
    for index, (weight, bias) in enumerate(layers):
        if index:
            ACTIVATIONS[activation](z, None, np.empty_like(z))
        z = weight @ z
        z += bias
    return z


class MLPEngine:
    """Runs passes over one parameter vector, reusing its buffers between batches.

    Args:
        architecture: The shape of the network.
        theta: Shape (parameter_count,). It is not copied, and its dtype is used throughout.
        requires_grad: Whether `backward` will be called.

    Attributes:
        weights: One view of `theta` per layer, shape (out_features, in_features + 1).
        layer_inputs: After `forward`, each layer's input, shape (in_features + 1, row_count).
        gradient: After `backward`, shape (parameter_count,).
    """

    def __init__(self, architecture: Architecture, theta: np.ndarray, requires_grad: bool) -> None:
        self._architecture = architecture
        self._apply_activation = ACTIVATIONS[architecture.activation]
        self._loss = architecture.loss
        self._requires_grad = requires_grad
        self._dtype = theta.dtype
        self._chunk_rows = max(_MIN_CHUNK_ROWS, _CHUNK_ELEMENTS // max(architecture.layer_sizes))
        self._buffer_rows = -1
        self.weights = architecture.split_layers(theta)
        self.layer_inputs: list[np.ndarray] = []
        if requires_grad:
            self.gradient = np.empty_like(theta)
            self._layer_gradients = architecture.split_layers(self.gradient)

    def _allocate_buffers(self, row_count: int) -> None:
        hidden_sizes = self._architecture.hidden_sizes
        self._buffer_rows = row_count
        self._hidden = [np.empty((size + 1, row_count), self._dtype) for size in hidden_sizes]
        for activations in self._hidden:
            activations[0] = 1
        self._deltas = [np.empty((size, row_count), self._dtype) for size in hidden_sizes]
        self._derivatives = [
            np.empty_like(delta) if self._requires_grad else None for delta in self._deltas
        ]
        self._logits = np.empty((self._architecture.layer_sizes[-1], row_count), self._dtype)

    def forward(self, X: np.ndarray, dropout: Dropout | None = None) -> np.ndarray:
        """Run the forward pass.

        Args:
            X: Shape (row_count, in_features).
            dropout: The source of masks for the hidden layers. Used only with `requires_grad`.

        Returns:
            Logits, shape (out_features, row_count), in a buffer that the next call overwrites.
        """
        if len(X) != self._buffer_rows:
            self._allocate_buffers(len(X))
        # empty_like keeps the memory order of X, so the copy needs no transposition.
        inputs = np.empty_like(X, dtype=self._dtype, shape=(len(X), X.shape[1] + 1))
        inputs[:, 0] = 1
        inputs[:, 1:] = X
        self.layer_inputs = [inputs.T, *self._hidden]
        for layer, derivative in enumerate(self._derivatives):
            z = self._hidden[layer][1:]
            np.matmul(self.weights[layer], self.layer_inputs[layer], out=z)
            self._apply_activation(z, derivative, self._deltas[layer])
            if dropout is not None and derivative is not None:
                mask = dropout.draw_mask(z)
                z *= mask
                derivative *= mask
        return np.matmul(self.weights[-1], self.layer_inputs[-1], out=self._logits)

    def backward(
        self, Y: np.ndarray, row_weights: np.ndarray | float, label_smoothing: float = 0.0
    ) -> float:
        """Backpropagate the loss of the latest `forward` call into `gradient`.

        Args:
            Y: Targets, shape (row_count, out_features), or class indices, shape (row_count,).
            row_weights: Each row's factor in the loss: a scalar, or shape (row_count,).
            label_smoothing: The fraction of each target that is spread evenly over the classes.

        Returns:
            The weighted sum of the rows' losses.
        """
        delta = self._logits
        targets = to_output_layout(Y, delta, label_smoothing)
        row_losses = self._loss.compute_loss_and_gradient_inplace(delta, targets)
        delta *= row_weights
        for layer in reversed(range(len(self.weights))):
            np.matmul(delta, self.layer_inputs[layer].T, out=self._layer_gradients[layer])
            if layer:
                # With one output, BLAS is many times slower than a broadcast product.
                multiply = np.matmul if len(delta) > 1 else np.multiply
                delta = multiply(self.weights[layer][:, 1:].T, delta, out=self._deltas[layer - 1])
                delta *= self._derivatives[layer - 1]
        return float((row_losses * row_weights).sum())

    def add_l2_penalty(self, l2_penalty: float, gradient: np.ndarray) -> float:
        """Add the gradient of `l2_penalty` / 2 · ΣΘ², biases excluded, to `gradient`.

        Args:
            l2_penalty: The coefficient: λ / row_count for the cost J.
            gradient: Shape (parameter_count,), modified in place.

        Returns:
            The value of the penalty.
        """
        if not l2_penalty:
            return 0.0
        penalty = 0.0
        layer_gradients = self._architecture.split_layers(gradient)
        for weight, layer_gradient in zip(self.weights, layer_gradients, strict=True):
            penalty_gradient = l2_penalty * weight
            penalty_gradient[:, 0] = 0
            layer_gradient += penalty_gradient
            penalty += float(np.vdot(penalty_gradient, weight)) / 2
        return penalty

    def compute_loss_and_gradient(
        self, dataset: ArrayDataset, l2_penalty: float = 0.0
    ) -> tuple[float, np.ndarray]:
        """Evaluate a whole dataset, in chunks.

        Args:
            dataset: The rows to evaluate.
            l2_penalty: As in `add_l2_penalty`.

        Returns:
            The mean loss plus the penalty, and its gradient, shape (parameter_count,).
        """
        loss = 0.0
        gradient = np.zeros_like(self.gradient)
        for X, Y, sample_weight in dataset.iter_batches(self._chunk_rows):
            self.forward(X)
            loss += self.backward(Y, (1 if sample_weight is None else sample_weight) / len(dataset))
            gradient += self.gradient
        return loss + self.add_l2_penalty(l2_penalty, gradient), gradient

    def compute_logits(self, X: Matrix, row_indices: np.ndarray | None = None) -> np.ndarray:
        """Run the forward pass in chunks.

        Args:
            X: Shape (total_rows, in_features).
            row_indices: The rows to use, shape (row_count,). By default, all of them.

        Returns:
            A new array of shape (out_features, row_count).
        """
        row_count = X.shape[0] if row_indices is None else len(row_indices)
        logits = np.empty((self._architecture.layer_sizes[-1], row_count), self._dtype)
        for start in range(0, row_count, self._chunk_rows):
            chunk = slice(start, start + self._chunk_rows)
            logits[:, chunk] = self.forward(X[chunk if row_indices is None else row_indices[chunk]])
        return logits
