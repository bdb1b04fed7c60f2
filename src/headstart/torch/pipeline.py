"""The stages of one call of `initialize`, in order.

Every rank analyzes the model and samples its shard. The leader plans and fits the backbone, all
ranks compute the head's statistics, and the leader solves the head and verifies the result.
A single process runs the same code, with a communicator that does nothing.
"""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from headstart.torch.analysis.model import BatchParser, analyze_model
from headstart.torch.custom_objective import sum_output_squares
from headstart.torch.data.batch import Batch
from headstart.torch.data.sources import DataSource, open_source
from headstart.torch.distributed import Communicator
from headstart.torch.execution import ModelRunner
from headstart.torch.fitting.backbone import fit_backbone
from headstart.torch.fitting.budget import compute_sample_budget
from headstart.torch.fitting.context import PipelineContext
from headstart.torch.fitting.curvature_bound import (
    bound_activations,
    bound_curvature,
    measure_curvature_limit,
)
from headstart.torch.fitting.heads import collect_head_statistics, fit_heads
from headstart.torch.fitting.objectives import select_objective
from headstart.torch.fitting.plan import plan_fit
from headstart.torch.fitting.sampling import draw_sample, gather_batches
from headstart.torch.fitting.statistics import merge_statistics
from headstart.torch.fitting.status import LayerStatuses, check_strict
from headstart.torch.fitting.verification import Verification, verify_or_roll_back
from headstart.torch.global_state import seed_global_rngs
from headstart.torch.language.detection import find_text_model
from headstart.torch.language.stage import adapt_budget, fit_text_model
from headstart.torch.options import Options
from headstart.torch.report import LayerReport, Report
from headstart.torch.transaction import ParameterTransaction

# Tracing needs only a few rows, so the leader does not broadcast a whole array.
_MAX_BROADCAST_ROWS = 8


def run_pipeline(
    runner: ModelRunner,
    X: Any,
    y: Any,
    options: Options,
    communicator: Communicator,
    transaction: ParameterTransaction,
) -> Report:
    """Initialize the model. The caller restores global state, and rolls back on an error.

    Args:
        runner: Calls the model. Use within `inspection_mode` and `preserve_rng_state`.
        X: This rank's inputs or loader, as for `initialize`.
        y: This rank's targets, or `None`.
        options: The validated options.
        communicator: Use within its `propagate_errors`.
        transaction: Records every write.

    Returns:
        The same report on every rank, with `seconds` set to 0.
    """
    seed_global_rngs(options.seed)
    rng = np.random.default_rng([options.seed, communicator.rank])
    method = options.method
    requires_targets = method.solves_head and runner.compute_loss is None
    source = open_source(X, y, BatchParser(runner, requires_targets), options.max_rows)
    communicator.leader_rank = _elect_leader(source, communicator)

    first_batch = _broadcast_first_batch(source, communicator)
    if not first_batch.target_count and not runner.returns_loss:
        runner = replace(runner, loss_fn=sum_output_squares)
        options = replace(options, has_loss=False)
    concatenates = source.is_loader or communicator.world_size > 1
    analysis = analyze_model(runner, first_batch, options.head, concatenates)
    budget = compute_sample_budget(analysis, options.max_rows)
    text_model = find_text_model(analysis, first_batch) if method.uses_cooccurrence else None
    if text_model is not None:
        budget = adapt_budget(budget, text_model, options.max_rows)
    holds_out = method.rolls_back_on_worse_loss
    sample = draw_sample(source, budget, analysis.is_batch_divisible, holds_out, communicator, rng)

    # The batches are empty, and `plan` is `None`, on every rank but the leader.
    batches = gather_batches(sample.batches, communicator)
    held_out_batches = gather_batches(sample.held_out_batches, communicator)
    summary = sample.target_summary
    objective = select_objective(analysis, options, summary, batches, communicator, rng)
    if objective.task is not None:
        method.check_task(objective.task)
    context = PipelineContext(options, analysis, objective, budget, transaction, rng)
    plan = plan_fit(context, batches, held_out_batches) if communicator.is_leader else None
    statuses: LayerStatuses = {}
    if text_model is not None:
        plan = fit_text_model(context, plan, text_model, sample.shard, communicator)
    if plan is not None:
        check_strict(plan.unchanged_layers, options.strict)
        limit = measure_curvature_limit(context, plan)
        statuses = plan.unchanged_layers | fit_backbone(context, plan)
        if limit is not None:
            bound_activations(context, plan, limit)
    head_request = communicator.broadcast(plan.head_request if plan else None)
    communicator.broadcast_state(runner.model, transaction)
    backbone_tensors = transaction.written_tensors

    statistics = None
    if head_request is not None:
        local_statistics = collect_head_statistics(context, sample, head_request)
        statistics = communicator.reduce(local_statistics, merge_statistics)

    local_report = None
    if plan is not None:
        head_fit = fit_heads(context, plan, statistics)
        is_stable = limit is None or bound_curvature(context, limit, head_fit.solved)
        verification = verify_or_roll_back(context, plan, statuses | head_fit.statuses, is_stable)
        check_strict(verification.statuses, options.strict)
        local_report = _build_report(context, plan.initial_loss, verification)
    report = communicator.broadcast(local_report)
    transaction.revert_side_effects()
    # The tensors that were written, or rolled back, since the last broadcast.
    changed_tensors = backbone_tensors ^ transaction.written_tensors
    communicator.broadcast_state(runner.model, transaction, changed_tensors)
    if communicator.is_leader:
        _warn_if_nothing_fitted(report)
    return report


def _elect_leader(source: DataSource, communicator: Communicator) -> int:
    """Return the lowest rank whose shard is not empty."""
    has_rows = communicator.all_gather(source.first_batch is not None)
    if not any(has_rows):
        raise ValueError("The data has no rows. Pass at least a few rows of each class.")
    return has_rows.index(True)


def _broadcast_first_batch(source: DataSource, communicator: Communicator) -> Batch:
    """Return the leader's first batch, so that all ranks analyze the same rows, even empty ones."""
    is_distributed = communicator.world_size > 1
    batch = source.first_batch if communicator.is_leader else None
    # A loader's batch is sent whole, because the model may accept no other batch size.
    if is_distributed and batch and not batch.unaligned_inputs and not source.is_loader:
        batch = batch.select_first_rows(_MAX_BROADCAST_ROWS)
    return communicator.broadcast(batch)


def _warn_if_nothing_fitted(report: Report) -> None:
    if not any(layer.status == "fitted" for layer in report.layers):
        reasons = "; ".join(list(dict.fromkeys(layer.reason for layer in report.layers))[-3:])
        message = (
            f"headstart.initialize changed no layer ({reasons}). Print its report for details."
        )
        warnings.warn(message, stacklevel=4)


def _build_report(
    context: PipelineContext, initial_loss: float, verification: Verification
) -> Report:
    layers = [
        LayerReport(layer.name, layer.kind, *verification.statuses[layer])
        for layer in context.analysis.layers
        if layer.parameters
    ]
    objective = context.objective
    has_loss = context.options.has_loss
    default_name = "mean squared error" if objective.task == "regression" else "cross-entropy"
    return Report(
        layers=layers,
        loss_before=initial_loss if has_loss else math.nan,
        loss_after=verification.final_loss if has_loss else math.nan,
        seconds=0.0,
        method=context.options.method.name,
        task=objective.task or context.options.task or "custom",
        loss_name=objective.loss_name or default_name,
    )
