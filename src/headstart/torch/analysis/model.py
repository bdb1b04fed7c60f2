"""Analyze a model from one forward pass over a few rows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from headstart.torch.analysis.outputs import OutputSpec, describe_loss_output, find_output
from headstart.torch.analysis.own_loss import find_own_loss, match_own_loss, select_own_loss
from headstart.torch.analysis.topology import Topologies, infer_topologies
from headstart.torch.analysis.trace import Trace, trace_model
from headstart.torch.data.batch import Batch, concatenate_batches
from headstart.torch.data.conversion import split_batch
from headstart.torch.execution import ModelRunner, ModuleCall, StopForward
from headstart.torch.layers import LayerHandler, find_layers

# A trace retains every activation, so it uses few rows. With 3, the row axis is never squeezed
# or broadcast, and seldom has the length of another axis.
TRACE_ROWS = 3
# What a model raises when its input has the wrong shape, dtype or structure.
_INPUT_ERRORS = (RuntimeError, TypeError, IndexError)


@dataclass(frozen=True)
class ModelAnalysis:
    """The structure of a model.

    Attributes:
        runner: Calls the model in the way that succeeded.
        is_batch_divisible: The model accepts any selection of rows as a batch.
        is_batch_mergeable: The model accepts a concatenation of whole batches.
        layers: The used layers in execution order, then the unused ones.
        trace: The graph of the forward pass.
        output: The supervised output.
        topologies: The role of each used layer.
    """

    runner: ModelRunner
    is_batch_divisible: bool
    is_batch_mergeable: bool
    layers: list[LayerHandler]
    trace: Trace
    output: OutputSpec
    topologies: Topologies

    @property
    def max_activation_size(self) -> int:
        """The number of elements for each row in the largest activation; at least 1."""
        sizes = (node.value.numel() for node in self.trace.nodes if node.depends_on_input)
        return max(sizes, default=0) // self.trace.row_count + 1

    @property
    def position_count(self) -> int:
        """The number of output rows for each row of the data, such as tokens or pixels."""
        output = self.output
        is_head_output = self.runner.returns_loss or output.head is None
        node = (
            self.trace.first_nodes[output.heads[0]]
            if output.heads and is_head_output
            else output.node
        )
        out_features = output.heads[0].out_features if output.heads else output.layout.out_features
        return max(node.value.numel() // (out_features * self.trace.row_count), 1)


def analyze_model(
    runner: ModelRunner, batch: Batch, head: nn.Module | None = None, concatenates: bool = False
) -> ModelAnalysis:
    """Trace the model and derive its structure. Lazy modules are materialized.

    Args:
        runner: Calls the model. Use within `inspection_mode`.
        batch: A non-empty batch.
        head: The module that `head=` names, if any.
        concatenates: Batches will be concatenated, so test that the model accepts that too.
    """
    errors: list[Exception] = []
    for trial_runner, trial_batch, is_divisible in _iter_trial_calls(runner, batch, concatenates):
        for variant in _iter_runner_variants(trial_runner, trial_batch):
            try:
                if _has_lazy_modules(runner.model):
                    variant.run_batch(trial_batch)
                layers = find_layers(runner.model)
                trace = trace_model(variant, trial_batch, layers)
            except (*_INPUT_ERRORS, ValueError) as error:
                is_retried = variant.returns_loss or variant.label_parameter is not None
                if isinstance(error, ValueError) and not is_retried:
                    raise
                errors.append(error)
                continue
            named_head = next((layer for layer in layers if layer.module is head), None)
            variant, trace, output = _find_objective(
                variant, trace, trial_batch, layers, named_head
            )
            return ModelAnalysis(
                runner=variant,
                is_batch_divisible=is_divisible,
                is_batch_mergeable=is_divisible or _accepts_merged_batches(variant, batch),
                layers=list(dict.fromkeys([*trace.first_nodes, *layers])),
                trace=trace,
                output=output,
                topologies=infer_topologies(trace),
            )
    if batch.unaligned_inputs and batch.target_count:
        raise ValueError(
            f"y has {batch.row_count} rows but an input has {len(batch.unaligned_inputs[0])}, and "
            "the forward pass fails. Inputs with one entry for each row must have the same length."
        ) from errors[0]
    if runner.returns_loss:
        errors[0].add_note("Computing the loss failed on the first batch, before any change.")
    else:
        errors[0].add_note(
            "The forward pass failed on a few rows of X. Check their shape and dtype."
        )
    raise errors[0]


def _find_objective(
    runner: ModelRunner,
    trace: Trace,
    batch: Batch,
    layers: list[LayerHandler],
    named_head: LayerHandler | None,
) -> tuple[ModelRunner, Trace, OutputSpec]:
    """Choose between the user's loss, the model's own loss, and the loss that `y` implies."""
    if runner.returns_loss:
        return runner, trace, describe_loss_output(trace, named_head)
    own_loss = find_own_loss(trace.result) if runner.label_parameter else None
    if own_loss is None:
        if batch.target_count > 1:
            raise ValueError(
                f"y contains {batch.target_count} arrays. Pass loss=lambda output, y: ..., which "
                "combines them into the training loss."
            )
        return runner, trace, find_output(trace, batch, named_head)
    output = None
    if batch.target_count == 1:
        with suppress(ValueError):
            output = match_own_loss(find_output(trace, batch, named_head), trace, runner, batch)
    if output is None:
        trace = replace(trace, result=own_loss)
        return (
            replace(runner, loss_fn=select_own_loss),
            trace,
            describe_loss_output(trace, named_head),
        )
    # By convention, "labels" add the loss to the output and change nothing else.
    if batch.has_model_labels and runner.label_parameter == "labels" and not runner.requires_labels:
        runner = replace(runner, label_parameter=None)
    return runner, trace, output


def _has_lazy_modules(model: nn.Module) -> bool:
    has_lazy_module = any(isinstance(module, LazyModuleMixin) for module in model.modules())
    return has_lazy_module or any(map(is_lazy, model.parameters()))


def _find_time_major_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if getattr(module, "batch_first", True) is False]


def _accepts_merged_batches(runner: ModelRunner, batch: Batch) -> bool:
    """Return whether a training step runs on two of its opaque batches, concatenated."""
    if not batch.is_opaque or 0 not in batch.row_axes or _find_time_major_modules(runner.model):
        return False
    try:
        runner.run_batch(concatenate_batches([batch, batch], 2 * batch.row_count)[0])
    except Exception:  # The user's code may reject another batch size in any way.
        return False
    return True


def detect_time_major(runner: ModelRunner, X: Any, y: Any) -> bool:
    """Return whether the model's input has the shape (time, rows, ...).

    Args:
        runner: Calls the model. Use within `inspection_mode`.
        X: The inputs of one batch, as `Batch.from_data` takes them.
        y: Its targets.
    """
    time_major_modules = _find_time_major_modules(runner.model)
    if not time_major_modules:
        return False
    try:
        batch = Batch.from_data(X, y)
    except ValueError:
        return True
    # The lengths agree under both layouts. Slice axis 0: if that shortens the time axis of the
    # first time-major module's input, axis 0 is time.
    leading_shape: list[int] = []

    def record_shape(call: ModuleCall) -> None:
        leading_shape.extend(getattr(call.input, "shape", ())[:2])
        raise StopForward

    with suppress(*_INPUT_ERRORS):
        sliced_batch = batch.select_first_rows(TRACE_ROWS)
        runner = next(_iter_runner_variants(runner, batch))
        runner.run_with_pre_hooks(sliced_batch, time_major_modules, record_shape)
    return len(leading_shape) == 2 and leading_shape[0] == TRACE_ROWS != leading_shape[1]


class BatchParser:
    """Converts the user's data to validated batches. The first call detects the input layout."""

    def __init__(self, runner: ModelRunner, requires_targets: bool) -> None:
        self.requires_targets = requires_targets
        self._runner = runner
        self._is_time_major: bool | None = None
        self._item_count = 0

    def parse_arrays(self, X: Any, y: Any) -> Batch:
        """Convert inputs `X` and targets `y`, as `Batch.from_data` takes them."""
        if self._is_time_major is None:
            self._is_time_major = detect_time_major(self._runner, X, y)
        batch = Batch.from_data(X, y, self._is_time_major)
        batch.check_finite(checks_targets=not self._runner.returns_loss)
        return batch

    def parse_item(self, item: Any) -> Batch:
        """Convert one `item` of a loader. For `compute_loss`, it is not interpreted."""
        if self._runner.compute_loss is None:
            return self.parse_arrays(*split_batch(item, self.requires_targets))
        self._item_count += 1
        return replace(Batch.from_item(item), seed=self._item_count)


def _iter_runner_variants(runner: ModelRunner, batch: Batch) -> Iterator[ModelRunner]:
    """Yield the ways to pass the labels and to set the gradient mode, best first."""
    label_parameter = None if runner.compute_loss else runner.find_label_parameter(batch)
    if label_parameter is not None:
        yield replace(runner, label_parameter=label_parameter)
    yield runner
    if runner.returns_loss:
        yield replace(runner, enables_gradients=True)


def _iter_trial_calls(
    runner: ModelRunner, batch: Batch, concatenates: bool
) -> Iterator[tuple[ModelRunner, Batch, bool]]:
    """Yield `(runner, batch, is_batch_divisible)` for each way to call the model, best first."""
    if batch.is_opaque:
        yield runner, batch, False
        return
    inputs = batch.input_tensors
    # A first input without a row axis, such as `EmbeddingBag`'s tokens, is indexed by the others.
    if not (batch.unaligned_inputs and batch.unaligned_inputs[0] is inputs[0]):
        # Distant rows differ in length, which exposes a model that requires sorted lengths.
        row_indices = np.linspace(0, batch.row_count - 1, min(TRACE_ROWS, batch.row_count))
        small_batch = batch.select_rows(row_indices.astype(int))
        if concatenates:
            small_batch = concatenate_batches([small_batch, small_batch], 2 * TRACE_ROWS)[0]
        yield runner, small_batch, True
        if len(inputs) == 1 and not inputs[0].is_floating_point():
            yield replace(runner, casts_integers=True), small_batch, True
    if concatenates or len(inputs) > 1 or runner.returns_loss:
        yield runner, batch, False
