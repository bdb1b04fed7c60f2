"""The loop over epochs that `fit` and `partial_fit` share."""

import math
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Self

from headstart.network import Network
from headstart.network.dataset import ArrayDataset
from headstart.network.schedules import (
    Schedule,
    make_constant_schedule,
    make_inverse_sqrt_schedule,
    make_warmup_decay_schedule,
    scale_schedule,
)
from headstart.network.trainer import EpochLog, Trainer
from headstart.tables import cycles, defaults
from headstart.tables.data import TrainingData
from headstart.tables.ensemble import Member, apply_calibration, compute_logits
from headstart.tables.preprocessing import TargetEncoder
from headstart.tables.settings import Settings
from headstart.tables.stopping import EpochStopping
from headstart.tables.validation import (
    ValidationResult,
    compute_baseline_loss,
    evaluate_weights,
    fit_calibration,
)
from headstart.tables.variants import VARIANTS, Variant

# Without a limit from the user, cycles may exceed the default length by a seventh. A small table
# that keeps improving can afford more.
_EXTRA_BUDGET_DIVISOR = 7
_MIN_CYCLE_BUDGET = 1200
# A short run spreads its weight decay over this many steps, and so applies only part of it.
_MIN_DECAY_STEPS = 200
_INCREMENTAL_DECAY_STEPS = 300

# The learning rate of `partial_fit` never reaches zero, so a moving average of the weights removes
# the noise instead. Its window grows with the number of steps.
_MIN_AVERAGE_WINDOW = 2
_MAX_AVERAGE_WINDOW = 50
_STEPS_PER_AVERAGED_STEP = 8
# A call with less than one batch has a noisier gradient: the rate falls as this power of its size.
_SMALL_BATCH_LR_EXPONENT = 0.25


@dataclass
class TrainingLog(EpochLog):
    """The record of all training so far.

    Attributes:
        validation_scores: Accuracy or R² at each evaluation on the validation rows.
        reached_limit: Whether the latest run ended at its limit, before the loss converged.
    """

    validation_scores: list[float] = field(default_factory=list)
    reached_limit: bool = False


@dataclass
class FitLoop:
    """Drives a trainer, and tracks the best weights on the validation rows.

    The network is unchanged until `export_weights`.

    Attributes:
        trainer: Takes the steps.
        settings: The user's hyperparameters.
        target: The target's encoder.
        log: The progress, shared with `trainer`.
        stopping: The policy between epochs.
        best: The best result on the validation rows, if there are any.
        incremental_step_count: The number of steps that `partial_fit_epoch` has taken.
        is_refitted: Whether the trainer continued from `best` on all rows.
        variant: Adjusts the defaults of `fit`.
    """

    trainer: Trainer
    settings: Settings
    target: TargetEncoder
    log: TrainingLog
    stopping: EpochStopping
    best: ValidationResult | None = None
    incremental_step_count: int = 0
    is_refitted: bool = False
    variant: Variant = VARIANTS[0]

    @classmethod
    def create(
        cls,
        network: Network,
        settings: Settings,
        target: TargetEncoder,
        data: TrainingData,
        log: TrainingLog,
        *,
        incremental: bool,
        variant: Variant = VARIANTS[0],
    ) -> Self:
        """Return a loop that starts from the network's weights, with a new optimizer.

        Args:
            network: The network to train.
            settings: The user's hyperparameters.
            target: The target's encoder.
            data: The first rows to train on, which determine the defaults.
            log: The progress so far. It is copied.
            incremental: Whether the loop is for `partial_fit_epoch`, rather than `fit`.
            variant: Adjusts the defaults.
        """
        config = defaults.choose_optimizer_config(
            settings, data, network.layers, target, incremental
        )
        log = replace(deepcopy(log), reached_limit=False)
        stopping = EpochStopping.from_settings(settings, incremental)
        config = replace(config, input_shrinkage=variant.input_shrinkage)
        trainer = network.create_trainer(config, log)
        return cls(trainer, settings, target, log, stopping, variant=variant)

    def fit(self, data: TrainingData, refit: bool) -> None:
        """Train to completion, by the procedure that the settings select.

        Args:
            data: The training and validation rows.
            refit: Whether the default procedure ends by training on the validation rows too.
        """
        settings = self.settings
        trainer = self.trainer
        epoch_steps = trainer.count_epoch_steps(data.train)
        if settings.is_preconditioned:
            default_steps = defaults.choose_step_count(data, trainer.config.batch_size, self.target)
            default_steps = math.ceil(self.variant.step_fraction * default_steps)
        else:
            default_steps = trainer.choose_step_count(data.train)
        max_steps = settings.steps or epoch_steps * (settings.max_epochs or 0) or default_steps
        has_stopping_rule = data.validation or settings.stops_by_epoch or settings.max_epochs
        has_room_for_cycles = max_steps >= default_steps / 2 + epoch_steps

        with trainer.open_session(max_steps, settings.progress):
            if settings.optimizer == "lbfgs":
                self.log.reached_limit = not trainer.run_lbfgs(
                    data.train, max_steps, settings.tol, settings.max_evaluations
                )
            elif settings.steps or not has_stopping_rule:
                trainer.run_default_schedule(data.train, max_steps)
            elif data.validation is None or settings.stops_by_epoch or not has_room_for_cycles:
                self._fit_by_epochs(data, epoch_steps * math.ceil(max_steps / epoch_steps))
            else:
                self._fit_in_cycles(data, default_steps, max_steps, refit)
        if data.validation is not None and self.best is None:
            self._validate_weights(data.validation)

    def _fit_in_cycles(
        self, data: TrainingData, default_steps: int, max_steps: int, refit: bool
    ) -> None:
        if self.settings.max_epochs:
            # The refit starts an epoch of its own, which counts toward the limit.
            max_steps -= self.trainer.count_epoch_steps(data.train)
        else:
            max_steps = max(max_steps + max_steps // _EXTRA_BUDGET_DIVISOR, _MIN_CYCLE_BUDGET)
        self.best, self.is_refitted = cycles.train_in_cycles(
            self.trainer,
            data,
            self.target,
            self._record_result,
            default_steps=default_steps,
            max_steps=max_steps,
            max_noise_level=defaults.choose_max_noise_level(self.trainer.config, data, self.target),
            tests_noise=self.variant.tests_noise,
            refit=refit,
        )

    def _fit_by_epochs(self, data: TrainingData, step_count: int) -> None:
        self._run_epochs(
            data.train,
            data.validation,
            make_warmup_decay_schedule(step_count),
            range(step_count),
            decay_steps=max(step_count, _MIN_DECAY_STEPS),
            max_noise_level=defaults.choose_max_noise_level(self.trainer.config, data, self.target),
        )
        self.log.reached_limit = not self.stopping.should_stop

    def partial_fit_epoch(self, train: ArrayDataset, validation: ArrayDataset | None) -> None:
        """Train for one epoch of a run whose length is unknown.

        Args:
            train: The rows of this epoch.
            validation: The rows that `best` was evaluated on, if any.
        """
        trainer = self.trainer
        first_step = self.incremental_step_count
        self.incremental_step_count += trainer.count_epoch_steps(train)
        steps = range(first_step, self.incremental_step_count)
        batch_fraction = min(1, len(train) / trainer.config.batch_size)
        average_window = None
        if self._uses_default_schedule:
            window = _MIN_AVERAGE_WINDOW + steps.stop / _STEPS_PER_AVERAGED_STEP
            average_window = min(window, _MAX_AVERAGE_WINDOW)
        with trainer.open_session(len(steps), self.settings.progress):
            self._run_epochs(
                train,
                validation,
                scale_schedule(
                    make_inverse_sqrt_schedule(), batch_fraction**_SMALL_BATCH_LR_EXPONENT
                ),
                steps,
                decay_steps=_INCREMENTAL_DECAY_STEPS,
                average_window=average_window,
            )

    def _run_epochs(
        self,
        train: ArrayDataset,
        validation: ArrayDataset | None,
        default_schedule: Schedule,
        steps: range,
        *,
        decay_steps: int,
        max_noise_level: float = 0.0,
        average_window: float | None = None,
    ) -> None:
        """Train one epoch at a time, until `steps` are done or the stopping policy ends the run.

        Args:
            train: The training rows.
            validation: The validation rows. Without them, the policy sees the training loss.
            default_schedule: Used unless the settings select another schedule.
            steps: Indices in the schedule, a whole number of epochs long.
            decay_steps: The number of steps over which the total weight decay is spread.
            max_noise_level: The limit on input noise.
            average_window: If given, the weights are averaged over this many steps.
        """
        epoch_steps = self.trainer.count_epoch_steps(train)
        baseline_loss = compute_baseline_loss(self.target, train) if max_noise_level else math.inf
        relative_loss = cycles.INITIAL_NOISE_LEVEL**2
        for first_step in steps[::epoch_steps]:
            self.trainer.run_steps(
                train,
                self._get_epoch_schedule(default_schedule),
                range(first_step, first_step + epoch_steps),
                decay_steps=decay_steps,
                noise_level=cycles.limit_noise_level(max_noise_level, relative_loss),
                average_window=average_window,
            )
            loss = self.log.epoch_losses[-1]
            if validation is not None:
                loss = self._validate_weights(validation)
            self.stopping.record_loss(loss)
            if self.stopping.should_stop:
                return
            relative_loss = (self.best.loss if self.best else loss) / baseline_loss

    @property
    def _uses_default_schedule(self) -> bool:
        return self.settings.schedule is None and self.settings.is_preconditioned

    def _get_epoch_schedule(self, default_schedule: Schedule) -> Schedule:
        if self._uses_default_schedule:
            return scale_schedule(default_schedule, self.stopping.lr_multiplier)
        if self.settings.schedule == "invscaling":
            power = self.settings.invscaling_power
            return make_constant_schedule((self.log.samples_seen + 1) ** -power)
        return make_constant_schedule(self.stopping.lr_multiplier)

    def _validate_weights(self, validation: ArrayDataset) -> float:
        """Evaluate the trainer's weights, keep them if they are the best, and return their loss."""
        trainer = self.trainer
        result = evaluate_weights(
            trainer.architecture, trainer.get_weights(), validation, self.target
        )
        self._record_result(result)
        if self.best is None or result.loss < self.best.loss:
            self.best = result
        return result.loss

    def _record_result(self, result: ValidationResult) -> None:
        self.trainer.history.record_validation_loss(result.loss)
        self.log.validation_scores.append(result.score)

    def reevaluate_best(self, validation: ArrayDataset) -> None:
        """Evaluate `best` on new `validation` rows, since losses compare only on the same rows."""
        if self.best is not None:
            architecture = self.trainer.architecture
            self.best = evaluate_weights(architecture, self.best.theta, validation, self.target)

    def export_weights(self, network: Network) -> TrainingLog:
        """Copy the history and the best weights, calibrated, to `network`. Return the log.

        Without validation rows, those are the latest weights.
        """
        if self.best is None:
            network.theta = self.trainer.get_weights()
        else:
            network.theta = self.best.theta
            apply_calibration(network, self.best.calibration)
        network.history = self.trainer.history
        return replace(self.log)

    def export_refitted_weights(self, network: Network, data: TrainingData) -> None:
        """If a refit on all rows of `data` followed the best weights, copy its to `network`."""
        validation = data.validation
        if not self.is_refitted or self.best is None or validation is None:
            return
        network.theta = self.trainer.get_weights()
        apply_calibration(network, self.best.calibration)
        # The refit moves the mean prediction, which even rows that it has seen can correct.
        logits = compute_logits([Member(network)], validation.X, validation.row_indices)
        calibration = fit_calibration(self.target.loss, logits, validation, fits_scale=False)
        apply_calibration(network, calibration)
