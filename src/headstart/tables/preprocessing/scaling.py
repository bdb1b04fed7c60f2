"""Scaling of numeric features that is robust to outliers and to any unit."""

from dataclasses import dataclass
from typing import Self

import numpy as np

# In median absolute deviations (MAD) from the median. Values beyond the maximum are clipped. A
# feature that cannot be expanded is clipped sooner, so that outliers do not compress the rest.
_HEAVY_TAIL_DEVIATION = 16.0
_MAX_DEVIATION = 1e6
_MAX_UNEXPANDED_DEVIATION = 100
_MIN_MAD = 1e-300

# In the units of the scaled feature, whose RMS and largest training value are at most these.
_TARGET_RMS = 0.75
_MAX_ABS = 4.5
# The limit of the softsign features. Stored models depend on it.
_SOFTSIGN_MAX_ABS = 1.5


@dataclass(frozen=True)
class RobustScaler:
    """Maps each numeric feature x to v = clip((x − center) · gain, lower_bound, upper_bound).

    A heavy-tailed feature also yields the softsign v / (|v| + softsign_scale), which resolves the
    values near the median that the tail compresses.

    Attributes:
        center: The medians, shape (feature_count,).
        gain: Shape (feature_count,).
        lower_bound: Shape (feature_count,).
        upper_bound: Shape (feature_count,).
        heavy_tail_indices: The features that get a softsign, shape (heavy_tail_count,).
        softsign_scale: One MAD in scaled units, shape (heavy_tail_count,).
    """

    center: np.ndarray
    gain: np.ndarray
    lower_bound: np.ndarray
    upper_bound: np.ndarray
    heavy_tail_indices: np.ndarray
    softsign_scale: np.ndarray

    @classmethod
    def fit(
        cls,
        samples: np.ndarray,
        minimums: np.ndarray,
        maximums: np.ndarray,
        *,
        expand: bool,
        incremental: bool,
    ) -> Self:
        """Estimate each feature's center, scale and bounds.

        Args:
            samples: Some of the rows, shape (row_count, feature_count), with NaN where missing.
            minimums: The minimum over all rows, shape (feature_count,).
            maximums: The maximum over all rows, shape (feature_count,).
            expand: Whether heavy-tailed features get a softsign.
            incremental: Whether more rows will follow, which widens the bounds.
        """
        center = _compute_medians(samples)
        max_distance = np.nan_to_num(np.fmax(maximums - center, center - minimums))
        distances = abs(samples - center)
        # Ties with the median are excluded, so that a mostly zero feature has a scale too.
        mad = _compute_medians(np.where(distances > 0, distances, np.nan))
        mad = np.where(mad > 0, mad, max_distance)
        mad = np.where(mad > _MIN_MAD, mad, np.maximum(abs(center), 1))

        # From here on, everything is in MADs.
        max_deviation = np.minimum(max_distance / mad, _MAX_DEVIATION)
        heavy_tail_indices = np.flatnonzero((max_deviation > _HEAVY_TAIL_DEVIATION) & expand)
        if not expand:
            max_deviation = np.minimum(max_deviation, _MAX_UNEXPANDED_DEVIATION)
        deviations = np.nan_to_num(distances / mad).clip(0, max_deviation)
        present_counts = np.maximum((distances >= 0).sum(axis=0), 1)
        rms = np.sqrt((deviations**2).sum(axis=0) / present_counts)
        scale = np.maximum(np.maximum(rms, 1) / _TARGET_RMS, max_deviation / _MAX_ABS)
        scale[heavy_tail_indices] *= 2  # The column's influence is shared by two features.

        lowest = np.nan_to_num((minimums - center) / mad).clip(-max_deviation, max_deviation)
        highest = np.nan_to_num((maximums - center) / mad).clip(-max_deviation, max_deviation)
        # Later values may exceed the training range by half its width, or more after one batch.
        margin = (highest - lowest) / 2 + _MAX_ABS * scale * incremental
        return cls(
            center=center,
            gain=1 / (mad * scale),
            lower_bound=(lowest - margin) / scale,
            upper_bound=(highest + margin) / scale,
            heavy_tail_indices=heavy_tail_indices,
            softsign_scale=(1 / scale[heavy_tail_indices]).astype(np.float32),
        )

    def compute_training_range(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each feature's smallest and largest scaled value, unless `fit` was incremental."""
        margin = (self.upper_bound - self.lower_bound) / 4
        return self.lower_bound + margin, self.upper_bound - margin

    def transform(self, numbers: np.ndarray, out: np.ndarray) -> None:
        """Scale in float64, so that neither a large offset nor a tiny unit loses precision.

        Args:
            numbers: Shape (row_count, feature_count). NaN is preserved.
            out: Receives the result, of the same shape.
        """
        scaled = numbers - self.center
        scaled *= self.gain
        np.maximum(scaled, self.lower_bound, out=scaled)
        np.minimum(scaled, self.upper_bound, out=out)

    def apply_softsign(self, scaled: np.ndarray, out: np.ndarray) -> None:
        """Compute the second feature of each heavy-tailed one.

        Args:
            scaled: Scaled numbers, shape (feature_count or more, row_count).
            out: Receives the result, shape (heavy_tail_count, row_count).
        """
        heavy_tailed = scaled[self.heavy_tail_indices]
        np.divide(heavy_tailed, abs(heavy_tailed) + self.softsign_scale[:, None], out=out)
        out *= _SOFTSIGN_MAX_ABS


def _compute_medians(samples: np.ndarray) -> np.ndarray:
    """Return each column's lower median ignoring NaN, or 0. Far faster than `np.nanmedian`."""
    sorted_samples = np.sort(samples, axis=0)
    median_indices = np.maximum((~np.isnan(sorted_samples)).sum(axis=0) - 1, 0) // 2
    return np.nan_to_num(sorted_samples[median_indices, np.arange(samples.shape[1])])
