"""Express the logits as an affine function of features, so that the head can be solved.

For a direct head, the features are its inputs. If pooling, scaling or upsampling follows the head,
those operations are assumed to be linear and are applied to its inputs instead.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from headstart.core.arrays import segment_sum
from headstart.core.targets import Targets
from headstart.torch.analysis.outputs import SOFTMAX_ACTIVATIONS, OutputSpec
from headstart.torch.data.batch import Batch
from headstart.torch.execution import ModelRunner, ModuleCall, register_pre_hooks, to_compute_dtype
from headstart.torch.layers import AffineHandler, ConvHandler
from headstart.torch.layers.base import Grid

# The constant that replaces the head's output during linearization. At 0, a following ReLU would
# have no gradient.
_LINEARIZATION_POINT = 1e-3
# Regression targets are clamped this far inside the output activation's range, so that a target
# at the boundary does not become an outlying logit.
_TARGET_MARGIN = 0.02
# Below this gain the bias has no effect on the logits, and is not rescaled.
_MIN_BIAS_GAIN = 1e-6
# Row indices are backpropagated as digits that are small enough to survive rounding.
_HALF_PRECISION_RADIX = 16
_SINGLE_PRECISION_RADIX = 4096
_INTERPOLATION_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


@dataclass(frozen=True)
class _Linearization:
    """`logits = features @ weight.T + bias_gains[:, None] * bias + offsets`.

    Attributes:
        features: Shape (output_rows, in_features).
        offsets: Shape (output_rows, out_features), the part that does not depend on the head.
        bias_gains: Shape (output_rows,).
    """

    features: Tensor
    offsets: Tensor
    bias_gains: Tensor


def compute_head_features(
    output: OutputSpec, runner: ModelRunner, batch: Batch, targets: Targets, is_labeled: Tensor
) -> tuple[Tensor, Targets]:
    """Run the backbone and return the regression problem of the head.

    Args:
        output: It must have a head.
        runner: Calls the model.
        batch: The rows to run.
        targets: One for each output row of the batch.
        is_labeled: Shape (output_rows,), false where the target is ignored.

    Returns:
        Features of shape (labeled_rows, in_features), and their targets. Continuous targets are
        converted to the values that the head itself must output.
    """
    head = output.head
    assert head is not None
    row_indices = is_labeled.nonzero()[:, 0]
    offsets: Tensor | float = 0.0
    if output.is_head_direct:
        call = runner.capture_calls(batch, head.module, max_calls=1)[0]
        features = head.gather_inputs(call, row_indices)
    else:
        linearization = _linearize_output(output, runner, batch)
        features = linearization.features[row_indices]
        offsets = linearization.offsets[row_indices]
    targets = targets[row_indices]
    if targets.loss.is_regression:
        logits = output.invert_activation(targets.values, _TARGET_MARGIN)
        targets = replace(targets, values=logits - offsets)
    return features, targets


def measure_bias_gain(output: OutputSpec, runner: ModelRunner, batch: Batch) -> Tensor | float:
    """Return the factor by which the operations after the head multiply its bias, or 1 if it is 0.

    Args:
        output: It must have a head.
        runner: Calls the model.
        batch: The rows on which the gain is measured.
    """
    if output.is_head_direct:
        return 1.0
    gain = _linearize_output(output, runner, batch).bias_gains.mean()
    return gain.masked_fill(gain.abs() < _MIN_BIAS_GAIN, 1)


def _linearize_output(output: OutputSpec, runner: ModelRunner, batch: Batch) -> _Linearization:
    """Linearize the operations between the head and the logits.

    The gradient of the logits with respect to the head's output gives the coefficient with which
    each of the head's positions contributes, and the output row that it contributes to.
    """
    head = output.head
    assert head is not None
    calls: list[ModuleCall] = []
    placeholders: list[Tensor] = []

    def replace_output(module: nn.Module, args: Any, head_output: Tensor) -> Tensor:
        # Gradients are recorded from here on only; the enclosing `no_grad` restores the mode.
        torch.set_grad_enabled(True)
        placeholders.append(torch.full_like(head_output, _LINEARIZATION_POINT).requires_grad_())
        return placeholders[-1].clone()

    with (
        torch.no_grad(),
        register_pre_hooks([head.module], calls.append),
        head.module.register_forward_hook(replace_output, prepend=True),
    ):
        result = runner.run_batch(batch)
        logits = output.compute_logits(result)
        first_logits = logits[:, 0]
        # A softmax determines only the differences between logits.
        if output.activation in SOFTMAX_ACTIVATIONS and output.layout.out_features > 1:
            first_logits = first_logits - logits[:, 1]

    row_count = len(logits)
    inputs = torch.cat([_gather_all_inputs(head, call, logits.device) for call in calls])
    if row_count > len(inputs) and isinstance(head, ConvHandler):
        grid = head.get_output_grid(calls[0])
        features = _upsample_features(inputs, grid, output.get_prediction(result).shape)
        offsets = logits.detach() - _LINEARIZATION_POINT
        return _Linearization(features, offsets, torch.ones_like(features[:, 0]))
    row_indices, coefficients = _compute_pooling_map(first_logits, placeholders, head.channel_axis)
    bias_gains = segment_sum(row_indices, coefficients, row_count)
    features = segment_sum(row_indices, inputs * coefficients[:, None], row_count)
    offsets = logits.detach() - _LINEARIZATION_POINT * bias_gains[:, None]
    return _Linearization(features, offsets, bias_gains)


def _gather_all_inputs(head: AffineHandler, call: ModuleCall, device: torch.device) -> Tensor:
    """Return the head's inputs at every position, with shape (positions, in_features)."""
    position_count = math.prod(head.get_output_grid(call))
    return head.gather_inputs(call, torch.arange(position_count, device=device))


def _compute_pooling_map(
    logits: Tensor, head_outputs: list[Tensor], channel_axis: int
) -> tuple[Tensor, Tensor]:
    """Find the output row that each position of the head contributes to.

    Backpropagating each row's index, and dividing by the result of backpropagating ones, gives
    that index at every position that contributes to the row.

    Args:
        logits: Shape (output_rows,), the first logit of each row, with its autograd graph.
        head_outputs: The leaves of that graph, one for each call of the head.
        channel_axis: Their feature axis.

    Returns:
        Output row indices and coefficients, both of shape (positions,).
    """

    def backpropagate(grad_logits: Tensor) -> Tensor:
        gradients = torch.autograd.grad(
            logits, head_outputs, grad_logits, retain_graph=True, materialize_grads=True
        )
        first_channels = [gradient.select(channel_axis, 0).flatten() for gradient in gradients]
        return to_compute_dtype(torch.cat(first_channels))

    row_count = len(logits)
    coefficients = backpropagate(torch.ones_like(logits))
    is_half_precision = head_outputs[0].element_size() < torch.float32.itemsize
    radix = _HALF_PRECISION_RADIX if is_half_precision else _SINGLE_PRECISION_RADIX
    all_row_indices = torch.arange(row_count, device=logits.device)
    row_indices = torch.zeros_like(coefficients, dtype=torch.long)
    digit_weight = 1
    while digit_weight < max(row_count, 2):
        digits = backpropagate((all_row_indices // digit_weight % radix).to(logits)) / coefficients
        row_indices = row_indices + digit_weight * digits.nan_to_num(0, 0, 0).round().long()
        digit_weight *= radix
    return row_indices.clamp(0, row_count - 1), coefficients


def _upsample_features(inputs: Tensor, grid: Grid, prediction_shape: torch.Size) -> Tensor:
    """Interpolate a convolutional head's inputs to the resolution of the prediction.

    Args:
        inputs: Shape (positions, in_features).
        grid: The head's output grid, (rows, *size).
        prediction_shape: Its last axes are the upsampled size.

    Returns:
        Shape (output_rows, in_features).
    """
    spatial_ndim = len(grid) - 1
    feature_maps = functional.interpolate(
        inputs.reshape(*grid, -1).movedim(-1, 1),
        prediction_shape[-spatial_ndim:],
        mode=_INTERPOLATION_MODES[spatial_ndim],
    )
    return feature_maps.movedim(1, -1).flatten(0, -2)
