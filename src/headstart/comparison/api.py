"""`compare`: measure initialization methods and optimizers on the user's own model and data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np
from torch import Tensor, nn

from headstart.comparison.optimizers import DEFAULT_LEARNING_RATES, OPTIMIZER_FACTORIES
from headstart.comparison.result import Comparison
from headstart.comparison.training import DEFAULT_BATCH_SIZE, DEFAULT_METHOD, RunConfig, Trainer
from headstart.comparison.tuning import VALIDATION_FRACTION, tune_learning_rate
from headstart.core.losses import Task
from headstart.methods import Method, resolve_method
from headstart.torch.progress import create_progress_bar

LearningRate: TypeAlias = float | Literal["auto"]

# Enough steps to run every code path once, so that imports and caches are not timed later.
_UNTIMED_STEP_COUNT = 2
# Enough points for a smooth curve.
_MAX_EVALUATION_COUNT = 25


def compare(
    make_model: Callable[[], nn.Module],
    train: tuple[Any, Any],
    test: tuple[Any, Any],
    methods: Sequence[str | Method] = ("default", "he", "ideal", "auto"),
    steps: int = 500,
    repeats: int = 10,
    *,
    optimizers: Sequence[str] = ("adamw",),
    lr: LearningRate | Mapping[str, LearningRate] | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    loss: Callable[[Any, Any], Tensor] | None = None,
    task: Task | None = None,
    seed: int = 0,
) -> Comparison:
    """Train new models with each initialization method and optimizer, and record test curves.

    Args:
        make_model: Returns a new, untrained model on each call.
        train: `(X, y)`, each with one entry per row, in any array form that `initialize` accepts.
        test: `(X, y)` on which the loss and the error are measured.
        methods: Initialization methods as in `initialize`. "default" keeps the weights that
            `make_model` returns.
        steps: The number of optimizer steps in each run.
        repeats: The number of runs for each method and optimizer. All runs of one repeat receive
            the same batches.
        optimizers: Any of "adamw", "muon" and "sgd".
        lr: The peak learning rate, or "auto" to tune it for each method and optimizer on validation
            rows taken from `train`, or a mapping with either for each name in the result's `method`
            column. By default 0.003, and 0.1 for "sgd".
        batch_size: The number of rows in each step.
        loss: `loss(output, target)`, as in `initialize`. The models are initialized for it, trained
            with it and evaluated with it. It is also the reported error, unless `task` is given.
        task: As in `initialize`. It selects the error: the error rate or the mean squared error.
        seed: The seed of the first repeat. Repeat `i` uses `seed + i`.

    Returns:
        The test loss, test error and elapsed time along every run.
    """
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise TypeError(
            "make_model must be a function that returns a new model, such as lambda: Net(). "
            f"Got an instance of {type(make_model).__name__}."
        )
    if loss is not None and (isinstance(loss, type) or not callable(loss)):
        raise TypeError(
            f"loss must be a function or a module instance such as nn.HuberLoss(), not {loss!r}."
        )
    _check_minimum("steps", steps, minimum=0)
    _check_minimum("repeats", repeats, minimum=1)
    _check_minimum("batch_size", batch_size, minimum=1)
    configs = _make_run_configs(methods, optimizers, steps, batch_size)
    rates = {name: _get_learning_rate(lr, name, config.lr) for name, config in configs.items()}

    trainer = Trainer(make_model, train, test, task, loss)
    for config in configs.values():
        untimed_config = replace(config, steps=min(steps, _UNTIMED_STEP_COUNT))
        trainer.train_model(untimed_config, seed, evaluation_steps=())

    for name, rate in create_progress_bar("tuning", rates.items()):
        if rate == "auto":
            validation_trainer = trainer.split_validation(VALIDATION_FRACTION, seed)
            rate = tune_learning_rate(validation_trainer, configs[name], seed)
        configs[name] = replace(configs[name], lr=rate)

    evaluation_steps = _select_evaluation_steps(steps)
    records = []
    for repeat, name in create_progress_bar("comparing", list(product(range(repeats), configs))):
        evaluations = trainer.train_model(configs[name], seed + repeat, evaluation_steps)
        records += [(name, repeat, *evaluation) for evaluation in evaluations]
    return Comparison(records, trainer.task, {name: config.lr for name, config in configs.items()})


def _check_minimum(name: str, value: int, minimum: int) -> None:
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {name}={value}.")


def _select_evaluation_steps(steps: int) -> set[int]:
    """Space the evaluations quadratically from 0 to `steps`: the error changes fastest early."""
    return {round(steps * fraction**2) for fraction in np.linspace(0, 1, _MAX_EVALUATION_COUNT)}


def _make_run_configs(
    methods: Sequence[str | Method],
    optimizers: Sequence[str],
    steps: int,
    batch_size: int,
) -> dict[str, RunConfig]:
    """Validate these arguments of `compare`, and combine each method with each optimizer.

    Returns:
        The configurations with default learning rates, keyed by their names in the result's
        `method` column.
    """
    if isinstance(methods, str) or isinstance(optimizers, str) or not methods or not optimizers:
        raise ValueError(
            'methods and optimizers must be non-empty lists, such as ["default", "auto"] and '
            f'["adamw"]. Got methods={methods!r} and optimizers={optimizers!r}.'
        )
    configs = {}
    for optimizer, method in product(optimizers, methods):
        if optimizer not in OPTIMIZER_FACTORIES:
            raise ValueError(
                f"Unknown optimizer {optimizer!r}. Use one of: {', '.join(OPTIMIZER_FACTORIES)}."
            )
        if method != DEFAULT_METHOD:
            resolve_method(method)
        name = f"{method}" if list(optimizers) == ["adamw"] else f"{method} + {optimizer}"
        configs[name] = RunConfig(
            method, optimizer, DEFAULT_LEARNING_RATES[optimizer], steps, batch_size
        )
    return configs


def _get_learning_rate(lr: Any, name: str, default: float) -> LearningRate:
    """Return the validated rate that the argument `lr` gives for the run called `name`."""
    if lr is None:
        return default
    rate = lr.get(name) if isinstance(lr, Mapping) else lr
    if rate == "auto":
        return "auto"
    if not (isinstance(rate, Real | Tensor) and 0 < float(rate) < np.inf):
        raise ValueError(
            f'lr must give a positive learning rate for {name!r}, or "auto". Got lr={lr!r}.'
        )
    return float(rate)
