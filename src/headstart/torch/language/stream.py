"""Divide the residual stream among its contents, and write the embeddings and the head."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from headstart.torch.execution import to_compute_dtype
from headstart.torch.language import config
from headstart.torch.language.cooccurrence import Cooccurrence
from headstart.torch.language.parameters import write_gain
from headstart.torch.language.readout import align_readout
from headstart.torch.language.sampling import DeviceSampler
from headstart.torch.language.spectral import compute_rotated_features
from headstart.torch.language.structure import Branch, TransformerStructure
from headstart.torch.language.tokens import TextModel, TokenRunner
from headstart.torch.layers import AffineHandler
from headstart.torch.transaction import ParameterTransaction


@dataclass(frozen=True)
class StreamLayout:
    """The coordinates of the residual stream, as index vectors.

    Attributes:
        constant: One coordinate that is equal for all tokens.
        unigram: One coordinate that varies slightly with the token's log frequency.
        position: Sinusoids of the position; empty unless positions are added to the tokens.
        previous: A code of the previous token; empty without an induction circuit.
        token: The features of the current token, and of the tokens that are predicted.
    """

    constant: Tensor
    unigram: Tensor
    position: Tensor
    previous: Tensor
    token: Tensor

    @property
    def reserved(self) -> Tensor:
        """The coordinates to which random outputs must not add noise."""
        return torch.cat([self.constant, self.unigram, self.position, self.previous])


@dataclass(frozen=True)
class Stream:
    """The contents of the residual stream.

    Attributes:
        cooccurrence: The counts that they are computed from.
        layout: Their coordinates.
        features: Each token's features, with unit norm, shape (vocab_size, feature_count).
        log_frequencies: Shape (vocab_size,), with mean zero over the corpus.
        readout: The head's map of the features, as `align_readout` returns it.
        position_code: Shape (positions, len(layout.position)), with rows of about unit norm.
        token_norm: The norm of a token's features in the embedding.
        embedding_scale: The constant by which the model multiplies the embedding.
    """

    cooccurrence: Cooccurrence
    layout: StreamLayout
    features: Tensor
    log_frequencies: Tensor
    readout: Tensor
    position_code: Tensor
    token_norm: float
    embedding_scale: float

    def get_unit(self, branch: Branch, inputs: Tensor) -> Tensor | float:
        """Return the output norm of `branch` that equals that of the token features in the stream.

        Args:
            branch: Adds to the stream.
            inputs: Its inputs, shape (count, width).
        """
        if branch.is_stream_normalized:
            return compute_rms_norm(inputs[:, self.layout.token]) / branch.output_scale
        return self.token_norm * self.embedding_scale / branch.output_scale


def compute_rms_norm(x: Tensor) -> Tensor:
    """Return the root mean square norm of the rows of `x`, shape (count, features)."""
    return x.square().sum(1).mean().sqrt().clamp(min=torch.finfo(x.dtype).eps)


def design_stream(
    runner: TokenRunner,
    structure: TransformerStructure,
    cooccurrence: Cooccurrence,
    has_circuit: bool,
    sampler: DeviceSampler,
) -> Stream:
    """Choose the layout, and compute the token features and the position code.

    Args:
        runner: Provides the embedding, the head and a batch.
        structure: The rest of the model.
        cooccurrence: The counts.
        has_circuit: Reserve coordinates for the previous token.
        sampler: Gives the dtype and device.
    """
    text_model = runner.text_model
    sequence_length = runner.sequence_length
    layout = _divide_stream(text_model.embedding.weight, structure, has_circuit)
    features = compute_rotated_features(cooccurrence, len(layout.token), sampler)
    readout = torch.eye(len(layout.token)).to(features)
    if structure.is_causal:
        has_gain = structure.final_norm is not None
        features, readout = align_readout(text_model, has_gain, cooccurrence, features, sampler)
    else:
        # The mask token occurs in the input but not in the restored text, and predicts nothing.
        token_ids = runner.token_ids[runner.is_valid]
        token_ids = token_ids[cooccurrence.token_counts.to(token_ids)[token_ids] == 0]
        if len(token_ids):
            features[token_ids.bincount().argmax()] = 0
    frequencies = cooccurrence.compute_frequencies().to(features)

    scale = structure.embedding_scale
    token_norm = config.TOKEN_NORM / scale**config.EMBEDDING_SCALE_EXPONENT
    if structure.fixed_positions is not None:
        position_code = structure.fixed_positions[:, layout.position]
        position_code = position_code / compute_rms_norm(position_code)
        position_norm = float(compute_rms_norm(structure.fixed_positions))
        token_norm = max(token_norm, config.MIN_TOKEN_TO_POSITION_RATIO * position_norm / scale)
    else:
        table = structure.learned_positions
        position_count = sequence_length if table is None else table.shape[-2]
        position_code = _make_sinusoids(position_count, len(layout.position), sequence_length)
    if text_model.is_tied and structure.final_norm is None:
        # Without a gain before the head, the embedding alone sets the scale of the logits.
        # No signs can cancel a token's logit for itself either, so the scale must be small.
        hidden_norm = text_model.embedding.embedding_dim**0.5 * structure.logit_scale
        token_norm = min(token_norm, config.GAINLESS_LOGIT_SCALE / hidden_norm)
    return Stream(
        cooccurrence=cooccurrence,
        layout=layout,
        features=features,
        log_frequencies=frequencies.log() - frequencies @ frequencies.log(),
        readout=readout,
        position_code=position_code.to(features),
        token_norm=token_norm,
        embedding_scale=scale,
    )


def write_embeddings(
    text_model: TextModel,
    structure: TransformerStructure,
    stream: Stream,
    transaction: ParameterTransaction,
) -> None:
    """Write the token embedding of `text_model`, and the tables of `structure` added to it."""
    layout = stream.layout
    weight = stream.features.new_zeros(text_model.embedding.weight.shape)
    weight[:, layout.token] = stream.features
    weight[:, layout.constant] = config.CONSTANT_NORM
    unigram = config.UNIGRAM_NORM + config.UNIGRAM_SLOPE * stream.log_frequencies
    weight[:, layout.unigram] = unigram[:, None]
    write_token_embedding(text_model, weight.mul_(stream.token_norm), transaction)
    if (table := structure.learned_positions) is not None:
        norm = config.POSITION_NORM * stream.token_norm * stream.embedding_scale
        positions = weight.new_zeros(table.shape)
        positions[..., layout.position] = norm * stream.position_code
        transaction.write_tensor(table, positions)
    for table in structure.segment_embeddings:
        transaction.write_tensor(table, torch.zeros_like(table))


def write_token_embedding(
    text_model: TextModel, weight: Tensor, transaction: ParameterTransaction
) -> None:
    """Write `weight`, shape (vocab_size, width), to the embedding, except for its padding row."""
    embedding = text_model.embedding
    # The padding row gets no gradient from lookups, so training could not correct a new value.
    if embedding.padding_idx is not None:
        weight[embedding.padding_idx] = embedding.weight[embedding.padding_idx].to(weight)
    transaction.write_attribute(embedding, "weight", weight)


def write_head(
    text_model: TextModel,
    structure: TransformerStructure,
    stream: Stream,
    transaction: ParameterTransaction,
    inputs: Tensor,
    logit_factor: float,
) -> None:
    """Make the head score tokens by their features and their frequency.

    Args:
        text_model: The embedding and the head.
        structure: Provides the final normalization.
        stream: The features.
        transaction: Records the previous values.
        inputs: The head's inputs while that gain is 1, shape (count, width).
        logit_factor: Multiplies the part of the logits that depends on the context.
    """
    head = text_model.head
    assert isinstance(head, AffineHandler)
    layout = stream.layout
    hidden_norm = compute_rms_norm(inputs) * structure.logit_scale
    logit_scale = config.LOGIT_SCALE if structure.is_causal else config.MASKED_LOGIT_SCALE
    logit_scale *= logit_factor
    unigram_weight = config.UNIGRAM_WEIGHT / structure.logit_scale
    if head.has_trainable_bias:
        transaction.write_attribute(head.module, "bias", unigram_weight * stream.log_frequencies)
        unigram_weight = 0.0
    # The gain on the unigram coordinate divides by its mean, which is bounded away from zero.
    min_mean = config.UNIGRAM_SLOPE * compute_rms_norm(inputs)
    unigram_gain = unigram_weight / inputs[:, layout.unigram].mean().maximum(min_mean)
    gain = inputs.new_ones(inputs.shape[1])
    if text_model.is_tied:
        gain *= logit_scale / (hidden_norm * stream.token_norm)
        gain[layout.token] *= stream.readout.diagonal()
        gain[layout.unigram] = unigram_gain / (config.UNIGRAM_SLOPE * stream.token_norm)
    else:
        weight_norm = logit_scale / hidden_norm
        if structure.final_norm is not None:
            gain *= weight_norm / config.UNTIED_HEAD_NORM
        weight = inputs.new_zeros(len(stream.features), len(gain))
        weight[:, layout.token] = weight_norm * stream.features @ stream.readout
        weight[:, layout.unigram] = unigram_gain * stream.log_frequencies[:, None]
        transaction.write_attribute(head.module, "weight", head.convert_from_matrix(weight / gain))
    if structure.final_norm is not None:
        write_gain(transaction, structure.final_norm, gain)


def _divide_stream(
    embedding: Tensor, structure: TransformerStructure, has_circuit: bool
) -> StreamLayout:
    """Assign the columns of `embedding` to the stream's contents."""
    width = embedding.shape[1]
    attention = structure.attention_branches[0]
    order = torch.arange(width, device=embedding.device)
    position_count = 0
    if structure.learned_positions is not None or structure.fixed_positions is not None:
        limit = min(config.MAX_POSITION_FEATURES, attention.head_dim)
        position_count = min(int(config.MAX_POSITION_FRACTION * width), limit) // 2 * 2
    if structure.fixed_positions is not None:
        variation = to_compute_dtype(structure.fixed_positions).diff(dim=0).square().sum(0)
        order = variation.argsort(descending=True)
    previous_count = 0
    if has_circuit:
        limit = min(config.MAX_PREVIOUS_TOKEN_FEATURES, len(attention.value.rows))
        previous_count = min(int(config.PREVIOUS_TOKEN_FRACTION * width), limit)
    token_count = width - position_count - previous_count - 2
    # Fixed sinusoids are slowest in the last coordinates, which must not vary with the position.
    position, token, previous, unigram, constant = order.split(
        [position_count, token_count, previous_count, 1, 1]
    )
    return StreamLayout(constant, unigram, position, previous, token)


def _make_sinusoids(position_count: int, feature_count: int, sequence_length: int) -> Tensor:
    """Return (position_count, feature_count) sinusoids, the slowest of period `sequence_length`."""
    pair_count = feature_count // 2
    ratio = min(2 * math.pi / sequence_length / config.MAX_POSITION_FREQUENCY, 1)
    frequencies = config.MAX_POSITION_FREQUENCY * ratio ** torch.linspace(0, 1, pair_count)
    angles = torch.arange(position_count)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1) / max(pair_count, 1) ** 0.5
