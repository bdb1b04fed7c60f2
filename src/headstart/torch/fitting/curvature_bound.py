"""Keep the curvature of the loss near that of the model's own initialization.

Gradient descent diverges if the learning rate exceeds a multiple of 1 / λ, where λ is the largest
eigenvalue of the Hessian. λ has two parts. That of the heads' weights is proportional to the second
moment of their input features. That of the backbone grows with the squared norm of the heads, and
a solved head can make it a hundred times that of a random one.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from headstart.core.linalg import Affine
from headstart.core.shrinkage import RidgePath
from headstart.torch.analysis.curvature import Curvature, estimate_curvature
from headstart.torch.data.batch import Batch
from headstart.torch.fitting.activation_scale import match_scales, measure_scales, scale_features
from headstart.torch.fitting.context import PipelineContext
from headstart.torch.fitting.plan import FitPlan
from headstart.torch.fitting.status import LayerStatuses
from headstart.torch.layers import AffineHandler
from headstart.torch.layers.recurrent import RecurrentHandler
from headstart.torch.transaction import ParameterTransaction

# The limit is this multiple of the initial λ ...
_CURVATURE_RATIO = 2.0
# ... or, if that is more, this multiple of `depth * √(loss * λ)`. A model that is far from its
# targets, or whose signal fades with depth, gets much sharper in its first steps, so the learning
# rates that it tolerates are those of a larger λ.
_SHARPENING_FACTOR = 1.2
# Targets of a scale near 10,000 exceed this multiple. SGD then diverges from the model's own
# initialization at every usual rate, and adaptive optimizers need the whole solution.
_MAX_SHARPENING = 300
# Cross-entropy has a bounded gradient, so a recurrent classifier recovers from sharper regions.
_CLASSIFIER_RECURRENCE_FACTOR = 3
# The least factor by which an overconfident initialization is assumed to flatten.
_MIN_FLATTENING = 0.1
# If the heads' features vary by less than this fraction across rows, as after eight default ReLU
# layers, SGD stalls at any rate and only adaptive optimizers train. The limit grows in proportion.
_MIN_FEATURE_VARIATION = 0.02
_MAX_STALL_FACTOR = 20
# Cross-entropy's curvature at zero logits is 1 / classes, and at most 1 / 4 for each logit.
_MIN_CLASS_COUNT = 4
# The heads' own part of λ may take this fraction of the limit.
_FEATURE_FRACTION = 0.75
# Measurements are expensive, so the first is at a typical final scale of the heads. From within
# this factor of the limit, the scale is extrapolated. A λ that stays further above is rejected.
_FIRST_HEAD_SCALE = 0.3
_MAX_EXTRAPOLATED_EXCESS = 3.0
_MAX_ROUNDS = 3
# λ grows as a power of the heads' scale: at most 2, and less if their own part is significant.
_GROWTH_EXPONENT = 2.0
_DECAY_EXPONENT = 1.4
# A loss that changes less than this when the heads shrink does not depend on their scale.
_INVARIANT_LOSS_CHANGE = 0.02
# Hessian-vector products: from the gradient, and from the previous round's direction.
_ITERATIONS = 3
_WARM_ITERATIONS = 1
# A backbone that needs a smaller head than this, relative to the solution, is much sharper than
# the model's own, and is rejected. Keyed by whether it is a classifier, which recovers more easily.
_MIN_HEAD_SCALES = {True: 0.01, False: 0.03}
_UNSCALED_SHARPENING = 15
# The heads' scale where λ cannot be measured.
_UNMEASURED_HEAD_SCALE = 0.2
# A shrunk classifier keeps the prior of very rare or very frequent classes. The others' would
# outweigh its small logits and change its predictions, and training learns them in a few steps.
_MIN_PRIOR_LOGIT = 2.0


@dataclass(frozen=True)
class SolvedHead:
    """A head that has been written, with what is needed to shrink it.

    Attributes:
        head: The layer.
        features: A sample of its inputs, shape (row_count, in_features).
        constant_bias: Its best bias if its weight is zero, shape (out_features,).
    """

    head: AffineHandler
    features: Tensor
    constant_bias: Tensor


@dataclass(frozen=True)
class HeadFit:
    """The result of fitting the heads: their `statuses`, and the heads that were `solved`."""

    statuses: LayerStatuses
    solved: list[SolvedHead]


@dataclass(frozen=True)
class CurvatureLimit:
    """What the model's own initialization allows.

    Attributes:
        batch: The rows on which everything is measured.
        max_eigenvalue: The limit on λ, or `None` if λ cannot be measured.
        max_feature_moment: The limit on the top eigenvalue of the features' second moment.
        input_rms: The scale of the input layers' outputs.
        min_head_scale: A fit that needs smaller heads, relative to the solution, is rejected.
    """

    batch: Batch
    max_eigenvalue: float | None
    max_feature_moment: float = math.inf
    input_rms: float = 0.0
    min_head_scale: float = 0.0


def measure_curvature_limit(context: PipelineContext, plan: FitPlan) -> CurvatureLimit | None:
    """Measure the model before any write, or return `None` if no bound is needed.

    Args:
        context: The results of the stages before planning.
        plan: Provides the rows, and says whether any head will be solved.
    """
    solves_head = plan.head_request is not None or bool(plan.gradient_heads)
    if not (
        context.options.method.bounds_curvature and context.budget.backbone_trains and solves_head
    ):
        return None
    batch = plan.evaluation_batches[0]
    if context.analysis.is_batch_divisible:
        row_count = context.budget.curvature_rows
        batch = batch.select_rows(context.rng.permutation(batch.row_count)[:row_count])
    curvature = _measure_curvature(context, batch)
    if curvature is None:
        return CurvatureLimit(batch, None)
    curvature = _measure_at_constant_outputs(context, batch, curvature)
    depth = _compute_effective_depth(context)
    sharpening = _SHARPENING_FACTOR * depth * math.sqrt(abs(curvature.loss) / curvature.eigenvalue)
    if sharpening > _MAX_SHARPENING and not _is_classifier(context):
        return None
    ratio = max(_CURVATURE_RATIO, sharpening)
    scales = measure_scales(context, plan, batch)
    ratio *= min(
        max(_MIN_FEATURE_VARIATION / scales.compute_feature_variation(), 1), _MAX_STALL_FACTOR
    )
    max_eigenvalue = ratio * curvature.eigenvalue
    if _is_classifier(context):
        max_eigenvalue *= _compute_flattening(context, batch, curvature)
        # Saturated logits hide the heads' own part, which no scale of the heads removes.
        class_count = max(context.objective.heads[0].out_features, _MIN_CLASS_COUNT)
        own_part = scales.compute_feature_moment() / class_count
        max_eigenvalue = max(max_eigenvalue, own_part / _FEATURE_FRACTION)
    max_feature_moment = _FEATURE_FRACTION * ratio * scales.compute_feature_moment()
    # Where the targets are unscaled, even a very small head is a gain: its bias is their mean.
    min_scale = (
        _MIN_HEAD_SCALES[_is_classifier(context)] if sharpening < _UNSCALED_SHARPENING else 0
    )
    return CurvatureLimit(batch, max_eigenvalue, max_feature_moment, scales.input_rms, min_scale)


def _measure_at_constant_outputs(
    context: PipelineContext, batch: Batch, initial: Curvature
) -> Curvature:
    """Raise λ to its value once the heads' biases are learned, which happens at any usable rate.

    A Poisson loss, for example, is sharper in proportion to the predicted rate.
    """
    constants = context.objective.fit_constant_outputs(context.analysis.runner, batch)
    if not constants:
        return initial
    trial = ParameterTransaction(context.analysis.runner.model)
    try:
        for head, constant in constants.items():
            if head.has_trainable_bias:
                trial.write_attribute(head.module, "bias", constant)
        shifted = _measure_curvature(context, batch, initial)
    finally:
        trial.rollback()
    return initial._replace(eigenvalue=max(initial.eigenvalue, (shifted or initial).eigenvalue))


def _compute_effective_depth(context: PipelineContext) -> float:
    """Return the number of layers. A recurrence of T steps, whose memory fades, counts as √T."""
    analysis = context.analysis
    trace = analysis.trace
    step_counts = [
        trace.call_counts[layer] * node.value[..., 0].numel() / trace.row_count
        for layer, node in trace.first_nodes.items()
        if isinstance(layer, RecurrentHandler)
    ]
    depth = analysis.topologies[context.objective.heads[0]].model_depth
    factor = _CLASSIFIER_RECURRENCE_FACTOR if _is_classifier(context) else 1
    return depth + factor * math.sqrt(max(step_counts, default=0))


def _is_classifier(context: PipelineContext) -> bool:
    return context.objective.task in ("classification", "multilabel")


def _compute_flattening(context: PipelineContext, batch: Batch, curvature: Curvature) -> float:
    """Return the factor by which λ falls once a classifier's logits stop being confidently wrong.

    The loss of such logits is proportional to their scale, and λ to its square.
    """
    if curvature.loss <= 0:
        return 1.0
    head = context.objective.heads[0]
    with head.module.register_forward_hook(lambda _, __, logits: torch.zeros_like(logits)):
        ratio = context.compute_loss([batch]) / curvature.loss
    return max(ratio**2, _MIN_FLATTENING) if ratio < 1 else 1.0


def bound_activations(context: PipelineContext, plan: FitPlan, limit: CurvatureLimit) -> None:
    """Rescale the fitted backbone, so that shrinking the heads can meet the limit.

    Args:
        context: The results of the stages before planning.
        plan: Lists the layers of the backbone.
        limit: The result of `measure_curvature_limit`.
    """
    if not plan.backbone_layers or limit.max_eigenvalue is None:
        return
    match_scales(context, plan, limit.batch, limit.input_rms, limit.max_feature_moment)
    # A loss on the output's derivatives depends on those of the features, not on their values.
    if context.analysis.runner.enables_gradients:
        heads = nn.ModuleList(head.module for head in context.objective.heads)
        curvature = _measure_curvature(context, limit.batch, module=heads)
        max_own_part = _FEATURE_FRACTION * limit.max_eigenvalue
        if curvature is not None and curvature.eigenvalue > max_own_part:
            scale_features(context, plan, math.sqrt(max_own_part / curvature.eigenvalue))


def bound_curvature(
    context: PipelineContext, limit: CurvatureLimit, heads: list[SolvedHead]
) -> bool:
    """Shrink the heads until λ is within the limit, and return whether that succeeded.

    Args:
        context: The results of the stages before planning.
        limit: The result of `measure_curvature_limit`.
        heads: The heads, with their solutions written.
    """
    if not heads:
        return True
    shrinkers = [_HeadShrinker(context, head) for head in heads]

    def write_heads(scale: float) -> None:
        for shrinker in shrinkers:
            shrinker.write_head(scale)

    if limit.max_eigenvalue is None:
        write_heads(_UNMEASURED_HEAD_SCALE)
        return True
    scale = 1.0
    if context.objective.has_closed_form or context.objective.is_separable:
        scale = _FIRST_HEAD_SCALE
        write_heads(scale)
    previous = None
    previous_scale = scale
    for _ in range(_MAX_ROUNDS):
        curvature = _measure_curvature(context, limit.batch, previous)
        if curvature is None:
            write_heads(min(scale, _UNMEASURED_HEAD_SCALE))
            return True
        # If the output is normalized, a smaller head makes the loss sharper.
        if previous is not None and _is_scale_invariant(previous, curvature):
            write_heads(previous_scale)
            return previous.eigenvalue <= _MAX_EXTRAPOLATED_EXCESS * limit.max_eigenvalue
        excess = curvature.eigenvalue / limit.max_eigenvalue
        previous = curvature
        previous_scale = scale
        exponent = _DECAY_EXPONENT if 1 < excess <= _MAX_EXTRAPOLATED_EXCESS else _GROWTH_EXPONENT
        scale = min(scale * excess ** (-1 / exponent), 1.0)
        if scale < limit.min_head_scale:
            return False
        write_heads(scale)
        if excess <= _MAX_EXTRAPOLATED_EXCESS:
            return True
    return False


def _is_scale_invariant(before: Curvature, after: Curvature) -> bool:
    is_sharper = after.eigenvalue >= before.eigenvalue
    return is_sharper and abs(after.loss - before.loss) < _INVARIANT_LOSS_CHANGE * abs(before.loss)


class _HeadShrinker:
    """Writes a head at a fraction of its solution's norm."""

    def __init__(self, context: PipelineContext, solved: SolvedHead) -> None:
        self._context = context
        self._solved = solved
        self._solution = solved.head.read_affine()
        self._path: RidgePath | None = None
        self._constant_bias = bias = solved.constant_bias
        if _is_classifier(context):
            if context.objective.task == "classification" and len(bias) > 1:
                bias = bias - bias.sort().values[len(bias) // 2]
            self._constant_bias = bias * (bias.abs() > _MIN_PRIOR_LOGIT)

    def write_head(self, scale: float) -> None:
        """Write the head whose weight has `scale` times the norm of the solution's."""
        solved = self._solved
        solution = self._solution
        weight = scale * solution.weight
        bias = torch.lerp(self._constant_bias, solution.bias, scale)
        # Scaled logits predict the same classes. Other outputs must stay as they are.
        if not _is_classifier(self._context) and scale < 1:
            center = solved.features.mean(0) * solved.head.has_trainable_bias
            if self._path is None:
                self._path = RidgePath(solved.features - center, solution.weight, self._context.rng)
            weight, output_scale = self._path.shrink_weight(scale)
            mean_output = torch.lerp(self._constant_bias, solution(center), output_scale)
            bias = mean_output - weight @ center
        solved.head.write_affine(Affine(weight, bias), self._context.transaction)


def _measure_curvature(
    context: PipelineContext,
    batch: Batch,
    previous: Curvature | None = None,
    module: nn.Module | None = None,
) -> Curvature | None:
    runner = replace(context.analysis.runner, uses_batch_statistics=True)
    return estimate_curvature(
        runner.model if module is None else module,
        lambda: context.objective.evaluate_loss(runner, batch),
        _ITERATIONS if previous is None else _WARM_ITERATIONS,
        None if previous is None else previous.direction,
    )
