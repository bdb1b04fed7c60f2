"""The hyperparameters of a table model."""

from dataclasses import dataclass

from headstart.core.losses import REGRESSION_LOSSES, Task
from headstart.methods import Method, resolve_method
from headstart.network import ACTIVATIONS, OPTIMIZERS
from headstart.network.architecture import validate_layer_sizes
from headstart.network.checks import check_choice, check_integer, check_number
from headstart.network.optimizers import resolve_optimizer
from headstart.tables.preprocessing.target import TARGET_ENCODERS

SCHEDULES = ("constant", "invscaling", "adaptive")

_MAX_ESTIMATORS = 1000
_EPOCH_STOPPING_SETTINGS = ("early_stopping", "max_stalled_epochs", "tol", "schedule")
_MINIBATCH_SETTINGS = ("batch_size", "momentum", "dropout")
_ADAM_SETTINGS = ("beta_2", "epsilon")
# The settings that have no effect with each optimizer.
_UNUSED_SETTINGS = {
    "preconditioned": ("nesterov", *_ADAM_SETTINGS, "max_evaluations"),
    "adam": ("nesterov", "max_evaluations"),
    "sgd": (*_ADAM_SETTINGS, "max_evaluations"),
    "gd": (*_MINIBATCH_SETTINGS, "nesterov", *_ADAM_SETTINGS, "max_evaluations"),
    "lbfgs": (
        *_MINIBATCH_SETTINGS,
        "nesterov",
        *_ADAM_SETTINGS,
        "learning_rate",
        "schedule",
        "max_stalled_epochs",
    ),
}


@dataclass(frozen=True)
class Settings:
    """Validated hyperparameters. One that is None or "auto" is chosen from the data.

    Attributes:
        task: A key of `TARGET_ENCODERS`.
        loss: One of `REGRESSION_LOSSES`, which implies that task. None is the task's default.
        n_estimators: The number of networks that are averaged.
        layers: Every layer size, the input and output included.
        hidden_sizes: The hidden layer sizes only. Ignored if `layers` is set.
        activation: Of the hidden layers.
        init: An initializer or its name.
        l2: λ in the cost over all training rows.
        batch_l2: λ in the cost of each batch, which is scikit-learn's `alpha`.
        dropout: The dropout rate of the hidden layers.
        optimizer: One of `OPTIMIZERS`.
        learning_rate: The base learning rate.
        schedule: One of scikit-learn's `SCHEDULES`.
        invscaling_power: The exponent of the "invscaling" schedule.
        batch_size: Rows per step.
        shuffle: Whether each epoch visits the rows in a new random order.
        momentum: β₁ for Adam.
        nesterov: Whether SGD uses Nesterov momentum.
        beta_2: Adam's decay rate for squared gradients.
        epsilon: Adam's addition to the denominator.
        steps: An exact number of steps.
        max_epochs: The limit on epochs.
        max_evaluations: The limit on L-BFGS's evaluations of the loss.
        early_stopping: Whether validation rows decide when training ends.
        validation_fraction: The fraction of the rows used for validation.
        max_stalled_epochs: Training stops after more epochs than this without improvement.
        tol: The decrease in loss that counts as improvement; for L-BFGS, the gradient tolerance.
        allow_constant: Whether a continuous target, or all of the columns, may be constant.
        seed: Seeds everything random.
        progress: Whether to show a progress bar. None shows it only on a terminal.
    """

    task: Task | None = None
    loss: str | None = None
    n_estimators: int | None = None
    layers: tuple[int, ...] | None = None
    hidden_sizes: tuple[int, ...] | None = None
    activation: str = "auto"
    init: str | Method = "auto"
    l2: float | None = None
    batch_l2: float | None = None
    dropout: float | None = None

    optimizer: str = "auto"
    learning_rate: float | None = None
    schedule: str | None = None
    invscaling_power: float = 0.5
    batch_size: int | None = None
    shuffle: bool = True
    momentum: float | None = None
    nesterov: bool | None = None
    beta_2: float | None = None
    epsilon: float | None = None

    steps: int | None = None
    max_epochs: int | None = None
    max_evaluations: int | None = None
    early_stopping: bool | None = None
    validation_fraction: float | None = None
    max_stalled_epochs: int | None = None
    tol: float | None = None

    allow_constant: bool = False
    seed: int | None = None
    progress: bool | None = False

    def __post_init__(self) -> None:
        check_choice("task", self.task, (None, *TARGET_ENCODERS))
        if self.loss is not None:
            check_choice("loss", self.loss, REGRESSION_LOSSES)
            if self.task not in (None, "regression"):
                raise ValueError(
                    f"loss={self.loss!r} is for regression, but the task is {self.task}. Leave one "
                    "of them unset."
                )
            object.__setattr__(self, "task", "regression")
        check_integer("n_estimators", self.n_estimators)
        check_number("n_estimators", self.n_estimators, upper_bound=_MAX_ESTIMATORS + 1)
        check_choice("activation", self.activation, ("auto", *ACTIVATIONS))
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        check_choice("schedule", self.schedule, (None, *SCHEDULES))
        resolve_method(self.init)
        if self.layers is not None:
            object.__setattr__(self, "layers", validate_layer_sizes(self.layers))
        if self.hidden_sizes is not None:
            hidden_sizes = validate_layer_sizes((1, *self.hidden_sizes, 1))[1:-1]
            object.__setattr__(self, "hidden_sizes", hidden_sizes)
        for name in ("steps", "max_epochs", "batch_size", "max_stalled_epochs", "max_evaluations"):
            check_integer(name, getattr(self, name))
        check_integer("seed", self.seed, min_value=0)
        for name in ("learning_rate", "epsilon"):
            check_number(name, getattr(self, name))
        for name in ("l2", "batch_l2", "tol", "invscaling_power"):
            check_number(name, getattr(self, name), allow_zero=True)
        for name in ("dropout", "momentum", "beta_2", "validation_fraction"):
            check_number(name, getattr(self, name), allow_zero=True, upper_bound=1)
        for name in _UNUSED_SETTINGS[self.resolved_optimizer]:
            if getattr(self, name) is not None:
                raise ValueError(
                    f"{name} has no effect with the {self.resolved_optimizer} optimizer. Leave it "
                    "unset, or choose another optimizer."
                )
        for name in ("early_stopping", "shuffle", "nesterov"):
            check_choice(name, getattr(self, name), (None, True, False))
        if self.optimizer == "lbfgs" and self.early_stopping:
            raise ValueError(
                "The lbfgs optimizer does not support early_stopping. Choose another optimizer."
            )

    @property
    def resolved_optimizer(self) -> str:
        return resolve_optimizer(self.optimizer)

    @property
    def is_preconditioned(self) -> bool:
        """Whether the optimizer is the one that the default schedules and regularization suit."""
        return self.resolved_optimizer == "preconditioned"

    @property
    def stops_by_epoch(self) -> bool:
        """Whether scikit-learn's stopping rule replaces the default learning rate cycles."""
        is_requested = any(getattr(self, name) is not None for name in _EPOCH_STOPPING_SETTINGS)
        return is_requested or not self.is_preconditioned
