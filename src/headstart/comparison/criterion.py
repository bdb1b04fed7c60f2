"""The training loss and the test error of a comparison."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from headstart.core.losses import BinaryCrossEntropy, CrossEntropy, Loss, SquaredError, Task
from headstart.torch.analysis.model import analyze_model
from headstart.torch.analysis.task import TargetSummary
from headstart.torch.data.batch import Batch
from headstart.torch.data.conversion import iter_tensors
from headstart.torch.execution import LossFn, ModelRunner
from headstart.torch.objective import SupervisedObjective, build_objective

# PyTorch's kernels for the same losses. With them, a timed step costs the same as in a user's own
# training loop. Any other loss trains through `Loss.compute_loss`.
_NATIVE_LOSS_FUNCTIONS: dict[type[Loss], Callable[[Tensor, Tensor], Tensor]] = {
    BinaryCrossEntropy: functional.binary_cross_entropy_with_logits,
    CrossEntropy: functional.cross_entropy,
    SquaredError: functional.mse_loss,
}
# The exponential of a larger output overflows float32, and that of its negative underflows.
_MAX_STABLE_OUTPUT = 87.0


class DivergenceError(ValueError):
    """A loss raised an error on extreme outputs, as `BCELoss` and `torch.distributions` do."""


@dataclass(frozen=True)
class Criterion:
    """Computes the loss and the error from a model's output.

    Attributes:
        runner: Returns the output of the analyzed model.
        loss_fn: The user's loss or the model's own, or `None` for the default loss of the task.
        objective: Defines the error and the default loss. With `None`, the error is the loss.
    """

    runner: ModelRunner
    loss_fn: LossFn | None
    objective: SupervisedObjective | None

    @property
    def task(self) -> Task | None:
        """The task that defines the error, if there is one."""
        return None if self.objective is None else self.objective.task

    def prepare_batch(self, batch: Batch) -> Batch:
        """Copy `batch` to the model's device and dtype, with its targets if `loss_fn` gets them."""
        return replace(self.runner, loss_fn=self.loss_fn).prepare_batch(batch)

    def compute_loss(self, output: Any, batch: Batch) -> Tensor:
        """Return the differentiable mean loss.

        Args:
            output: The result of the model for `batch`.
            batch: Rows of a result of `prepare_batch`.

        Raises:
            DivergenceError: `loss_fn` rejected an output that is not finite or is very large.
        """
        if self.loss_fn is None:
            assert self.objective is not None
            logits, targets = self.objective.align_predictions(output, batch.y)
            loss = targets.loss
            loss_fn = _NATIVE_LOSS_FUNCTIONS.get(type(loss), loss.compute_loss)
            values = targets.values if loss.is_multiclass else targets.to_matrix(logits)
            return loss_fn(logits, values)
        try:
            return self.loss_fn(output, batch.targets)
        except (RuntimeError, ValueError) as error:
            if all((tensor.abs() < _MAX_STABLE_OUTPUT).all() for tensor in iter_tensors(output)):
                raise
            raise DivergenceError from error

    def evaluate_output(self, output: Any, batch: Batch) -> tuple[float, float, int]:
        """Return the mean loss, the error, and their weight in an average over batches.

        The arguments and exceptions are those of `compute_loss`.
        """
        if self.objective is None:
            loss = float(self.compute_loss(output, batch))
            return loss, loss, batch.row_count
        logits, targets = self.objective.align_predictions(output, batch.y)
        if not len(targets):  # Every label of a batch may be ignored.
            return 0.0, 0.0, 0
        is_default = self.loss_fn is None
        loss = float(
            targets.compute_loss(logits) if is_default else self.compute_loss(output, batch)
        )
        return loss, float(targets.compute_error(logits)), len(targets)


def create_criterion(
    model: nn.Module, train: Batch, test: Batch, task: Task | None, loss_fn: LossFn | None
) -> Criterion:
    """Analyze a model, and choose its loss and its error as `initialize` would choose the loss.

    Args:
        model: Use within `inspection_mode`.
        train: All training rows.
        test: All test rows.
        task: The argument `task` of `compare`.
        loss_fn: The argument `loss` of `compare`.
    """
    analysis = analyze_model(ModelRunner(model, model, loss_fn=loss_fn), train)
    runner = replace(analysis.runner, loss_fn=None)
    loss_fn = analysis.runner.loss_fn
    if loss_fn is not None and task is not None:
        analysis = analyze_model(ModelRunner(model, model), train)
    if analysis.runner.returns_loss:
        return Criterion(runner, loss_fn, objective=None)
    summary = TargetSummary.from_targets(train.y) | TargetSummary.from_targets(test.y)
    return Criterion(runner, loss_fn, build_objective(analysis.output, summary, task))
