"""`auto`'s rules for embeddings."""

from headstart.core.arrays import (
    Array,
    Rng,
    clamp_max,
    clamp_min,
    get_namespace,
    sample_normal,
    segment_sum,
)
from headstart.core.linalg import compute_pooled_std, normalize_rows, sample_orthogonal
from headstart.methods.auto import config
from headstart.methods.contexts import EmbeddingContext


def init_embedding(context: EmbeddingContext, rng: Rng) -> Array:
    """Return noise plus each token's mean target.

    Args:
        context: The embedding and its lookups.
        rng: Draws the noise.

    Returns:
        Shape (num_embeddings, embedding_dim).
    """
    xp = get_namespace(context.weight)
    num_embeddings, embedding_dim = context.weight.shape
    token_ids = context.token_ids
    noise = sample_normal(rng, (num_embeddings, embedding_dim), context.weight)
    std = config.TIED_EMBEDDING_STD if context.is_tied else config.TARGET_ACTIVATION_STD
    if context.is_positional:
        return config.POSITION_TO_TOKEN_STD_RATIO * std * noise
    if context.token_features is not None:
        features = context.token_features * (config.COOCCURRENCE_VARIANCE * embedding_dim) ** 0.5
        noise = (1 - config.COOCCURRENCE_VARIANCE) ** 0.5 * noise + features
    counts = segment_sum(token_ids, xp.ones_like(noise[token_ids, :1]), num_embeddings)
    if context.is_tied:
        return std * noise + _encode_frequencies(counts, std * embedding_dim**0.5, noise, rng)
    if context.targets is None or not len(context.targets):
        return std * noise
    sketch = context.targets.compute_sketch(max(embedding_dim // 2, 1), rng, noise)
    sums = segment_sum(token_ids, sketch / compute_pooled_std(sketch), num_embeddings)
    means = sums / (counts + config.TARGET_MEAN_PSEUDO_COUNT)
    basis = sample_orthogonal(rng, sketch.shape[1], embedding_dim, noise)
    encoding = means @ basis * (embedding_dim / sketch.shape[1]) ** 0.5
    weight = config.EMBEDDING_NOISE_STD * noise + encoding
    return weight * (std / xp.sqrt(xp.mean(xp.mean(weight * weight, axis=1)[token_ids])))


def _encode_frequencies(counts: Array, typical_norm: float, weight: Array, rng: Rng) -> Array:
    """Encode log frequencies along one random axis, so that tied logits favor frequent tokens.

    Args:
        counts: Occurrences of each token, shape (num_embeddings, 1).
        typical_norm: The norm of the encoding of a token with the corpus's mean log count.
        weight: Gives the shape, dtype and device of the result.
    """
    xp = get_namespace(weight)
    embedding_dim = weight.shape[1]
    log_counts = xp.log1p(counts)
    mean_log_count = xp.sum(counts * log_counts) / clamp_min(xp.sum(counts), 1.0)
    max_slope = config.MAX_FREQUENCY_SLOPE / embedding_dim**0.5
    slope = clamp_max(typical_norm / clamp_min(mean_log_count, 1.0), max_slope)
    return slope * log_counts * normalize_rows(sample_normal(rng, (1, embedding_dim), weight))
