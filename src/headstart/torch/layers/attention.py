"""`nn.MultiheadAttention`, handled as one layer because `out_proj` never calls its hooks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from headstart.core.linalg import Affine
from headstart.torch.execution import ModuleCall
from headstart.torch.layers.base import (
    MAX_FIT_POSITIONS,
    BackbonePass,
    LayerHandler,
    gather_positions,
    is_trainable,
)

# The weights' names when the key or value size differs from `embed_dim`.
_WEIGHT_NAMES_BY_ROLE = {"query": "q_proj_weight", "key": "k_proj_weight", "value": "v_proj_weight"}
# An additive mask below this value gives a position no attention weight.
_ADDITIVE_MASK_THRESHOLD = -100


class AttentionHandler(LayerHandler):
    """Fits the three input projections, then the output projection on their result."""

    module_types = (nn.MultiheadAttention,)
    is_supported = True
    provides_padding_mask = True
    has_weight_matrix = True
    module: Any

    @property
    def weight_attributes(self) -> list[tuple[nn.Module, str]]:
        names = ["in_proj_weight"] if self._is_fused else _WEIGHT_NAMES_BY_ROLE.values()
        return [*((self.module, name) for name in names), (self.module.out_proj, "weight")]

    def get_padding_mask(self, call: ModuleCall) -> Tensor | None:
        mask = call.bound_arguments.get("key_padding_mask")
        if mask is None or mask.ndim != 2:
            return None
        return mask if mask.dtype == torch.bool else mask < _ADDITIVE_MASK_THRESHOLD

    def fit(self, call: ModuleCall, backbone: BackbonePass) -> str:
        self._fit_input_projections(call, backbone)
        self._fit_output_projection(call, backbone)
        return "attention query, key, value, output"

    @property
    def _is_fused(self) -> bool:
        return self.module.in_proj_weight is not None

    def _fit_input_projections(self, call: ModuleCall, backbone: BackbonePass) -> None:
        projections = [
            self._compute_projection(role, call.bound_arguments[role], backbone)
            for role in _WEIGHT_NAMES_BY_ROLE
        ]
        weights = [projection.weight for projection in projections]
        if self._is_fused:
            values = {"in_proj_weight": torch.cat(weights)}
        else:
            values = dict(zip(_WEIGHT_NAMES_BY_ROLE.values(), weights, strict=True))
        if is_trainable(self.module, "in_proj_bias"):
            values["in_proj_bias"] = torch.cat([projection.bias for projection in projections])
        for name, value in values.items():
            backbone.transaction.write_attribute(self.module, name, value)

    def _fit_output_projection(self, call: ModuleCall, backbone: BackbonePass) -> None:
        out_proj = self.module.out_proj
        # With an identity weight, the module's output minus the bias is the projection's input.
        backbone.transaction.write_attribute(out_proj, "weight", torch.eye(self.module.embed_dim))
        inputs = self.module.forward(*call.args, **call.kwargs)[0]
        if out_proj.bias is not None:
            inputs = inputs - out_proj.bias
        projection = self._compute_projection("output", inputs, backbone)
        backbone.transaction.write_attribute(out_proj, "weight", projection.weight)
        if is_trainable(out_proj, "bias"):
            backbone.transaction.write_attribute(out_proj, "bias", projection.bias)

    def _compute_projection(self, role: str, inputs: Tensor, backbone: BackbonePass) -> Affine:
        """Return one projection, with weight of shape (embed_dim, features).

        Args:
            role: "query", "key", "value" or "output".
            inputs: Shape (rows, time, features), or time first unless `batch_first`.
            backbone: The current pass.
        """
        if inputs.ndim == 3 and not self.module.batch_first:
            inputs = inputs.transpose(0, 1)
        positions, targets = backbone.sample_positions(tuple(inputs.shape[:-1]), MAX_FIT_POSITIONS)
        samples = gather_positions(inputs, positions)
        context = replace(
            backbone.build_context(self, samples, self.module.embed_dim, targets),
            activation="identity",
            has_bias=is_trainable(self.module, "in_proj_bias"),
            is_per_position=True,
            head_dim=self.module.head_dim,
        )
        shared_rng = backbone.create_attention_rng(self.index, role)
        return backbone.method.init_attention(context, role, shared_rng)
