"""Find the residual stream of a transformer and its branches, from behavior alone.

The model is traced once with gradients enabled and with the output of every linear layer replaced
by random signs that are equal at all positions. Gradients then show which rows of a projection are
queries, keys and values, and any change of the queries along the sequence is the rotary embedding.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from headstart.core.arrays import Rng
from headstart.torch.analysis.topology import ADD_OPS, match_attention
from headstart.torch.analysis.trace import (
    Node,
    Trace,
    find_downstream_layers,
    find_upstream_layers,
    traverse_graph,
    traverse_to_weight_layers,
)
from headstart.torch.execution import to_compute_dtype
from headstart.torch.language.branches import (
    check_per_token,
    check_self_attention,
    match_attention_branch,
    match_attention_module,
    match_branch_output,
    match_mlp_branch,
)
from headstart.torch.language.graph import (
    compute_norm_ratio,
    compute_scale,
    find_final_norm,
    find_head_path,
    follow_chain,
    get_module,
    get_unweighted_children,
    has_gain,
    is_linear,
    make_projection,
)
from headstart.torch.language.structure import (
    AttentionBranch,
    Branch,
    TransformerStructure,
    UnsupportedStructureError,
)
from headstart.torch.language.tokens import TokenRunner
from headstart.torch.layers import LinearHandler, find_layers


def find_structure(runner: TokenRunner, head: nn.Module, rng: Rng) -> TransformerStructure:
    """Trace the model, or raise `UnsupportedStructureError`.

    Args:
        runner: Runs a few rows.
        head: The output layer.
        rng: Draws the signs and the gradients that are propagated.
    """
    with torch.enable_grad():
        trace, lookups = _trace_with_constant_outputs(runner, rng)
        if len(lookups) != 1 or max(trace.call_counts.values()) > 1:
            raise UnsupportedStructureError("it calls the embedding or a layer more than once")
        embedded = trace.get_node(lookups[0])
        stream = set(traverse_graph([embedded], get_unweighted_children))
        attention_operands = {
            output: operands
            for operands, result in filter(None, map(match_attention, trace.nodes))
            for output in find_downstream_layers(result)[:1]
        }
        branches: dict[Node, Branch] = {}
        for node in trace.nodes:
            base = match_branch_output(node, stream)
            if base is None:
                continue
            check_per_token(node, runner)
            if isinstance(base.entry, nn.MultiheadAttention):
                check_self_attention(node.parents[:3])
                branches[node] = match_attention_module(base, runner.sequence_length)
            elif node in attention_operands:
                operands = attention_operands[node]
                branches[node] = match_attention_branch(base, operands, trace, runner, rng)
            elif mlp := match_mlp_branch(base, node, trace, rng):
                branches[node] = mlp
        first = next((n for n, b in branches.items() if isinstance(b, AttentionBranch)), None)
        if first is None:
            raise UnsupportedStructureError("no attention layer adds to the token embedding")
        is_causal = _is_causal(first, embedded, runner)

    entry = next(n for n in trace.nodes if n.layer and n.layer.module is branches[first].entry)
    added_tables = _find_added_tables(entry, runner.embedding)
    positions = [t for t in added_tables if t.shape[-2] >= runner.sequence_length][:1]
    head_node = next(n for n in trace.nodes if n.op == "layer" and get_module(n) is head)
    check_per_token(head_node, runner)
    head_source = find_head_path(head_node)[-1]
    lookup_scale = compute_norm_ratio(embedded.value, runner.embedding.weight[runner.token_ids])
    return TransformerStructure(
        branches=list(branches.values()),
        is_causal=is_causal,
        embedding_scale=lookup_scale * compute_scale(follow_chain(embedded)),
        learned_positions=positions[0] if positions else None,
        fixed_positions=None if positions else _find_fixed_positions(entry, stream, runner),
        segment_embeddings=[t for t in added_tables if not any(t is p for p in positions)],
        norms=[node.layer.module for node in trace.nodes if node.layer and has_gain(node)],
        final_norm=find_final_norm(head_node),
        head_transform=make_projection(head_source) if is_linear(head_source) else None,
        logit_scale=compute_scale(follow_chain(head_node)),
    )


def _trace_with_constant_outputs(runner: TokenRunner, rng: Rng) -> tuple[Trace, list[Tensor]]:
    """Return the trace, and the output of each call of the token embedding."""
    # A subclass with its own `forward` is assumed to be affine; the result is verified later.
    layers = [
        LinearHandler(layer.name, layer.module, layer.index)
        if isinstance(layer.module, nn.Linear)
        else layer
        for layer in find_layers(runner.runner.model)
    ]
    lookups: list[Tensor] = []

    def fill_with_signs(_: nn.Module, __: Any, output: Tensor) -> None:
        # Writing in place keeps the tensor's node in the trace and in the autograd graph.
        signs = rng.choice([-1.0, 1.0], output.shape[-1])
        output.detach().copy_(torch.from_numpy(signs))

    with ExitStack() as stack:
        stack.enter_context(runner.embedding.register_forward_hook(lambda *a: lookups.append(a[2])))
        # Hugging Face's flag. A checkpointed block may run without gradients.
        for module in runner.runner.model.modules():
            if vars(module).get("gradient_checkpointing") is True:
                stack.callback(vars(module).update, gradient_checkpointing=True)
                vars(module).update(gradient_checkpointing=False)
        for layer in layers:
            if isinstance(layer, LinearHandler):
                stack.enter_context(layer.module.register_forward_hook(fill_with_signs))
        return runner.trace_model(layers), lookups


def _is_causal(output: Node, embedded: Node, runner: TokenRunner) -> bool:
    """Return whether an attention `output` at the first token ignores the later `embedded` ones."""
    # Padding is no evidence, since a fully masked position may attend to everything.
    row, position = runner.is_valid.nonzero()[0].tolist()
    first_vector = runner.to_rows(output.value)[row, position]
    gradient = torch.autograd.grad(first_vector.sum(), embedded.value, retain_graph=True)[0]
    return not runner.to_rows(gradient)[row, position + 1 :].any()


def _find_added_tables(entry: Node, embedding: nn.Embedding) -> list[Tensor]:
    """Return the parameters other than `embedding` whose rows are added to the tokens."""
    tables = []
    for node in find_upstream_layers(entry.parents):
        table = node.value if node.op == "parameter" else getattr(get_module(node), "weight", None)
        if table is not None and table is not embedding.weight and table.ndim > 1:
            tables += [table] if table.shape[-1] == embedding.embedding_dim else []
    return tables


def _find_fixed_positions(entry: Node, stream: set[Node], runner: TokenRunner) -> Tensor | None:
    """Return the constant of shape (positions, width) that is added to the tokens, if any."""
    shape = runner.token_ids.shape[1], runner.embedding.embedding_dim
    for node in traverse_to_weight_layers(entry.parents):
        if node.op in ADD_OPS and node in stream:
            for term in node.parents:
                if not term.depends_on_input and term.value.squeeze().shape == shape:
                    return to_compute_dtype(term.value.detach().squeeze())
    return None
