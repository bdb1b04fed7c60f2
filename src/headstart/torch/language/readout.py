"""Orient the head, so that the embedding alone gives bigram predictions."""

import torch
from torch import Tensor

from headstart.torch.language.cooccurrence import Cooccurrence
from headstart.torch.language.sampling import DeviceSampler
from headstart.torch.language.spectral import compute_pair_covariance
from headstart.torch.language.tokens import TextModel


def align_readout(
    text_model: TextModel,
    has_final_gain: bool,
    cooccurrence: Cooccurrence,
    features: Tensor,
    sampler: DeviceSampler,
) -> tuple[Tensor, Tensor]:
    """Choose the readout with which a token's own features best predict the next token.

    With the identity, the model would predict each token to repeat. An untied head can apply any
    rotation, so this is an orthogonal Procrustes problem. A tied head can only change signs, in
    the gain before it, so the features are rotated to where that suffices.

    Args:
        text_model: The embedding and the head.
        has_final_gain: A gain that can be written precedes the head.
        cooccurrence: The counts.
        features: Shape (vocab_size, feature_count).
        sampler: Draws a rotation.

    Returns:
        The rotated features, and an orthogonal (feature_count, feature_count) readout. The head
        should score a token by the product of the hidden state with `features @ readout`.
    """
    size = features.shape[1]
    covariance = compute_pair_covariance(cooccurrence, features, offset=1)
    if not text_model.is_tied:
        left, _, right = torch.linalg.svd(covariance)
        return features, (left @ right).T
    eigenvalues, basis = torch.linalg.eigh(covariance + covariance.T)
    negative_count = int((eigenvalues < 0).sum()) if has_final_gain else 0
    counts = negative_count, size - negative_count
    # Mixing the axes of each sign equalizes the variances of the coordinates.
    rotation = torch.block_diag(*(sampler.sample_orthogonal(count, count) for count in counts))
    signs = features.new_ones(size)
    signs[:negative_count] = -1
    return features @ (basis @ rotation), signs.diag()
