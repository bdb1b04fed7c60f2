"""Fit the backbone in one forward pass: each layer from its actual input, just before it runs."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from headstart.core.arrays import Rng
from headstart.core.linalg import compute_pooled_std
from headstart.core.support import find_reliable_columns
from headstart.core.targets import Targets
from headstart.methods.contexts import LinearContext
from headstart.torch.execution import ModuleCall, StopForward, to_compute_dtype
from headstart.torch.fitting.alignment import TargetAlignment
from headstart.torch.fitting.context import PipelineContext
from headstart.torch.fitting.plan import FitPlan
from headstart.torch.fitting.status import NEEDS_NO_FITTING, LayerStatus, LayerStatuses
from headstart.torch.global_state import SEED_BOUND
from headstart.torch.layers import LayerHandler
from headstart.torch.layers.base import Grid
from headstart.torch.layers.embedding import fit_position_embedding
from headstart.torch.progress import create_progress_bar

# This many elements estimate the standard deviation of a skip connection closely enough.
_MAX_STD_ELEMENTS = 2**16
# A branch is scaled to at most this, so that a normalization layer can square its output.
_MAX_SKIP_STD = 1e6
# Each further batch of a layer's inputs costs a forward pass up to that layer.
_MAX_LAYER_BATCHES = 12


def fit_backbone(context: PipelineContext, plan: FitPlan) -> LayerStatuses:
    """Write new values to the backbone's layers.

    Args:
        context: The results of the stages before planning.
        plan: Lists the layers and provides the rows.

    Returns:
        The status of each of `plan.backbone_layers`, and of the head if it is tied to one.
    """
    attention_seed = int(context.rng.integers(SEED_BOUND))
    statuses: LayerStatuses = {}
    # Bare parameters have no call to hook, so they are fitted first.
    for layer in plan.backbone_layers:
        parameter = context.analysis.topologies[layer].position_embedding
        if parameter is not None and not layer.is_supported:
            description = fit_position_embedding(
                parameter, context.options.method, context.transaction, context.rng
            )
            statuses[layer] = _convert_to_status(description)
    if any(layer.is_supported for layer in plan.backbone_layers):
        statuses = _SequentialPass(context, plan, attention_seed).fit_layers(statuses)
    head = context.objective.head
    if head is not None and plan.tied_layer is not None:
        statuses[head] = _get_tied_status(plan.tied_layer, statuses)
    return statuses


def _convert_to_status(description: str | None) -> LayerStatus:
    """Convert the return value of `LayerHandler.fit` to a status."""
    return LayerStatus("fitted", description) if description else NEEDS_NO_FITTING


def _get_tied_status(owner: LayerHandler, statuses: LayerStatuses) -> LayerStatus:
    """Return the status of a layer whose weight was already handled as part of `owner`."""
    return LayerStatus(statuses[owner].status, f"it shares its weight with {owner.name}")


class _SequentialPass:
    """The forward pass that calls `LayerHandler.fit`. `BackbonePass` documents its services."""

    def __init__(self, context: PipelineContext, plan: FitPlan, attention_seed: int) -> None:
        self.method = context.options.method
        self.rng = context.rng
        self.transaction = context.transaction
        self.topologies = context.analysis.topologies
        self.token_features = plan.token_features
        self.has_tied_head = plan.tied_layer is not None
        self._context = context
        self._plan = plan
        self._attention_seed = attention_seed
        self._runner = replace(context.analysis.runner, simulates_dropout=plan.simulates_dropout)
        self._batch = plan.batches[0]
        self._alignments: dict[int, TargetAlignment] = {}
        self._alignment = self._align_batch(0)
        # The standard deviation of each skip connection, by its `skip_input_layer`.
        self._skip_stds: dict[LayerHandler | None, Tensor] = {}
        self._is_fitting = False

    def fit_layers(self, earlier_statuses: LayerStatuses) -> LayerStatuses:
        """Run the pass.

        Args:
            earlier_statuses: The layers that are already fitted, whose weights others may share.

        Returns:
            `earlier_statuses`, extended by the status of each supported layer.
        """
        layers = self._plan.backbone_layers
        statuses = dict(earlier_statuses)
        owners = {parameter: layer for layer in statuses for parameter in layer.parameters}
        pending = {layer.module: layer for layer in layers if layer.is_supported}
        skip_layers = (self.topologies[layer].skip_input_layer for layer in layers)
        skip_layers_by_module = {layer.module: layer for layer in skip_layers if layer}

        def fit_on_first_call(call: ModuleCall) -> None:
            # A handler may rerun the model, and those nested passes must not fit anything.
            if self._is_fitting:
                return
            if call.module in skip_layers_by_module and isinstance(call.input, Tensor):
                self._skip_stds[skip_layers_by_module[call.module]] = self._compute_std(call.input)
            layer = pending.pop(call.module, None)
            if layer is None:
                return
            shared = [weight for weight in layer.parameters if weight in owners and weight.ndim > 1]
            if shared:
                statuses[layer] = _get_tied_status(owners[shared[0]], statuses)
            else:
                self._is_fitting = True
                statuses[layer] = _convert_to_status(self._fit_layer(layer, call))
                self._is_fitting = False
                owners.update(dict.fromkeys(layer.parameters, layer))
            progress_bar.update()
            if not pending:
                raise StopForward

        with create_progress_bar("fitting layers", total=len(pending)) as progress_bar:
            modules = pending | skip_layers_by_module
            self._runner.run_with_pre_hooks(self._batch, modules, fit_on_first_call)
        not_called = LayerStatus("skipped", "not called on the sample")
        return statuses | dict.fromkeys(pending.values(), not_called)

    def sample_positions(self, grid: Grid, max_count: int) -> tuple[Tensor, Targets | None]:
        is_usable, target_indices = self._alignment.align_grid(grid)
        positions = is_usable.nonzero()[:, 0]
        selection = self.rng.choice(len(positions), min(max_count, len(positions)), replace=False)
        positions = positions[torch.as_tensor(selection, device=positions.device)]
        if target_indices is None or self._alignment.targets is None:
            return positions, None
        return positions, self._alignment.targets[target_indices[positions]]

    def build_context(
        self, layer: LayerHandler, inputs: Tensor, out_features: int, targets: Targets | None
    ) -> LinearContext:
        topology = self.topologies[layer]
        # Hidden features share one scale, so only the data's own columns are standardized singly.
        if topology.is_input_layer and self.method.masks_unreliable_columns:
            inputs = inputs * find_reliable_columns(inputs, targets, self.rng)
        return LinearContext(
            inputs=inputs,
            out_features=out_features,
            activation=topology.activation,
            targets=targets,
            is_input_layer=topology.is_input_layer,
            is_normalized=topology.is_normalized,
            is_residual_output=topology.is_residual_output,
            in_residual_branch=topology.in_residual_branch,
            follows_dropout=topology.follows_dropout,
            is_reused=topology.call_count > 1,
            bounds_gain=self.method.bounds_curvature,
            depth=topology.model_depth,
            head_dim=topology.head_dim,
            residual_std=self._skip_stds.get(topology.skip_input_layer, 1.0),
        )

    def create_attention_rng(self, block_id: int, role: str) -> Rng:
        return np.random.default_rng([self._attention_seed, block_id, role in ("query", "key")])

    def collect_calls(self, layer: LayerHandler, call: ModuleCall) -> list[ModuleCall]:
        if self.topologies[layer].call_count == 1:
            return [call]
        return self._runner.capture_calls(self._batch, layer.module)

    def iter_further_calls(self, layer: LayerHandler) -> Generator[ModuleCall, None, None]:
        if not self.topologies[layer].depends_on_input:
            return
        try:
            for index, batch in enumerate(self._plan.batches[1:_MAX_LAYER_BATCHES], start=1):
                self._alignment = self._align_batch(index)
                yield from self._runner.capture_calls(batch, layer.module, max_calls=1)
        finally:
            self._alignment = self._align_batch(0)

    def collect_lookups(
        self, layer: LayerHandler, call: ModuleCall
    ) -> tuple[Tensor, Targets | None]:
        if not self.topologies[layer].depends_on_input:
            return layer.get_lookups(call)[0], None
        token_parts = []
        target_parts = []
        for index, batch in enumerate(self._plan.batches):
            alignment = self._align_batch(index)
            for batch_call in self._runner.capture_calls(batch, layer.module, max_calls=1):
                token_ids, positions, grid = layer.get_lookups(batch_call)
                is_usable, target_indices = alignment.align_grid(grid)
                is_token_usable = is_usable[positions]
                token_parts.append(token_ids[is_token_usable])
                if target_indices is not None and alignment.targets is not None:
                    token_target_indices = target_indices[positions][is_token_usable]
                    target_parts.append(alignment.targets.values[token_target_indices])
        if len(target_parts) < len(token_parts) or self._alignment.targets is None:
            return torch.cat(token_parts), None
        targets = replace(self._alignment.targets, values=torch.cat(target_parts))
        return torch.cat(token_parts), targets

    def _fit_layer(self, layer: LayerHandler, call: ModuleCall) -> str | None:
        try:
            return layer.fit(call, self)
        except torch.linalg.LinAlgError as error:
            raise ValueError(
                f"The input of {layer.name or 'the model'} contains NaN or infinity, or overflows "
                "when squared. Standardize the data, or check the layers before it."
            ) from error

    def _align_batch(self, index: int) -> TargetAlignment:
        if index not in self._alignments:
            context = self._context
            self._alignments[index] = TargetAlignment(
                self._runner, context.analysis.trace, context.objective, self._plan.batches[index]
            )
        return self._alignments[index]

    def _compute_std(self, activations: Tensor) -> Tensor:
        """Return the scalar std of all elements, excluding padding in (rows, time, features)."""
        if activations.ndim == 3 and self._alignment.padding_mask is not None:
            is_usable, _ = self._alignment.align_grid(tuple(activations.shape[:2]))
            activations = activations.flatten(0, 1)[is_usable]
        row_count = _MAX_STD_ELEMENTS // activations[0].numel() + 1
        std = compute_pooled_std(to_compute_dtype(activations[:row_count]).reshape(-1, 1))
        return std.clamp(max=_MAX_SKIP_STD)
