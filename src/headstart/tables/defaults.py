"""The default hyperparameters, as functions of the table's shape."""

import math

from headstart.methods import Method
from headstart.network.optimizers import FULL_BATCH_OPTIMIZERS, OptimizerConfig
from headstart.tables.data import TrainingData
from headstart.tables.folds import MIN_ROWS_FOR_VALIDATION
from headstart.tables.preprocessing import Preprocessor, TargetEncoder
from headstart.tables.settings import Settings

# The size assumed for a table that arrives in batches.
_ASSUMED_INCREMENTAL_ROWS = 10_000

# Hidden sizes grow with the rows, and sooner if there are many outputs to separate.
_SMALL_TABLE_ROWS = 1000
_MEDIUM_TABLE_ROWS = 5000
_LARGE_TABLE_ROWS = 100_000
_MANY_OUTPUTS = 10
_MIN_ROWS_PER_OUTPUT = 100
_SMALL_HIDDEN_SIZES = (64, 64)
_MEDIUM_HIDDEN_SIZES = (128, 64)
_LARGE_HIDDEN_SIZES = (256, 128)
_MEDIUM_MANY_OUTPUTS_HIDDEN_SIZES = (128, 128)
_LARGE_MANY_OUTPUTS_HIDDEN_SIZES = (256, 256)

# A narrower layer cannot afford dead ReLU units.
_MIN_RELU_UNITS = 16
# A curve or a surface often oscillates, which smooth activations are slow to fit.
_MIN_SILU_FEATURES = 3
# From this width, random hidden units suffice and the network has the capacity to overfit.
_MIN_WIDE_UNITS = 32
_MIN_RANDOM_INIT_FEATURES = 5
_MIN_RANDOM_INIT_ROWS = 500
# Solving for more outputs than this costs more than the steps that it saves.
_MAX_SOLVED_OUTPUTS = 100

# (row limit, batch size): large batches are more efficient, but a small table needs the steps.
_BATCH_SIZES = ((3000, 128), (30_000, 256), (math.inf, 512))
_LABEL_SMOOTHING = 0.02
_REGRESSION_WEIGHT_DECAY = 3.0
_CLASSIFICATION_WEIGHT_DECAY = 4.0

_NOISE_COEFFICIENT = 1.3
_MAX_NOISE_LEVEL = 0.5
# Beyond this many classes, each has so few rows that the table counts as smaller.
_MAX_CLASSES_WITHOUT_EXTRA_NOISE = 25

# The number of epochs is a power law of the row count, through these values at the reference.
_REFERENCE_ROWS = 15_000
_REGRESSION_EPOCHS = 13
_CLASSIFICATION_EPOCHS = 20
_EPOCHS_EXPONENT = -0.4
_MIN_EPOCHS = 3
_MIN_STEPS = 150
# A table with fewer rows per feature is soon fitted exactly, so it gets fewer epochs.
_MIN_ROWS_PER_FEATURE = 3


def estimate_total_rows(row_count: int, incremental: bool) -> int:
    """Return the table size to plan for, given `row_count` rows and whether more will follow."""
    return max(row_count, _ASSUMED_INCREMENTAL_ROWS) if incremental else row_count


def choose_layer_sizes(
    settings: Settings, row_count: int, preprocessor: Preprocessor, target: TargetEncoder
) -> tuple[int, ...]:
    """Return every layer size, the input and output included.

    Args:
        settings: The user's sizes, if any. Their first may count columns instead of features.
        row_count: The result of `estimate_total_rows`.
        preprocessor: Determines the input size.
        target: Determines the output size.
    """
    in_features = preprocessor.feature_count
    if settings.layers is None:
        hidden_sizes = settings.hidden_sizes
        if hidden_sizes is None:
            hidden_sizes = _choose_hidden_sizes(row_count, target.out_features)
        return (in_features, *hidden_sizes, target.out_features)

    columns = preprocessor.columns
    used_count = sum(column.is_used for column in columns)
    if settings.layers[0] not in (in_features, len(columns), used_count):
        raise ValueError(
            f"The first layer has {settings.layers[0]} units, but the table has {len(columns)} "
            f"input columns. Begin the layer sizes with {len(columns)}."
        )
    if settings.layers[-1] != target.out_features:
        classes = target.get_classes()
        description = "is a number" if classes is None else f"has {len(classes)} classes"
        raise ValueError(
            f"The last layer has {settings.layers[-1]} units, but the target {description}. "
            f"End the layer sizes with {target.out_features}."
        )
    return (in_features, *settings.layers[1:])


def _choose_hidden_sizes(row_count: int, out_features: int) -> tuple[int, ...]:
    if row_count < _SMALL_TABLE_ROWS:
        return _SMALL_HIDDEN_SIZES
    if out_features < _MANY_OUTPUTS:
        return _MEDIUM_HIDDEN_SIZES if row_count < _LARGE_TABLE_ROWS else _LARGE_HIDDEN_SIZES
    if row_count < max(_MEDIUM_TABLE_ROWS, _MIN_ROWS_PER_OUTPUT * out_features):
        return _MEDIUM_MANY_OUTPUTS_HIDDEN_SIZES
    return _LARGE_MANY_OUTPUTS_HIDDEN_SIZES


def choose_activation(settings: Settings, layer_sizes: tuple[int, ...], is_smooth: bool) -> str:
    """Return the hidden activation.

    Args:
        settings: The user's choice, if any.
        layer_sizes: The result of `choose_layer_sizes`.
        is_smooth: Whether the target is continuous and no feature needed piecewise encoding.
    """
    if settings.activation != "auto":
        return settings.activation
    if any(size < _MIN_RELU_UNITS for size in layer_sizes[1:-1]):
        return "tanh"
    return "silu" if is_smooth and layer_sizes[0] >= _MIN_SILU_FEATURES else "relu"


def choose_initializer(
    settings: Settings, layer_sizes: tuple[int, ...], row_count: int
) -> str | Method:
    """Return the initializer. Hidden units are fitted only if units, features or rows are few.

    Otherwise random units cost less and end as well or better: fitted ones have large weights on
    rare categories, and Adam's first steps disrupt them.

    Args:
        settings: The user's choice, if any.
        layer_sizes: The result of `choose_layer_sizes`.
        row_count: The result of `estimate_total_rows`.
    """
    if (
        settings.init != "auto"
        or not _is_wide(layer_sizes)
        or layer_sizes[0] < _MIN_RANDOM_INIT_FEATURES
        or (row_count < _MIN_RANDOM_INIT_ROWS and settings.is_preconditioned)
    ):
        return settings.init
    return "head" if layer_sizes[-1] <= _MAX_SOLVED_OUTPUTS else "he"


def _is_wide(layer_sizes: tuple[int, ...]) -> bool:
    return min(layer_sizes[1:-1], default=0) >= _MIN_WIDE_UNITS


def choose_optimizer_config(
    settings: Settings,
    data: TrainingData,
    layer_sizes: tuple[int, ...],
    target: TargetEncoder,
    incremental: bool,
) -> OptimizerConfig:
    """Return the batch size and regularization, combined with the user's settings.

    Args:
        settings: The user's choices.
        data: The rows of this call.
        layer_sizes: Every layer size of the network.
        target: The target's encoder.
        incremental: Whether more rows will follow.
    """
    row_count = estimate_total_rows(len(data.train), incremental)
    batch_size = settings.batch_size or next(
        size for row_limit, size in _BATCH_SIZES if row_count < row_limit
    )
    if settings.resolved_optimizer in FULL_BATCH_OPTIMIZERS:
        batch_size = max(batch_size, row_count)
    elif settings.batch_size is None and not incremental:
        batch_size = math.ceil(row_count / math.ceil(row_count / batch_size))  # Equal batches.

    label_smoothing = 0.0
    weight_decay = 0.0
    has_enough_rows = row_count >= MIN_ROWS_FOR_VALIDATION
    if settings.is_preconditioned and has_enough_rows and _is_wide(layer_sizes):
        is_regression = target.loss.is_regression
        weight_decay = _REGRESSION_WEIGHT_DECAY if is_regression else _CLASSIFICATION_WEIGHT_DECAY
        # Smoothing biases the probabilities, and only calibration on validation rows corrects that.
        if target.get_classes() is not None and data.validation:
            label_smoothing = _LABEL_SMOOTHING

    batch_penalty = (settings.batch_l2 or 0) / min(batch_size, len(data.train))
    overrides = {name: getattr(settings, name) for name in ("nesterov", "beta_2", "epsilon")}
    return OptimizerConfig(
        settings.resolved_optimizer,
        batch_size,
        settings.learning_rate,
        l2_penalty=(settings.l2 or 0) / row_count + batch_penalty,
        momentum=settings.momentum,
        shuffle=settings.shuffle,
        dropout=settings.dropout or 0.0,
        label_smoothing=label_smoothing,
        total_weight_decay=weight_decay,
        **{name: value for name, value in overrides.items() if value is not None},
    )


def choose_max_noise_level(
    config: OptimizerConfig, data: TrainingData, target: TargetEncoder
) -> float:
    """Return the limit on input noise, relative to each feature's standard deviation.

    As with a ridge penalty, the variance is proportional to features over rows.

    Args:
        config: Noise is used only together with the default weight decay.
        data: The rows to train on.
        target: The target's encoder.
    """
    if not config.total_weight_decay:
        return 0.0
    row_count: float = len(data.train)
    if target.get_classes() is not None:
        row_count /= max(1, target.out_features / _MAX_CLASSES_WITHOUT_EXTRA_NOISE)
    level = _NOISE_COEFFICIENT * math.sqrt(data.effective_feature_count / row_count)
    return min(level, _MAX_NOISE_LEVEL)


def choose_step_count(data: TrainingData, batch_size: int, target: TargetEncoder) -> int:
    """Return the preconditioned optimizer's default length: fewer epochs for more rows.

    Args:
        data: The rows to train on.
        batch_size: Rows per step.
        target: The target's encoder.
    """
    row_count = len(data.train)
    reference_epochs = _REGRESSION_EPOCHS if target.loss.is_regression else _CLASSIFICATION_EPOCHS
    epochs = max(reference_epochs * (row_count / _REFERENCE_ROWS) ** _EPOCHS_EXPONENT, _MIN_EPOCHS)
    epochs *= min(1, row_count / (_MIN_ROWS_PER_FEATURE * data.effective_feature_count))
    return max(_MIN_STEPS, math.ceil(epochs * row_count / batch_size))
