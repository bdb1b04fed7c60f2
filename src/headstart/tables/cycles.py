"""The default training procedure: learning rate cycles of growing length, each ending at zero."""

from collections.abc import Callable

from headstart.network.dataset import ArrayDataset
from headstart.network.schedules import make_warmup_decay_schedule, scale_schedule
from headstart.network.trainer import Trainer
from headstart.tables.data import TrainingData
from headstart.tables.preprocessing import TargetEncoder
from headstart.tables.stopping import CycleOutcome
from headstart.tables.validation import ValidationResult, compute_baseline_loss, evaluate_weights

# The first cycles' lengths, as fractions of the default step count. Each later one doubles.
_CYCLE_FRACTIONS = (0.04, 0.14, 0.55)

# The noise level before any loss is known.
INITIAL_NOISE_LEVEL = 0.15
# This cycle is run both with and without noise, unless the noise is too weak to do harm. Noise is
# turned off if that lowers the loss both significantly and substantially.
_NOISE_TRIAL_CYCLE = 1
_MAX_HARMLESS_NOISE_LEVEL = 0.07
_NOISE_TRIAL_STANDARD_ERRORS = 2
_MIN_NOISE_TRIAL_IMPROVEMENT = 0.1

# An initializer can fit a curve through few points more exactly than noisy steps do. Its weights
# are kept if their loss is lower by this fraction.
_MIN_INITIAL_WEIGHTS_IMPROVEMENT = 0.25

# The final cycle, on all rows, is longer the more rows were split off. Its length is relative to
# the best cycle's, and its low rate keeps the calibration valid.
_REFIT_LENGTH_PER_VALIDATION_RATIO = 2.2
_MAX_REFIT_FRACTION = 0.45
_REFIT_LR_MULTIPLIER = 0.5


def limit_noise_level(max_level: float, relative_loss: float) -> float:
    """Return the input noise to use. It falls with the loss, so that an exact fit stays possible.

    Args:
        max_level: The result of `choose_max_noise_level`.
        relative_loss: The current loss over that of the constant baseline.
    """
    return min(max_level, max(relative_loss, 0) ** 0.5)


def plan_cycles(default_steps: int, max_steps: int, refit_fraction: float) -> list[int]:
    """Return the length of each cycle.

    Args:
        default_steps: The result of `choose_step_count`.
        max_steps: The budget, within which room is left for the noise trial and the refit.
        refit_fraction: The refit's length relative to the longest cycle.
    """
    lengths = [max(1, int(min(default_steps, max_steps) * part)) for part in _CYCLE_FRACTIONS]
    trial_steps = lengths[_NOISE_TRIAL_CYCLE]
    while sum(lengths) + trial_steps + 2 * (1 + refit_fraction) * lengths[-1] <= max_steps:
        lengths.append(2 * lengths[-1])
    return lengths


def train_in_cycles(
    trainer: Trainer,
    data: TrainingData,
    target: TargetEncoder,
    record_result: Callable[[ValidationResult], None],
    *,
    default_steps: int,
    max_steps: int,
    max_noise_level: float,
    tests_noise: bool,
    refit: bool,
) -> tuple[ValidationResult, bool]:
    """Run cycles until they stop improving the validation loss.

    Args:
        trainer: Ends with the best cycle's weights, after the refit if there is one.
        data: It must have validation rows.
        target: The target's encoder.
        record_result: Called with each cycle's result.
        default_steps: The result of `choose_step_count`.
        max_steps: The budget.
        max_noise_level: The result of `choose_max_noise_level`.
        tests_noise: Whether one cycle is also run without noise.
        refit: Whether a final cycle trains on the validation rows too.

    Returns:
        The best cycle's result, and whether a refit followed it.
    """
    validation = data.validation
    assert validation is not None

    def evaluate_trainer() -> ValidationResult:
        return evaluate_weights(trainer.architecture, trainer.get_weights(), validation, target)

    refit_fraction = 0.0
    if refit:
        scaled_count = _REFIT_LENGTH_PER_VALIDATION_RATIO * len(data.validation_indices)
        refit_fraction = min(scaled_count / len(data.train), _MAX_REFIT_FRACTION)
    lengths = plan_cycles(default_steps, max_steps, refit_fraction)
    trial_fits = tests_noise and (
        sum(lengths) + lengths[_NOISE_TRIAL_CYCLE] + refit_fraction * lengths[-1] <= max_steps
    )
    baseline_loss = compute_baseline_loss(target, validation)
    noise_level = min(max_noise_level, INITIAL_NOISE_LEVEL)
    initial = evaluate_trainer()
    best = initial
    best_length = 0
    for index, length in enumerate(lengths):
        if index == _NOISE_TRIAL_CYCLE and trial_fits and noise_level > _MAX_HARMLESS_NOISE_LEVEL:
            if not _run_noise_trial(trainer, data.train, length, noise_level, evaluate_trainer):
                max_noise_level = 0.0
        else:
            _run_cycle(trainer, data.train, length, noise_level)
        result = evaluate_trainer()
        record_result(result)
        # The first cycle always counts as an improvement.
        improvement, standard_error = result.compute_improvement(best) if index else (1.0, 0.0)
        outcome = CycleOutcome(
            improvement,
            standard_error,
            relative_loss=result.loss / baseline_loss,
            completes_default_length=index + 1 >= len(_CYCLE_FRACTIONS),
            logit_scale=result.logit_scale,
        )
        if outcome.is_accepted:
            best = result
            best_length = length
        noise_level = limit_noise_level(max_noise_level, outcome.relative_loss)
        if outcome.should_stop:
            break

    improvement, standard_error = initial.compute_improvement(best)
    if improvement > max(standard_error, _MIN_INITIAL_WEIGHTS_IMPROVEMENT):
        best = initial
        best_length = 0
    trainer.set_weights(best.theta)
    if refit_steps := int(refit_fraction * best_length):
        trainer.run_steps(
            data.all_rows,
            scale_schedule(make_warmup_decay_schedule(refit_steps), _REFIT_LR_MULTIPLIER),
            range(refit_steps),
            decay_steps=best_length,
            noise_level=noise_level,
        )
    return best, refit_steps > 0


def _run_cycle(trainer: Trainer, train: ArrayDataset, length: int, noise_level: float) -> None:
    schedule = make_warmup_decay_schedule(length)
    trainer.run_steps(train, schedule, range(length), decay_steps=length, noise_level=noise_level)


def _run_noise_trial(
    trainer: Trainer,
    train: ArrayDataset,
    length: int,
    noise_level: float,
    evaluate_trainer: Callable[[], ValidationResult],
) -> bool:
    """Run one cycle twice from the same weights, without noise and with it.

    Noise is harmful where the target depends on small differences between features.

    Returns:
        Whether to keep the noise. The trainer has the weights of the chosen run.
    """
    initial_theta = trainer.get_weights().copy()
    _run_cycle(trainer, train, length, 0.0)
    without_noise = evaluate_trainer()
    trainer.set_weights(initial_theta)
    _run_cycle(trainer, train, length, noise_level)
    improvement, standard_error = without_noise.compute_improvement(evaluate_trainer())
    threshold = max(_NOISE_TRIAL_STANDARD_ERRORS * standard_error, _MIN_NOISE_TRIAL_IMPROVEMENT)
    if improvement > threshold:
        trainer.set_weights(without_noise.theta)
        return False
    return True
