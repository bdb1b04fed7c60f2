"""Queries on the nodes of a traced transformer."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from headstart.torch.analysis.topology import ADD_OPS
from headstart.torch.analysis.trace import (
    Node,
    traverse_graph,
)
from headstart.torch.execution import to_compute_dtype
from headstart.torch.language.parameters import Projection
from headstart.torch.layers import LinearHandler, NormHandler
from headstart.torch.layers.linear import TransposedLinearHandler

# The stream does not continue through the matrix products of unsupported layers.
_BOUNDARY_OP_PATTERN = re.compile("linear|matmul|einsum|mm$|conv|detach")
_SCALING_OPS = {"mul", "rmul", "div", "truediv"}


def get_unweighted_children(node: Node) -> list[Node]:
    """Return the operations that use `node` and multiply by no weight matrix."""
    children = (child for child in node.children if not child.is_weight_layer)
    return [child for child in children if not _BOUNDARY_OP_PATTERN.search(child.op)]


def get_only_unweighted_parent(node: Node) -> list[Node]:
    """Return the one parent that depends on the input, unless `node` has several or a weight."""
    parents = [parent for parent in node.parents if parent.depends_on_input]
    return parents if len(parents) == 1 and not node.is_weight_layer else []


def follow_chain(start: Node) -> list[Node]:
    """Return the operations after `start`, as long as each is the only use of the previous one."""
    chain = [start]
    while len(children := get_unweighted_children(chain[-1])) == 1:
        if children[0].op in ADD_OPS:
            break
        chain += children
    return chain[1:]


def compute_scale(nodes: Iterable[Node]) -> float:
    """Return the product of the constant factors that these operations apply."""
    scale = 1.0
    for node in nodes:
        operands = get_only_unweighted_parent(node)
        if node.op in _SCALING_OPS and operands:
            scale *= compute_norm_ratio(node.value, operands[0].value)
    return scale


def compute_norm_ratio(numerator: Tensor, denominator: Tensor) -> float:
    """Return the ratio of the norms of two tensors, or 1 if both are zero."""
    ratio = to_compute_dtype(numerator).norm() / to_compute_dtype(denominator).norm()
    return float(ratio.detach().nan_to_num(1.0))


def is_linear(node: Node) -> bool:
    """Return whether `node` is a call of a linear layer."""
    return node.op == "layer" and isinstance(node.layer, LinearHandler)


def has_gain(node: Node) -> bool:
    """Return whether `node` is a call of a normalization layer that has a weight."""
    is_norm = node.op == "layer" and isinstance(node.layer, NormHandler)
    return is_norm and "weight" in dict(get_module(node).named_parameters())


def get_module(node: Node) -> nn.Module:
    """Return the module that `node` calls, or whose parameter it is."""
    assert node.layer is not None
    return node.layer.module


def make_projection(node: Node, path: Iterable[Node] = ()) -> Projection:
    """Describe all rows of a linear layer, whose output passes through the nodes in `path`."""
    return Projection(
        module=get_module(node),
        rows=torch.arange(node.value.shape[-1], device=node.value.device),
        is_transposed=isinstance(node.layer, TransposedLinearHandler),
        norm=next((get_module(step) for step in path if has_gain(step)), None),
    )


def find_head_path(head_node: Node) -> list[Node]:
    """Return the operations before `head_node`, latest first, up to a sum or a weight layer."""
    return list(traverse_graph(head_node.parents[:1], get_only_unweighted_parent))


def find_final_norm(head_node: Node) -> nn.Module | None:
    """Return the normalization layer whose gain multiplies the input of `head_node`, if any."""
    return next((get_module(node) for node in find_head_path(head_node) if has_gain(node)), None)
