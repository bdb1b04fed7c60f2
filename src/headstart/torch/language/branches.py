"""Match the attention and MLP branches of a trace. `discovery` explains its values."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from headstart.core.arrays import Rng, sample_normal
from headstart.torch.analysis.topology import ACTIVATIONS_BY_OP, ADD_OPS
from headstart.torch.analysis.trace import (
    Node,
    Trace,
    find_upstream_layers,
    traverse_graph,
    traverse_to_weight_layers,
)
from headstart.torch.execution import to_compute_dtype
from headstart.torch.language.graph import (
    compute_scale,
    follow_chain,
    get_module,
    get_unweighted_children,
    is_linear,
    make_projection,
)
from headstart.torch.language.parameters import Projection
from headstart.torch.language.structure import (
    AttentionBranch,
    Branch,
    MlpBranch,
    UnsupportedStructureError,
)
from headstart.torch.language.tokens import TokenRunner
from headstart.torch.layers import NormHandler


def match_branch_output(node: Node, stream: set[Node]) -> Branch | None:
    """Match a layer whose output is added to the `stream`. Its `entry` is that layer itself."""
    is_attention = node.op == "layer" and isinstance(get_module(node), nn.MultiheadAttention)
    if not (is_linear(node) or is_attention) or not node.depends_on_input:
        return None
    path = list(traverse_graph([node], lambda n: () if n in stream else get_unweighted_children(n)))
    addition = next((step for step in path if step in stream and step.op in ADD_OPS), None)
    if addition is None:
        return None
    earlier = traverse_graph([addition], lambda n: [p for p in n.parents if p in stream])
    return Branch(
        entry=get_module(node),
        output=make_projection(node, path[: path.index(addition)]),
        output_scale=compute_scale(follow_chain(node)),
        is_stream_normalized=any(
            isinstance(step.layer, NormHandler) or step.op.endswith("_norm") for step in earlier
        ),
    )


def match_attention_module(branch: Branch, sequence_length: int) -> AttentionBranch:
    """Describe `nn.MultiheadAttention`, whose layout is part of its interface."""
    module: Any = branch.entry
    if module.in_proj_weight is None:
        raise UnsupportedStructureError("its keys or values have a different size than the stream")
    rows = branch.output.rows
    query, key, value = (
        Projection(module, rows + index * len(rows), False, None, "in_proj_weight", "in_proj_bias")
        for index in range(3)
    )
    return AttentionBranch(
        **vars(replace(branch, output=replace(branch.output, module=module.out_proj))),
        query=query,
        key=key,
        value=value,
        rotated_signs=torch.ones(sequence_length, module.head_dim, device=rows.device),
    )


def match_attention_branch(
    branch: Branch, operands: list[Node], trace: Trace, runner: TokenRunner, rng: Rng
) -> AttentionBranch:
    """Find the projections behind the query, key and value `operands` of an attention call."""
    queries = to_compute_dtype(operands[0].value.detach())
    head_dim = queries.shape[-1]
    sources = [find_upstream_layers([operand]) for operand in operands]
    length = runner.token_ids.shape[1]
    if any(len(nodes) != 1 or not is_linear(nodes[0]) for nodes in sources):
        raise UnsupportedStructureError("its queries, keys or values are not linear projections")
    check_self_attention([nodes[0].parents[0] for nodes in sources])
    query, key, value = (
        _find_source_rows(nodes[0], operand, rng)
        for nodes, operand in zip(sources, operands, strict=True)
    )
    is_grouped = len(key.rows) % head_dim == 0 and len(query.rows) % len(key.rows) == 0
    if not is_grouped or len(key.rows) != len(value.rows) or length not in queries.shape[:-1]:
        raise UnsupportedStructureError("its queries, keys and values have different head sizes")
    time_axis = max(axis for axis in range(queries.ndim - 1) if queries.shape[axis] == length)
    by_position = queries.movedim(time_axis, 0).flatten(1, -2)[:, 0]
    entry = min((nodes[0] for nodes in sources), key=trace.nodes.index)
    return AttentionBranch(
        **vars(replace(branch, entry=get_module(entry))),
        query=query,
        key=key,
        value=value,
        rotated_signs=(by_position / by_position[0].square().mean().sqrt()).nan_to_num(1.0),
    )


def _find_source_rows(source: Node, operand: Node, rng: Rng) -> Projection:
    """Return the rows of the linear layer `source` on which `operand` depends."""
    cotangent = sample_normal(rng, operand.value.shape, operand.value)
    gradient = torch.autograd.grad(operand.value, source.value, cotangent, retain_graph=True)[0]
    rows = gradient.flatten(0, -2).any(0).nonzero()[:, 0]
    return replace(make_projection(source, traverse_to_weight_layers([operand])), rows=rows)


def match_mlp_branch(branch: Branch, output: Node, trace: Trace, rng: Rng) -> MlpBranch | None:
    """Match `output(activation(a(x)))` or `output(activation(a(x)) * b(x))`."""
    hidden = list(traverse_to_weight_layers(output.parents))
    sources = [node for node in hidden if node.is_weight_layer]
    activation = next((node for node in hidden if node.op in ACTIVATIONS_BY_OP), None)
    if activation is None or not all(map(is_linear, sources)):
        return None
    activated_source = find_upstream_layers([activation])[0]
    activated = _find_source_rows(activated_source, activation.parents[0], rng)
    others = [make_projection(node) for node in sources if node is not activated_source]
    fused = make_projection(activated_source)
    if len(activated.rows) < len(fused.rows):
        others.append(replace(fused, rows=fused.rows[~torch.isin(fused.rows, activated.rows)]))
    if len(others) > 1 or any(len(other.rows) != len(activated.rows) for other in others):
        return None
    return MlpBranch(
        **vars(replace(branch, entry=get_module(min(sources, key=trace.nodes.index)))),
        activated=activated,
        multiplier=others[0] if others else None,
    )


def check_per_token(node: Node, runner: TokenRunner) -> None:
    """Raise unless `node` has one vector for each token of `runner`."""
    if node.value.shape[:-1].numel() != runner.token_ids.numel():
        raise UnsupportedStructureError("a layer runs on more or fewer positions than the tokens")


def check_self_attention(inputs: list[Node]) -> None:
    """Raise unless the `inputs` of the query, key and value projections are one node."""
    if len(set(inputs)) > 1:
        raise UnsupportedStructureError("its queries, keys and values have different inputs")
