"""Write a transformer's projections and normalization gains, however they are stored."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from headstart.torch.execution import to_compute_dtype
from headstart.torch.transaction import ParameterTransaction


@dataclass(frozen=True)
class Projection:
    """An affine map that is stored in some rows of a module's weight.

    Attributes:
        module: Owns the weight and the bias.
        rows: The output features that belong to the map, shape (out_features,).
        is_transposed: The weight is stored as (in_features, out_features).
        norm: The normalization layer that is applied to the output, if it has a gain.
    """

    module: nn.Module
    rows: Tensor
    is_transposed: bool = False
    norm: nn.Module | None = None
    weight_name: str = "weight"
    bias_name: str = "bias"

    @property
    def has_bias(self) -> bool:
        """Whether the module has a trainable bias."""
        bias = getattr(self.module, self.bias_name, None)
        return bias is not None and bias.requires_grad

    def write_affine(
        self, transaction: ParameterTransaction, weight: Tensor, bias: Tensor | float = 0.0
    ) -> None:
        """Write the map, and leave the module's other rows unchanged.

        Args:
            transaction: Records the previous values.
            weight: Any shape that flattens to (out_features, in_features).
            bias: A scalar or (out_features,). Ignored unless `has_bias`.
        """
        stored = to_compute_dtype(getattr(self.module, self.weight_name)).clone()
        (stored.T if self.is_transposed else stored)[self.rows] = weight.flatten(0, -2)
        transaction.write_attribute(self.module, self.weight_name, stored)
        if self.has_bias:
            stored = to_compute_dtype(getattr(self.module, self.bias_name)).clone()
            stored[self.rows] = bias
            transaction.write_attribute(self.module, self.bias_name, stored)


def write_gain(transaction: ParameterTransaction, norm: nn.Module, gain: Tensor | float) -> None:
    """Make a normalization layer multiply by `gain` and add nothing.

    Args:
        transaction: Records the previous values.
        norm: Has a `weight`, which is the gain or, as in Gemma, the gain minus 1.
        gain: A scalar, or one value for each feature.
    """
    weight = norm.get_parameter("weight")
    for parameter in norm.parameters():
        transaction.write_tensor(parameter, torch.zeros_like(parameter))
    inputs = torch.arange(weight.numel(), device=weight.device).to(weight).view(1, *weight.shape)
    offset = norm.forward(inputs).any().float()
    transaction.write_tensor(weight, (gain - offset).expand(weight.shape))
