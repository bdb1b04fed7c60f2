"""Map the positions of a hidden activation to a batch's targets and padding."""

import math

import torch
from torch import Tensor

from headstart.core.targets import Targets
from headstart.torch.analysis.trace import Trace
from headstart.torch.data.batch import Batch
from headstart.torch.execution import ModelRunner, ModuleCall, StopForward
from headstart.torch.layers import EmbeddingHandler
from headstart.torch.layers.base import Grid
from headstart.torch.objective import Objective

# The target index of a position whose label is ignored.
_NO_TARGET = -1


class TargetAlignment:
    """The targets and padding of one batch, broadcast to any activation's grid on demand.

    Attributes:
        targets: One for each output row; `None` if the objective has none.
        padding_mask: Shape (rows, time), true at padding; `None` if the model reveals none.
    """

    def __init__(
        self, runner: ModelRunner, trace: Trace, objective: Objective, batch: Batch
    ) -> None:
        """Encode the targets, and run the start of the model to find the padding.

        Args:
            runner: Calls the model.
            trace: Identifies the layers that can reveal padding.
            objective: Encodes the targets.
            batch: The rows to align.
        """
        self._row_count = batch.row_count
        self._device = runner.reference_parameter.device
        self.targets: Targets | None = None
        self._target_indices: Tensor | None = None
        if batch_targets := objective.read_targets(runner, batch):
            self.targets, is_labeled, is_time_major = batch_targets
            target_indices = torch.arange(len(is_labeled), device=self._device)
            target_indices = target_indices.masked_fill(~is_labeled, _NO_TARGET)
            if is_time_major:
                target_indices = target_indices.view(-1, self._row_count).T
            self._target_indices = target_indices
        self.padding_mask = _find_padding_mask(runner, trace, batch)

    def align_grid(self, grid: Grid) -> tuple[Tensor, Tensor | None]:
        """Determine which positions of a grid are usable, and their targets.

        Args:
            grid: The shape of an activation without its feature axis.

        Returns:
            A mask of shape (positions,) that is false at padding and ignored labels, and each
            position's index into `targets`, or `None` if the grid does not align with them.
        """
        is_usable = torch.ones(math.prod(grid), dtype=torch.bool, device=self._device)
        if self.padding_mask is not None:
            is_padding = self._broadcast_to_grid(self.padding_mask, grid)
            if is_padding is not None and not is_padding.all():
                is_usable = ~is_padding
        if self._target_indices is None:
            return is_usable, None
        target_indices = self._broadcast_to_grid(self._target_indices, grid)
        if target_indices is None:
            return is_usable, None
        has_target = is_usable & (target_indices != _NO_TARGET)
        return (has_target, target_indices) if has_target.any() else (is_usable, None)

    def _broadcast_to_grid(self, values: Tensor, grid: Grid) -> Tensor | None:
        """Give each position of a grid its value.

        Args:
            values: Reshapes to (rows, 1) or (rows, positions per row).
            grid: Its row axis is the first, or the second in a time-major activation.

        Returns:
            Shape (positions,), or `None` if the shapes are incompatible.
        """
        # The nodes of a batch of graphs, for example, are not a multiple of its rows.
        if values.shape == grid and values.ndim == 1:
            return values
        row_count = self._row_count
        positions_per_row, remainder = divmod(math.prod(grid), row_count)
        if remainder or values.numel() % row_count:
            return None
        values = values.reshape(row_count, -1)
        if values.shape[1] not in (1, positions_per_row):
            return None
        values = values.expand(-1, positions_per_row)
        if grid[1:2] == (row_count,) and grid[0] != row_count:
            return values.view(row_count, grid[0], -1).transpose(0, 1).flatten()
        return values.flatten() if grid and grid[0] % row_count == 0 else None


def _find_padding_mask(runner: ModelRunner, trace: Trace, batch: Batch) -> Tensor | None:
    """Return a mask of shape (rows, time) that is true at padding, or `None`.

    Without an `attention_mask`, the model runs until a layer reveals the padding, because the
    layers before that one need the mask too. The first sequence layer ends the search.
    """
    if (attention_mask := batch.attention_mask) is not None:
        return (attention_mask == 0).to(runner.reference_parameter.device)
    pending = {layer.module: layer for layer in trace.first_nodes if layer.provides_padding_mask}
    masks: list[Tensor] = []

    def record_mask(call: ModuleCall) -> None:
        layer = pending.pop(call.module, None)
        if layer is None:
            return
        if (mask := layer.get_padding_mask(call)) is not None:
            masks.append(mask if len(mask) == batch.row_count else mask.T)
        if masks or not pending or not isinstance(layer, EmbeddingHandler):
            raise StopForward

    if pending:
        runner.run_with_pre_hooks(batch, list(pending), record_mask)
    return masks[0] if masks else None
