"""What the model is fitted to: its loss, its heads and their targets."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from headstart.core.arrays import to_float64
from headstart.core.losses import Loss, Task, get_loss
from headstart.core.targets import Targets
from headstart.torch.analysis.head_features import compute_head_features
from headstart.torch.analysis.outputs import OutputSpec
from headstart.torch.analysis.tape import LossTape, record_tape
from headstart.torch.analysis.task import TargetSummary, check_targets, infer_task
from headstart.torch.data.batch import Batch
from headstart.torch.execution import ModelRunner
from headstart.torch.layers import AffineHandler


class BatchTargets(NamedTuple):
    """The targets of one batch.

    Attributes:
        targets: One for each output row.
        is_labeled: Shape (output_rows,), false where the loss ignores the row.
        is_time_major: The output rows are in the order of a (time, rows) grid.
    """

    targets: Targets
    is_labeled: Tensor
    is_time_major: bool


@dataclass(frozen=True)
class Objective(ABC):
    """The fitting stages get all targets and loss values from this class.

    Attributes:
        output: The supervised output.
        task: The kind of the targets, or `None` if the loss is of no known kind.
    """

    output: OutputSpec
    task: Task | None

    # The name of the loss in the report; `None` for the default loss of the task.
    loss_name: ClassVar[str | None] = None

    @property
    def heads(self) -> tuple[AffineHandler, ...]:
        """The output layers that can be fitted to the loss."""
        return self.output.heads

    @property
    def head(self) -> AffineHandler | None:
        """The only output layer, if there is exactly one that produces the logits."""
        return self.output.head

    @property
    def has_closed_form(self) -> bool:
        """Whether `head` can be solved from `compute_head_features`, without gradients."""
        return self.head is not None

    @property
    def is_separable(self) -> bool:
        """Whether the loss is a sum over rows that heads can be fitted to from zero weights."""
        return False

    @abstractmethod
    def evaluate_loss(self, runner: ModelRunner, batch: Batch) -> Tensor:
        """Run the model on `batch` with `runner`, and return the scalar loss with its graph."""

    @abstractmethod
    def read_targets(self, runner: ModelRunner, batch: Batch) -> BatchTargets | None:
        """Return the targets of `batch`, or `None`. It may run the model with `runner`."""

    @abstractmethod
    def compute_head_features(self, runner: ModelRunner, batch: Batch) -> tuple[Tensor, Targets]:
        """Run the backbone and return the problem of the head. Requires `has_closed_form`.

        Args:
            runner: Calls the model.
            batch: The rows to run.

        Returns:
            Features of shape (labeled_rows, in_features), and their targets. Continuous targets
            are the values that the head itself must output.
        """

    @abstractmethod
    def compute_baseline_loss(self, runner: ModelRunner, batch: Batch) -> float:
        """Return the loss on `batch` of the best constant prediction, using `runner`."""

    def fit_constant_outputs(
        self, runner: ModelRunner, batch: Batch
    ) -> dict[AffineHandler, Tensor]:
        """Return each head's best constant output on `batch`, if the loss has no closed form.

        The outputs have the shape (out_features,). It may run the model with `runner`.
        """
        return {}

    def check_targets(self, summary: TargetSummary) -> None:  # noqa: B027
        """Raise `ValueError` unless the targets that `summary` describes are valid for the loss."""

    def compute_loss(self, runner: ModelRunner, batch: Batch) -> float:
        """Run the model on `batch` with `runner`, and return its loss."""
        return float(self.evaluate_loss(runner, batch).detach())

    def record_tape(
        self, runner: ModelRunner, batch: Batch, heads: Sequence[AffineHandler]
    ) -> LossTape:
        """Run the model once, and return its loss as a function of some heads.

        Args:
            runner: Calls the model.
            batch: The rows to run.
            heads: Some of `self.heads`.
        """
        frozen = [] if runner.enables_gradients else list(runner.model.parameters())
        return record_tape(lambda: self.evaluate_loss(runner, batch), heads, frozen)


@dataclass(frozen=True)
class SupervisedObjective(Objective):
    """The default loss of a task, on one output of the model and `y`.

    Attributes:
        target_range: Continuous targets are clamped to these bounds, each of shape
            (out_features,), before layers are fitted to them. The loss is not affected.
    """

    task: Task
    target_range: tuple[Tensor, Tensor] | None = None

    @property
    def loss(self) -> Loss:
        """The loss of the output."""
        return get_loss(self.task, self.output.layout.out_features)

    def check_targets(self, summary: TargetSummary) -> None:
        check_targets(summary, self.output.layout, self.task)

    def encode_targets(self, y: Tensor, reference: Tensor) -> tuple[Targets, Tensor]:
        """Convert `y` to one target for each output row.

        Args:
            y: The targets of a batch, as the user passed them.
            reference: Gives the device, and the dtype of continuous targets.

        Returns:
            The targets, and a mask of shape (output_rows,) that is false where they are ignored.
        """
        return self.output.layout.encode_targets(y, self.task, reference)

    def read_targets(self, runner: ModelRunner, batch: Batch) -> BatchTargets:
        targets, is_labeled = self.encode_targets(batch.y, runner.compute_reference)
        if self.target_range is not None:
            targets = replace(targets, values=targets.values.clamp(*self.target_range))
        return BatchTargets(targets, is_labeled, batch.is_y_time_major)

    def compute_head_features(self, runner: ModelRunner, batch: Batch) -> tuple[Tensor, Targets]:
        targets, is_labeled, _ = self.read_targets(runner, batch)
        return compute_head_features(self.output, runner, batch, targets, is_labeled)

    def align_predictions(self, result: Any, y: Tensor) -> tuple[Tensor, Targets]:
        """Pair the labeled output rows with their targets. Gradients are preserved.

        Args:
            result: The return value of `forward` for a batch.
            y: The targets of that batch.

        Returns:
            The loss's input, with shape (labeled_rows, out_features), and its targets. The input
            is the prediction itself for regression, and its logits otherwise.
        """
        if self.loss.is_regression:
            predictions = self.output.flatten_prediction(result)
        else:
            predictions = self.output.compute_logits(result)
        targets, is_labeled = self.encode_targets(y, predictions)
        if self.loss.is_regression or is_labeled.all():
            return predictions, targets
        return predictions[is_labeled], targets[is_labeled]

    def evaluate_loss(self, runner: ModelRunner, batch: Batch) -> Tensor:
        predictions, targets = self.align_predictions(runner.run_batch(batch), batch.y)
        if self.loss.is_regression:
            # The squares of unscaled targets can overflow float32.
            return (to_float64(predictions) - to_float64(targets.values)).square().mean()
        return self.loss.compute_loss(predictions, targets.values)

    def compute_baseline_loss(self, runner: ModelRunner, batch: Batch) -> float:
        reference = runner.compute_reference
        targets, is_labeled = self.encode_targets(batch.y, reference)
        return float(self.loss.compute_baseline_loss(targets.values[is_labeled], reference))


@dataclass(frozen=True)
class CountObjective(SupervisedObjective):
    """Counts, for which the output may be the count itself or, for a Poisson loss, its logarithm.

    The model is fitted to `log(1 + y)`. That is close to the log rate, and it lies between a random
    initialization's output and the count, so it harms neither loss.
    """

    loss_name = "Poisson loss"

    def read_targets(self, runner: ModelRunner, batch: Batch) -> BatchTargets:
        return super().read_targets(runner, batch.map_targets(torch.log1p))

    def evaluate_loss(self, runner: ModelRunner, batch: Batch) -> Tensor:
        predictions, targets = self.align_predictions(runner.run_batch(batch), batch.y)
        return torch.nn.functional.poisson_nll_loss(predictions, targets.values, full=True)

    def compute_baseline_loss(self, runner: ModelRunner, batch: Batch) -> float:
        counts = self.encode_targets(batch.y, runner.compute_reference)[0].values
        rates = counts.mean(0).expand_as(counts)
        return float(torch.nn.functional.poisson_nll_loss(rates, counts, False, full=True))


def build_objective(
    output: OutputSpec, summary: TargetSummary, task: Task | None
) -> SupervisedObjective:
    """Choose the default loss, and validate the targets against it.

    Args:
        output: The supervised output.
        summary: Describes the targets.
        task: The user's `task=`, or `None` to infer it.
    """
    if task is None:
        task = infer_task(summary, output.layout, output.activation)
    objective = SupervisedObjective(output, task)
    objective.check_targets(summary)
    return objective
