"""Token features from the singular vectors of a sparse co-occurrence matrix."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from headstart.torch.language import config
from headstart.torch.language.cooccurrence import Cooccurrence
from headstart.torch.language.sampling import DeviceSampler

# Bounds each (tokens, rank) matrix of the decomposition: 100 MB in float32.
_MAX_BASIS_ELEMENTS = 25_000_000
# Extra vectors and multiplications of the randomized method (Halko, Martinsson and Tropp, 2011).
_OVERSAMPLING = 16
_POWER_ITERATIONS = 2
_MIN_SQUARED_NORM = 1e-12


@dataclass(frozen=True)
class _NeighborBlock:
    """The matrix `diag(row_scale) @ counts @ diag(column_scale)`, for one signed offset.

    Attributes:
        counts: Sparse, shape (token_count, token_count), with a token in each row.
        transposed: The same matrix, transposed.
    """

    counts: Tensor
    transposed: Tensor
    row_scale: Tensor
    column_scale: Tensor

    def apply_gram(self, x: Tensor) -> Tensor:
        """Multiply `x` of shape (token_count, rank) by the block times its transpose."""
        by_neighbor = self.transposed @ (x * self.row_scale[:, None])
        by_neighbor *= self.column_scale[:, None] ** 2
        return (self.counts @ by_neighbor).mul_(self.row_scale[:, None])


def compute_token_features(
    cooccurrence: Cooccurrence, feature_count: int, sampler: DeviceSampler
) -> Tensor:
    """Give tokens with similar neighbors similar features.

    Each token is described by the square roots of its neighbors' conditional frequencies, on both
    sides. The features are the leading principal components of those descriptions, plus noise.
    The rarer a token, the more of it is noise; one that never occurs is all noise.

    Args:
        cooccurrence: The counts.
        feature_count: The number of features.
        sampler: Gives the dtype and device of the result.

    Returns:
        Rows of unit norm, shape (vocab_size, feature_count), leading components first.
    """
    counts = cooccurrence.token_counts.float()
    seen = counts.nonzero()[:, 0]
    features = normalize(sampler.sample_normal(len(counts), feature_count), dim=1)
    rank = min(feature_count, len(seen) - 1, _MAX_BASIS_ELEMENTS // max(len(seen), 1))
    if rank < 1:
        return features
    components = _compute_components(cooccurrence, seen, rank, sampler).to(features)
    reliability = counts / (counts + config.FEATURE_PSEUDO_COUNT)
    signal_variance = ((1 - config.FEATURE_NOISE**2) * reliability).to(features)[:, None]
    seen = seen.to(features.device)
    features *= (1 - signal_variance).sqrt()
    features[seen, :rank] += signal_variance[seen].sqrt() * normalize(components, dim=1)
    return features.div_(features.norm(dim=1, keepdim=True))


def compute_rotated_features(
    cooccurrence: Cooccurrence, feature_count: int, sampler: DeviceSampler
) -> Tensor:
    """Return `compute_token_features` in a random basis, so that all columns vary equally."""
    features = compute_token_features(cooccurrence, feature_count, sampler)
    return features @ sampler.sample_orthogonal(feature_count, feature_count)


def compute_pair_covariance(cooccurrence: Cooccurrence, features: Tensor, offset: int) -> Tensor:
    """Relate the features of a token to those of the token `offset` positions later.

    Args:
        cooccurrence: The counts.
        features: Shape (vocab_size, feature_count).
        offset: Negative for an earlier token.

    Returns:
        Shape (feature_count, feature_count), with the current token along the rows. Frequent
        tokens are downweighted, so that they do not determine every direction.
    """
    first, second, counts = cooccurrence.get_pairs(abs(offset))
    frequencies = cooccurrence.compute_frequencies()
    weights = frequencies**-0.25
    values = counts / counts.sum().clamp(min=1) * weights[first] * weights[second]
    x = features.to(values)
    mean = (frequencies * weights) @ x
    covariance = x.T @ (_make_csr(first, second, values, len(x)) @ x) - mean.outer(mean)
    return (covariance if offset > 0 else covariance.T).to(features)


def _compute_components(
    cooccurrence: Cooccurrence, seen: Tensor, rank: int, sampler: DeviceSampler
) -> Tensor:
    """Return (len(seen), rank) principal components of the tokens whose ids are in `seen`."""
    frequencies = cooccurrence.compute_frequencies()[seen]
    blocks, squared_norms = _build_blocks(cooccurrence, seen, frequencies)
    weights = (frequencies**config.TOKEN_WEIGHT_EXPONENT)[:, None]
    row_scale = weights * squared_norms.clamp(min=_MIN_SQUARED_NORM).rsqrt()[:, None]
    mean_direction = normalize(weights, dim=0)

    def center(x: Tensor) -> Tensor:
        return x.addmm_(mean_direction, mean_direction.T @ x, alpha=-1)

    def apply_gram(x: Tensor) -> Tensor:
        scaled = center(x.clone()).mul_(row_scale)
        total = torch.zeros_like(scaled)
        for block in blocks:
            total += block.apply_gram(scaled)
        return center(total.mul_(row_scale))

    basis = sampler.sample_normal(len(seen), min(rank + _OVERSAMPLING, len(seen))).to(weights)
    for _ in range(_POWER_ITERATIONS):
        basis = torch.linalg.qr(apply_gram(basis))[0].contiguous()
    eigenvalues, eigenvectors = torch.linalg.eigh((basis.T @ apply_gram(basis)).double())
    scale = eigenvalues.clamp(min=0) ** (config.SINGULAR_VALUE_EXPONENT / 2)
    return basis @ (eigenvectors * scale).flip(1)[:, :rank].to(basis)


def _build_blocks(
    cooccurrence: Cooccurrence, seen: Tensor, frequencies: Tensor
) -> tuple[list[_NeighborBlock], Tensor]:
    """Return a block for each signed offset, and the squared norm of each row of all blocks.

    Args:
        seen: The sorted ids of the tokens that occur, shape (token_count,).
        frequencies: Of those tokens.
    """
    size = len(seen)
    compact_ids = cooccurrence.token_counts.bool().cumsum(0) - 1
    column_scale = frequencies**-config.NEIGHBOR_EXPONENT
    squared_norms = torch.zeros_like(frequencies)
    blocks = []
    for offset, weight in enumerate(config.OFFSET_WEIGHTS, 1):
        first, second, counts = cooccurrence.get_pairs(offset)
        first = compact_ids[first]
        second = compact_ids[second]
        values = counts**config.FREQUENCY_EXPONENT
        order = second.argsort(stable=True)
        forward = _make_csr(first, second, values, size)
        backward = _make_csr(second[order], first[order], values[order], size)
        sides = (first, second, forward, backward), (second, first, backward, forward)
        for tokens, neighbors, matrix, transposed in sides:
            totals = torch.zeros_like(frequencies).index_put_((tokens,), counts, accumulate=True)
            row_scale = weight * totals.clamp(min=1) ** -config.FREQUENCY_EXPONENT
            squares = (values * row_scale[tokens] * column_scale[neighbors]) ** 2
            squared_norms.index_put_((tokens,), squares, accumulate=True)
            blocks.append(_NeighborBlock(matrix, transposed, row_scale, column_scale))
    return blocks, squared_norms


def _make_csr(sorted_rows: Tensor, columns: Tensor, values: Tensor, size: int) -> Tensor:
    """Build a (size, size) matrix in compressed sparse rows from entries in row order."""
    boundaries = torch.arange(size + 1, device=values.device)
    row_starts = torch.searchsorted(sorted_rows, boundaries).int()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return torch.sparse_csr_tensor(
            row_starts, columns.int(), values, (size, size), check_invariants=False
        )
