"""The statistics that the head is solved from, accumulated over batches and ranks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import torch
from torch import Tensor

from headstart.core.arrays import Rng, make_identity, sample_normal
from headstart.core.logistic import compute_prior_logits
from headstart.core.moments import Moments
from headstart.core.targets import Targets

# Moments are computed over blocks of at least this many rows, because each merge costs
# O(in_features²) in float64.
_MOMENT_BLOCK_ROWS = 8192


@dataclass(frozen=True)
class HeadStatistics:
    """The head's features and targets, in bounded memory.

    Attributes:
        features: Shape (stored_rows, in_features), the first rows of a random sample.
        targets: One for each row of `features`.
        moments: Of all rows, stored or not; `None` if `in_features` is too large.
    """

    features: Tensor
    targets: Targets
    moments: Moments | None = None

    @property
    def row_count(self) -> int:
        """The number of rows that a solution is based on."""
        return self.moments.row_count if self.moments else len(self.targets)

    def compute_constant_logits(self) -> Tensor:
        """Return the best output that ignores the features, with shape (out_features,)."""
        loss = self.targets.loss
        mean = (
            self.moments.y_mean if self.moments else self.targets.to_matrix(self.features).mean(0)
        )
        if not loss.is_regression:
            mean = compute_prior_logits(mean, self.row_count, loss)[1]
        return mean.to(self.features.dtype).to(self.features.device)

    def mask_features(self, is_used: Tensor) -> "HeadStatistics":
        """Return the statistics with some features set to zero, which then get no weight.

        Args:
            is_used: Shape (in_features,).
        """
        moments = self.moments
        if moments is not None:
            mask = is_used.to(moments.xx.device)
            moments = replace(
                moments,
                x_mean=moments.x_mean * mask,
                xx=moments.xx * mask * mask[:, None],
                xy=moments.xy * mask[:, None],
            )
        return HeadStatistics(self.features * is_used, self.targets, moments)

    def add_gaussian_noise(self, noise_variance: float, rng: Rng) -> "HeadStatistics":
        """Return the statistics of the features plus isotropic noise.

        Args:
            noise_variance: Relative to the mean squared feature.
            rng: Draws the noise for the stored rows. The moments get its expectation.
        """
        features = self.features
        moments = self.moments
        variance = noise_variance * features.square().mean()
        if moments is not None:
            identity = make_identity(features.shape[1], moments.xx)
            noise_gram = moments.row_count * float(variance) * identity
            moments = replace(moments, xx=moments.xx + noise_gram)
        noise = variance.sqrt() * sample_normal(rng, features.shape, features)
        return HeadStatistics(features + noise, self.targets, moments)


def accumulate_statistics(
    batches: Iterable[HeadStatistics], max_stored_rows: int, uses_moments: bool
) -> HeadStatistics | None:
    """Reduce a stream of features, or return `None` if it has no rows.

    Args:
        batches: The features and targets of each batch, without moments.
        max_stored_rows: The number of leading rows to store.
        uses_moments: Accumulate the moments of all rows.
    """
    total = None
    for block in _iter_blocks(batches):
        if uses_moments:
            block = replace(block, moments=Moments.from_batch(block.features, block.targets))
        merged = block if total is None else concatenate_statistics([total, block])
        total = HeadStatistics(
            merged.features[:max_stored_rows], merged.targets[:max_stored_rows], merged.moments
        )
    return total


def merge_statistics(
    first: HeadStatistics | None, second: HeadStatistics | None
) -> HeadStatistics | None:
    """Combine the statistics of two ranks.

    Args:
        first: `None` if the rank has no labeled rows.
        second: Likewise. Its stored rows follow those of `first`.
    """
    parts = [part for part in (first, second) if part is not None]
    return concatenate_statistics(parts) if parts else None


def concatenate_statistics(parts: list[HeadStatistics]) -> HeadStatistics:
    """Concatenate the stored rows and add the moments.

    Args:
        parts: At least one. Either all have moments or none has.
    """
    if len(parts) == 1:
        return parts[0]
    moments = [part.moments for part in parts if part.moments is not None]
    target_values = torch.cat([part.targets.values for part in parts])
    return HeadStatistics(
        features=torch.cat([part.features for part in parts]),
        targets=replace(parts[0].targets, values=target_values),
        moments=reduce(add, moments) if moments else None,
    )


def _iter_blocks(batches: Iterable[HeadStatistics]) -> Iterator[HeadStatistics]:
    """Check that the features are finite, and regroup them into non-empty blocks."""
    parts: list[HeadStatistics] = []
    for batch in batches:
        if not batch.features.abs().sum(1).isfinite().all():
            raise ValueError(
                "The model's hidden layers output NaN or infinity on this data. "
                "Standardize the inputs, or check the weights of the layers that were kept."
            )
        if batch.row_count:
            parts.append(batch)
        if sum(part.row_count for part in parts) >= _MOMENT_BLOCK_ROWS:
            yield concatenate_statistics(parts)
            parts = []
    if parts:
        yield concatenate_statistics(parts)
