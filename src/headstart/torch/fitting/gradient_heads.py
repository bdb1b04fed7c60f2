"""Fit any number of heads to any differentiable loss, with the backbone's features held fixed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from headstart.core.arrays import Rng, sample_indices
from headstart.core.lbfgs import iter_lbfgs_points
from headstart.core.linalg import Affine, Standardizer
from headstart.core.support import find_reliable_columns
from headstart.core.whitening import Whitening
from headstart.methods.head import MAX_LOGISTIC_OUTPUTS
from headstart.torch.analysis.tape import LossTape
from headstart.torch.data.batch import Batch, concatenate_batches
from headstart.torch.fitting.context import PipelineContext
from headstart.torch.fitting.curvature_bound import HeadFit, SolvedHead
from headstart.torch.fitting.plan import FitPlan
from headstart.torch.fitting.status import LayerStatus
from headstart.torch.layers import AffineHandler

# Every step replays all tapes, so their number and their size in elements are bounded.
_MAX_TAPES = 16
_MAX_TAPE_ELEMENTS = 2**23
# Rows that may be regrouped are split into this many tapes, of which one is for validation.
_VALIDATION_DIVISOR = 5
# L-BFGS steps for the biases alone, and then for everything. On a frozen backbone they replace
# training. A head with many outputs is so expensive that its steps cost as much as training's.
_BIAS_STEPS = 6
_STEPS = 12
_FROZEN_BACKBONE_STEPS = 50
_MANY_OUTPUTS_STEPS = 3
# The fit ends after this many steps without a lower validation loss.
_MAX_STALLED_STEPS = 3
# The preconditioner: its rows, and its (damping, max_axes) by whether the backbone trains.
_WHITENING_ROWS = 1024
_WHITENING = {True: (1.0, 32), False: (0.1, 256)}
# The loss of a replay must equal the recorded loss within this relative tolerance.
_REPLAY_TOLERANCE = 0.05


@dataclass(frozen=True)
class _Parametrization:
    """Expresses a head as `origin` plus a map on whitened features, which L-BFGS optimizes."""

    origin: Affine
    features: Tensor
    standardizer: Standardizer
    whitening: Whitening
    has_bias: bool

    def build_affine(self, coefficients: Tensor, intercept: Tensor) -> Affine:
        weight = self.whitening.transform(coefficients.view_as(self.origin.weight))
        change = self.standardizer.fold_into(Affine(weight, intercept * self.has_bias))
        return Affine(self.origin.weight + change.weight, self.origin.bias + change.bias)


def fit_heads_by_gradient(
    context: PipelineContext, plan: FitPlan, heads: Sequence[AffineHandler]
) -> HeadFit:
    """Minimize the loss over the heads with L-BFGS, stop early on validation rows, and write them.

    Args:
        context: Provides the loss.
        plan: Provides the rows.
        heads: Some of the objective's heads.
    """
    tapes, row_count = _record_tapes(context, plan, heads)
    current = {head: head.read_affine() for head in heads}
    if not tapes or not _is_replay_faithful(tapes[0], current):
        reason = "the loss is not a differentiable function of its output"
        return HeadFit(dict.fromkeys(heads, LayerStatus("skipped", reason)), [])
    validation_count = len(tapes) // _VALIDATION_DIVISOR
    validation_tapes = tapes[:validation_count]
    training_tapes = tapes[validation_count:]
    parametrizations = [_parametrize_head(context, head, training_tapes) for head in heads]
    weight_sizes = [affine.weight.numel() for affine in current.values()]
    bias_sizes = [len(affine.bias) for affine in current.values()]

    def build_weights(point: Tensor) -> dict[AffineHandler, Affine]:
        parts = point.split(weight_sizes + bias_sizes)
        affines = map(_Parametrization.build_affine, parametrizations, parts, parts[len(heads) :])
        return dict(zip(heads, affines, strict=True))

    def compute_loss(point: Tensor, selected_tapes: list[LossTape]) -> Tensor:
        weights = build_weights(point)
        return torch.stack([tape.replay_weights(weights) for tape in selected_tapes]).mean()

    def evaluate(point: Tensor) -> tuple[float, Tensor]:
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            loss = compute_loss(point, training_tapes)
            return float(loss.detach()), torch.autograd.grad(loss, point, retain_graph=True)[0]

    def evaluate_biases(point: Tensor) -> tuple[float, Tensor]:
        loss, gradient = evaluate(point)
        gradient[: sum(weight_sizes)] = 0
        return loss, gradient

    point = current[heads[0]].bias.new_zeros(sum(weight_sizes + bias_sizes))
    step_count = _get_step_count(context, heads)
    if context.objective.is_separable:
        bias_points = iter_lbfgs_points(evaluate_biases, point)
        point = [point, *islice(bias_points, min(_BIAS_STEPS, step_count))][-1]
    constant_weights = build_weights(point)
    best_loss = math.inf
    stalled_count = 0
    for candidate in islice(chain([point], iter_lbfgs_points(evaluate, point)), step_count + 1):
        loss = float(compute_loss(candidate, validation_tapes).detach()) if validation_tapes else 0
        stalled_count += 1
        if loss <= best_loss:
            point = candidate
            best_loss = loss
            stalled_count = 0
        if stalled_count == _MAX_STALLED_STEPS:
            break
    for head, affine in build_weights(point).items():
        head.write_affine(affine, context.transaction)
    status = LayerStatus("fitted", f"output layer, by gradients on {row_count:,} rows")
    solved = [
        SolvedHead(head, parametrization.features, constant_weights[head].bias)
        for head, parametrization in zip(heads, parametrizations, strict=True)
    ]
    return HeadFit(dict.fromkeys(heads, status), solved)


def _get_step_count(context: PipelineContext, heads: Sequence[AffineHandler]) -> int:
    if not context.budget.backbone_trains:
        return _FROZEN_BACKBONE_STEPS
    has_many_outputs = max(head.out_features for head in heads) > MAX_LOGISTIC_OUTPUTS
    return _MANY_OUTPUTS_STEPS if has_many_outputs else _STEPS


def _record_tapes(
    context: PipelineContext, plan: FitPlan, heads: Sequence[AffineHandler]
) -> tuple[list[LossTape], int]:
    """Return tapes with a finite loss, within the limits, and the number of their rows."""
    runner = replace(context.analysis.runner, simulates_dropout=plan.simulates_dropout)
    tapes: list[LossTape] = []
    row_count = 0
    for batch in islice(_iter_tape_batches(context, plan), _MAX_TAPES):
        tape = context.objective.record_tape(runner, batch, heads)
        if tape.calls and tape.loss.isfinite():
            tapes.append(tape)
            row_count += batch.row_count
        is_full = sum(tape.element_count for tape in tapes) > _MAX_TAPE_ELEMENTS
        if is_full or row_count >= context.budget.gradient_head_rows:
            break
    return tapes, row_count


def _iter_tape_batches(context: PipelineContext, plan: FitPlan) -> Iterator[Batch]:
    """Regroup the sample if the loss allows that; a contrastive loss needs its own batch size."""
    analysis = context.analysis
    batches = plan.source_batches
    row_count = min(sum(batch.row_count for batch in batches), context.budget.gradient_head_rows)
    batch_size = min(math.ceil(row_count / _VALIDATION_DIVISOR), context.budget.head_batch_size)
    if analysis.is_batch_divisible:
        for batch in batches:
            order = context.rng.permutation(batch.row_count)
            parts = np.array_split(order, math.ceil(batch.row_count / batch_size))
            yield from map(batch.select_rows, parts)
    elif analysis.is_batch_mergeable and context.objective.is_separable:
        yield from concatenate_batches(batches, batch_size - batches[0].row_count + 1)
    else:
        yield from batches


def _is_replay_faithful(tape: LossTape, weights: dict[AffineHandler, Affine]) -> bool:
    """Test the tape: a custom autograd function, for example, hides operations from it."""
    leaves = {
        head: Affine(affine.weight.detach().requires_grad_(), affine.bias)
        for head, affine in weights.items()
    }
    try:
        loss = tape.replay_weights(leaves)
        torch.autograd.grad(loss, [leaf.weight for leaf in leaves.values()], retain_graph=True)
    except RuntimeError:
        return False
    return bool((loss - tape.loss).abs() <= _REPLAY_TOLERANCE * tape.loss.abs())


def _parametrize_head(
    context: PipelineContext, head: AffineHandler, tapes: list[LossTape]
) -> _Parametrization:
    features = _sample_features(head, tapes, context.rng)
    has_bias = head.has_trainable_bias
    backbone_trains = context.budget.backbone_trains
    if not backbone_trains:
        features = features * find_reliable_columns(features, None, context.rng)
    standardizer = Standardizer.fit(features, has_bias, shared_scale=backbone_trains)
    whitening = Whitening.fit(
        standardizer.transform(features), *_WHITENING[backbone_trains], context.rng
    )
    origin = head.read_affine()
    # Zero is a saddle point of a product of heads, and a singularity of a normalized output.
    if context.objective.is_separable:
        origin = Affine(0 * origin.weight, origin.bias * (not has_bias))
    return _Parametrization(origin, features, standardizer, whitening, has_bias)


def _sample_features(head: AffineHandler, tapes: list[LossTape], rng: Rng) -> Tensor:
    """Return inputs of the head from all of its calls, with shape (row_count, in_features)."""
    calls = [call for tape in tapes for call in tape.calls if call.head is head]
    rows_per_call = math.ceil(_WHITENING_ROWS / len(calls))
    parts = []
    for call in calls:
        positions = sample_indices(rng, call.output_row_count, rows_per_call, call.output)
        parts.append(head.gather_inputs(call.call, positions))
    return torch.cat(parts)
