"""The training of one member of an ensemble. It may run in another process."""

from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np

from headstart.core.losses import SquaredError
from headstart.network import Network
from headstart.network.dataset import ArrayDataset
from headstart.network.targets import to_output_layout
from headstart.tables import defaults
from headstart.tables.data import TrainingData
from headstart.tables.ensemble import Member, compute_logits, create_network_like
from headstart.tables.fit_loop import FitLoop, TrainingLog
from headstart.tables.importance import measure_importances
from headstart.tables.preprocessing import TargetEncoder
from headstart.tables.preprocessing.rules import RuleEncoder, RuleOptions
from headstart.tables.settings import Settings
from headstart.tables.variants import Variant

# The trees see a sample of the training rows, which is smaller for wide tables or many outputs.
_MIN_TREE_SAMPLE_ROWS = 512
_MAX_TREE_SAMPLE_ROWS = 8192
_MAX_TREE_SAMPLE_ELEMENTS = 2**22
_MAX_TREE_SAMPLE_LOGITS = 2**16
# On a small table, the later trees fit only noise.
_MIN_ROWS_FOR_ALL_TREES = 1500
_SMALL_TABLE_TREE_FRACTION = 0.6


@dataclass(frozen=True)
class MemberTask:
    """Everything that training one member needs.

    Attributes:
        member: The member to continue from, or None to create one.
        first_network: The ensemble's first network, on which a new one is modeled.
        variant: The kind of member.
        settings: The user's hyperparameters.
        target: The target's encoder.
        data: The preprocessed rows, split by this member's fold.
        feature_columns: The column of each preprocessed feature, shape (feature_count,).
        log: The progress so far.
        refit: Whether the default procedure ends by training on the validation rows too.
        rng: The source of all randomness.
    """

    member: Member | None
    first_network: Network
    variant: Variant
    settings: Settings
    target: TargetEncoder
    data: TrainingData
    feature_columns: np.ndarray
    log: TrainingLog
    refit: bool
    rng: np.random.Generator


@dataclass(frozen=True)
class MemberResult:
    """A trained member, and what it measured before it saw the validation rows.

    Attributes:
        member: A new object, calibrated.
        log: The record of its training.
        logits: Of the task's `data.scored_rows`, shape (out_features, row_count).
        importances: The result of `measure_importances` on those rows.
    """

    member: Member
    log: TrainingLog
    logits: np.ndarray
    importances: np.ndarray


def train_member(task: MemberTask) -> MemberResult:
    """Create or copy the member of `task`, and train it to completion."""
    if task.member is None:
        member = create_member(task.first_network, task.variant, task.settings, task.data, task.rng)
    else:
        member = replace(task.member, network=deepcopy(task.member.network), weight=1.0)
        member.network.rng = task.rng
    network = member.network
    data = task.data.append_rules(member.rules)
    if task.member is None:
        initialize_network(network, task.settings, data, len(data.all_rows))
    fit_loop = FitLoop.create(
        network, task.settings, task.target, data, task.log, incremental=False, variant=task.variant
    )
    fit_loop.fit(data, task.refit)

    log = fit_loop.export_weights(network)
    scored_rows = task.data.scored_rows
    logits = compute_logits([member], scored_rows.X, scored_rows.row_indices)
    samples_seen = log.samples_seen - task.log.samples_seen
    importances = measure_importances(
        member, scored_rows, task.feature_columns, samples_seen, task.rng
    )
    fit_loop.export_refitted_weights(network, data)
    return MemberResult(member, log, logits, importances)


def create_member(
    first_network: Network,
    variant: Variant,
    settings: Settings,
    data: TrainingData,
    rng: np.random.Generator,
) -> Member:
    """Fit a member's rules, on training rows only, and give it a network with random weights."""
    rules = None
    if variant.rule_options is not None:
        rules = _fit_rules(first_network, data.train, variant.rule_options, rng)
    in_features, *hidden_sizes, out_features = first_network.layers
    has_default_sizes = settings.layers is None and settings.hidden_sizes is None
    if variant.is_narrow and has_default_sizes:
        hidden_sizes[0] = hidden_sizes[1]
    activation = variant.activation if has_default_sizes and settings.activation == "auto" else None
    in_features += 0 if rules is None else rules.feature_count
    network = create_network_like(
        first_network, (in_features, *hidden_sizes, out_features), rng, activation
    )
    return Member(network, rules)


def initialize_network(
    network: Network, settings: Settings, data: TrainingData, total_rows: int
) -> None:
    """Set the weights of `network` from `data.train`, for a table of `total_rows` rows."""
    initializer = defaults.choose_initializer(settings, network.layers, total_rows)
    network.theta = network.compute_initial_weights(data.train, initializer)


def _fit_rules(
    first_network: Network, train: ArrayDataset, options: RuleOptions, rng: np.random.Generator
) -> RuleEncoder | None:
    in_features, *_, out_features = first_network.layers
    max_rows = min(
        _MAX_TREE_SAMPLE_ELEMENTS // in_features,
        _MAX_TREE_SAMPLE_LOGITS // out_features,
        _MAX_TREE_SAMPLE_ROWS,
    )
    sample = train.sample_rows(max(max_rows, _MIN_TREE_SAMPLE_ROWS), rng)
    X, Y, _ = sample.get_batch()
    if len(X) < _MIN_ROWS_FOR_ALL_TREES:
        options = replace(options, tree_count=int(_SMALL_TABLE_TREE_FRACTION * options.tree_count))
    loss = first_network.architecture.loss
    if loss.is_regression:
        Y = loss.linearize_targets(Y)
        loss = SquaredError()
    targets_t = to_output_layout(Y, np.empty((out_features, len(X)), np.float32))
    return RuleEncoder.fit(X, targets_t, sample.row_weights, loss, options, rng)
