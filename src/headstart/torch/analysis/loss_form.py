"""Identify a loss, and read its targets, from its gradient with respect to the head's output.

At logits z, the gradient of a row is `c * (softmax(z) - one_hot(y))` for cross-entropy,
`c * (sigmoid(z) - y)` for binary cross-entropy and `c * (z - y)` for squared error. Solving for y
gives the targets after every shift, mask and transformation that the user's code applies, however
that code is written.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from headstart.core.arrays import Rng, sample_normal
from headstart.core.losses import Task
from headstart.core.targets import Targets
from headstart.torch.analysis.tape import LossTape
from headstart.torch.execution import to_compute_dtype

# The relative error of a gradient that still matches a formula, in at least single precision.
_MIN_TOLERANCE = 2e-3
_TOLERANCE_IN_EPSILONS = 4
# The output at which the slope of squared error is measured: beyond the quadratic part of a Huber
# loss, and large enough not to vanish next to unscaled targets. Float16 gets a smaller one.
_LARGE_OUTPUT = 2.0**20
_LARGE_OUTPUT_FLOAT16 = 2.0**7
# With fewer output rows, the test for interactions between rows has no rows to compare.
_MIN_ROWS = 4


@dataclass(frozen=True)
class LossForm:
    """What is known about a loss.

    Attributes:
        task: The kind of targets that `read_targets` can recover, or `None`.
        is_plain: The loss is the unweighted default loss of `task`, so closed forms apply.
        is_separable: It is a sum over rows, and has a gradient where all outputs are zero.
    """

    task: Task | None = None
    is_plain: bool = False
    is_separable: bool = False


def identify_loss(tape: LossTape, rng: Rng) -> LossForm:
    """Compare the gradient of a loss at random outputs with the formulas of the known losses.

    Args:
        tape: The loss of one batch.
        rng: Draws the outputs.
    """
    if not tape.calls or min(call.output_row_count for call in tape.calls) < _MIN_ROWS:
        return LossForm()
    zeros = make_constant_outputs(tape, 0.0)
    outputs = [sample_normal(rng, rows.shape, rows) for rows in zeros]
    try:
        gradients = tape.compute_output_gradients(outputs)
        zero_gradients = tape.compute_output_gradients(zeros)
    except RuntimeError:  # The loss differentiates the outputs with respect to the inputs.
        return LossForm()
    epsilon = torch.finfo(tape.calls[0].output.dtype).eps
    tolerance = max(_MIN_TOLERANCE, _TOLERANCE_IN_EPSILONS * epsilon)
    if len(outputs) == 1 and (task := _match_plain_loss(tape, outputs[0], gradients[0], tolerance)):
        return LossForm(task, is_plain=True, is_separable=True)
    has_zero_gradient = any(not 0 < gradient.norm() < torch.inf for gradient in zero_gradients)
    if has_zero_gradient or _has_row_interactions(tape, outputs, gradients, tolerance):
        return LossForm()
    # A loss of the softmax is invariant to a shift of a row's logits.
    is_softmax = len(outputs) == 1 and outputs[0].shape[1] > 1
    is_softmax = is_softmax and bool(gradients[0].sum(1).norm() < tolerance * gradients[0].norm())
    return LossForm("classification" if is_softmax else None, is_separable=True)


def read_targets(tape: LossTape, task: Task) -> tuple[Targets, Tensor]:
    """Recover the targets of a loss with a single call of one head.

    Args:
        tape: The loss of one batch.
        task: That of the `LossForm`.

    Returns:
        A target for each output row, and a mask of shape (output_rows,) that is false where the
        loss ignores the row.
    """
    (zeros,) = make_constant_outputs(tape, 0.0)
    (gradient,) = tape.compute_output_gradients([zeros])
    out_features = zeros.shape[1]
    if task == "classification" and out_features > 1:
        minimum, labels = gradient.min(1)
        return Targets(task, labels, out_features), minimum < 0
    probe = _get_large_output(tape) if task == "regression" else 1.0
    change = tape.compute_output_gradients([zeros + probe])[0] - gradient
    is_labeled = (change > 0).all(1)
    slope = change.sum() / (is_labeled.sum() * out_features)
    if task == "regression":
        return Targets(task, -gradient / slope * probe, out_features), is_labeled
    values = (0.5 - gradient / slope * (torch.sigmoid(zeros + probe) - 0.5)).clamp(0, 1)
    if task == "classification":
        values = values[:, 0].round().long()
    return Targets(task, values, out_features), is_labeled


def make_constant_outputs(tape: LossTape, value: float) -> list[Tensor]:
    """Return a tensor of shape (output_rows, out_features) for each call of a head.

    Args:
        tape: Gives the shapes and the device.
        value: The value of every element.
    """
    rows = (to_compute_dtype(call.convert_to_rows(call.output.detach())) for call in tape.calls)
    return [torch.full_like(part, value, memory_format=torch.contiguous_format) for part in rows]


def _get_large_output(tape: LossTape) -> float:
    return _LARGE_OUTPUT_FLOAT16 if tape.calls[0].output.dtype == torch.float16 else _LARGE_OUTPUT


def _match_plain_loss(
    tape: LossTape, outputs: Tensor, gradient: Tensor, tolerance: float
) -> Task | None:
    """Return the task whose default loss has `gradient` at `outputs`, up to one factor."""
    tasks: tuple[Task, ...] = ("classification", "regression", "multilabel")
    for task in tasks:
        targets, is_labeled = read_targets(tape, task)
        if not is_labeled.any():
            continue
        probes = [(outputs, gradient)]
        # Far from its targets, a Huber loss has a constant gradient, which small outputs match.
        if task == "regression":
            large_outputs = outputs * _get_large_output(tape)
            probes.append((large_outputs, tape.compute_output_gradients([large_outputs])[0]))
        expected = targets.to_matrix(outputs)
        if all(
            _is_proportional(
                actual, (targets.loss.predict(z) - expected) * is_labeled[:, None], tolerance
            )
            for z, actual in probes
        ):
            return task
    return None


def _has_row_interactions(
    tape: LossTape, outputs: list[Tensor], gradients: list[Tensor], tolerance: float
) -> bool:
    """Return whether negating the last rows' outputs changes the gradient of the first rows."""
    counts = [len(rows) // _MIN_ROWS for rows in outputs]
    changed = [torch.cat([rows[:-n], -rows[-n:]]) for rows, n in zip(outputs, counts, strict=True)]
    pairs = zip(gradients, tape.compute_output_gradients(changed), counts, strict=True)
    return not all(_is_proportional(old[:n], new[:n], tolerance) for old, new, n in pairs)


def _is_proportional(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Return whether one tensor is a positive multiple of the other, or both are zero."""
    directions = [
        torch.nn.functional.normalize(x / x.abs().max().clamp(min=torch.finfo(x.dtype).tiny), dim=0)
        for x in (first.flatten(), second.flatten())
    ]
    return bool((directions[0] - directions[1]).norm() < tolerance)
