"""Sample rows on each rank, in proportion to the size of its shard."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest
from operator import add, or_

from headstart.core.arrays import Rng
from headstart.torch.analysis.task import TargetSummary
from headstart.torch.data.batch import Batch
from headstart.torch.data.sources import DataSource
from headstart.torch.distributed import Communicator
from headstart.torch.fitting.budget import SampleBudget

# Smaller data sets would leave too few held-out rows to decide on, and are verified on all rows.
_MIN_ROWS_FOR_HOLDOUT = 96


@dataclass(frozen=True)
class Shard:
    """This rank's part of the data.

    Attributes:
        source: Its rows, after `sample_rows`.
        fraction: Its row count divided by that of all ranks.
    """

    source: DataSource
    fraction: float

    def scale_row_count(self, total_rows: int) -> int:
        """Return this rank's part of a row count, rounded up.

        Args:
            total_rows: The count over all ranks.
        """
        return math.ceil(total_rows * self.fraction)

    def iter_batches(self, total_rows: int, batch_size: int) -> Iterator[Batch]:
        """Yield this rank's part of a random sample.

        Args:
            total_rows: The size of the sample over all ranks.
            batch_size: The approximate number of rows in a batch.
        """
        if self.fraction:
            yield from self.source.iter_batches(self.scale_row_count(total_rows), batch_size)


@dataclass(frozen=True)
class Sample:
    """The rows that this rank contributes.

    Attributes:
        shard: The source of further rows, for the head.
        batches: This rank's rows for the backbone.
        held_out_batches: This rank's rows for verification, which no layer is fitted on.
        target_summary: Describes the targets that all ranks have read.
    """

    shard: Shard
    batches: list[Batch]
    held_out_batches: list[Batch]
    target_summary: TargetSummary


def draw_sample(
    source: DataSource,
    budget: SampleBudget,
    is_batch_divisible: bool,
    holds_out: bool,
    communicator: Communicator,
    rng: Rng,
) -> Sample:
    """Read the data and draw the backbone's rows. All ranks must call this.

    Args:
        source: This rank's data, not yet sampled.
        budget: The number of rows for each stage.
        is_batch_divisible: The model accepts any selection of rows as a batch.
        holds_out: Reserve rows for verification, if the data is large enough.
        communicator: Exchanges row counts and target summaries.
        rng: Chooses the rows.
    """
    held_out_rows = budget.evaluation_rows if holds_out else 0
    fitted_rows = max(budget.sample_rows, budget.head_rows, budget.text_rows)
    source.sample_rows(fitted_rows + held_out_rows, is_batch_divisible, rng)
    total_rows = sum(communicator.all_gather(source.row_count))
    shard = Shard(source, source.row_count / total_rows)
    held_out_batches = []
    if holds_out and shard.fraction and total_rows >= _MIN_ROWS_FOR_HOLDOUT:
        held_out_batches = source.hold_out_batches(shard.scale_row_count(held_out_rows))
    batch_size = shard.scale_row_count(budget.backbone_rows)
    batches = list(shard.iter_batches(budget.sample_rows, batch_size))
    targets = source.get_cached_targets() or [batch.y for batch in batches + held_out_batches]
    local_summary = reduce(or_, map(TargetSummary.from_targets, targets), TargetSummary())
    summary = reduce(or_, communicator.all_gather(local_summary))
    return Sample(shard, batches, held_out_batches, summary)


def gather_batches(batches: list[Batch], communicator: Communicator) -> list[Batch]:
    """Send rows to the leader. All ranks must call this.

    Args:
        batches: This rank's rows.
        communicator: Transfers them.

    Returns:
        On the leader, all batches, interleaved because shards may contain different classes.
        On other ranks, an empty list.
    """
    batches_by_rank = communicator.reduce([batches], add) or []
    return [
        batch for group in zip_longest(*batches_by_rank) for batch in group if batch is not None
    ]
