"""Training all members, then weighting and calibrating them on out-of-fold predictions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from headstart.network.dataset import ArrayDataset
from headstart.tables import defaults, parallel
from headstart.tables.data import TrainingData
from headstart.tables.ensemble import Member, apply_calibration, compute_logits, fit_variant_weights
from headstart.tables.fit_loop import TrainingLog
from headstart.tables.intervals import IntervalModel
from headstart.tables.member_training import MemberResult, MemberTask, train_member
from headstart.tables.preprocessing import TargetEncoder
from headstart.tables.validation import fit_calibration
from headstart.tables.variants import VARIANTS, get_fold_index, get_variant

# A step costs this many operations per weight and row, plus the interpreter's overhead.
_FLOPS_PER_WEIGHT = 6
_STEP_OVERHEAD_FLOPS = 1e7
_TYPICAL_BATCH_SIZE = 256


@dataclass(frozen=True)
class EnsembleResult:
    """The outcome of `train_ensemble`.

    Attributes:
        members: The trained networks, with their weights.
        log: That of the first member.
        scored_rows: The rows of all folds, or training rows if there is no validation.
        logits: For each of those, the average of the members that it validated, shape
            (out_features, row_count).
        importances: The weighted mean of the members' importances.
    """

    members: list[Member]
    log: TrainingLog
    scored_rows: ArrayDataset
    logits: np.ndarray
    importances: np.ndarray


def create_tasks(
    first_task: MemberTask, members: list[Member], member_count: int
) -> list[MemberTask]:
    """Return one task per member.

    Args:
        first_task: That of the first member. Its generator seeds those of an ensemble.
        members: The existing members, which are continued from. There may be only the first.
        member_count: The size of the ensemble.
    """
    if member_count == 1:
        return [first_task]
    data = first_task.data
    return [
        replace(
            first_task,
            member=members[index] if index < len(members) else None,
            variant=get_variant(index),
            data=data.select_fold(get_fold_index(index, len(data.folds))),
            rng=np.random.default_rng(seed),
        )
        for index, seed in enumerate(first_task.rng.integers(2**63, size=member_count))
    ]


def fit_intervals(
    result: EnsembleResult, data: TrainingData, target: TargetEncoder, rng: np.random.Generator
) -> IntervalModel | None:
    """Calibrate intervals for a trained ensemble, if it is a regression with validation rows."""
    if data.validation is None or not target.loss.is_regression:
        return None

    def predict(rows: ArrayDataset) -> np.ndarray:
        return target.predict_encoded(compute_logits(result.members, rows.X, rows.row_indices))

    validated_indices = np.concatenate([data.validation_indices, *data.folds[1:]])
    train_indices = np.setdiff1d(data.train.row_indices, validated_indices, assume_unique=True)
    train = data.train.select_rows(train_indices)
    predictions = target.predict_encoded(result.logits)
    return IntervalModel.fit(train, predict, result.scored_rows, predictions, rng)


def train_ensemble(tasks: Sequence[MemberTask], data: TrainingData) -> EnsembleResult:
    """Run `tasks`, one per member, whose folds are those of `data`, and combine the results."""
    if len(tasks) == 1:
        result = train_member(tasks[0])
        return EnsembleResult(
            [result.member], result.log, data.scored_rows, result.logits, result.importances
        )
    results = _run_tasks(tasks)
    folds: dict[int, list[int]] = {}
    for index in range(len(tasks)):
        folds.setdefault(get_fold_index(index, len(data.folds)), []).append(index)
    variant_indices = np.arange(len(tasks)) % len(VARIANTS)
    member_counts = np.bincount(variant_indices)

    def gather_rows(selected_folds: Iterable[list[int]]) -> ArrayDataset:
        row_indices = [tasks[fold[0]].data.scored_rows.row_indices for fold in selected_folds]
        return data.scored_rows.select_rows(np.concatenate(row_indices))

    def gather_logits(selected_folds: Iterable[list[int]], weights: np.ndarray) -> np.ndarray:
        return np.hstack([_average_logits(results, fold, weights) for fold in selected_folds])

    loss = tasks[0].target.loss
    variant_weights = np.full(len(member_counts), 1 / len(member_counts))
    if data.validation is not None:
        complete_folds = [fold for fold in folds.values() if len(fold) >= len(member_counts)]
        variant_logits = [
            gather_logits(complete_folds, variant_indices == variant_index)
            for variant_index in range(len(member_counts))
        ]
        variant_weights = fit_variant_weights(
            np.array(variant_logits), gather_rows(complete_folds), loss
        )
    weights = (variant_weights / member_counts)[variant_indices]
    members = [
        replace(result.member, weight=weight)
        for result, weight in zip(results, weights.tolist(), strict=True)
    ]
    scored_rows = gather_rows(folds.values())
    logits = gather_logits(folds.values(), weights)
    if data.validation is not None:
        # An average of calibrated networks is underconfident.
        calibration = fit_calibration(loss, logits, scored_rows)
        logits = calibration.apply(logits)
        for member in members:
            apply_calibration(member.network, calibration)
    importances = weights @ np.array([result.importances for result in results])
    return EnsembleResult(members, results[0].log, scored_rows, logits, importances)


def _average_logits(
    results: Sequence[MemberResult], member_indices: list[int], weights: np.ndarray
) -> np.ndarray:
    """Average the logits of some members, by their elements of `weights`, (member_count,)."""
    logits = [results[index].logits for index in member_indices]
    return np.average(logits, axis=0, weights=weights[member_indices]).astype(np.float32)


def _run_tasks(tasks: Sequence[MemberTask]) -> list[MemberResult]:
    """Train the members in parallel, with one progress bar for all of them."""
    first_task = tasks[0]
    progress = first_task.settings.progress
    quiet_tasks = [replace(task, settings=replace(task.settings, progress=False)) for task in tasks]
    results: Iterable[MemberResult] = parallel.run_tasks(
        train_member, quiet_tasks, len(tasks) * _estimate_flops(first_task)
    )
    if progress is not False:
        from tqdm.auto import tqdm

        disable = None if progress is None else False
        results = tqdm(results, total=len(tasks), unit="network", disable=disable)
    return list(results)


def _estimate_flops(task: MemberTask) -> float:
    """Estimate the work of training one member, to within a small factor."""
    step_count = defaults.choose_step_count(task.data, _TYPICAL_BATCH_SIZE, task.target)
    if task.settings.max_epochs:
        epoch_steps = len(task.data.train) / _TYPICAL_BATCH_SIZE
        step_count = min(step_count, int(task.settings.max_epochs * epoch_steps))
    row_flops = _FLOPS_PER_WEIGHT * task.first_network.parameter_count
    step_count = task.settings.steps or step_count
    return step_count * (_TYPICAL_BATCH_SIZE * row_flops + _STEP_OVERHEAD_FLOPS)
