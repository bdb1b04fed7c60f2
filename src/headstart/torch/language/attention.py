"""Attention weights that attend to nearby positions, and that form an induction circuit.

Olsson et al. (2022) describe the circuit in trained models. A head in the first block writes a code
of the previous token. Heads in the next block match the current token against that code, and so
attend to the tokens that followed it earlier, which they copy to the output.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from headstart.torch.language import config
from headstart.torch.language.sampling import DeviceSampler
from headstart.torch.language.spectral import compute_pair_covariance
from headstart.torch.language.stream import Stream, compute_rms_norm
from headstart.torch.language.structure import AttentionBranch

# A rotary key is the rotated constant at this position, so that offsets of ±3 can be read off.
_KEY_POSITION = 3
# Features that rotate by less than this for each position show only rounding error.
_MIN_ROTARY_FREQUENCY = 0.1
_MIN_EIGENVALUE = 1e-6


@dataclass(frozen=True)
class AttentionWeights:
    """The weights of one block, by head. The functions of this module modify them in place.

    Logits are designed for the usual scale of 1 / √head_dim.

    Attributes:
        query: Shape (head_count, head_dim, width).
        key: Shape (group_count, head_dim, width); consecutive query heads share a group.
        value: The same shape as `key`.
        output: Shape (width, head_count, head_dim), relative to the norm of the token features.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor

    @property
    def group_size(self) -> int:
        return len(self.query) // len(self.key)


@dataclass(frozen=True)
class TokenCode:
    """How the circuit represents a token for matching.

    Attributes:
        projection: Maps token features to a whitened code of about unit norm, shape
            (code_size, feature_count).
        second_token_map: Adds the code of the token before that one, rotated and scaled, shape
            (code_size, code_size). It is zero if the first block has no head to spare.
    """

    projection: Tensor
    second_token_map: Tensor


def has_position_signal(branch: AttentionBranch, stream: Stream) -> bool:
    """Return whether the queries and keys of `branch` can depend on the position."""
    is_rotary = bool(branch.frequencies.max() > _MIN_ROTARY_FREQUENCY)
    return len(stream.layout.position) > 0 or (
        is_rotary and len(branch.rotated_signs) > 2 * _KEY_POSITION
    )


def design_token_code(branch: AttentionBranch, stream: Stream, sampler: DeviceSampler) -> TokenCode:
    """Choose the code that the first block, `branch`, writes to `stream.layout.previous`."""
    code_size = len(stream.layout.previous)
    projection = sampler.sample_orthogonal(code_size, len(stream.layout.token))
    codes = stream.features @ projection.T
    weights = (stream.log_frequencies / 2).softmax(0)[:, None]
    variances, axes = torch.linalg.eigh(codes.T @ (weights * codes))
    whitening = (axes * (code_size * variances.clamp(min=_MIN_EIGENVALUE)).rsqrt()) @ axes.T
    has_spare_heads = len(branch.query.rows) // branch.head_dim >= 2 * -(
        -code_size // branch.head_dim
    )
    weight = config.SECOND_TOKEN_WEIGHT * has_spare_heads
    return TokenCode(
        whitening @ projection, weight * sampler.sample_orthogonal(code_size, code_size)
    )


def design_local_heads(
    branch: AttentionBranch,
    stream: Stream,
    inputs: Tensor,
    is_causal: bool,
    sampler: DeviceSampler,
) -> AttentionWeights:
    """Return random heads that each lean toward a nearby position; head 0 toward the previous.

    Args:
        branch: The block.
        stream: The contents of the residual stream.
        inputs: The block's inputs, shape (count, width).
        is_causal: The block attends only to earlier positions.
        sampler: Draws the weights.
    """
    head_dim = branch.head_dim
    head_count = len(branch.query.rows) // head_dim
    group_count = len(branch.key.rows) // head_dim
    width = inputs.shape[1]
    input_norm = compute_rms_norm(inputs)
    output_std = (
        config.LOCAL_OUTPUT_NORM / config.VALUE_STD / (width * head_count * head_dim) ** 0.5
    )
    query_key_std = config.QUERY_KEY_STD / input_norm
    weights = AttentionWeights(
        query=sampler.sample_normal(head_count, head_dim, width) * query_key_std,
        key=sampler.sample_normal(group_count, head_dim, width) * query_key_std,
        value=sampler.sample_normal(group_count, head_dim, width) * config.VALUE_STD / input_norm,
        output=sampler.sample_normal(width, head_count, head_dim) * output_std,
    )
    weights.output[stream.layout.reserved] = 0
    if has_position_signal(branch, stream):
        offsets = config.LOCAL_OFFSETS if is_causal else config.BIDIRECTIONAL_OFFSETS
        gain = (config.LOCAL_MARGIN if is_causal else config.BIDIRECTIONAL_MARGIN) ** 0.5
        weights.key.add_(gain * _make_position_map(branch, stream, inputs, offset=0))
        for index, offset in enumerate(offsets):
            position_map = _make_position_map(branch, stream, inputs, offset)
            weights.query[index :: len(offsets)] += gain * position_map
    return weights


def add_previous_token_heads(
    weights: AttentionWeights,
    branch: AttentionBranch,
    stream: Stream,
    code: TokenCode,
    inputs: Tensor,
    sampler: DeviceSampler,
) -> None:
    """Turn heads of the first block into ones that write the code of the preceding tokens.

    Args:
        weights: From `design_local_heads`.
        branch: The block.
        stream: The contents of the residual stream.
        code: The code to write.
        inputs: The block's inputs, shape (count, width).
        sampler: Draws the noise.
    """
    layout = stream.layout
    code_size = len(layout.previous)
    head_dim = branch.head_dim
    group_count = -(-code_size // head_dim)
    gain = config.PREVIOUS_TOKEN_MARGIN**0.5
    value_gain = config.VALUE_STD * code_size**0.5
    value = code.projection * value_gain / compute_rms_norm(inputs[:, layout.token])
    output_maps = [torch.eye(code_size).to(inputs)]
    output_maps += [code.second_token_map] if code.second_token_map.any() else []
    for index, output_map in enumerate(output_maps):
        for part in range(group_count):
            # The heads for both offsets share their keys and values where the model groups them.
            is_shared = weights.group_size > 1
            group = part if is_shared else index * group_count + part
            head = group * weights.group_size + (index if is_shared else 0)
            features = slice(part * head_dim, (part + 1) * head_dim)
            query = gain * _make_position_map(branch, stream, inputs, offset=index + 1)
            key = gain * _make_position_map(branch, stream, inputs, offset=0)
            weights.query[head] = query + _sample_circuit_noise(query, inputs, sampler)
            weights.key[group] = key + _sample_circuit_noise(key, inputs, sampler)
            output = output_map[:, features] * config.PREVIOUS_TOKEN_NORM / value_gain
            _set_value_path(weights, head, value[features], layout.token, output, layout.previous)


def add_induction_heads(
    weights: AttentionWeights,
    branch: AttentionBranch,
    stream: Stream,
    code: TokenCode,
    inputs: Tensor,
    sampler: DeviceSampler,
) -> None:
    """Turn the first head of each group into an induction head, until all features are copied.

    The arguments are those of `add_previous_token_heads`, for the second block.
    """
    layout = stream.layout
    code_size = len(layout.previous)
    feature_count = len(layout.token)
    head_dim = branch.head_dim
    # Rotary features that turn quickly would make the match depend on the distance.
    frequencies = branch.frequencies
    slow_count = int((frequencies * len(branch.rotated_signs) < config.MAX_MATCH_ANGLE).sum())
    match_size = min(max(slow_count, config.MIN_MATCH_FEATURES), code_size, head_dim)
    match_rows = frequencies.flip(0).argsort(stable=True)[:match_size].neg() + head_dim - 1
    gain = (config.MATCH_LOGIT * head_dim**0.5 * code_size / match_size) ** 0.5
    token_norm = compute_rms_norm(inputs[:, layout.token])
    second_token_norm = compute_rms_norm(code.second_token_map)
    previous_norm = compute_rms_norm(inputs[:, layout.previous]) / (1 + second_token_norm**2) ** 0.5
    value_gain = config.VALUE_STD * feature_count**0.5
    copied_count = min(feature_count, len(weights.value) * head_dim)
    basis = _find_leading_axes(stream.features, copied_count, sampler)
    for group, axes in enumerate(basis.split(head_dim)):
        head = group * weights.group_size
        mixture = gain * sampler.sample_orthogonal(match_size, code_size)
        match = inputs.new_zeros(match_size, inputs.shape[1])
        match[:, layout.previous] = mixture / previous_norm
        if weights.group_size == 1:
            weights.key[group] = _sample_circuit_noise(weights.key[group], inputs, sampler)
        weights.key[group, match_rows] = match
        match[:, layout.previous] = mixture @ code.second_token_map / previous_norm
        match[:, layout.token] = mixture @ code.projection / token_norm
        weights.query[head] = _sample_circuit_noise(weights.query[head], inputs, sampler)
        weights.query[head, match_rows] = match
        weights.query[head + 1 : head + weights.group_size, match_rows] = 0
        value = axes * value_gain / token_norm
        output = (axes @ stream.readout).T * config.COPY_NORM / value_gain
        _set_value_path(weights, head, value, layout.token, output, layout.token)


def add_neighbor_heads(
    weights: AttentionWeights, branch: AttentionBranch, stream: Stream, inputs: Tensor
) -> None:
    """Make the first block of a bidirectional model predict each token from its neighbors.

    The head for an offset copies the features of that neighbor which correlate most with the
    current token's, along the singular vectors of their covariance. The arguments are those of
    `add_previous_token_heads`.
    """
    token = stream.layout.token
    size = min(branch.head_dim, len(token))
    value_gain = config.VALUE_STD * len(token) ** 0.5
    for head in range(0, len(weights.query), weights.group_size)[
        : len(config.BIDIRECTIONAL_OFFSETS)
    ]:
        offset = config.BIDIRECTIONAL_OFFSETS[head % len(config.BIDIRECTIONAL_OFFSETS)]
        covariance = compute_pair_covariance(stream.cooccurrence, stream.features, offset)
        left, _, right = torch.linalg.svd(covariance)
        value = left.T[:size] * value_gain / compute_rms_norm(inputs[:, token])
        output = right[:size].T * config.NEIGHBOR_NORM / abs(offset) / value_gain
        _set_value_path(weights, head, value, token, output, token)


def _make_position_map(
    branch: AttentionBranch, stream: Stream, inputs: Tensor, offset: int
) -> Tensor:
    """Return (head_dim, width) weights that encode the position `offset` before the current one.

    As a query, against the key for offset 0, the logit peaks at that position, and is about 1
    lower at the adjacent ones.
    """
    layout = stream.layout
    weight = inputs.new_zeros(branch.head_dim, inputs.shape[1])
    if len(layout.position):
        code = stream.position_code
        current = code[max(offset, 0) : len(code) + min(offset, 0)]
        shifted = code[max(-offset, 0) : len(code) - max(offset, 0)]
        gram = current.T @ current + _MIN_EIGENVALUE * torch.eye(code.shape[1]).to(code)
        shift = torch.linalg.solve(gram, current.T @ shifted).T
        weight[: len(shift), layout.position] = shift / compute_rms_norm(inputs[:, layout.position])
        margin = compute_rms_norm(code.diff(dim=0)) ** 2 / 2
    else:
        # The model rotates a constant by the position, so a constant that is rotated in advance
        # shifts the position. This needs no knowledge of which features form pairs.
        frequencies = branch.frequencies
        amplitudes = (frequencies / config.MIN_OFFSET_FREQUENCY).clamp(max=1) ** 2
        rotated = amplitudes * branch.rotated_signs[_KEY_POSITION - offset]
        weight[:, layout.constant] = (rotated / inputs[:, layout.constant].mean())[:, None]
        margin = (amplitudes * frequencies).square().sum() / 2
    return weight * (branch.head_dim**0.5 / margin).sqrt()


def _sample_circuit_noise(like: Tensor, inputs: Tensor, sampler: DeviceSampler) -> Tensor:
    std = config.CIRCUIT_QUERY_KEY_STD / compute_rms_norm(inputs)
    return std * sampler.sample_normal(*like.shape)


def _find_leading_axes(features: Tensor, count: int, sampler: DeviceSampler) -> Tensor:
    """Return a random (count, feature_count) basis of the leading subspace of `features`."""
    axes = torch.linalg.eigh(features.T @ features)[1][:, -count:]
    return sampler.sample_orthogonal(count, count) @ axes.T


def _set_value_path(
    weights: AttentionWeights,
    head: int,
    value: Tensor,
    sources: Tensor,
    output: Tensor,
    destinations: Tensor,
) -> None:
    """Make one head move some coordinates of the attended position to some of the current one.

    Args:
        value: Shape (size, len(sources)), with `size` at most `head_dim`.
        sources: Coordinates of the stream.
        output: Shape (len(destinations), size).
        destinations: Coordinates of the stream.
    """
    group = head // weights.group_size
    size = len(value)
    weights.value[group, :size] = 0
    weights.value[group, :size, sources] = value
    weights.output[:, head] = 0
    weights.output[destinations, head, :size] = output
