"""Layers with elementwise parameters, which need no fitting. Running statistics are fitted."""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from headstart.torch.execution import ModuleCall, to_compute_dtype
from headstart.torch.layers.base import BackbonePass, LayerHandler, gather_positions
from headstart.torch.transaction import ParameterTransaction


class NormHandler(LayerHandler):
    """Sets running statistics, so that train and eval mode agree before the first step."""

    is_supported = True
    has_weight_matrix = False
    module: Any

    @classmethod
    def matches_module(cls, module: nn.Module) -> bool:
        if isinstance(module, _NormBase | nn.LayerNorm | nn.GroupNorm):
            return True
        # Most model libraries define their own RMSNorm or LayerNorm.
        ranks = [parameter.squeeze().ndim for parameter in module.parameters()]
        is_elementwise = bool(ranks) and max(ranks) <= 1
        return "Norm" in type(module).__name__ and is_elementwise and not module._modules

    @property
    def has_running_stats(self) -> bool:
        """Whether the module has `running_mean` and `running_var`."""
        return isinstance(self.module, _NormBase) and self.module.running_mean is not None

    def fit(self, call: ModuleCall, backbone: BackbonePass) -> str | None:
        if not self.has_running_stats:
            return None
        if "Instance" in self.kind:
            mean, variance = _compute_instance_stats(call.input)
        else:
            mean, variance = _compute_batch_stats(call.input, backbone)
        backbone.transaction.write_attribute(self.module, "running_mean", mean)
        backbone.transaction.write_attribute(self.module, "running_var", variance)
        return "running statistics"

    def scale_statistics(self, factor: float, transaction: ParameterTransaction) -> None:
        """Adapt the running statistics to inputs that are scaled by `factor`, in `transaction`."""
        for name, power in (("running_mean", 1), ("running_var", 2)):
            transaction.write_attribute(
                self.module, name, getattr(self.module, name) * factor**power
            )


class PReLUHandler(LayerHandler):
    """PReLU is reported as kept. It is traced as an activation, not as a layer."""

    module_types = (nn.PReLU,)


def _compute_instance_stats(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and within-example variance, each (channels,), of (rows, channels, ...)."""
    inputs = to_compute_dtype(inputs).flatten(2)
    return inputs.mean((0, 2)), inputs.var(2).mean(0)


def _compute_batch_stats(inputs: Tensor, backbone: BackbonePass) -> tuple[Tensor, Tensor]:
    """Return the mean and variance, each (channels,), of (rows, channels, ...) without padding."""
    if inputs.ndim == 3:
        grid = (len(inputs), inputs.shape[2])
        positions, _ = backbone.sample_positions(grid, math.prod(grid))
        inputs = gather_positions(inputs.mT, positions)
    inputs = to_compute_dtype(inputs)
    channel_count = inputs.shape[1]
    mean = inputs.new_zeros(channel_count)
    variance = inputs.new_ones(channel_count)
    if inputs.numel() > channel_count:
        # BatchNorm's kernel computes the statistics without a transposed copy of the input.
        nn.functional.batch_norm(inputs, mean, variance, training=True, momentum=1.0)
    return mean, variance
