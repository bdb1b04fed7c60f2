"""Linear layers, including the projections of hand-written attention."""

from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from headstart.core.linalg import Affine
from headstart.methods.contexts import LinearContext
from headstart.torch.execution import ModuleCall, to_compute_dtype
from headstart.torch.layers.base import (
    MAX_FIT_POSITIONS,
    AffineHandler,
    BackbonePass,
    Grid,
    gather_positions,
)

# If the batches cannot be concatenated, further ones are run until there are this many inputs.
_MIN_FIT_POSITIONS = 768


class LinearHandler(AffineHandler):
    """Fits a linear layer on the inputs of all its calls."""

    module_types = (nn.Linear,)
    channel_axis = -1

    def get_output_grid(self, call: ModuleCall) -> Grid:
        return tuple(call.input.shape[:-1])

    def gather_inputs(self, call: ModuleCall, positions: Tensor) -> Tensor:
        return gather_positions(call.input, positions)

    def apply_affine(self, call: ModuleCall, affine: Affine) -> Tensor:
        return functional.linear(to_compute_dtype(call.input), affine.weight, affine.bias)

    def fit(self, call: ModuleCall, backbone: BackbonePass) -> str:
        context = self._sample_context(call, backbone)
        if roles := backbone.topologies[self].attention_roles:
            self.write_affine(self._compute_projections(context, backbone), backbone.transaction)
            return f"attention {', '.join(roles)}"
        self.write_affine(backbone.method.init_linear(context, backbone.rng), backbone.transaction)
        activation = "linear" if context.activation == "identity" else context.activation
        return f"{self.out_features} {activation} units"

    def _sample_context(self, first_call: ModuleCall, backbone: BackbonePass) -> LinearContext:
        """Sample equally from every call. Targets are attached only if there is a single call."""
        calls = backbone.collect_calls(self, first_call)
        positions_per_call = MAX_FIT_POSITIONS // len(calls) + 1
        inputs = []
        target_parts = []

        def sample_call(call: ModuleCall) -> None:
            grid = self.get_output_grid(call)
            positions, targets = backbone.sample_positions(grid, positions_per_call)
            inputs.append(self.gather_inputs(call, positions))
            target_parts.append(targets)

        for call in calls:
            sample_call(call)
        if sum(map(len, inputs)) < _MIN_FIT_POSITIONS:
            with closing(backbone.iter_further_calls(self)) as further_calls:
                for call in further_calls:
                    sample_call(call)
                    if sum(map(len, inputs)) >= _MIN_FIT_POSITIONS:
                        break
        aligned = [part for part in target_parts if part is not None]
        targets = None
        if len(calls) == 1 and len(aligned) == len(inputs):
            targets = replace(aligned[0], values=torch.cat([part.values for part in aligned]))
        context = backbone.build_context(self, torch.cat(inputs), self.out_features, targets)
        is_per_position = len(self.get_output_grid(first_call)) > 1
        return replace(context, has_bias=self.has_trainable_bias, is_per_position=is_per_position)

    def _compute_projections(self, context: LinearContext, backbone: BackbonePass) -> Affine:
        """Fit each attention role separately, and scatter it to its output features."""
        topology = backbone.topologies[self]
        weight = context.inputs.new_zeros(self.out_features, self.in_features)
        bias = context.inputs.new_zeros(self.out_features)
        for role, feature_indices in topology.attention_roles.items():
            shared_rng = backbone.create_attention_rng(topology.attention_block_id, role)
            role_context = replace(context, out_features=len(feature_indices))
            projection = backbone.method.init_attention(role_context, role, shared_rng)
            weight[feature_indices] = projection.weight
            bias[feature_indices] = projection.bias
        return Affine(weight, bias)


class GraphLinearHandler(LinearHandler):
    """The linear map inside `torch_geometric`'s layers, which is not an `nn.Linear`."""

    @classmethod
    def matches_module(cls, module: nn.Module) -> bool:
        forward = type(module).forward
        is_graph_module = getattr(forward, "__module__", "").startswith("torch_geometric.")
        return is_graph_module and forward.__qualname__ == "Linear.forward"


class TransposedLinearHandler(LinearHandler):
    """Hugging Face's `Conv1D`, as in GPT-2, whose weight is (in_features, out_features)."""

    @classmethod
    def matches_module(cls, module: nn.Module) -> bool:
        return type(module).__name__ == "Conv1D" and hasattr(module, "nf")

    def convert_to_matrix(self, weight: Tensor) -> Tensor:
        return weight.T

    def convert_from_matrix(self, matrix: Tensor) -> Tensor:
        return matrix.T
