"""Derive each layer's activation, residual role and attention role from a trace."""

from typing import TypeAlias

import torch
from torch import Tensor

from headstart.torch.analysis.trace import (
    Node,
    Trace,
    find_downstream_layers,
    find_upstream_layers,
    traverse_graph,
    traverse_to_weight_layers,
)
from headstart.torch.layers import LayerHandler, LayerTopology, LinearHandler, NormHandler

Topologies: TypeAlias = dict[LayerHandler, LayerTopology]

# Maps each operation to the most similar activation that the methods support.
ACTIVATIONS_BY_OP = {
    **dict.fromkeys(["relu", "relu6", "leaky_relu", "prelu", "rrelu", "clamp_min"], "relu"),
    **dict.fromkeys(["silu", "mish", "hardswish", "softplus", "elu", "celu", "selu"], "silu"),
    **dict.fromkeys(["tanh", "hardtanh", "softsign"], "tanh"),
    **dict.fromkeys(["sigmoid", "hardsigmoid", "expit"], "sigmoid"),
    "gelu": "gelu",
}
ADD_OPS = {"add", "radd", "iadd"}
_MATMUL_OPS = {"matmul", "bmm", "baddbmm", "einsum"}
_QKV_ROLES = ("query", "key", "value")


def infer_topologies(trace: Trace) -> Topologies:
    """Return the topology of every layer that the forward pass used.

    Args:
        trace: The graph of the forward pass.
    """
    model_depth = max(node.depth for node in trace.nodes)
    topologies = {
        layer: _infer_local_topology(node, trace.call_counts[layer], model_depth)
        for layer, node in trace.first_nodes.items()
    }
    for node in trace.nodes:
        if node.op in ADD_OPS:
            _annotate_residual_branch(node, topologies)
            _annotate_position_embedding(node, topologies)
        elif attention := match_attention(node):
            _annotate_attention(*attention, topologies)
    return topologies


def _get_layers(nodes: list[Node]) -> list[LayerHandler]:
    return [node.layer for node in nodes if node.layer is not None]


def _infer_local_topology(layer_node: Node, call_count: int, model_depth: int) -> LayerTopology:
    """Inspect the operations between a layer and its neighboring weight layers."""
    topology = LayerTopology(
        model_depth=model_depth,
        call_count=call_count,
        is_input_layer=layer_node.depth <= 1,
        depends_on_input=layer_node.depends_on_input,
        follows_dropout=any(
            node.is_dropout for node in traverse_to_weight_layers(layer_node.parents)
        ),
    )

    def get_successors(node: Node) -> list[Node]:
        is_boundary = _is_matrix_product(node) or node.op in ACTIVATIONS_BY_OP
        return [] if is_boundary else node.children

    for node in traverse_graph(layer_node.children, get_successors):
        topology.is_normalized |= isinstance(node.layer, NormHandler) or node.op.endswith("_norm")
        if node.op in ACTIVATIONS_BY_OP:
            # `z * activation(z)` is SiLU or an approximation of it.
            is_self_gated = any(
                child.op == "mul" and node.parents[0] in child.parents for child in node.children
            )
            topology.activation = "silu" if is_self_gated else ACTIVATIONS_BY_OP[node.op]
            break
    return topology


def _is_matrix_product(node: Node) -> bool:
    return node.is_weight_layer or node.op in _MATMUL_OPS


def _annotate_residual_branch(add_node: Node, topologies: Topologies) -> None:
    """If two input-dependent terms of different depth are added, mark the deeper as the branch."""
    terms = [parent for parent in add_node.parents if parent.depends_on_input]
    if len(terms) != 2 or terms[0].depth == terms[1].depth:
        return
    skip, branch = sorted(terms, key=lambda term: term.depth)

    def get_branch_parents(node: Node) -> list[Node]:
        return [parent for parent in node.parents if parent.depth > skip.depth]

    for node in traverse_graph([branch], get_branch_parents):
        if node.is_weight_layer and node.layer is not None:
            topologies[node.layer].in_residual_branch = True
    for node in traverse_to_weight_layers([branch]):
        if node.layer is not None and node.depth == branch.depth:
            topology = topologies[node.layer]
            topology.is_residual_output = True
            topology.in_residual_branch = False
            topology.skip_input_layer = next(iter(_get_layers(skip.children)), None)


def _annotate_position_embedding(add_node: Node, topologies: Topologies) -> None:
    """Mark a parameter matrix that is added to the first layer's (rows, positions, features)."""
    constant_terms = [term for term in add_node.parents if not term.depends_on_input]
    if add_node.depth == 1 and len(constant_terms) == 1 and add_node.value.ndim == 3:
        for node in traverse_graph(constant_terms, lambda current: current.parents):
            if node.op == "parameter" and node.layer and node.value.squeeze().ndim == 2:
                topologies[node.layer].position_embedding = node.value


def match_attention(node: Node) -> tuple[list[Node], Node] | None:
    """Match a fused attention call, or the softmax of hand-written attention.

    Returns:
        The query, key and value nodes and the attention output node, or `None`.
    """
    if node.op == "scaled_dot_product_attention":
        return node.parents[: len(_QKV_ROLES)], node
    if node.op != "softmax":
        return None
    ancestors = traverse_graph(
        [node], lambda current: () if _is_matrix_product(current) else current.parents
    )
    descendants = traverse_graph(
        [node], lambda current: () if _is_matrix_product(current) else current.children
    )
    scores = next((ancestor for ancestor in ancestors if ancestor.op in _MATMUL_OPS), None)
    output = next((descendant for descendant in descendants if descendant.op in _MATMUL_OPS), None)
    if scores is None or output is None:
        return None
    return [*scores.parents[-2:], output.parents[-1]], output


def _annotate_attention(operands: list[Node], output: Node, topologies: Topologies) -> None:
    """Assign attention roles to the linear layers around one attention operation.

    Args:
        operands: The query, key and value nodes. Each must come from exactly one linear layer.
        output: The attention output node. The next linear layer is the output projection.
        topologies: Updated in place.
    """
    sources = [find_upstream_layers([operand]) for operand in operands]
    if len(sources) != len(_QKV_ROLES) or any(
        len(nodes) != 1 or not isinstance(nodes[0].layer, LinearHandler) for nodes in sources
    ):
        return
    projections = [nodes[0] for nodes in sources]
    feature_indices = [
        _find_operand_features(projection, operand, is_fused=projections.count(projection) > 1)
        for projection, operand in zip(projections, operands, strict=True)
    ]
    # The roles must partition each projection's output features.
    for projection in projections:
        pairs = zip(projections, feature_indices, strict=True)
        assigned = torch.cat([indices for owner, indices in pairs if owner is projection])
        if len(assigned) != projection.value.shape[-1] or len(assigned.unique()) != len(assigned):
            return
    layers = _get_layers(projections)
    block_id = layers[0].index
    for layer, role, indices in zip(layers, _QKV_ROLES, feature_indices, strict=True):
        topologies[layer].attention_roles[role] = indices
        topologies[layer].attention_block_id = block_id
        topologies[layer].head_dim = operands[0].value.shape[-1]
    output_layer = next(iter(_get_layers(find_downstream_layers(output))), None)
    if isinstance(output_layer, LinearHandler):
        topologies[output_layer].attention_roles["output"] = torch.arange(output_layer.out_features)
        topologies[output_layer].attention_block_id = block_id


def _find_operand_features(projection: Node, operand: Node, is_fused: bool) -> Tensor:
    """Find the output features of a projection that form an attention operand.

    Args:
        projection: A linear layer's node, with a value of shape (..., out_features).
        operand: The query, key or value, of shape (rows, heads, ...) if it has four axes.
        is_fused: The projection computes several operands.

    Returns:
        Indices of shape (operand_features,); empty if no known layout applies.
    """
    out_features = projection.value.shape[-1]
    if not is_fused:
        return torch.arange(out_features)
    # A fused projection is split into thirds, either as a whole or within each head.
    role_count = len(_QKV_ROLES)
    head_count = operand.value.shape[1] if operand.value.ndim == 4 else 1
    layouts = [
        torch.arange(out_features).reshape(group_count, role_count, -1)
        for group_count in (1, head_count)
        if out_features % (role_count * group_count) == 0
    ]
    candidates = [layout[:, role].flatten() for layout in layouts for role in range(role_count)]
    # Compare values at the first position, which rotary embeddings leave unchanged.
    first_position = projection.value.reshape(-1, out_features)[0].float()
    is_in_operand = torch.isin(first_position, operand.value.float()).cpu()
    return max(
        candidates, key=lambda indices: int(is_in_operand[indices].sum()), default=torch.arange(0)
    )
