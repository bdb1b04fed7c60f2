"""Find the layers that must not be fitted, and the reason for each."""

from headstart.methods.base import Method
from headstart.torch.analysis.model import ModelAnalysis
from headstart.torch.analysis.roles import find_adapters, find_unknown_activations
from headstart.torch.analysis.trace import find_upstream_layers
from headstart.torch.fitting.context import PipelineContext
from headstart.torch.fitting.status import NEEDS_NO_FITTING, LayerStatus, LayerStatuses
from headstart.torch.layers import AffineHandler, LayerHandler, NormHandler, PReLUHandler
from headstart.torch.transaction import can_assign


def find_unchanged_layers(
    context: PipelineContext, pretrained: dict[LayerHandler, str]
) -> LayerStatuses:
    """Return the layers that must not be fitted. `pretrained` maps trained ones to the reason."""
    analysis = context.analysis
    statuses: LayerStatuses = {}
    for layer in analysis.layers:
        if layer.module in context.options.keep:
            statuses[layer] = LayerStatus("kept", "named in keep=")
        elif layer.is_frozen:
            statuses[layer] = LayerStatus("kept", "frozen")
        elif layer in pretrained:
            statuses[layer] = LayerStatus("kept", pretrained[layer])
    statuses = _find_designed_layers(context, pretrained) | statuses
    kept_owners = {parameter: layer for layer in statuses for parameter in layer.parameters}
    for layer in analysis.layers:
        if layer in statuses:
            continue
        owners = [kept_owners[tensor] for tensor in layer.parameters if tensor in kept_owners]
        if owners:
            statuses[layer] = LayerStatus("kept", f"it shares parameters with {owners[0].name}")
        elif status := _get_status_from_type(layer, analysis) or _get_status_from_topology(
            layer, analysis, context.options.method, statuses
        ):
            statuses[layer] = status
    return statuses


def _find_designed_layers(
    context: PipelineContext, pretrained: dict[LayerHandler, str]
) -> LayerStatuses:
    """Return the supported layers that are kept for their role, unless `overwrite=` names them."""
    options = context.options
    if not options.preserves_pretrained:
        return {}
    trace = context.analysis.trace
    preserved = {layer for layer in trace.first_nodes if layer.is_frozen or layer in pretrained}
    reasons = find_unknown_activations(trace) | find_adapters(trace, preserved)
    return {
        layer: LayerStatus("kept", reason)
        for layer, reason in reasons.items()
        if layer.is_supported and layer.module not in options.overwrite
    }


def _get_status_from_type(layer: LayerHandler, analysis: ModelAnalysis) -> LayerStatus | None:
    """Return why no method can or needs to fit `layer`, or `None`."""
    if layer not in analysis.trace.first_nodes:
        return LayerStatus("skipped", "never called")
    if isinstance(layer, PReLUHandler) or (
        isinstance(layer, NormHandler) and not layer.has_running_stats
    ):
        return NEEDS_NO_FITTING
    if not layer.is_supported and analysis.topologies[layer].position_embedding is None:
        reason = "unknown kind of parameter" if layer.module._modules else "unknown type"
        return LayerStatus("skipped", reason)
    if layer.is_supported and not analysis.trace.call_counts[layer]:
        return LayerStatus("skipped", "its parameters are used, but the module is never called")
    if not all(can_assign(module, name) for module, name in layer.weight_attributes):
        return LayerStatus("skipped", "its parametrization does not preserve assigned values")
    return None


def _get_status_from_topology(
    layer: LayerHandler, analysis: ModelAnalysis, method: Method, unchanged: LayerStatuses
) -> LayerStatus | None:
    """Return why a layer's position in the graph excludes it from fitting, or `None`.

    Args:
        layer: A layer that the forward pass uses.
        analysis: The model's structure.
        method: The initialization method.
        unchanged: The layers excluded so far, which include any that run before `layer`.
    """
    nodes = analysis.trace.first_nodes
    output = analysis.output
    head = output.head
    if layer in output.heads:
        return None
    if not output.node.depends_on(layer):
        return LayerStatus("kept", "the traced prediction does not depend on it")
    if head is not None and not nodes[head].depends_on(layer) and nodes[layer].depends_on(head):
        return LayerStatus("kept", "it comes after the output layer")
    if isinstance(layer, NormHandler):
        sources = [node.layer for node in find_upstream_layers(nodes[layer].parents)]
        has_valid_stats = bool(layer.module.num_batches_tracked)
        if has_valid_stats and sources and all(source in unchanged for source in sources):
            return LayerStatus("kept", "its input has not changed")
        return None
    if not method.fits_backbone:
        return LayerStatus("kept", f'"{method.name}" fits the output layer only')
    topology = analysis.topologies[layer]
    feeds_output = any(node.layer is layer for node in find_upstream_layers([output.node]))
    # The heads of a user's loss are fitted jointly, and whatever else feeds it is a hidden layer.
    is_output_layer = feeds_output and not analysis.runner.returns_loss and layer.is_supported
    if is_output_layer and method.solves_head and not topology.attention_roles:
        if head is not None:
            return LayerStatus("kept", "it feeds the output in parallel with the output layer")
        if isinstance(layer, AffineHandler) and not topology.is_residual_output:
            return LayerStatus("skipped", "it feeds the output, but cannot be solved for it")
    return None
