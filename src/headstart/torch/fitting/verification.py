"""Check the fitted model, and roll it back if it is worse than the original."""

import math
from dataclasses import dataclass

from headstart.torch.fitting.context import PipelineContext
from headstart.torch.fitting.plan import FitPlan
from headstart.torch.fitting.status import LayerStatus, LayerStatuses


@dataclass(frozen=True)
class Verification:
    """The final state of the model.

    Attributes:
        statuses: The status of every layer.
        final_loss: The loss on `FitPlan.evaluation_batches`.
    """

    statuses: LayerStatuses
    final_loss: float


def verify_or_roll_back(
    context: PipelineContext, plan: FitPlan, statuses: LayerStatuses, is_stable: bool
) -> Verification:
    """Check that the new weights are finite and that the loss did not increase.

    A method with `rolls_back_on_worse_loss` restores the model if either check fails; `overwrite=`
    disables the loss check. With any other method, non-finite weights raise `ValueError`.

    Args:
        context: The results of the stages before planning.
        plan: Provides the evaluation rows and the initial loss.
        statuses: The status of every layer after fitting.
        is_stable: The curvature is within its bound. If not, the result counts as worse.
    """
    options = context.options
    loss = context.compute_loss(plan.evaluation_batches)
    is_finite = all(bool(tensor.isfinite().all()) for tensor in context.transaction.written_tensors)
    is_worse = loss > plan.initial_loss or not math.isfinite(loss) or not is_stable
    is_rejected = not is_finite or (is_worse and not options.overwrite)
    if is_rejected and options.method.rolls_back_on_worse_loss:
        context.transaction.rollback()
        reason = f"fitting gave a loss of {loss:.4g}, no better than before"
        if not is_stable:
            reason = "fitting would make training unstable at the usual learning rates"
        rolled_back = LayerStatus("kept", reason)
        final_statuses = {
            layer: rolled_back if layer_status.status == "fitted" else layer_status
            for layer, layer_status in statuses.items()
        }
        return Verification(final_statuses, plan.initial_loss)
    if not is_finite:
        dtype = context.analysis.runner.reference_parameter.dtype
        raise ValueError(
            f"The weights for this data overflow {dtype}. Standardize the inputs and targets."
        )
    return Verification(statuses, loss)
