"""Keep the scale of the activations in the range for which the user's learning rate was chosen.

The curvature of the loss with respect to a layer's weights is proportional to the second moment of
its inputs, and inversely proportional to the squared scale of its outputs.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headstart.core.linalg import Affine
from headstart.torch.analysis.trace import find_upstream_layers
from headstart.torch.data.batch import Batch
from headstart.torch.execution import ModuleCall, StopForward
from headstart.torch.fitting.context import PipelineContext
from headstart.torch.fitting.plan import FitPlan
from headstart.torch.layers import AffineHandler, NormHandler
from headstart.torch.transaction import ParameterTransaction

# The input layers' outputs may be this much smaller than they were. On standardized data they are.
_MAX_INPUT_LAYER_SHRINKAGE = 4
# Larger activations would overflow when squared.
_MAX_INPUT_LAYER_FACTOR = 1e4
# The relative change of the features' direction that rounding explains, even in half precision.
_DIRECTION_TOLERANCE = 0.05
# A moment this far above its limit is accepted without another round of scaling.
_ACCEPTED_EXCESS = 1.3
_MAX_ROUNDS = 2
_POWER_ITERATIONS = 4
_MAX_POSITIONS = 512


@dataclass(frozen=True)
class ActivationScales:
    """The scales in one forward pass.

    Attributes:
        input_rms: The largest root mean square of an input layer's outputs.
        features: For each head, a sample of its inputs, of shape (positions, in_features).
    """

    input_rms: float
    features: list[Tensor]

    def compute_feature_variation(self) -> float:
        """Return the features' standard deviation over their root mean square, for any head.

        The result is 1 if the features are all equal, or not finite.
        """
        ratios = [float((x - x.mean(0)).norm() / x.norm()) for x in self.features]
        return max((ratio for ratio in ratios if ratio > 0), default=1.0)

    def compute_feature_moment(self) -> float:
        """Return the top eigenvalue of the second moment of any head's inputs and a constant 1."""
        moments = [1.0]
        for features in self.features:
            features = torch.nn.functional.pad(features, (0, 1), value=1.0)
            vector = features.mean(0) + features[0]
            for _ in range(_POWER_ITERATIONS):
                vector = features.T @ (features @ (vector / vector.norm())) / len(features)
            moments.append(float(vector.norm().nan_to_num(math.inf, math.inf)))
        return max(moments)


def measure_scales(context: PipelineContext, plan: FitPlan, batch: Batch) -> ActivationScales:
    """Run the model up to its heads, as it runs in training but without dropout.

    Args:
        context: The results of the stages before planning.
        plan: Lists the layers of the backbone.
        batch: The rows to run.
    """
    heads = {head.module: head for head in context.objective.heads}
    input_layers = {layer.module: layer for layer in _find_input_layers(context, plan)}
    rms_values = [0.0]
    features = []

    def measure_call(call: ModuleCall) -> None:
        if layer := input_layers.pop(call.module, None):
            outputs = layer.read_affine()(_sample_inputs(layer, call))
            rms_values.append(float(outputs.square().mean().sqrt()))
        if head := heads.pop(call.module, None):
            features.append(_sample_inputs(head, call))
        if not heads:
            raise StopForward

    runner = replace(context.analysis.runner, uses_batch_statistics=True)
    runner.run_with_pre_hooks(batch, [*heads, *input_layers], measure_call)
    return ActivationScales(max(rms_values), features)


def match_scales(
    context: PipelineContext,
    plan: FitPlan,
    batch: Batch,
    initial_input_rms: float,
    max_feature_moment: float,
) -> None:
    """Rescale the fitted backbone, before the heads are solved.

    Args:
        context: The results of the stages before planning.
        plan: Lists the layers of the backbone.
        batch: The rows on which the scales are measured.
        initial_input_rms: The `input_rms` of the model's own weights.
        max_feature_moment: The limit on `compute_feature_moment`.
    """
    scales = measure_scales(context, plan, batch)
    if 0 < _MAX_INPUT_LAYER_SHRINKAGE * scales.input_rms < initial_input_rms:
        factor = initial_input_rms / (_MAX_INPUT_LAYER_SHRINKAGE * scales.input_rms)
        scales = _enlarge_activations(
            context, plan, batch, scales, min(factor, _MAX_INPUT_LAYER_FACTOR)
        )
    for round_index in range(_MAX_ROUNDS):
        scales = measure_scales(context, plan, batch) if round_index else scales
        moment = scales.compute_feature_moment()
        if not _ACCEPTED_EXCESS * max_feature_moment < moment < math.inf:
            return
        # The constant input of the bias contributes about 1, and cannot be scaled.
        scale_features(context, plan, math.sqrt((max_feature_moment - 1) / (moment - 1)))


def scale_features(context: PipelineContext, plan: FitPlan, factor: float) -> None:
    """Scale the fitted layers that feed the heads, unless normalization would undo that.

    Args:
        context: The results of the stages before planning.
        plan: Lists the layers of the backbone.
        factor: Between 0 and 1.
    """
    analysis = context.analysis
    head_nodes = [analysis.trace.first_nodes[head] for head in context.objective.heads]
    sources = find_upstream_layers(parent for node in head_nodes for parent in node.parents)
    layers = [layer for layer in plan.backbone_layers if any(x.layer is layer for x in sources)]
    if not any(analysis.topologies[layer].is_normalized for layer in layers):
        for layer in layers:
            layer.scale_outputs(factor, context.transaction)


def _enlarge_activations(
    context: PipelineContext, plan: FitPlan, batch: Batch, scales: ActivationScales, factor: float
) -> ActivationScales:
    """Multiply all activations up to the first normalization, if only their scale then changes.

    That holds for rectifiers. It keeps the input layers' weights from being so small, on data of a
    large scale, that their first update erases them.
    """
    nodes = context.analysis.trace.first_nodes
    input_layers = _find_input_layers(context, plan)
    norm_layers = [layer for layer in nodes if isinstance(layer, NormHandler)]
    # Only written layers are scaled, because the outer transaction holds their original values.
    written = context.transaction.written_tensors
    trial = ParameterTransaction(context.analysis.runner.model)
    for layer in plan.backbone_layers:
        if written.isdisjoint([*layer.parameters, *layer.module.buffers()]):
            continue
        if any(nodes[layer].depends_on(norm) for norm in norm_layers if norm is not layer):
            continue
        if isinstance(layer, NormHandler):
            layer.scale_statistics(factor, trial)
        elif layer in input_layers:
            layer.scale_outputs(factor, trial)
        elif isinstance(layer, AffineHandler):
            affine = layer.read_affine()
            layer.write_affine(Affine(affine.weight, factor * affine.bias), trial)
    new_scales = measure_scales(context, plan, batch)
    for old, new in zip(scales.features, new_scales.features, strict=True):
        if not (old / old.norm() - new / new.norm()).norm() < _DIRECTION_TOLERANCE:
            trial.rollback()
            return scales
    return new_scales


def _find_input_layers(context: PipelineContext, plan: FitPlan) -> list[AffineHandler]:
    topologies = context.analysis.topologies
    layers = (layer for layer in plan.backbone_layers if isinstance(layer, AffineHandler))
    return [layer for layer in layers if topologies[layer].is_input_layer]


def _sample_inputs(layer: AffineHandler, call: ModuleCall) -> Tensor:
    position_count = math.prod(layer.get_output_grid(call))
    stride = position_count // _MAX_POSITIONS + 1
    positions = torch.arange(0, position_count, stride, device=call.input.device)
    return layer.gather_inputs(call, positions)
