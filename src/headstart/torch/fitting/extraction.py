"""Compute the head's features batch by batch, without running the backbone on padding."""

import math

import numpy as np
import torch

from headstart.core.arrays import Rng
from headstart.torch.analysis.model import TRACE_ROWS
from headstart.torch.data.batch import Batch
from headstart.torch.execution import ModelRunner
from headstart.torch.fitting.statistics import HeadStatistics, concatenate_statistics
from headstart.torch.objective import Objective

# The number of forward passes whose rows are sorted by length together.
_LENGTH_BUCKET_COUNT = 8
# The relative change in the features that rounding alone can cause, in float32 or better.
_MIN_TRUNCATION_TOLERANCE = 1e-4


class FeatureExtractor:
    """Runs the backbone. Where it is safe, text is bucketed by length and its padding truncated.

    Attributes:
        input_batch_size: The number of rows that `extract_features` should receive.
    """

    def __init__(
        self,
        objective: Objective,
        runner: ModelRunner,
        test_batch: Batch | None,
        batch_size: int,
        rng: Rng,
    ) -> None:
        """Test whether the model's features are invariant to truncating the padding.

        Args:
            objective: It must have a head.
            runner: Calls the model.
            test_batch: The rows for that test. `None` disables truncation.
            batch_size: The number of rows in one forward pass.
            rng: Shuffles the rows after bucketing.
        """
        self._objective = objective
        self._runner = runner
        self._batch_size = batch_size
        self._rng = rng
        self._truncates = test_batch is not None and self._is_truncation_invariant(test_batch)
        self.input_batch_size = batch_size * _LENGTH_BUCKET_COUNT if self._truncates else batch_size

    def extract_features(self, batch: Batch) -> HeadStatistics:
        """Return features of shape (labeled_rows, in_features) and their targets.

        Args:
            batch: About `input_batch_size` rows.
        """
        if not self._truncates or (lengths := _compute_sequence_lengths(batch)) is None:
            return self._run_backbone(batch)
        buckets = np.array_split(lengths.argsort(), math.ceil(batch.row_count / self._batch_size))
        parts = [
            self._run_backbone(_truncate_padding(batch.select_rows(bucket), lengths[bucket].max()))
            for bucket in buckets
        ]
        merged = concatenate_statistics(parts)
        # Only the leading rows are stored, so they must not be the shortest.
        order = torch.from_numpy(self._rng.permutation(merged.row_count))
        return HeadStatistics(merged.features[order], merged.targets[order])

    def _run_backbone(self, batch: Batch) -> HeadStatistics:
        return HeadStatistics(*self._objective.compute_head_features(self._runner, batch))

    def _is_truncation_invariant(self, batch: Batch) -> bool:
        """Test the shortest rows: some models pool or flatten all positions despite the mask."""
        mask = batch.attention_mask
        lengths = _compute_sequence_lengths(batch)
        if mask is None or lengths is None:
            return False
        row_indices = lengths.argsort()[:TRACE_ROWS]
        max_length = lengths[row_indices].max()
        if max_length == mask.shape[1]:
            return False
        shortest_rows = batch.select_rows(row_indices)
        try:
            actual = self._run_backbone(_truncate_padding(shortest_rows, max_length)).features
        except (RuntimeError, ValueError, IndexError):
            return False
        expected = self._run_backbone(shortest_rows).features
        epsilon = torch.finfo(self._runner.reference_parameter.dtype).eps
        tolerance = max(_MIN_TRUNCATION_TOLERANCE, 2 * epsilon)
        return actual.shape == expected.shape and bool(
            (actual - expected).norm() < tolerance * expected.norm()
        )


def _compute_sequence_lengths(batch: Batch) -> np.ndarray | None:
    """Return the lengths without trailing padding, of shape (rows,).

    The result is `None` unless the batch has an attention mask and no per-position targets.
    """
    mask = batch.attention_mask
    if mask is None or batch.y.shape[:2] == mask.shape:
        return None
    one_based_positions = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    return ((mask != 0) * one_based_positions).amax(1).clamp(min=1).cpu().numpy()


def _truncate_padding(batch: Batch, length: int) -> Batch:
    """Truncate axis 1 to `length` in each input whose leading axes match the attention mask."""
    mask = batch.attention_mask
    assert mask is not None
    return batch.map_inputs(
        lambda tensor: tensor[:, :length].contiguous() if tensor.shape[:2] == mask.shape else tensor
    )
