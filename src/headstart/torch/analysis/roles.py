"""Find the layers whose initialization is part of the model's design."""

from collections.abc import Container

from headstart.torch.analysis.topology import ACTIVATIONS_BY_OP, ADD_OPS
from headstart.torch.analysis.trace import (
    Node,
    Trace,
    find_downstream_layers,
    find_upstream_layers,
    traverse_graph,
)
from headstart.torch.layers import EmbeddingHandler, LayerHandler

# Elementwise nonlinear functions for which the methods have no rule.
_UNKNOWN_ACTIVATION_OPS = frozenset(
    """sin cos tan sinc sinh cosh asin acos atan asinh acosh atanh arcsin arccos arctan arcsinh
    exp exp2 expm1 log log1p log2 log10 logit log_sigmoid erf erfc erfinv lgamma digamma i0
    pow rpow square sqrt rsqrt reciprocal rdiv rtruediv abs absolute sign sgn heaviside
    round floor ceil trunc frac remainder mod fmod gt ge lt le
    threshold hardshrink softshrink tanhshrink polar""".split()  # noqa: SIM905
)
# A nonlinear function that is followed only by these is a statistic, as in a hand-written RMSNorm.
_REDUCTION_OPS = {"mean", "sum", "any", "all"}
_STATISTIC_OPS = {*_REDUCTION_OPS, "var", "std", "norm", "linalg_vector_norm", "amax", "max"}
_SCALING_OPS = {"mul", "rmul", "div", "truediv"}
# The methods choose the scale of an activation's input. A larger constant factor overrides that.
_MAX_ACTIVATION_GAIN = 2.5


def find_unknown_activations(trace: Trace) -> dict[LayerHandler, str]:
    """Find the hidden layers that feed an activation without a rule, such as `sin(30 * x)`.

    Such a model works only at the scale for which its own weights were drawn, and that scale also
    depends on the layers below, and on an output layer directly above.

    Args:
        trace: The graph of the forward pass.

    Returns:
        The reason for keeping each of those layers.
    """
    reasons: dict[LayerHandler, str] = {}
    for layer, node in reversed(trace.first_nodes.items()):
        if layer in reasons or node.op != "layer" or not node.is_weight_layer:
            continue
        if activation := _describe_unknown_activation(node):
            reasons[layer] = f"it feeds an unknown activation ({activation})"
            for other in trace.first_nodes:
                if other.has_weight_matrix and node.depends_on(other):
                    reasons.setdefault(other, f"it feeds {layer.name}, whose activation is unknown")
            for reader in find_downstream_layers(node):
                if reader.layer is not None and not find_downstream_layers(reader):
                    reasons[reader.layer] = f"it reads an unknown activation ({activation})"
    return reasons


def find_adapters(trace: Trace, preserved: Container[LayerHandler]) -> dict[LayerHandler, str]:
    """Find the branches that are added to the output of a preserved layer, or that output zero.

    LoRA, PiSSA and bottleneck adapters, and zero-initialized residual branches, are drawn so that
    the sum equals what the model computed without them.

    Args:
        trace: The graph of the forward pass.
        preserved: The frozen and the pretrained layers.

    Returns:
        The reason for keeping each weight layer of such a branch.
    """
    reasons: dict[LayerHandler, str] = {}
    has_preserved = any(layer in preserved for layer in trace.first_nodes)
    for node in trace.nodes:
        terms = [parent for parent in node.parents if parent.depends_on_input]
        if node.op not in ADD_OPS or len(terms) != 2:
            continue
        for base, branch in (terms, terms[::-1]):
            branch_mask = branch.ancestor_mask & ~base.ancestor_mask
            layers = [layer for layer in trace.first_nodes if branch_mask >> layer.index & 1]
            if not layers or any(layer in preserved for layer in layers):
                continue
            reason = None
            if has_preserved and (base_layer := _find_preserved_source(base, preserved)):
                reason = f"it is an adapter of {base_layer.name}"
            elif branch.depth > base.depth and _is_zero_initialized(branch):
                reason = "it is in a branch that is initialized to output zero"
            if reason is not None:
                reasons |= {layer: reason for layer in layers if layer.has_weight_matrix}
    return reasons


def _find_preserved_source(node: Node, preserved: Container[LayerHandler]) -> LayerHandler | None:
    """Return a preserved layer directly upstream. New blocks on a fixed embedding do not count."""
    layers = (source.layer for source in find_upstream_layers([node]))
    matches = (x for x in layers if x and x in preserved and not isinstance(x, EmbeddingHandler))
    return next(matches, None)


def _is_zero_initialized(branch: Node) -> bool:
    layers = [node.layer for node in find_upstream_layers([branch]) if node.layer is not None]
    weights = [getattr(*attribute) for layer in layers for attribute in layer.weight_attributes]
    return len(weights) == 1 and not weights[0].any()


def _describe_unknown_activation(layer_node: Node) -> str | None:
    """Return the name of the first unknown activation between a layer and the next one."""

    def get_successors(node: Node) -> list[Node]:
        is_boundary = node.is_weight_layer or node.op in _STATISTIC_OPS or node.op == "grad"
        return [] if is_boundary else node.children

    for node in traverse_graph(layer_node.children, get_successors):
        is_square = node.op == "mul" and len(node.parents) == 2 and len(set(node.parents)) == 1
        if is_square or node.op in _UNKNOWN_ACTIVATION_OPS or node.op.startswith("special_"):
            is_statistic = all(child.op in _REDUCTION_OPS for child in node.children)
            if not is_statistic and node.op != "special_expit" and find_downstream_layers(node):
                return "square" if is_square else node.op
        elif node.op in ACTIVATIONS_BY_OP and find_downstream_layers(node):
            gain = _compute_constant_gain(layer_node, node.parents[0])
            if not 1 / _MAX_ACTIVATION_GAIN <= gain <= _MAX_ACTIVATION_GAIN:
                return f"{node.op} of {gain:.3g} times its output"
    return None


def _compute_constant_gain(layer_node: Node, node: Node) -> float:
    """Return the ratio of the norms of two nodes, if only constant factors lie between them."""
    source = node
    while source.op in _SCALING_OPS:
        variable_parents = [parent for parent in source.parents if parent.depends_on_input]
        if len(variable_parents) != 1:
            return 1.0
        source = variable_parents[0]
    if source is not layer_node or node is layer_node:
        return 1.0
    gain = node.value.detach().float().norm() / layer_node.value.detach().float().norm()
    return float(gain.nan_to_num(1.0))
