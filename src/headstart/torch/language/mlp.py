"""MLP weights whose units detect contexts that occur in the data."""

from torch import Tensor
from torch.nn.functional import normalize

from headstart.torch.language import config
from headstart.torch.language.parameters import Projection
from headstart.torch.language.sampling import DeviceSampler
from headstart.torch.language.stream import Stream
from headstart.torch.language.structure import MlpBranch
from headstart.torch.transaction import ParameterTransaction

_MIN_STD = 1e-6


def write_mlp_inputs(
    branch: MlpBranch,
    stream: Stream,
    inputs: Tensor,
    sampler: DeviceSampler,
    transaction: ParameterTransaction,
) -> None:
    """Write the first layer of an MLP.

    Args:
        branch: The MLP.
        stream: The contents of the residual stream.
        inputs: The MLP's inputs in random order, shape (count, width).
        sampler: Draws the weights.
        transaction: Records the previous values.
    """
    unit_count = len(branch.activated.rows)
    mean = inputs.mean(0)
    centered = inputs - mean
    covariance = centered.T @ centered / len(inputs)

    def write_units(projection: Projection, weight: Tensor, std: float, shift: float) -> None:
        output_std = ((weight @ covariance) * weight).sum(1, keepdim=True).sqrt()
        weight = weight * std / output_std.clamp(min=_MIN_STD)
        bias = -shift * std - weight @ mean
        if not projection.has_bias:
            weight[:, stream.layout.constant] += bias[:, None] / mean[stream.layout.constant]
        projection.write_affine(transaction, weight, bias)

    anchors = centered.repeat(-(-unit_count // len(inputs)), 1)[:unit_count]
    anchors[:, stream.layout.position] = 0
    noise = normalize(sampler.sample_normal(*anchors.shape), dim=1)
    directions = config.ANCHOR_FRACTION * normalize(anchors, dim=1)
    directions += (1 - config.ANCHOR_FRACTION**2) ** 0.5 * noise
    write_units(branch.activated, directions, config.PRE_ACTIVATION_STD, config.THRESHOLD_SHIFT)
    if branch.multiplier is not None:
        directions = sampler.sample_normal(*anchors.shape)
        write_units(branch.multiplier, directions, config.MULTIPLIER_STD, shift=0.0)
