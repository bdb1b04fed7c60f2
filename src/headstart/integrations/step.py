"""Turn a framework's training step into a `compute_loss` function without side effects."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from headstart.integrations.overrides import (
    ContextFactory,
    create_local_world,
    disable_updates,
    make_modules_traceable,
    mute_console,
)
from headstart.integrations.snapshot import RestoreFn, StateSnapshot, restore_tensor
from headstart.torch.data.batch import Batch
from headstart.torch.execution import ModelRunner, register_pre_hooks
from headstart.torch.global_state import inspection_mode, preserve_rng_state

T = TypeVar("T")


@dataclass(frozen=True)
class TrainingStep:
    """A framework's training step, and the objects that it may change.

    Attributes:
        run: Runs the step on one batch of the training loader.
        calls_backward: `run` calls `backward` on each of its losses. Otherwise it returns its
            loss, or `None` to skip the batch.
        mute_framework: Creates a context in which the framework neither logs nor waits for other
            ranks.
        modules: The modules that the step may call, with their wrappers.
        optimizers: One entry for each optimizer.
        schedulers: The learning rate schedulers that the step can reach.
        state_owners: Other objects to restore, as `StateSnapshot` takes them.
        datasets: Objects that `state_owners` hold and that need not be saved.
    """

    run: Callable[[Any], Tensor | None]
    calls_backward: bool
    mute_framework: ContextFactory
    modules: Sequence[nn.Module]
    optimizers: Sequence[Any]
    schedulers: Sequence[Any] = ()
    state_owners: Sequence[Any] = ()
    datasets: Sequence[Any] = ()


class UnsupportedStepError(ValueError):
    """The step runs, but it does not define one loss to minimize."""


class _StopStep(BaseException):
    """Ends a step after its last loss. It passes through the step's `except Exception`."""


class _LossRecord(NamedTuple):
    """One loss of a step.

    Attributes:
        called_layers: The modules with parameters that were called since the previous loss.
        parameters: The parameters that the loss has a gradient for.
    """

    called_layers: set[nn.Module]
    parameters: set[Tensor]


class IsolatedStep:
    """Computes the loss of a training step. Create it with `isolate_step`, then call `probe_step`.

    Attributes:
        overwritten_layers: The modules whose trainable parameters the step writes before it has
            computed its loss. Fitted values would not survive in them.
    """

    def __init__(
        self,
        step: TrainingStep,
        modules: Sequence[nn.Module],
        snapshot: StateSnapshot,
        use_local_group: ContextFactory,
    ) -> None:
        self._step = step
        self._snapshot = snapshot
        self._use_local_group = use_local_group
        self._layers = [module for module in modules if module._parameters]
        self._loss_count = 1
        self._probe_batch: Any = None
        self._restore_fns: list[RestoreFn] = []
        self.overwritten_layers: list[nn.Module] = []

    def probe_step(self, model: nn.Module, batch: Any, seed: int) -> None:
        """Run the step to find its losses, and the state to restore after each later call.

        Args:
            model: The model to initialize.
            batch: One batch of the training loader. It is not modified.
            seed: Determines the step's random numbers, and the weights of lazy modules.

        Raises:
            UnsupportedStepError: The step has no loss, or its losses may oppose each other.
        """
        if self._step.calls_backward:
            with self._snapshot.record_writes():
                records = _call_in_training_mode(self._record_losses, model, batch, seed)
            self._snapshot.restore_state()
            self._loss_count = _count_distinct_losses(records, len(self._step.optimizers))
        with self._snapshot.record_writes() as original_values:
            losses = _call_in_training_mode(self._compute_losses, model, batch, seed)
            self._restore_fns = self._snapshot.restore_state()
        if not losses:
            raise UnsupportedStepError("the training step gave no loss for the first batch")
        self._probe_batch = batch
        for layer in self._layers:
            if getattr(layer, "max_norm", None):  # `initialize` handles renormalized embeddings.
                original_values.pop(next(layer.parameters()), None)
            elif any(
                parameter.requires_grad and parameter in original_values
                for parameter in layer.parameters(recurse=False)
            ):
                self.overwritten_layers.append(layer)
        self._restore_fns += [partial(restore_tensor, *pair) for pair in original_values.items()]

    def compute_loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the sum of the step's losses. A batch that it skips is replaced by the probed one.

        Args:
            model: Unused: the step calls the framework's model, which is the same one.
            batch: One batch of the training loader.
        """
        try:
            losses = self._compute_losses(batch) or self._compute_losses(
                deepcopy(self._probe_batch)
            )
        finally:
            for restore in self._restore_fns:
                restore()
        return sum(losses[1:], losses[0]) if losses else torch.zeros(())

    def _compute_losses(self, batch: Any) -> list[Tensor]:
        """Run the step until it has computed `_loss_count` losses, and return them."""
        losses: list[Tensor] = []

        def record_loss(loss: Tensor) -> None:
            losses.append(loss)
            if len(losses) == self._loss_count:
                raise _StopStep

        with suppress(_StopStep):
            self._run_step(batch, record_loss)
        return losses

    def _record_losses(self, batch: Any) -> list[_LossRecord]:
        """Run a step that calls `backward` to its end, and describe each of its losses."""
        records: list[_LossRecord] = []
        called_layers: set[nn.Module] = set()

        def record_loss(loss: Tensor) -> None:
            records.append(_LossRecord(called_layers.copy(), _find_parameters(loss)))
            called_layers.clear()

        with register_pre_hooks(self._layers, lambda call: called_layers.add(call.module)):
            try:
                self._run_step(batch, record_loss)
            except Exception:
                # After a `backward`, the step may read gradients, which were not computed.
                if not records:
                    raise
        return records

    def _run_step(self, batch: Any, record_loss: Callable[[Tensor], None]) -> None:
        """Run the step, and call `record_loss` with each loss instead of differentiating it."""
        mode = _BackwardMode(record_loss) if self._step.calls_backward else nullcontext()
        with self._use_local_group(), mode:
            loss = self._step.run(batch)
        if loss is not None and not self._step.calls_backward:
            record_loss(loss)


@contextmanager
def isolate_step(
    model: nn.Module, step: TrainingStep, is_distributed: bool
) -> Iterator[IsolatedStep]:
    """Make a step safe to run any number of times, and restore what it changed on exit.

    Args:
        model: The model to initialize.
        step: The framework's step.
        is_distributed: Training runs in several processes.
    """
    modules = list(dict.fromkeys(module for root in step.modules for module in root.modules()))
    with ExitStack() as stack:
        use_local_group = stack.enter_context(create_local_world(is_distributed))
        stack.enter_context(step.mute_framework())
        stack.enter_context(mute_console())
        stack.enter_context(disable_updates(step.optimizers, step.schedulers))
        stack.enter_context(make_modules_traceable(modules))
        roots = [*modules, *step.optimizers, *step.schedulers, *step.state_owners]
        snapshot = StateSnapshot(model, roots, ignored=step.datasets)
        stack.callback(snapshot.restore_generators)
        stack.callback(snapshot.restore_state)
        yield IsolatedStep(step, modules, snapshot, use_local_group)


class _BackwardMode(TorchFunctionMode):
    """Replaces each backward pass by a call of `record_loss` with the scalar to differentiate."""

    def __init__(self, record_loss: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._record_loss = record_loss

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.backward:
            gradient = kwargs.get("gradient")
            loss = args[0] if gradient is None else (args[0] * gradient).sum()
            return self._record_loss(loss)
        if func is torch.autograd.backward:
            return self._record_loss(torch.stack([loss.sum() for loss in args[0]]).sum())
        return func(*args, **kwargs)


def _call_in_training_mode(
    function: Callable[[Any], T], model: nn.Module, batch: Any, seed: int
) -> T:
    """Call `function(batch)` in the way that `initialize` calls `compute_loss`."""
    results = []

    def call_function(_: nn.Module, batch_copy: Any) -> Tensor:
        results.append(function(batch_copy))
        return torch.zeros(())

    runner = ModelRunner(
        model,
        model,
        compute_loss=call_function,
        training_modules=frozenset(module for module in model.modules() if module.training),
        enables_gradients=True,
        seed=seed,
    )
    with preserve_rng_state(model), inspection_mode(model):
        runner.run_batch(Batch.from_item(batch))
    return results[0]


def _count_distinct_losses(records: list[_LossRecord], optimizer_count: int) -> int:
    """Return how many of a step's first losses make up its objective.

    Raises:
        UnsupportedStepError: Several optimizers may minimize opposing losses, as in a GAN.
    """
    if optimizer_count > 1 and any(
        first.called_layers & second.called_layers or first.parameters & second.parameters
        for first, second in combinations(records, 2)
    ):
        raise UnsupportedStepError(
            f"the training step has {optimizer_count} optimizers and {len(records)} losses that "
            "share layers, so the losses may be adversarial"
        )
    # Gradient accumulation and sharpness-aware minimization compute the same loss again.
    for index, record in enumerate(records):
        if record.called_layers and record in records[:index]:
            return index
    return len(records)


def _find_parameters(loss: Tensor) -> set[Tensor]:
    """Return the parameters in the autograd graph of `loss`."""
    nodes: set[Any] = set()
    unvisited: list[Any] = [loss.grad_fn]
    while unvisited:
        node = unvisited.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            unvisited += [child for child, _ in node.next_functions]
    leaves = (getattr(node, "variable", None) for node in nodes)
    return {leaf for leaf in leaves if isinstance(leaf, nn.Parameter)}
