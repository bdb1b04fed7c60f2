"""First-order optimizers. Each updates the flat parameter vector in place after a backward pass."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from headstart.network import preconditioner
from headstart.network.architecture import Architecture
from headstart.network.engine import MLPEngine
from headstart.network.preconditioner import BlockDiagonal

# The state of a dead unit decays into denormal numbers, which are slow to compute with. Adding and
# subtracting these constants rounds them to zero.
_FLUSH_OFFSET_FLOAT32 = 1e-12
_FLUSH_OFFSET_FLOAT64 = 1e-100
_FLUSH_INTERVAL = 28
_MIN_SQUARED_GRADIENT = 1e-30

# Inverting costs several steps, so it is done rarely, plus once early, while inputs change fast.
_INVERSE_UPDATE_INTERVAL = 28
_EARLY_INVERSE_UPDATE_STEP = 4
_COVARIANCE_DECAY = 0.7
_DAMPING = 0.35
# Above this input size, large blocks would cost more than the rest of the step.
_MAX_FEATURES_FOR_LARGE_BLOCKS = 1200
_LARGE_BLOCK_SIZE = 400
_SMALL_BLOCK_SIZE = 96
_MIN_OUTPUT_CHANGE = 1e-10


@dataclass(frozen=True)
class OptimizerConfig:
    """The hyperparameters of a training step.

    Attributes:
        optimizer: A key of `OPTIMIZER_CLASSES`, or "lbfgs".
        batch_size: Rows per step.
        learning_rate: None selects the optimizer's default, which is lowered on divergence.
        l2_penalty: The coefficient of ΣΘ² / 2 in the loss: λ / row_count.
        momentum: β₁ for Adam. None selects the optimizer's default.
        nesterov: Whether SGD uses Nesterov momentum.
        beta_2: Adam's decay rate for squared gradients.
        epsilon: Adam's addition to the denominator.
        shuffle: Whether each epoch visits the rows in a new random order.
        dropout: The dropout rate of the hidden layers.
        label_smoothing: The fraction of each target that is spread evenly over the classes.
        total_weight_decay: Decoupled weight decay, summed over the steps of a whole run.
        input_shrinkage: The least group shrinkage of each input's weights, in multiples of the
            weight decay.
    """

    optimizer: str
    batch_size: int
    learning_rate: float | None = None
    l2_penalty: float = 0.0
    momentum: float | None = None
    nesterov: bool = True
    beta_2: float = 0.999
    epsilon: float = 1e-8
    shuffle: bool = True
    dropout: float = 0.0
    label_smoothing: float = 0.0
    total_weight_decay: float = 0.0
    input_shrinkage: float = 0.0


@dataclass
class OptimizerState:
    """What an optimizer accumulates between steps.

    Attributes:
        velocity: The decayed sum of gradients, shape (parameter_count,).
        step_count: The number of gradients in that sum.
        squared_gradients: Adam's decayed sum of squared gradients, shape (parameter_count,).
        covariances: The preconditioned optimizer's input covariance of each layer.
        inverses: The damped inverse of each covariance.
    """

    velocity: np.ndarray
    step_count: int = 0
    squared_gradients: np.ndarray | None = None
    covariances: list[BlockDiagonal] = field(default_factory=list)
    inverses: list[BlockDiagonal] = field(default_factory=list)


def flush_denormals(array: np.ndarray) -> None:
    """Round the tiny elements of a floating-point `array` to zero, in place."""
    offset = _FLUSH_OFFSET_FLOAT32 if array.dtype == np.float32 else _FLUSH_OFFSET_FLOAT64
    array += offset
    array -= offset


class Optimizer(ABC):
    """An update rule. All that changes between steps is in `state`, which the caller owns."""

    default_learning_rate: ClassVar[float]
    default_momentum: ClassVar[float] = 0.9
    # Whether a run of fixed length decays the learning rate to zero.
    decays_learning_rate: ClassVar[bool] = True

    def __init__(
        self, architecture: Architecture, config: OptimizerConfig, state: OptimizerState
    ) -> None:
        self._architecture = architecture
        self._config = config
        self._state = state
        self._momentum = self.default_momentum if config.momentum is None else config.momentum

    @abstractmethod
    def step(
        self, theta: np.ndarray, engine: MLPEngine, learning_rate: float, weight_decay: float
    ) -> None:
        """Update the weights.

        Args:
            theta: Shape (parameter_count,), modified in place.
            engine: An engine over `theta`, after `backward`. Its gradient may be overwritten.
            learning_rate: The rate of this step.
            weight_decay: The fraction by which this step shrinks the weights. Only the
                preconditioned optimizer applies it.
        """

    def _update_velocity(self, gradient: np.ndarray) -> np.ndarray:
        state = self._state
        state.step_count += 1
        state.velocity *= self._momentum
        state.velocity += gradient
        if state.step_count % _FLUSH_INTERVAL == 0:
            flush_denormals(state.velocity)
        return state.velocity


class SGD(Optimizer):
    """θ ← θ − α ∇J, with classical or Nesterov momentum."""

    default_learning_rate = 0.01
    decays_learning_rate = False

    def step(
        self, theta: np.ndarray, engine: MLPEngine, learning_rate: float, weight_decay: float
    ) -> None:
        update = engine.gradient
        if self._momentum:
            velocity = self._update_velocity(update)
            if self._config.nesterov:
                update += self._momentum * velocity
            else:
                update[:] = velocity
        update *= learning_rate
        theta -= update


class GradientDescent(SGD):
    """The textbook rule, on all rows and without momentum."""

    default_learning_rate = 0.3
    default_momentum = 0.0


class Adam(Optimizer):
    """Adam (Kingma and Ba)."""

    default_learning_rate = 0.003

    def step(
        self, theta: np.ndarray, engine: MLPEngine, learning_rate: float, weight_decay: float
    ) -> None:
        state = self._state
        beta_1 = self._momentum
        beta_2 = self._config.beta_2
        if state.squared_gradients is None:
            state.squared_gradients = np.zeros_like(theta)
        update = engine.gradient
        velocity = self._update_velocity(update)
        np.square(update, out=update)
        update += _MIN_SQUARED_GRADIENT
        state.squared_gradients *= beta_2
        state.squared_gradients += update
        # The state holds sums, not means. The factors below convert them to unbiased means.
        rms_correction = ((1 - beta_2) / (1 - beta_2**state.step_count)) ** 0.5
        np.sqrt(state.squared_gradients, out=update)
        update += self._config.epsilon / rms_correction
        np.divide(velocity, update, out=update)
        update *= learning_rate * (1 - beta_1) / (1 - beta_1**state.step_count) / rms_correction
        theta -= update


@dataclass(frozen=True)
class _LayerMultipliers:
    """Factors on the learning rate and the weight decay. Those of other layers are 1."""

    first_lr: float
    last_lr: float
    last_decay: float


# Logits must grow large. Standardized targets need not, and benefit from a slow output layer.
_CLASSIFICATION_MULTIPLIERS = _LayerMultipliers(first_lr=0.75, last_lr=1.4, last_decay=0.35)
_REGRESSION_MULTIPLIERS = _LayerMultipliers(first_lr=1.5, last_lr=0.3, last_decay=0.8)


class PreconditionedSGD(Optimizer):
    """Momentum times the inverse covariance of each layer's inputs.

    A step changes each layer's outputs by about the learning rate, in root mean square.
    """

    default_learning_rate = 0.06
    default_momentum = 0.77

    def __init__(
        self, architecture: Architecture, config: OptimizerConfig, state: OptimizerState
    ) -> None:
        super().__init__(architecture, config, state)
        is_regression = architecture.loss.is_regression
        multipliers = _REGRESSION_MULTIPLIERS if is_regression else _CLASSIFICATION_MULTIPLIERS
        hidden_count = len(architecture.hidden_sizes)
        self._lr_multipliers = [multipliers.first_lr] + [1.0] * hidden_count
        self._lr_multipliers[-1] = multipliers.last_lr
        self._decay_multipliers = [1.0] * hidden_count + [multipliers.last_decay]

    def step(
        self, theta: np.ndarray, engine: MLPEngine, learning_rate: float, weight_decay: float
    ) -> None:
        step_count = self._state.step_count
        if step_count % _INVERSE_UPDATE_INTERVAL == 0 or step_count == _EARLY_INVERSE_UPDATE_STEP:
            self._update_inverses(engine.layer_inputs)
        velocities = self._architecture.split_layers(self._update_velocity(engine.gradient))
        for layer, (weight, velocity) in enumerate(zip(engine.weights, velocities, strict=True)):
            update = preconditioner.precondition_gradient(velocity, self._state.inverses[layer])
            change = preconditioner.compute_output_change_rms(velocity, update)
            update *= learning_rate * self._lr_multipliers[layer] / (change + _MIN_OUTPUT_CHANGE)
            if weight_decay:
                weight *= 1 - weight_decay * self._decay_multipliers[layer]
            weight -= update

    def _update_inverses(self, layer_inputs: list[np.ndarray]) -> None:
        """Update each layer's preconditioner from inputs of shape (in_features + 1, row_count)."""
        state = self._state
        covariances = []
        for layer, inputs in enumerate(layer_inputs):
            is_wide = len(inputs) > _MAX_FEATURES_FOR_LARGE_BLOCKS
            covariance = preconditioner.update_covariance(
                state.covariances[layer] if state.covariances else None,
                inputs.T,
                _COVARIANCE_DECAY,
                _SMALL_BLOCK_SIZE if is_wide else _LARGE_BLOCK_SIZE,
            )
            for block in covariance:
                flush_denormals(block)
            covariances.append(covariance)
        state.covariances = covariances
        state.inverses = [
            preconditioner.compute_damped_inverse(covariance, _DAMPING)
            for covariance in covariances
        ]


OPTIMIZER_CLASSES: dict[str, type[Optimizer]] = {
    "preconditioned": PreconditionedSGD,
    "adam": Adam,
    "sgd": SGD,
    "gd": GradientDescent,
}
# Every value that users may pass. L-BFGS is SciPy's, and is run by the trainer.
OPTIMIZERS = ("auto", *OPTIMIZER_CLASSES, "lbfgs")
FULL_BATCH_OPTIMIZERS = ("gd", "lbfgs")


def resolve_optimizer(name: str) -> str:
    """Return the optimizer that `name` selects: itself, unless it is "auto"."""
    return "preconditioned" if name == "auto" else name
