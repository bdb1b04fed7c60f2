"""The objective of a loss that the user's code computes."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from headstart.core.lbfgs import iter_lbfgs_points
from headstart.core.targets import Targets
from headstart.torch.analysis.loss_form import LossForm, make_constant_outputs, read_targets
from headstart.torch.analysis.tape import LossTape
from headstart.torch.data.batch import Batch
from headstart.torch.data.conversion import iter_tensors
from headstart.torch.execution import ModelRunner, to_compute_dtype
from headstart.torch.layers import AffineHandler
from headstart.torch.objective import BatchTargets, Objective

# The best constant output has few dimensions, and needs no precision.
_CONSTANT_FIT_STEPS = 8


@dataclass(frozen=True)
class CustomObjective(Objective):
    """`loss=`, `compute_loss=` or the model's own loss. The runner returns its value.

    Attributes:
        form: What its gradient reveals about the loss.
    """

    form: LossForm

    loss_name = "loss"

    @property
    def has_closed_form(self) -> bool:
        return self.form.is_plain

    @property
    def is_separable(self) -> bool:
        return self.form.is_separable

    def evaluate_loss(self, runner: ModelRunner, batch: Batch) -> Tensor:
        return runner.run_batch(batch)

    def read_targets(self, runner: ModelRunner, batch: Batch) -> BatchTargets | None:
        if not self.form.is_separable:
            return None
        tape = self.record_tape(runner, batch, self.heads)
        if not tape.calls:  # The training step skips this batch.
            return None
        if self.form.task is None:
            targets, is_labeled = _compute_pseudo_targets(tape)
        else:
            targets, is_labeled = read_targets(tape, self.form.task)
        call = tape.calls[0]
        grid = call.head.get_output_grid(call.call)
        is_time_major = len(grid) == 2 and grid[0] != batch.row_count == grid[1]
        return BatchTargets(targets, is_labeled, is_time_major)

    def compute_head_features(self, runner: ModelRunner, batch: Batch) -> tuple[Tensor, Targets]:
        assert self.form.task is not None
        tape = self.record_tape(runner, batch, self.heads)
        if not tape.calls:
            head = self.heads[0]
            features = runner.compute_reference.new_empty(0, head.in_features)
            return features, Targets(self.form.task, features[:, 0], head.out_features)
        targets, is_labeled = read_targets(tape, self.form.task)
        row_indices = is_labeled.nonzero()[:, 0]
        call = tape.calls[0]
        return call.head.gather_inputs(call.call, row_indices), targets[row_indices]

    def fit_constant_outputs(
        self, runner: ModelRunner, batch: Batch
    ) -> dict[AffineHandler, Tensor]:
        if self.form.task is not None or not self.form.is_separable:
            return {}
        tape = self.record_tape(runner, batch, self.heads)
        outputs = _fit_constant_outputs(tape) if tape.calls else []
        return {call.head: rows[0] for call, rows in zip(tape.calls, outputs, strict=True)}

    def compute_baseline_loss(self, runner: ModelRunner, batch: Batch) -> float:
        if not self.form.is_separable:
            return math.nan
        tape = self.record_tape(runner, batch, self.heads)
        return float(_replay_rows(tape, _fit_constant_outputs(tape)).detach())


def sum_output_squares(result: Any, targets: Any) -> Tensor:
    """The `loss_fn` for a method that needs no loss: every tensor in `result` is an output."""
    outputs = iter_tensors(vars(result) if hasattr(result, "__dataclass_fields__") else result)
    squares = [to_compute_dtype(x).square().mean() for x in outputs if x.is_floating_point()]
    if not squares:
        raise ValueError("The model returns no floating-point tensor.")
    return sum(squares[1:], squares[0])


def _replay_rows(tape: LossTape, outputs: list[Tensor]) -> Tensor:
    pairs = zip(tape.calls, outputs, strict=True)
    return tape.replay_outputs([call.convert_from_rows(rows) for call, rows in pairs])


def _fit_constant_outputs(tape: LossTape) -> list[Tensor]:
    """Return the best outputs that are equal in all rows, each (output_rows, out_features)."""
    zeros = make_constant_outputs(tape, 0.0)
    sizes = [rows.shape[1] for rows in zeros]

    def expand_point(point: Tensor) -> list[Tensor]:
        return list(map(Tensor.expand_as, point.split(sizes), zeros))

    def evaluate(point: Tensor) -> tuple[float, Tensor]:
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            loss = _replay_rows(tape, expand_point(point))
            return float(loss.detach()), torch.autograd.grad(loss, point, retain_graph=True)[0]

    origin = zeros[0].new_zeros(sum(sizes))
    points = [origin, *islice(iter_lbfgs_points(evaluate, origin), _CONSTANT_FIT_STEPS)]
    return expand_point(points[-1])


def _compute_pseudo_targets(tape: LossTape) -> tuple[Targets, Tensor]:
    """Return the negative gradient at the best constant output, as gradient boosting does.

    The second result, of shape (output_rows,), is false for the rows that the loss ignores.
    """
    gradients = tape.compute_output_gradients(_fit_constant_outputs(tape))
    values = -torch.cat([part for part in gradients if len(part) == len(gradients[0])], 1)
    values = values.nan_to_num(0, 0, 0)
    # A hinge loss has no gradient in the rows that are beyond its margin at the constant.
    zero_gradient = tape.compute_output_gradients(make_constant_outputs(tape, 0.0))[0]
    is_labeled = (values != 0).any(1) | (zero_gradient != 0).any(1)
    return Targets("regression", values, values.shape[1]), is_labeled
