"""One timed training run. `compare` and the benchmarks both train through this module."""

import copy
import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from headstart.comparison.criterion import DivergenceError, create_criterion
from headstart.comparison.optimizers import OPTIMIZER_FACTORIES
from headstart.core.losses import Task
from headstart.methods import Method, resolve_method
from headstart.torch import initialize
from headstart.torch.analysis.model import detect_time_major
from headstart.torch.data.batch import Batch
from headstart.torch.execution import LossFn, ModelRunner
from headstart.torch.global_state import inspection_mode, preserve_rng_state, seed_global_rngs

# The method name that keeps the weights with which the model was built.
DEFAULT_METHOD = "default"
DEFAULT_BATCH_SIZE = 128

# Bounds the memory that the activations take during an evaluation.
_EVALUATION_BATCH_SIZE = 512
_WARMUP_FRACTION = 0.1


@dataclass(frozen=True)
class RunConfig:
    """The settings of one training run.

    Attributes:
        method: The initialization method, or "default" for none.
        optimizer: A key of `OPTIMIZER_FACTORIES`.
        lr: The peak learning rate. The rate rises linearly during the first tenth of the steps,
            then decays linearly to zero.
        steps: The number of optimizer steps.
        batch_size: The number of rows in each step.
    """

    method: str | Method
    optimizer: str
    lr: float
    steps: int
    batch_size: int = DEFAULT_BATCH_SIZE


class Evaluation(NamedTuple):
    """The test results at one step of a run.

    Attributes:
        step: The number of completed optimizer steps.
        seconds: The elapsed time, including the initialization and excluding evaluations.
        loss: The mean test loss.
        error: The test error rate, the mean squared error for regression, or the loss if the task
            is unknown. Both values are NaN after a divergence that the loss rejected.
    """

    step: int
    seconds: float
    loss: float
    error: float


class Trainer:
    """Trains new models on one dataset. Runs with the same seed receive the same batches.

    Args:
        make_model: Returns a new, untrained model on each call.
        train: `(X, y)`, each with one entry per row, in any array form that `initialize` accepts.
        test: `(X, y)` for the evaluations.
        task: As in `initialize`.
        loss: As in `initialize`.

    Attributes:
        task: The given task, or the one inferred from the targets and the model's outputs. `None`
            if it is not given and the loss is not the default one.
    """

    def __init__(
        self,
        make_model: Callable[[], nn.Module],
        train: tuple[Any, Any],
        test: tuple[Any, Any],
        task: Task | None = None,
        loss: LossFn | None = None,
    ) -> None:
        with preserve_rng_state():
            model = make_model()
        with preserve_rng_state(model), inspection_mode(model):
            time_major = detect_time_major(ModelRunner(model, model), *train)
            train_batch = _make_checked_batch("train", train, time_major, loss is None)
            test_batch = _make_checked_batch("test", test, time_major, loss is None)
            self._criterion = create_criterion(model, train_batch, test_batch, task, loss)
        self.task = self._criterion.task
        self._loss = loss
        self._make_model = make_model
        self._train_arrays = train
        # Holds the analyzed model; each run copies it with a new model.
        self._runner = self._criterion.runner
        self._train_batch = self._criterion.prepare_batch(train_batch)
        self._test_batch = self._criterion.prepare_batch(test_batch)

    def split_validation(self, fraction: float, seed: int) -> "Trainer":
        """Return a trainer that evaluates on some training rows, and trains on the others.

        Args:
            fraction: The fraction of the training rows to evaluate on.
            seed: Determines those rows.
        """
        row_count = self._train_batch.row_count
        validation_count = int(fraction * row_count)
        if not validation_count:
            raise ValueError(
                f"train has {row_count} rows, too few to hold out {fraction:.0%} for validation. "
                'Pass a number as lr instead of "auto".'
            )
        row_indices = np.random.default_rng(seed).permutation(row_count)
        trainer = copy.copy(self)
        trainer._test_batch = self._train_batch.select_rows(row_indices[:validation_count])
        batch = trainer._train_batch = self._train_batch.select_rows(row_indices[validation_count:])
        trainer._train_arrays = (batch.item, None) if batch.has_model_labels else batch.item
        return trainer

    def train_model(
        self, config: RunConfig, seed: int, evaluation_steps: Collection[int]
    ) -> list[Evaluation]:
        """Build, initialize and train one model. The global random generators are restored.

        Args:
            config: The settings of the run.
            seed: Determines the model's weights, its initialization and the order of the batches.
            evaluation_steps: The step counts, from 0 to `config.steps`, after which to evaluate.

        Returns:
            One evaluation for each of `evaluation_steps`, in increasing order of step.
        """
        with preserve_rng_state(self._runner.model):
            seed_global_rngs(seed)
            model = self._make_model()
            if model is self._runner.model:
                raise ValueError(
                    "make_model returned the same instance twice. It must return a new model on "
                    "each call."
                )
            runner = replace(self._runner, model=model.train(), forward=model)
            return self._run_training_loop(runner, config, seed, evaluation_steps)

    def _run_training_loop(
        self, runner: ModelRunner, config: RunConfig, seed: int, evaluation_steps: Collection[int]
    ) -> list[Evaluation]:
        """Initialize and train `runner.model`. The other arguments are those of `train_model`."""
        model = runner.model
        start_time = self._read_clock()
        if config.method != DEFAULT_METHOD:
            initialize(
                model,
                *self._train_arrays,
                method=config.method,
                loss=self._loss,
                task=self.task,
                seed=seed,
            )
            # A random method's time is model analysis, which `nn.init` would not need: exclude it.
            if not resolve_method(config.method).reads_data:
                start_time = self._read_clock()
        optimizers = OPTIMIZER_FACTORIES[config.optimizer](model, config.lr)
        parameter_groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        peak_lrs = [group["lr"] for group in parameter_groups]
        batch_indices = _generate_batch_indices(
            self._train_batch.row_count, config.batch_size, np.random.default_rng(seed)
        )

        evaluations = []
        has_diverged = False
        for step in range(config.steps + 1):
            if step in evaluation_steps:
                pause_time = self._read_clock()
                loss, error = (math.nan, math.nan) if has_diverged else self._evaluate_model(runner)
                evaluations.append(Evaluation(step, pause_time - start_time, loss, error))
                start_time += self._read_clock() - pause_time
            if step == config.steps or has_diverged:
                continue
            lr_multiplier = _compute_lr_multiplier(step, config.steps)
            for group, peak_lr in zip(parameter_groups, peak_lrs, strict=True):
                group["lr"] = peak_lr * lr_multiplier
            batch = self._train_batch.select_rows(next(batch_indices))
            try:
                self._criterion.compute_loss(runner.run_prepared(batch), batch).backward()
            except DivergenceError:
                has_diverged = True
                continue
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return evaluations

    def _read_clock(self) -> float:
        """Return the time in seconds, after the device has finished its queued work."""
        device = self._runner.reference_parameter.device
        if device.type != "cpu":
            torch.get_device_module(device).synchronize(device)
        return time.perf_counter()

    def _evaluate_model(self, runner: ModelRunner) -> tuple[float, float]:
        """Return the mean loss and the error of `runner.model` on the test data."""
        row_indices = np.arange(self._test_batch.row_count)
        loss_sum = np.float64(0)
        error_sum = np.float64(0)
        target_count = 0
        with inspection_mode(runner.model):
            for offset in range(0, len(row_indices), _EVALUATION_BATCH_SIZE):
                batch = self._test_batch.select_rows(
                    row_indices[offset : offset + _EVALUATION_BATCH_SIZE]
                )
                try:
                    loss, error, count = self._criterion.evaluate_output(
                        runner.run_prepared(batch), batch
                    )
                except DivergenceError:
                    return math.nan, math.nan
                loss_sum += count * loss
                error_sum += count * error
                target_count += count
        return loss_sum / target_count, error_sum / target_count


def _make_checked_batch(
    name: str, data: tuple[Any, Any], time_major: bool, checks_targets: bool
) -> Batch:
    """Convert `(X, y)` to one batch, and check that it is non-empty and finite.

    Args:
        name: The argument's name, for the error message.
        data: `(X, y)`.
        time_major: `X` has shape (time, row_count, ...) instead of (row_count, ...).
        checks_targets: False for a loss of the user's, which may mask missing targets.
    """
    batch = Batch.from_data(*data, time_major)
    if not batch.row_count:
        raise ValueError(f"{name} has 0 rows. Both train and test must have at least one row.")
    if not batch.target_count:
        raise ValueError(f"{name} has no targets. Pass a pair (X, y).")
    batch.check_finite(checks_targets)
    return batch


def _compute_lr_multiplier(step: int, step_count: int) -> float:
    """Return the fraction of the peak learning rate for the zero-based `step` of `step_count`."""
    warmup = (step + 1) / _WARMUP_FRACTION
    decay = (step_count - step) / (1 - _WARMUP_FRACTION)
    return min(warmup, decay, step_count) / step_count


def _generate_batch_indices(
    row_count: int, batch_size: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield row indices of shape (min(batch_size, row_count),) indefinitely.

    Each epoch is a new permutation, whose incomplete last batch is dropped.
    """
    batch_size = min(batch_size, row_count)
    used_row_count = row_count - row_count % batch_size
    while True:
        yield from rng.permutation(row_count)[:used_row_count].reshape(-1, batch_size)
