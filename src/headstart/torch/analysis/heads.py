"""Find the output layers: the last weight layers on the paths to a prediction or a loss."""

from typing import TypeGuard

from headstart.torch.analysis.trace import Node, Trace, traverse_graph
from headstart.torch.layers import AffineHandler, LayerHandler, NormHandler

# Operations that use a parameter without multiplying the features by it as a matrix.
_ELEMENTWISE_OPS = ("add", "mul")


def find_last_nodes(output_node: Node) -> list[Node]:
    """Return the nodes of the weight layers that reach an output through no other weight layer.

    Args:
        output_node: The prediction or the loss.
    """

    def get_predecessors(node: Node) -> list[Node]:
        if node.is_weight_layer:
            return []
        bare_weights = [weight for parent in node.parents if (weight := _get_bare_weight(parent))]
        # A product with a bare matrix, such as a tied embedding, acts as the last layer.
        return bare_weights if bare_weights and node.op not in _ELEMENTWISE_OPS else node.parents

    ancestors = traverse_graph([output_node], get_predecessors)
    return [node for node in ancestors if node.is_weight_layer]


def find_heads(trace: Trace, output_node: Node) -> tuple[AffineHandler, ...]:
    """Return the layers whose weights can change without changing the input of another.

    Args:
        trace: The graph of the forward pass.
        output_node: The prediction or the loss.

    Returns:
        The linear and convolutional layers among them, in execution order.
    """
    used_nodes = set(traverse_graph([output_node], lambda node: node.parents))
    hidden_mask = 0
    for node in used_nodes:
        if node.op == "layer" and (node.is_weight_layer or isinstance(node.layer, NormHandler)):
            for parent in node.parents:
                hidden_mask |= parent.ancestor_mask
    last_layers = {node.layer for node in find_last_nodes(output_node) if node.op == "layer"}
    return tuple(
        layer
        for layer in trace.first_nodes
        if is_solvable(layer) and layer in last_layers and not hidden_mask >> layer.index & 1
    )


def is_solvable(layer: LayerHandler | None) -> TypeGuard[AffineHandler]:
    """Return whether a layer applies one affine map to all of its input features.

    Args:
        layer: Any layer, or `None`.
    """
    return isinstance(layer, AffineHandler) and getattr(layer.module, "groups", 1) == 1


def _get_bare_weight(node: Node) -> Node | None:
    """Return the weight that `node` is, possibly transposed or normalized, if it is one."""
    while not node.is_weight_layer and len(node.parents) == 1 and node.value.ndim > 1:
        node = node.parents[0]
    return node if node.is_weight_layer and not node.depends_on_input else None
