"""Choose the objective from the options, the model and a sample of the data."""

import warnings
from dataclasses import replace

import torch

from headstart.core.arrays import Rng, compute_quantiles
from headstart.torch.analysis.loss_form import LossForm, identify_loss
from headstart.torch.analysis.model import ModelAnalysis
from headstart.torch.analysis.task import TargetSummary
from headstart.torch.custom_objective import CustomObjective
from headstart.torch.data.batch import Batch, concatenate_batches
from headstart.torch.distributed import Communicator
from headstart.torch.objective import (
    CountObjective,
    Objective,
    SupervisedObjective,
    build_objective,
)
from headstart.torch.options import Options

# Integer targets with a larger median are amounts, such as prices, and not counts of events.
_MAX_COUNT_MEDIAN = 10_000
# A target is an outlier if it is outside these quantiles by this multiple of their distance. For
# normally distributed targets, that is 6.4 standard deviations from the mean.
_OUTLIER_QUANTILES = (0.1, 0.9)
_OUTLIER_MARGIN = 2
# The output rows, and their elements, that suffice to identify a loss or to estimate quantiles.
_SAMPLE_OUTPUT_ROWS = 512
_SAMPLE_OUTPUT_ELEMENTS = 2**20
# Smaller batches are concatenated first, or a class weight, for example, would not show.
_MIN_OUTPUT_ROWS = 64


def select_objective(
    analysis: ModelAnalysis,
    options: Options,
    summary: TargetSummary,
    batches: list[Batch],
    communicator: Communicator,
    rng: Rng,
) -> Objective:
    """Return the same objective on every rank. All ranks must call this.

    Args:
        analysis: The model's structure.
        options: The validated options.
        summary: Describes the targets of all ranks.
        batches: The sample on the leader, and empty elsewhere.
        communicator: Shares what the leader finds.
        rng: Used to identify a loss of the user's.
    """
    if analysis.runner.returns_loss:
        local_form = _identify_form(analysis, batches, options, rng) if batches else None
        form = communicator.broadcast(local_form)
        return CustomObjective(analysis.output, form.task, form)
    objective = build_objective(analysis.output, summary, options.task)
    if objective.task != "regression" or not options.method.rolls_back_on_worse_loss:
        return objective
    # The loss is a guess, so the fit must not harm the other losses that such targets may have.
    local_quantiles = _compute_target_quantiles(analysis, objective, batches) if batches else None
    lower, median, upper = communicator.broadcast(local_quantiles)
    is_count = summary.is_integer_valued and min(summary.values, default=0) >= 0
    is_count = is_count and len(summary.values) > 1 and bool(median.max() <= _MAX_COUNT_MEDIAN)
    if is_count and options.task is None and analysis.output.activation is None:
        warnings.warn(
            "y may be counts for a Poisson loss, so the model was fitted to log(1 + y). Pass "
            'loss= with the training loss, or task="regression" for squared error.',
            stacklevel=4,
        )
        return CountObjective(objective.output, objective.task)
    margin = torch.where(upper > lower, _OUTLIER_MARGIN * (upper - lower), torch.inf)
    return replace(objective, target_range=(lower - margin, upper + margin))


def _identify_form(
    analysis: ModelAnalysis, batches: list[Batch], options: Options, rng: Rng
) -> LossForm:
    output = analysis.output
    if not output.heads or not options.has_loss:
        return LossForm()
    batch = batches[0]
    if analysis.is_batch_mergeable and batch.row_count * analysis.position_count < _MIN_OUTPUT_ROWS:
        batch = concatenate_batches(batches[:_MIN_OUTPUT_ROWS], _MIN_OUTPUT_ROWS)[0]
    if analysis.is_batch_divisible:
        output_rows = min(
            _SAMPLE_OUTPUT_ROWS, _SAMPLE_OUTPUT_ELEMENTS // output.layout.out_features
        )
        row_count = max(output_rows // analysis.position_count, 2)
        batch = batch.select_rows(rng.permutation(batch.row_count)[:row_count])
    unknown = CustomObjective(output, None, LossForm())
    return identify_loss(unknown.record_tape(analysis.runner, batch, output.heads), rng)


def _compute_target_quantiles(
    analysis: ModelAnalysis, objective: SupervisedObjective, batches: list[Batch]
) -> torch.Tensor:
    """Return the lower quantile, the median and the upper quantile, shape (3, out_features)."""
    reference = analysis.runner.compute_reference
    values = torch.cat(
        [objective.encode_targets(batch.y, reference)[0].values for batch in batches]
    )
    stride = max(len(values) // _SAMPLE_OUTPUT_ROWS, 1)
    return compute_quantiles(values[::stride], (_OUTLIER_QUANTILES[0], 0.5, _OUTLIER_QUANTILES[1]))
