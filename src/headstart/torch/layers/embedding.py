"""Embeddings, and bare parameters that act as position embeddings."""

from typing import Any

import torch
from torch import Tensor, nn

from headstart.core.arrays import Rng
from headstart.methods.base import Method
from headstart.methods.contexts import EmbeddingContext
from headstart.torch.execution import ModuleCall, to_compute_dtype
from headstart.torch.layers.base import BackbonePass, Grid, LayerHandler
from headstart.torch.transaction import ParameterTransaction


class EmbeddingHandler(LayerHandler):
    """Fits an embedding from the token ids that the whole sample looks up."""

    module_types = (nn.Embedding, nn.EmbeddingBag)
    is_supported = True
    provides_padding_mask = True
    has_weight_matrix = True
    module: Any

    @property
    def weight_attributes(self) -> list[tuple[nn.Module, str]]:
        return [(self.module, "weight")]

    def get_padding_mask(self, call: ModuleCall) -> Tensor | None:
        if self.module.padding_idx is None or call.input.ndim != 2:
            return None
        return call.input == self.module.padding_idx

    def get_lookups(self, call: ModuleCall) -> tuple[Tensor, Tensor, Grid]:
        token_ids = call.input.flatten().long()
        positions = torch.arange(len(token_ids), device=token_ids.device)
        offsets = call.bound_arguments.get("offsets")
        if offsets is None:
            return token_ids, positions, tuple(call.input.shape)
        bag_count = len(offsets) - self.module.include_last_offset
        bag_indices = torch.bucketize(positions, offsets[:bag_count].long(), right=True) - 1
        return token_ids, bag_indices, (bag_count,)

    def fit(self, call: ModuleCall, backbone: BackbonePass) -> str | None:
        current = to_compute_dtype(self.module.weight)
        token_ids, targets = backbone.collect_lookups(self, call)
        is_positional = not backbone.topologies[self].depends_on_input
        context = EmbeddingContext(
            current,
            token_ids,
            targets,
            is_positional,
            is_tied=backbone.has_tied_head,
            token_features=backbone.token_features.get(self.module),
        )
        weight = backbone.method.init_embedding(context, backbone.rng)
        if weight is None:
            return None
        # The padding vector receives no gradient, so training could not correct a new value.
        if self.module.padding_idx is not None:
            weight[self.module.padding_idx] = current[self.module.padding_idx]
        backbone.transaction.write_attribute(self.module, "weight", weight)
        return f"{len(weight)} {'position' if is_positional else 'token'} vectors"


def fit_position_embedding(
    parameter: Tensor, method: Method, transaction: ParameterTransaction, rng: Rng
) -> str | None:
    """Fit a bare parameter that the model adds to its token vectors.

    Args:
        parameter: Shape (time, features), apart from axes of length 1.
        method: Computes the new values.
        transaction: Records the previous values.
        rng: The generator for `method`.

    Returns:
        A description of the new values for the report, or `None` if the parameter is kept.
    """
    current = to_compute_dtype(parameter).squeeze()
    position_ids = torch.arange(len(current), device=current.device)
    context = EmbeddingContext(current, position_ids, None, is_positional=True, is_tied=False)
    weight = method.init_embedding(context, rng)
    if weight is None:
        return None
    transaction.write_tensor(parameter, weight.reshape(parameter.shape))
    return f"{len(weight)} position vectors"
