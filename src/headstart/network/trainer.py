"""The loop over optimizer steps, with recovery from divergence."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from headstart.network.architecture import Architecture
from headstart.network.dataset import ArrayDataset, BatchSampler
from headstart.network.engine import MLPEngine
from headstart.network.history import History
from headstart.network.optimizers import (
    FULL_BATCH_OPTIMIZERS,
    OPTIMIZER_CLASSES,
    OptimizerConfig,
    OptimizerState,
)
from headstart.network.regularization import Regularizer
from headstart.network.schedules import Schedule, make_constant_schedule, make_warmup_decay_schedule

# A loss this many times the first one counts as divergence. The steps are then repeated with the
# learning rate divided by the backoff factor.
_DIVERGENCE_RATIO = 1e3
_BACKOFF_FACTOR = 4
_MAX_RETRIES = 8

# Steps run in segments of about one epoch. Each gets one history entry and one checkpoint, so a
# long run over few rows uses longer segments.
_TARGET_SEGMENT_COUNT = 200
_MAX_SEGMENT_STEPS = 100

# A batch with more rows than this is faster in cache-sized chunks than in one pass.
_CHUNKING_ROWS_PER_UNIT = 4
_CHUNKING_BASE_ROWS = 4096

# The length of a run without validation rows. Plain first-order optimizers need far more steps.
_MIN_DEFAULT_STEPS = {"preconditioned": 500, "lbfgs": 400, "adam": 3000, "sgd": 3000, "gd": 3000}
_MAX_DEFAULT_STEPS = 10_000
_DEFAULT_EPOCHS = 25
_MIN_DEFAULT_EPOCHS = 3

# Generous for a line search, so that the step limit ends a run, not the evaluation limit.
_LBFGS_EVALUATIONS_PER_STEP = 25
_LBFGS_LIMIT_REACHED = 1  # SciPy's status code


@dataclass
class EpochLog:
    """Progress by epoch, over all training so far.

    Attributes:
        epoch_losses: The mean training loss of each epoch. The last epoch may be unfinished.
        samples_seen: The number of rows processed, counting repeats.
    """

    epoch_losses: list[float] = field(default_factory=list)
    samples_seen: int = 0


@dataclass
class TrainerState:
    """What a trainer needs to resume. The arrays have shape (parameter_count,).

    Attributes:
        theta: The current weights.
        checkpoint: The latest weights that are known not to diverge.
        optimizer: The optimizer's state.
        average: The moving average of the weights, if one is kept.
        lr_backoff: The factor by which divergence has lowered the default learning rate.
        first_loss: The loss of the first batch, which is the reference for divergence.
    """

    theta: np.ndarray
    checkpoint: np.ndarray
    optimizer: OptimizerState
    average: np.ndarray | None = None
    lr_backoff: float = 1.0
    first_loss: float = math.nan

    @classmethod
    def from_weights(cls, theta: np.ndarray, config: OptimizerConfig) -> Self:
        """Return the state before the first step, with a copy of `theta`."""
        # Minibatch noise exceeds float32's rounding error, and float32 is twice as fast.
        is_full_batch = config.optimizer in FULL_BATCH_OPTIMIZERS
        theta = theta.astype(np.float64 if is_full_batch else np.float32)
        return cls(theta, theta.copy(), OptimizerState(np.zeros_like(theta)))


class Trainer:
    """Takes optimizer steps. It is the only writer of `state` and `log`.

    Args:
        architecture: The shape of the network.
        config: The hyperparameters of a step.
        state: The weights and optimizer state to start from, updated in place.
        history: The loss curve, which is appended to.
        log: The progress by epoch, which is appended to.
        rng: The source of batch order and noise.
    """

    def __init__(
        self,
        architecture: Architecture,
        config: OptimizerConfig,
        state: TrainerState,
        history: History,
        log: EpochLog,
        rng: np.random.Generator,
    ) -> None:
        self.architecture = architecture
        self.config = config
        self.state = state
        self.history = history
        self.log = log
        self._rng = rng
        self._sampler: BatchSampler | None = None
        self._progress_bar: Any = None

    def get_weights(self) -> np.ndarray:
        """Return the weight average if one is kept, else the current weights. It is not a copy."""
        return self.state.theta if self.state.average is None else self.state.average

    def set_weights(self, theta: np.ndarray) -> None:
        """Continue from `theta`, shape (parameter_count,), keeping the optimizer's state."""
        self.state.theta[:] = theta

    def count_epoch_steps(self, dataset: ArrayDataset) -> int:
        """Return the number of steps in one epoch over `dataset`."""
        return math.ceil(len(dataset) / self.config.batch_size)

    def choose_step_count(self, dataset: ArrayDataset) -> int:
        """Return the default length of a run over `dataset` without validation rows."""
        epoch_steps = self.count_epoch_steps(dataset)
        return max(
            _MIN_DEFAULT_STEPS[self.config.optimizer],
            min(_DEFAULT_EPOCHS * epoch_steps, _MAX_DEFAULT_STEPS),
            _MIN_DEFAULT_EPOCHS * epoch_steps,
        )

    @contextmanager
    def open_session(self, max_steps: int, progress: bool | None) -> Iterator[None]:
        """Show progress during the block, and release the dataset after it.

        Args:
            max_steps: The length of the progress bar.
            progress: Whether to show the bar. None shows it only on a terminal.
        """
        if progress is not False:
            from tqdm.auto import tqdm

            disable = None if progress is None else False
            self._progress_bar = tqdm(total=max_steps, unit="step", disable=disable)
        try:
            yield
            if self._progress_bar is not None:
                self._progress_bar.total = self._progress_bar.n  # An early stop shows as complete.
        finally:
            if self._progress_bar is not None:
                self._progress_bar.close()
            self._progress_bar = None
            self._sampler = None

    def run_default_schedule(self, dataset: ArrayDataset, step_count: int) -> None:
        """Train on `dataset` for `step_count` steps, with the optimizer's default schedule."""
        if self.config.optimizer == "lbfgs":
            self.run_lbfgs(dataset, step_count)
            return
        schedule = make_constant_schedule()
        if OPTIMIZER_CLASSES[self.config.optimizer].decays_learning_rate:
            schedule = make_warmup_decay_schedule(step_count)
        self.run_steps(dataset, schedule, range(step_count), decay_steps=step_count)

    def run_steps(
        self,
        dataset: ArrayDataset,
        schedule: Schedule,
        steps: range,
        *,
        decay_steps: int,
        noise_level: float = 0.0,
        average_window: float | None = None,
    ) -> None:
        """Take steps with a first-order optimizer.

        A segment of steps that diverges is rolled back and repeated at a lower learning rate.

        Args:
            dataset: The training rows. Within a session, an unfinished epoch over it continues.
            schedule: The multiplier of the learning rate and weight decay at each step.
            steps: The indices, in the schedule, of the steps to take.
            decay_steps: The number of steps over which `total_weight_decay` is spread.
            noise_level: The input noise, relative to each feature's standard deviation.
            average_window: If given, keep a moving average of the weights over this many steps.

        Raises:
            ValueError: Training diverged at the configured learning rate, or at every rate.
        """
        state = self.state
        if average_window is not None and state.average is None:
            state.average = state.theta.copy()
        engine = MLPEngine(self.architecture, state.theta, requires_grad=True)
        regularizer = Regularizer.create(
            self.architecture, self.config, dataset, decay_steps, noise_level, self._rng
        )
        lr_multipliers = schedule(np.arange(steps.start, steps.stop))
        segment_steps = max(self.count_epoch_steps(dataset), len(steps) // _TARGET_SEGMENT_COUNT)
        segment_steps = min(segment_steps, _MAX_SEGMENT_STEPS)
        for start in range(0, len(steps), segment_steps):
            segment = lr_multipliers[start : start + segment_steps].tolist()
            initial_theta = state.theta.copy()
            for retry_count in range(_MAX_RETRIES + 1):
                loss = self._run_segment(engine, dataset, segment, regularizer, average_window)
                if math.isfinite(loss):
                    break
                self._restore_checkpoint()
                if self.config.learning_rate is not None or retry_count == _MAX_RETRIES:
                    raise ValueError(self._describe_divergence())
                state.lr_backoff /= _BACKOFF_FACTOR
            # The segment validates its initial weights only: its last step may have diverged.
            if not retry_count and loss <= 1 + state.first_loss:
                state.checkpoint = initial_theta
            self._record_steps(len(segment), loss)

    def _run_segment(
        self,
        engine: MLPEngine,
        dataset: ArrayDataset,
        lr_multipliers: list[float],
        regularizer: Regularizer,
        average_window: float | None,
    ) -> float:
        """Take one step per multiplier. Return their mean loss, or NaN if they diverged."""
        state = self.state
        config = self.config
        optimizer = OPTIMIZER_CLASSES[config.optimizer](self.architecture, config, state.optimizer)
        learning_rate = (config.learning_rate or optimizer.default_learning_rate) * state.lr_backoff
        total_loss = 0.0
        with np.errstate(all="ignore"):
            for multiplier in lr_multipliers:
                sampler = self._get_sampler(dataset)
                row_indices = sampler.peek_indices()
                loss = self._compute_batch_gradient(engine, dataset, row_indices, regularizer)
                if math.isnan(state.first_loss):
                    state.first_loss = loss
                if self._has_diverged(loss, dataset, row_indices):
                    return math.nan
                weight_decay = regularizer.weight_decay * multiplier
                try:
                    optimizer.step(state.theta, engine, learning_rate * multiplier, weight_decay)
                except np.linalg.LinAlgError:
                    return math.nan
                regularizer.shrink_inputs(engine.weights[0], state.optimizer.step_count, multiplier)
                if state.average is not None and average_window is not None:
                    state.average += (state.theta - state.average) / average_window
                self._record_batch(sampler, len(row_indices), loss)
                total_loss += loss
        return total_loss / len(lr_multipliers) if np.isfinite(state.theta).all() else math.nan

    def _compute_batch_gradient(
        self,
        engine: MLPEngine,
        dataset: ArrayDataset,
        row_indices: np.ndarray,
        regularizer: Regularizer,
    ) -> float:
        """Fill `engine.gradient` from the given rows, and return their loss plus the penalty."""
        config = self.config
        max_units = max(self.architecture.layer_sizes)
        is_large = len(row_indices) > _CHUNKING_ROWS_PER_UNIT * max_units + _CHUNKING_BASE_ROWS
        if is_large and not (regularizer.dropout or regularizer.input_noise):
            loss, gradient = engine.compute_loss_and_gradient(dataset.select_rows(row_indices))
            engine.gradient[:] = gradient
        else:
            X, Y, sample_weight = dataset.get_batch(row_indices)
            if regularizer.input_noise:
                X = regularizer.input_noise(X)
            engine.forward(X, regularizer.dropout)
            # Dividing by the full batch size gives an epoch's short last batch less weight.
            batch_size = min(config.batch_size, len(dataset))
            row_weights = (1 if sample_weight is None else sample_weight) / batch_size
            loss = engine.backward(Y, row_weights, config.label_smoothing)
            loss = loss * batch_size / len(row_indices)
        return loss + engine.add_l2_penalty(config.l2_penalty, engine.gradient)

    def _has_diverged(self, loss: float, dataset: ArrayDataset, row_indices: np.ndarray) -> bool:
        """Return whether the weights, rather than outliers in these rows, caused a huge `loss`."""
        if not math.isfinite(loss):
            return True
        if loss <= _DIVERGENCE_RATIO * (1 + self.state.first_loss):
            return False
        engine = MLPEngine(self.architecture, self.state.checkpoint, requires_grad=True)
        checkpoint_loss, _ = engine.compute_loss_and_gradient(dataset.select_rows(row_indices))
        return not loss <= _DIVERGENCE_RATIO * (1 + checkpoint_loss)

    def _restore_checkpoint(self) -> None:
        state = self.state
        state.theta[:] = state.checkpoint
        state.optimizer = OptimizerState(np.zeros_like(state.theta))
        state.average = None

    def _get_sampler(self, dataset: ArrayDataset) -> BatchSampler:
        """Return the current epoch over `dataset`, starting a new one if needed."""
        if self._sampler is None or not self._sampler.has_rows_of(dataset):
            config = self.config
            self._sampler = BatchSampler(dataset, config.batch_size, config.shuffle, self._rng)
            self.log.epoch_losses.append(0.0)
        return self._sampler

    def _record_batch(self, sampler: BatchSampler, row_count: int, loss: float) -> None:
        sampler.position += row_count
        self.log.samples_seen += row_count
        losses = self.log.epoch_losses
        losses[-1] += (loss - losses[-1]) * row_count / sampler.position

    def _record_steps(self, step_count: int, loss: float) -> None:
        self.history.record_training_loss(step_count, loss)
        if self._progress_bar is not None:
            self._progress_bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
            self._progress_bar.update(step_count)

    def _describe_divergence(self) -> str:
        if self.config.learning_rate is not None and math.isfinite(self.state.first_loss):
            return (
                f"Training diverged after step {self.history.last_step}: the learning rate "
                f"{self.config.learning_rate:g} is too high for this data. Lower it, or leave it "
                "unset."
            )
        return (
            "Training diverged at every learning rate: the inputs, targets or weights are too "
            f"large for {self.state.theta.dtype}. Scale them to about 1."
        )

    def run_lbfgs(
        self,
        dataset: ArrayDataset,
        max_steps: int,
        tolerance: float | None = None,
        max_evaluations: int | None = None,
    ) -> bool:
        """Minimize the loss on all rows with SciPy's L-BFGS.

        Args:
            dataset: The training rows.
            max_steps: The limit on iterations.
            tolerance: Stop once no element of the gradient exceeds this. None uses SciPy's default.
            max_evaluations: The limit on evaluations of the loss.

        Returns:
            Whether it stopped before reaching either limit.
        """
        from scipy.optimize import minimize

        theta = self.state.theta.copy()
        engine = MLPEngine(self.architecture, theta, requires_grad=True)

        def evaluate_loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            theta[:] = point
            self.log.samples_seen += len(dataset)
            return engine.compute_loss_and_gradient(dataset, self.config.l2_penalty)

        def record_iteration(intermediate_result: Any) -> None:
            loss = float(intermediate_result.fun)
            self.log.epoch_losses.append(loss)
            self._record_steps(1, loss)

        options: dict[str, float] = {
            "maxiter": max_steps,
            "maxfun": max_evaluations or _LBFGS_EVALUATIONS_PER_STEP * max_steps,
        }
        if tolerance is not None:
            options["gtol"] = tolerance
        with np.errstate(all="ignore"):
            result = minimize(
                evaluate_loss,
                theta.copy(),
                jac=True,
                method="L-BFGS-B",
                callback=record_iteration,
                options=options,
            )
        if not (math.isfinite(result.fun) and np.isfinite(result.x).all()):
            raise ValueError(self._describe_divergence())
        self.set_weights(result.x)
        if not result.nit:
            record_iteration(result)
        return result.status != _LBFGS_LIMIT_REACHED
