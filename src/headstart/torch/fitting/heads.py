"""Solve the head from the fitted backbone's features, on more rows than the backbone used."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from headstart.core.linalg import Affine
from headstart.core.support import find_reliable_columns
from headstart.methods.contexts import HeadContext
from headstart.torch.analysis.head_features import measure_bias_gain
from headstart.torch.analysis.layout import IGNORE_INDEX
from headstart.torch.analysis.model import TRACE_ROWS
from headstart.torch.analysis.task import TargetSummary
from headstart.torch.data.batch import Batch, concatenate_batches
from headstart.torch.fitting.context import PipelineContext
from headstart.torch.fitting.curvature_bound import HeadFit, SolvedHead
from headstart.torch.fitting.extraction import FeatureExtractor
from headstart.torch.fitting.gradient_heads import fit_heads_by_gradient
from headstart.torch.fitting.plan import FitPlan, HeadRequest
from headstart.torch.fitting.sampling import Sample
from headstart.torch.fitting.stability import (
    FINE_TUNING_NOISE_VARIANCE,
    compute_dropout_variance,
    solve_head_with_dropout,
)
from headstart.torch.fitting.statistics import HeadStatistics, accumulate_statistics
from headstart.torch.fitting.status import LayerStatus
from headstart.torch.layers import AffineHandler
from headstart.torch.progress import create_progress_bar

# The feature rows that determine the principal axes along which a head is shrunk.
_SHRINKAGE_ROWS = 1024


def collect_head_statistics(
    context: PipelineContext, sample: Sample, request: HeadRequest
) -> HeadStatistics | None:
    """Run this rank's rows through the backbone.

    Args:
        context: Its objective must have a head.
        sample: This rank's data.
        request: The leader's choice of row count and dropout.

    Returns:
        This rank's statistics, or `None` if it has no labeled rows.
    """
    analysis = context.analysis
    budget = context.budget
    shard = sample.shard
    runner = replace(analysis.runner, simulates_dropout=request.simulates_dropout)
    test_batch = sample.batches[0] if sample.batches and analysis.is_batch_divisible else None
    extractor = FeatureExtractor(
        context.objective, runner, test_batch, budget.head_batch_size, context.rng
    )
    # Rows that are loaded on demand may have labels that the sample did not contain.
    has_unchecked_targets = not shard.source.get_cached_targets()

    def iter_features() -> Iterator[HeadStatistics]:
        row_count = min(shard.scale_row_count(request.row_count), shard.source.row_count)
        with create_progress_bar("output layer", total=row_count) as progress_bar:
            batches = shard.iter_batches(request.row_count, extractor.input_batch_size)
            if analysis.is_batch_mergeable and not analysis.is_batch_divisible:
                batches = _iter_merged_batches(batches, budget.head_batch_size)
            for batch in batches:
                if has_unchecked_targets:
                    summary = sample.target_summary | TargetSummary.from_targets(batch.y)
                    context.objective.check_targets(summary)
                yield extractor.extract_features(batch)
                progress_bar.update(batch.row_count)

    max_stored_rows = shard.scale_row_count(budget.stored_feature_rows)
    return accumulate_statistics(iter_features(), max_stored_rows, budget.uses_moments)


def _iter_merged_batches(batches: Iterable[Batch], batch_size: int) -> Iterator[Batch]:
    """Concatenate consecutive batches up to about `batch_size` rows."""
    group: list[Batch] = []
    for batch in batches:
        group.append(batch)
        if len(group) * batch.row_count >= batch_size:
            yield from concatenate_batches(group, batch_size)
            group = []
    yield from concatenate_batches(group, batch_size)


def fit_heads(
    context: PipelineContext, plan: FitPlan, statistics: HeadStatistics | None
) -> HeadFit:
    """Solve the heads that the plan names, in closed form or by gradients, and write them.

    Args:
        context: The results of the stages before planning.
        plan: The leader's decisions.
        statistics: Of all ranks, for `plan.head_request`. `None` if no row has a label.
    """
    if plan.gradient_heads:
        return fit_heads_by_gradient(context, plan, plan.gradient_heads)
    if plan.head_request is None:
        return HeadFit({}, [])
    output = context.objective.output
    head = output.head
    assert head is not None
    if statistics is None:
        raise ValueError(f"Every sampled label is {IGNORE_INDEX}. Pass rows that have labels.")
    solution = _solve_head(context, plan, head, statistics)
    batch = plan.evaluation_batches[0]
    previous_loss = None if output.is_head_direct else context.compute_loss([batch])
    bias_gain = measure_bias_gain(output, context.analysis.runner, batch)
    head.write_affine(Affine(solution.weight, solution.bias / bias_gain), context.transaction)
    # The operations after an indirect head were assumed to be linear. The loss tests that.
    if previous_loss is not None and not context.compute_loss([batch]) <= previous_loss:
        context.transaction.rollback(set(head.parameters))
        return fit_heads_by_gradient(context, plan, [head])
    status = LayerStatus("fitted", f"output layer, from {statistics.row_count:,} rows")
    features = statistics.features[:_SHRINKAGE_ROWS] / bias_gain
    solved = SolvedHead(head, features, statistics.compute_constant_logits() / bias_gain)
    return HeadFit({head: status}, [solved])


def _solve_head(
    context: PipelineContext, plan: FitPlan, head: AffineHandler, statistics: HeadStatistics
) -> Affine:
    """Return the map from features to logits, regularized for the noise that training will add."""
    analysis = context.analysis
    method = context.options.method
    backbone_trains = context.budget.backbone_trains
    # On a trainable backbone, the features share one scale instead.
    if method.masks_unreliable_columns and not backbone_trains:
        is_reliable = find_reliable_columns(statistics.features, statistics.targets, context.rng)
        statistics = statistics.mask_features(is_reliable)

    def solve_from_statistics(statistics: HeadStatistics) -> Affine:
        head_context = HeadContext(
            moments=statistics.moments,
            inputs=statistics.features,
            targets=statistics.targets,
            has_bias=head.has_trainable_bias,
            backbone_trains=backbone_trains,
            depth=1 if plan.is_fine_tuning else analysis.topologies[head].model_depth,
        )
        return method.init_head(head_context, context.rng)

    if plan.is_fine_tuning:
        noisy_statistics = statistics.add_gaussian_noise(FINE_TUNING_NOISE_VARIANCE, context.rng)
        return solve_from_statistics(noisy_statistics)
    # The features of a trainable backbone already include any simulated dropout.
    if backbone_trains or not method.simulates_dropout:
        return solve_from_statistics(statistics)
    batch = plan.evaluation_batches[0]
    if analysis.is_batch_divisible:
        batch = batch.select_first_rows(TRACE_ROWS)
    noise_variance = compute_dropout_variance(analysis.runner, head.module, batch)
    return solve_head_with_dropout(solve_from_statistics, statistics, noise_variance, context.rng)
