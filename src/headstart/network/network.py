"""The dense network."""

from copy import deepcopy
from typing import Any, Self

import numpy as np

from headstart._extras import import_extra
from headstart.core.losses import OUTPUT_LOSSES
from headstart.methods import Method, init_mlp, resolve_method
from headstart.network import format as network_format
from headstart.network.architecture import create_architecture
from headstart.network.checks import check_choice, check_integer, check_number, validate_matrix
from headstart.network.dataset import ArrayDataset
from headstart.network.engine import MLPEngine
from headstart.network.gradient_check import compute_gradient_error
from headstart.network.history import History
from headstart.network.migration import migrate_network
from headstart.network.model_file import Record, StrPath, read_model, write_model
from headstart.network.optimizers import (
    FULL_BATCH_OPTIMIZERS,
    OPTIMIZERS,
    OptimizerConfig,
    resolve_optimizer,
)
from headstart.network.targets import (
    count_classes,
    encode_targets,
    predict_class_indices,
    predict_label_indicators,
    to_initializer_targets,
)
from headstart.network.trainer import EpochLog, Trainer, TrainerState

_DEFAULT_BATCH_SIZE = 256
# An initializer sees a sample of the rows, fewer for wide layers to bound its memory.
_MIN_INIT_ROWS = 256
_MAX_INIT_ROWS = 4096
_MAX_INIT_ELEMENTS = 2**24
# The class in `torch.nn` for each activation, and its arguments.
_TORCH_MODULES: dict[str, tuple[Any, ...]] = {
    "relu": ("ReLU",),
    "tanh": ("Tanh",),
    "sigmoid": ("Sigmoid",),
    "silu": ("SiLU",),
    "identity": ("Identity",),
    "softmax": ("Softmax", -1),
}

_OWN_ATTRIBUTES = (
    "architecture",
    "l2",
    "init",
    "history",
    "classes",
    "rng",
    "_theta",
    "random_theta",
)


class Network:
    """A fully connected network with bias units, trained by backpropagation.

    The constructor draws uniform random weights. The first `fit` replaces them using `init`,
    unless they have been modified.

    Args:
        layers: The input size, each hidden size, then the output size.
        activation: Of the hidden layers: "sigmoid", "tanh", "relu", "silu" or "identity".
        output: "sigmoid" (one-vs-rest or multilabel), "softmax", "linear" or "exp".
        l2: λ in the cost J.
        seed: Seeds the initialization and the batch order.
        init: An initializer from `headstart.methods`, or its name.
        loss: "absolute_error" for a linear output, or "gamma" for an exponential one. By default
            they have "squared_error" and "poisson".

    Attributes:
        classes: The label of each class, or None for continuous and multilabel targets.
        history: The loss curve of all training so far.
        random_theta: A copy of the constructor's weights, until `theta` is assigned or trained.

    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    >>> Network([2, 4, 1], seed=0).fit(X, y).predict(X)
    array([0, 1, 1, 0])
    """

    def __init__(
        self,
        layers: Any,
        activation: str = "sigmoid",
        output: str = "sigmoid",
        l2: float = 0.0,
        seed: int | np.random.Generator | None = None,
        *,
        init: str | Method = "auto",
        loss: str | None = None,
    ) -> None:
        self.architecture = create_architecture(layers, activation, output, loss)
        check_number("l2", l2, allow_zero=True)
        self.l2 = float(l2)
        self.init = resolve_method(init)
        self.history = History()
        self.classes: np.ndarray | None = None
        if not self.architecture.loss.is_regression:
            self.classes = np.arange(count_classes(self.layers[-1]))
        self.rng = np.random.default_rng(seed)
        # The uniform initializer reads only the shapes of the data.
        zero_row = ArrayDataset(
            np.zeros((1, self.layers[0])), np.zeros((1, self.layers[-1])), np.arange(1)
        )
        uniform = self.init if self.init.name == "uniform" else "uniform"
        self._theta = self.compute_initial_weights(zero_row, uniform)
        self.random_theta: np.ndarray | None = self._theta.copy()

    def __repr__(self) -> str:
        is_default_loss = self.loss == OUTPUT_LOSSES[self.output].name
        loss_argument = "" if is_default_loss else f", loss={self.loss!r}"
        return (
            f"Network({list(self.layers)}, activation={self.activation!r}, "
            f"output={self.output!r}, l2={self.l2}{loss_argument})"
        )

    def __getstate__(self) -> Record:
        # Attributes that a subclass or the user added are pickled as they are.
        added = {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}
        return network_format.encode_network_pickle(self) | {"attributes": added}

    def __setstate__(self, state: Record) -> None:
        state = network_format.upgrade_pickle_state(state, migrate_network)
        vars(self).update(vars(network_format.decode_network_pickle(Network, state)))
        vars(self).update(state["attributes"])

    @property
    def layers(self) -> tuple[int, ...]:
        return self.architecture.layer_sizes

    @property
    def activation(self) -> str:
        return self.architecture.activation

    @property
    def output(self) -> str:
        return self.architecture.loss.output_activation

    @property
    def loss(self) -> str:
        return self.architecture.loss.name

    @property
    def parameter_count(self) -> int:
        return self.architecture.parameter_count

    @property
    def has_random_weights(self) -> bool:
        """Whether the weights are still the constructor's."""
        return self.random_theta is not None and np.array_equal(self._theta, self.random_theta)

    @property
    def theta(self) -> np.ndarray:
        """All weights, shape (parameter_count,): row by row, first layer first.

        Assignment copies the values into the existing array.
        """
        return self._theta

    @theta.setter
    def theta(self, values: Any) -> None:
        row = np.reshape(values, (1, -1))
        self._theta[:] = validate_matrix("theta", row, self.parameter_count, "weights")[0]
        self.random_theta = None

    @property
    def weights(self) -> tuple[np.ndarray, ...]:
        """One view of `theta` per layer, shape (out_features, in_features + 1), bias first."""
        return tuple(self.architecture.split_layers(self._theta))

    @weights.setter
    def weights(self, matrices: Any) -> None:
        expected_shapes = [weight.shape for weight in self.weights]
        shapes = [np.shape(matrix) for matrix in matrices]
        if shapes != expected_shapes:
            raise ValueError(f"weights must have shapes {expected_shapes}, not {shapes}.")
        self.theta = np.concatenate([np.ravel(matrix) for matrix in matrices])

    def _create_dataset(self, X: Any, y: Any) -> tuple[ArrayDataset, np.ndarray | None]:
        """Validate the user's data. Return it with the value that it implies for `classes`."""
        X = validate_matrix("X", X, self.layers[0], "inputs")
        if not len(X) or np.shape(y)[:1] != (len(X),):
            raise ValueError(
                f"X has {len(X)} rows and y has shape {np.shape(y)}. Pass one target for each "
                "row, and at least one row."
            )
        Y, classes = encode_targets(y, self.architecture, self.classes)
        return ArrayDataset(X, Y, np.arange(len(X))), classes

    def cost(self, theta: Any, X: Any, Y: Any) -> tuple[float, np.ndarray]:
        """Evaluate the regularized cost J, in float64 and in the form that SciPy takes.

        Args:
            theta: The weights to evaluate, shape (parameter_count,).
            X: Shape (row_count, layers[0]).
            Y: Labels or values, shape (row_count,) or (row_count, layers[-1]).

        Returns:
            J and its gradient, shape (parameter_count,).
        """
        theta = np.asarray(theta, dtype=np.float64)
        if theta.shape != self._theta.shape:
            raise ValueError(f"theta must have shape {self._theta.shape}, not {theta.shape}.")
        dataset, _ = self._create_dataset(X, Y)
        engine = MLPEngine(self.architecture, theta, requires_grad=True)
        return engine.compute_loss_and_gradient(dataset, self.l2 / len(dataset))

    def check_gradient(self, X: Any, Y: Any) -> float:
        """Return the relative difference between backpropagation and central differences.

        Args:
            X: Shape (row_count, layers[0]).
            Y: Labels or values, shape (row_count,) or (row_count, layers[-1]).
        """
        dataset, _ = self._create_dataset(X, Y)
        l2_penalty = self.l2 / len(dataset)
        return compute_gradient_error(self.architecture, self._theta, dataset, l2_penalty)

    def initialize(self, X: Any, y: Any, method: str | Method | None = None) -> Self:
        """Replace the weights using an initializer, without training.

        Args:
            X: Shape (row_count, layers[0]).
            y: Labels or values, shape (row_count,) or (row_count, layers[-1]).
            method: An initializer or its name. By default, `init`.
        """
        dataset, classes = self._create_dataset(X, y)
        self.theta = self.compute_initial_weights(dataset, self.init if method is None else method)
        self.classes = classes
        return self

    def compute_initial_weights(self, dataset: ArrayDataset, method: str | Method) -> np.ndarray:
        """Run an initializer on a sample of the rows.

        Args:
            dataset: Validated inputs and encoded targets.
            method: An initializer or its name.

        Returns:
            A value for `theta`, shape (parameter_count,).
        """
        max_rows = max(_MIN_INIT_ROWS, _MAX_INIT_ELEMENTS // max(self.layers))
        X, Y, _ = dataset.sample_rows(min(max_rows, _MAX_INIT_ROWS), self.rng).get_batch()
        task, Y = to_initializer_targets(Y, self.architecture.loss)
        layers = init_mlp(
            method, X, Y, self.layers, activation=self.activation, task=task, rng=self.rng
        )
        matrices = [np.column_stack([layer.bias, layer.weight]) for layer in layers]
        return np.concatenate([matrix.ravel() for matrix in matrices])

    def create_trainer(
        self, config: OptimizerConfig, log: EpochLog, state: TrainerState | None = None
    ) -> Trainer:
        """Return a trainer that works on copies of the weights and the history.

        Args:
            config: The hyperparameters of a step.
            log: The progress so far, which the trainer appends to.
            state: The state to resume from. By default, the current weights and a new optimizer.
        """
        state = state or TrainerState.from_weights(self._theta, config)
        return Trainer(self.architecture, config, state, deepcopy(self.history), log, self.rng)

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        optimizer: str = "auto",
        steps: int | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        progress: bool | None = False,
    ) -> Self:
        """Minimize the cost J. A later call continues from the current weights.

        Args:
            X: Shape (row_count, layers[0]).
            y: Labels or values, shape (row_count,) or (row_count, layers[-1]).
            optimizer: "preconditioned" (which "auto" selects), "gd", "sgd", "adam" or "lbfgs".
            steps: The number of steps. By default, it depends on the optimizer and `row_count`.
            learning_rate: By default the optimizer's own, which is lowered on divergence.
            batch_size: Rows per step, 256 by default. "gd" and "lbfgs" use all rows.
            progress: Whether to show a progress bar. None shows it only on a terminal.

        Raises:
            ValueError: An argument is invalid, or training diverged. The weights are unchanged.
        """
        check_choice("optimizer", optimizer, OPTIMIZERS)
        check_integer("steps", steps)
        check_integer("batch_size", batch_size)
        check_number("learning_rate", learning_rate)
        optimizer = resolve_optimizer(optimizer)
        is_full_batch = optimizer in FULL_BATCH_OPTIMIZERS
        if is_full_batch and batch_size is not None:
            raise ValueError(
                f'optimizer="{optimizer}" uses all rows at once. Leave batch_size unset, or use '
                '"sgd".'
            )
        if optimizer == "lbfgs" and learning_rate is not None:
            raise ValueError('optimizer="lbfgs" uses a line search. Leave learning_rate unset.')
        dataset, classes = self._create_dataset(X, y)
        batch_size = len(dataset) if is_full_batch else batch_size or _DEFAULT_BATCH_SIZE
        config = OptimizerConfig(optimizer, batch_size, learning_rate, self.l2 / len(dataset))
        trainer = self.create_trainer(config, EpochLog())
        steps = steps or trainer.choose_step_count(dataset)
        if self.has_random_weights and self.init.name != "uniform":
            trainer.set_weights(self.compute_initial_weights(dataset, self.init))
        with trainer.open_session(steps, progress):
            trainer.run_default_schedule(dataset, steps)
        self.theta = trainer.get_weights()
        self.history = trainer.history
        self.classes = classes
        return self

    def _compute_logits(self, X: Any) -> np.ndarray:
        X = validate_matrix("X", X, self.layers[0], "inputs")
        return MLPEngine(self.architecture, self._theta, requires_grad=False).compute_logits(X)

    def forward(self, X: Any) -> np.ndarray:
        """Map `X`, shape (row_count, layers[0]), to outputs h, shape (row_count, layers[-1])."""
        return self.architecture.loss.predict_inplace(self._compute_logits(X)).T

    def predict(self, X: Any) -> np.ndarray:
        """Predict labels or values.

        Args:
            X: Shape (row_count, layers[0]).

        Returns:
            Shape (row_count,) for labels or one continuous target. Shape (row_count, layers[-1])
            for several continuous targets, or for the 0 and 1 of multilabel targets.
        """
        if self.architecture.loss.is_regression:
            values = self.forward(X)
            return values[:, 0] if self.layers[-1] == 1 else values
        logits = self._compute_logits(X)
        if self.classes is None:
            return predict_label_indicators(logits)
        return self.classes[predict_class_indices(logits)]

    def to_torch(self) -> Any:
        """Return a `torch.nn.Sequential` that computes `forward`, with a copy of the weights."""
        torch = import_extra("torch")
        modules = []
        activations = [self.activation] * len(self.architecture.hidden_sizes) + [self.output]
        for weight, activation in zip(self.weights, activations, strict=True):
            # On the meta device, the constructor draws nothing from PyTorch's generator.
            linear = torch.nn.Linear(weight.shape[1] - 1, len(weight), device="meta")
            linear.weight = torch.nn.Parameter(torch.from_numpy(weight)[:, 1:].clone())
            linear.bias = torch.nn.Parameter(torch.from_numpy(weight)[:, 0].clone())
            modules.append(linear)
            if activation == "exp":  # torch.nn has no such module.
                modules.append(torch.fx.symbolic_trace(lambda logits: logits.exp()))
            elif activation != "linear":
                class_name, *arguments = _TORCH_MODULES[activation]
                modules.append(getattr(torch.nn, class_name)(*arguments))
        return torch.nn.Sequential(*modules)

    def save(self, path: StrPath) -> None:
        """Write a model file to `path`. An existing file is replaced atomically."""
        description, arrays = network_format.encode_network(self)
        write_model(path, {"network": description}, arrays)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read the model file at `path`, running no code. A table model yields its network only."""
        with read_model(path) as (description, arrays):
            return network_format.decode_network(cls, description["network"], arrays)
