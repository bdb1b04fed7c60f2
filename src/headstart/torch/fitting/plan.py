"""Decide which layers are fitted, and how, before anything is written."""

import math
from dataclasses import dataclass, field

from torch import Tensor, nn

from headstart.torch.analysis.pretrained import find_pretrained_layers
from headstart.torch.data.batch import Batch, concatenate_batches
from headstart.torch.fitting.context import PipelineContext
from headstart.torch.fitting.exclusions import find_unchanged_layers
from headstart.torch.fitting.status import LayerStatuses
from headstart.torch.layers import AffineHandler, LayerHandler

# The head's cross-products are float64, so this is 2 GB.
_MAX_HEAD_WEIGHTS = 2**28
# Each batch that cannot be concatenated with the others costs a call in every evaluation.
_MAX_EVALUATION_BATCHES = 8
# A training step's smaller batches are concatenated, if its loss is a sum over rows.
_MIN_EVALUATION_BATCH_ROWS = 16


@dataclass(frozen=True)
class HeadRequest:
    """What every rank needs to compute the head's statistics.

    Attributes:
        row_count: The number of rows over all ranks.
        simulates_dropout: The features are computed with dropout active.
    """

    row_count: int
    simulates_dropout: bool


@dataclass(frozen=True)
class FitPlan:
    """The leader's decisions.

    Attributes:
        batches: The backbone is fitted on the first. Embeddings use all of them.
        source_batches: The same rows, before any concatenation.
        evaluation_batches: The rows on which the loss is measured; held out, if any are.
        initial_loss: The loss on those rows before any write.
        unchanged_layers: The layers that are kept or skipped.
        backbone_layers: The layers that `fit_backbone` fits, in execution order. They include the
            head if the method treats it as a hidden layer.
        tied_layer: The backbone layer that shares its weight with the head, if any.
        head_request: `None` unless the head is solved in closed form.
        gradient_heads: The heads that are fitted by gradients instead.
        is_fine_tuning: The backbone has pretrained weight layers that are not frozen.
        simulates_dropout: The backbone is fitted with dropout active.
        token_features: The co-occurrence features of a text embedding, once they are computed.
    """

    batches: list[Batch]
    source_batches: list[Batch]
    evaluation_batches: list[Batch]
    initial_loss: float
    unchanged_layers: LayerStatuses
    backbone_layers: list[LayerHandler]
    tied_layer: LayerHandler | None
    head_request: HeadRequest | None
    gradient_heads: list[AffineHandler]
    is_fine_tuning: bool
    simulates_dropout: bool
    token_features: dict[nn.Module, Tensor] = field(default_factory=dict)


def plan_fit(
    context: PipelineContext, source_batches: list[Batch], held_out_batches: list[Batch]
) -> FitPlan:
    """Measure the initial loss, detect pretrained layers, and assign each layer to a stage.

    Args:
        context: The results of the earlier stages.
        source_batches: The backbone's rows from all ranks; at least one batch.
        held_out_batches: The rows of all ranks that no layer is fitted on, if any.
    """
    analysis = context.analysis
    budget = context.budget
    method = context.options.method
    objective = context.objective

    batches = source_batches
    if analysis.is_batch_mergeable:
        batches = concatenate_batches(batches, budget.backbone_rows)
    sample_batch = batches[0] if analysis.is_batch_divisible else source_batches[0]
    if analysis.is_batch_divisible:
        row_indices = context.rng.permutation(sample_batch.row_count)[: budget.evaluation_rows]
        sample_batch = sample_batch.select_rows(row_indices)
        held_out_batches = concatenate_batches(held_out_batches, budget.evaluation_rows)
    elif analysis.is_batch_mergeable and objective.is_separable:
        held_out_batches = concatenate_batches(held_out_batches, _MIN_EVALUATION_BATCH_ROWS)
    evaluation_batches = held_out_batches[:_MAX_EVALUATION_BATCHES] or [sample_batch]
    initial_loss = context.compute_loss(evaluation_batches)
    if math.isnan(initial_loss) and analysis.runner.returns_loss and context.options.has_loss:
        raise ValueError(
            "The loss is NaN before any layer is changed. Check the data for missing values, "
            "and the loss for a division by zero or the logarithm of a negative number."
        )

    pretrained = _detect_pretrained_layers(context, sample_batch)
    is_fine_tuning = any(
        layer.has_weight_matrix and not layer.is_frozen and layer not in objective.heads
        for layer in pretrained
    )
    unchanged_layers = find_unchanged_layers(
        context, pretrained if context.options.preserves_pretrained else {}
    )
    simulates_dropout = (
        method.simulates_dropout
        and not is_fine_tuning
        and budget.backbone_trains
        and any(node.is_dropout for node in analysis.trace.nodes)
    )

    backbone_layers = [layer for layer in analysis.layers if layer not in unchanged_layers]
    tied_layer = None
    solved_heads = []
    for head in objective.heads:
        if head not in backbone_layers:
            continue
        owner = _find_tied_layer(head, backbone_layers)
        if owner is not None and head is objective.head:
            tied_layer = owner
            backbone_layers.remove(head)
        elif owner is None and method.solves_head:
            _check_head_size(head)
            solved_heads.append(head)
            backbone_layers.remove(head)
    head_request = None
    if solved_heads and objective.has_closed_form:
        row_count = budget.head_rows
        if is_fine_tuning:
            row_count = budget.fine_tuning_head_rows
        elif method.bounds_curvature and budget.backbone_trains:
            row_count = budget.bounded_head_rows
        head_request = HeadRequest(row_count, simulates_dropout)
    return FitPlan(
        batches=batches,
        source_batches=source_batches,
        evaluation_batches=evaluation_batches,
        initial_loss=initial_loss,
        unchanged_layers=unchanged_layers,
        backbone_layers=backbone_layers,
        tied_layer=tied_layer,
        head_request=head_request,
        gradient_heads=[] if head_request else solved_heads,
        is_fine_tuning=is_fine_tuning,
        simulates_dropout=simulates_dropout,
    )


def _check_head_size(head: AffineHandler) -> None:
    weight_count = head.out_features * head.in_features
    if weight_count > _MAX_HEAD_WEIGHTS:
        raise ValueError(
            f"The output layer has {weight_count:,} weights; at most {_MAX_HEAD_WEIGHTS:,} can be "
            f'solved for. Pass keep="{head.name}", or method="lsuv".'
        )


def _detect_pretrained_layers(context: PipelineContext, batch: Batch) -> dict[LayerHandler, str]:
    """Return the evidence for each trained layer that `overwrite=` does not name."""
    options = context.options
    # A method that overwrites the whole backbone has no use for the result.
    if options.method.fits_backbone and not options.preserves_pretrained:
        return {}
    reasons = find_pretrained_layers(context.analysis, context.objective, batch, context.rng)
    return {layer: text for layer, text in reasons.items() if layer.module not in options.overwrite}


def _find_tied_layer(head: LayerHandler, layers: list[LayerHandler]) -> LayerHandler | None:
    """Return the first of `layers`, other than `head`, that shares a weight matrix with it."""
    weights = {parameter for parameter in head.parameters if parameter.ndim > 1}
    tied = (layer for layer in layers if layer is not head and weights & set(layer.parameters))
    return next(tied, None)
