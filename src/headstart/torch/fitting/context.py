"""The inputs that all fitting stages share."""

import math
from dataclasses import dataclass

from headstart.core.arrays import Rng
from headstart.torch.analysis.layout import IGNORE_INDEX
from headstart.torch.analysis.model import ModelAnalysis
from headstart.torch.data.batch import Batch
from headstart.torch.fitting.budget import SampleBudget
from headstart.torch.objective import Objective
from headstart.torch.options import Options
from headstart.torch.transaction import ParameterTransaction


@dataclass(frozen=True)
class PipelineContext:
    """The results of the stages before planning.

    Attributes:
        options: The validated options.
        analysis: The model's structure, and the runner that calls it.
        objective: The head and the loss.
        budget: The number of rows for each stage.
        transaction: Records every write.
        rng: This rank's generator, which the stages advance in order.
    """

    options: Options
    analysis: ModelAnalysis
    objective: Objective
    budget: SampleBudget
    transaction: ParameterTransaction
    rng: Rng

    def compute_loss(self, batches: list[Batch]) -> float:
        """Return the mean loss of the model's current weights, without dropout.

        Args:
            batches: The rows to evaluate. A batch whose labels are all ignored does not count.
        """
        total = 0.0
        row_count = 0
        for batch in batches:
            loss = self.objective.compute_loss(self.analysis.runner, batch)
            if not (math.isnan(loss) and batch.target_count and (batch.y == IGNORE_INDEX).all()):
                total += loss * batch.row_count
                row_count += batch.row_count
        return total / row_count if row_count else math.nan
