"""Locate the prediction in the model's return value, and the head that produces it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from headstart.torch.analysis.heads import find_heads, find_last_nodes, is_solvable
from headstart.torch.analysis.layout import OutputLayout
from headstart.torch.analysis.trace import Node, Trace, find_upstream_layers
from headstart.torch.data.batch import Batch
from headstart.torch.data.conversion import iter_tensors
from headstart.torch.execution import to_compute_dtype
from headstart.torch.layers import AffineHandler, ConvHandler, LayerHandler

SOFTMAX_ACTIVATIONS = ("softmax", "log_softmax")

# Operations that leave the values, and their order in memory, unchanged in eval mode.
_RESHAPE_OPS = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "unflatten"}
_COPY_OPS = {"contiguous", "clone", "to", "float", "type_as", "dropout"}
# About the float32 resolution near 1. It keeps the logits of saturated outputs finite.
_LOGIT_MARGIN = 1e-7

# The inverse of each output activation. Values are clamped `margin` inside its range; softmax
# probabilities are accurate far closer to 0, so their margin is smaller.
_INVERSE_ACTIVATIONS: dict[str | None, Callable[[Tensor, float], Tensor]] = {
    "sigmoid": lambda values, margin: torch.logit(values, margin),
    "log_sigmoid": lambda values, margin: torch.logit(values.exp(), margin),
    "softmax": lambda values, margin: values.clamp(min=margin**4).log(),
    "log_softmax": lambda values, margin: values,
    "tanh": lambda values, margin: values.clamp(margin - 1, 1 - margin).atanh(),
    "exp": lambda values, margin: values.clamp(min=margin).log(),
    "softplus": lambda values, margin: values + (-(-values.clamp(min=margin)).expm1()).log(),
    "relu": lambda values, margin: values,
    None: lambda values, margin: values,
}


@dataclass(frozen=True)
class OutputSpec:
    """One supervised output of the model.

    Attributes:
        index: The prediction's index among the candidate tensors that `forward` returns.
        node: The prediction's node in the trace; the loss's, if the runner returns the loss.
        layout: Relates the prediction to `y`.
        activation: The function that the model applies to its logits, if any.
        heads: The output layers that can be fitted to the loss.
        head: The single layer that produces the logits, or `None` if there is no such layer.
        is_head_direct: The head's output rows are the logits, with no pooling or scaling between.
    """

    index: int
    node: Node
    layout: OutputLayout
    activation: str | None
    heads: tuple[AffineHandler, ...]
    head: AffineHandler | None
    is_head_direct: bool

    def get_prediction(self, result: Any) -> Tensor:
        """Return the prediction tensor, in the shape that the model gives it.

        Args:
            result: The return value of `forward`.
        """
        return _find_candidate_predictions(result)[self.index]

    def flatten_prediction(self, result: Any) -> Tensor:
        """Return the prediction as (output_rows, out_features), in the compute dtype.

        Args:
            result: The return value of `forward`.
        """
        return self.layout.flatten_output(to_compute_dtype(self.get_prediction(result)))

    def compute_logits(self, result: Any) -> Tensor:
        """Return the prediction before the output activation, as (output_rows, out_features).

        Args:
            result: The return value of `forward`.
        """
        return self.invert_activation(self.flatten_prediction(result), _LOGIT_MARGIN)

    def invert_activation(self, values: Tensor, margin: float) -> Tensor:
        """Return the logits for which the model outputs given values.

        Args:
            values: Shape (output_rows, out_features).
            margin: The minimum distance from the bounds of the activation's range.
        """
        return _INVERSE_ACTIVATIONS[self.activation](values, margin)


def find_output(trace: Trace, batch: Batch, named_head: LayerHandler | None) -> OutputSpec:
    """Find the output that `y` supervises.

    Args:
        trace: The forward pass on `batch`.
        batch: The traced batch.
        named_head: The layer that `head=` names, if any.
    """
    index, prediction = _select_prediction(trace, batch.y, named_head)
    node = trace.get_node(prediction)
    activation = None
    logits_node = skip_reshapes(node)
    if logits_node.op in _INVERSE_ACTIVATIONS:
        activation = logits_node.op
        logits_node = skip_reshapes(logits_node.parents[0])

    last_layer = named_head or _find_last_layer(trace, node)
    head = last_layer if isinstance(last_layer, AffineHandler) else None
    is_channels_first = head is not None and (
        isinstance(head, ConvHandler) or prediction.shape[-1] != head.out_features
    )
    head_features = head.out_features if head else None
    layout = OutputLayout.from_tensors(prediction, batch.y, head_features, is_channels_first)
    output = OutputSpec(index, node, layout, activation, (), head=None, is_head_direct=False)
    produces_logits = (
        is_solvable(head) and trace.call_counts[head] and head.out_features == layout.out_features
    )
    if named_head is not None and not (produces_logits and node.depends_on(named_head)):
        raise ValueError(
            f"head={named_head.name!r} must be a linear or convolutional layer that the output "
            f"depends on, with out_features={layout.out_features}. Omit head= to fit every "
            "output layer."
        )
    if head is None or not produces_logits:
        return replace(output, heads=find_heads(trace, node))
    # Reshaping a channels-first output would move values between output rows.
    preserves_rows = (
        head.channel_axis == -1
        or logits_node.value.shape == prediction.shape
        or head.out_features == 1
    )
    is_direct = logits_node.layer is head and trace.call_counts[head] == 1 and preserves_rows
    return replace(output, heads=(head,), head=head, is_head_direct=is_direct)


def describe_loss_output(trace: Trace, named_head: LayerHandler | None) -> OutputSpec:
    """Describe the output of a runner that returns the loss. Its rows are those of the first head.

    Args:
        trace: A pass that ends in the loss.
        named_head: The layer that `head=` names, if any.
    """
    node = trace.get_node(trace.result)
    heads = find_heads(trace, node)
    if named_head is not None:
        if named_head not in heads:
            raise ValueError(
                f"head={named_head.name!r} is not an output layer of this loss; those are "
                f"{[head.name for head in heads]}. Omit head= to fit all of them."
            )
        heads = tuple(head for head in heads if head is named_head)
    heads = tuple(head for head in heads if not head.is_frozen) or heads
    layout = OutputLayout(heads[0].out_features if heads else 1, None, has_class_indices=False)
    head = heads[0] if len(heads) == 1 else None
    return OutputSpec(0, node, layout, None, heads, head, is_head_direct=True)


def _find_candidate_predictions(result: Any) -> list[Tensor]:
    """Return the `logits` of `result` if it has them, else its non-scalar float tensors."""
    logits = result.get("logits") if isinstance(result, dict) else getattr(result, "logits", None)
    if logits is not None:
        return [logits]
    tensors = iter_tensors(vars(result) if hasattr(result, "__dataclass_fields__") else result)
    return [tensor for tensor in tensors if tensor.is_floating_point() and tensor.ndim]


def _select_prediction(
    trace: Trace, y: Tensor, named_head: LayerHandler | None
) -> tuple[int, Tensor]:
    """Return the index and value of the candidate prediction that best matches `y`.

    In order of priority: it comes from `named_head`, its shape suits `y`, and it is the deepest.
    """
    candidates = _find_candidate_predictions(trace.result)
    if not candidates:
        raise ValueError("The model returns no floating-point tensor. It must return its logits.")

    def rank_candidate(index: int) -> tuple[bool, bool, bool, int]:
        tensor = candidates[index]
        node = trace.get_node(tensor)
        is_from_named_head = named_head is not None and any(
            upstream.layer is named_head for upstream in find_upstream_layers([node])
        )
        has_same_size = tensor.numel() == y.numel()
        has_same_rows = has_same_size or y.shape[0] == len(tensor)
        has_matching_ndim = has_same_size or tensor.ndim == y.ndim + 1
        return is_from_named_head, has_same_rows, has_matching_ndim, node.depth

    best_index = max(range(len(candidates)), key=rank_candidate)
    return best_index, candidates[best_index]


def skip_reshapes(node: Node) -> Node:
    """Return the nearest node at or before `node` that is not a reshape or copy."""
    while node.op in _RESHAPE_OPS | _COPY_OPS:
        node = node.parents[0]
    return node


def _find_last_layer(trace: Trace, output_node: Node) -> LayerHandler | None:
    """Return the deepest of the weight layers nearest to `output_node`."""
    nearest = find_last_nodes(output_node)
    if not nearest:
        return None
    return max(nearest, key=lambda node: (node.depth, trace.nodes.index(node))).layer
