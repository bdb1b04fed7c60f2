"""Options and initialization logic shared by the framework callbacks."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import partial
from operator import attrgetter
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from headstart.core.losses import Task
from headstart.integrations.loaders import UnpackFn, load_first_batch
from headstart.integrations.step import (
    TrainingStep,
    UnsupportedStepError,
    isolate_step,
)
from headstart.methods import Method, resolve_method
from headstart.torch import Report, initialize
from headstart.torch.analysis.pretrained import is_marked_as_trained, mark_as_trained
from headstart.torch.distributed import Communicator, create_communicator
from headstart.torch.global_state import draw_seed, preserve_rng_state
from headstart.torch.modules import ModuleSelection, check_model_supported, select_modules
from headstart.torch.options import DEFAULT_MAX_ROWS

# These strategies shard the weights, or hold master copies that would overwrite the new values.
_SHARDED_STRATEGY_NAMES = ("fsdp", "deepspeed")
_LOGGED_REPORT_FIELDS = ("loss_before", "loss_after", "seconds")
_STEP_NOTE = (
    "HeadstartCallback runs the framework's training step before training, to compute its loss. "
    "If the step cannot run then, pass the callback compute_loss=, or unpack= and forward=."
)
_OPTIONS_NOTE = (
    "With loss=, forward= or unpack=, HeadstartCallback expects batches that are, or that unpack= "
    'converts to, (X, y) or dicts with a "labels" key, and a model or forward= that predicts y '
    "from X."
)


@dataclass(kw_only=True, eq=False)
class BaseCallback:
    """Framework-independent base class of every `HeadstartCallback`.

    Accepts the keyword options of `headstart.initialize`, with the following differences. The loss
    is that of the framework's own training step, unless `loss`, `compute_loss`, `forward` or
    `unpack` is set.

    Args:
        forward: The callable to run on the inputs instead of the model, or the name of one of the
            model's methods or submodules.
        unpack: A function that converts one training batch to `(X, y)`.
        overwrite: As for `initialize`, but by default every method keeps pretrained layers.

    Attributes:
        report: The report of the most recent initialization, or `None` before the first.
    """

    method: str | Method = "auto"
    task: Task | None = None
    head: nn.Module | str | None = None
    keep: ModuleSelection = None
    overwrite: ModuleSelection = False
    seed: int | None = None
    strict: bool = False
    group: Any = None
    max_rows: int = DEFAULT_MAX_ROWS
    forward: Callable[..., Any] | str | None = None
    unpack: UnpackFn | None = None
    loss: Callable[[Any, Any], Tensor] | None = None
    compute_loss: Callable[[Any, Any], Tensor] | None = None

    def __post_init__(self) -> None:
        resolve_method(self.method)  # Reject an unknown method before training begins.
        self.report: Report | None = None

    def _get_options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(BaseCallback)}

    @property
    def _uses_training_step(self) -> bool:
        replacements = (self.loss, self.compute_loss, self.forward, self.unpack)
        return all(replacement is None for replacement in replacements)

    def _open_batches(
        self, model: nn.Module, read_batches: Callable[[], Iterable[Any]], world_size: int
    ) -> Iterable[Any]:
        """Return `read_batches()`. If it raises on one rank, raise on every rank."""
        with create_communicator(model, self._get_group(world_size)).propagate_errors():
            return read_batches()

    def _initialize_model(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        world_size: int,
        step: TrainingStep | None,
        **default_options: Any,
    ) -> Report | None:
        """Initialize the untrained layers of `model`, then mark all its layers as trained.

        Args:
            model: The model to initialize in place.
            batches: This rank's training batches, which can be iterated several times.
            world_size: The number of training processes. Above 1, the call is collective.
            step: The step whose loss to fit, or `None` if the options define the loss.
            **default_options: Values for the options of `initialize` that the user left at `None`.
                They describe how to predict `y` from `X`, so a loss of whole batches ignores them.

        Returns:
            The report, which is also stored in `self.report`, or `None` after a warning that the
            step is not supported.
        """
        options = self._get_options() | {"group": self._get_group(world_size)}
        del options["unpack"]
        if isinstance(self.forward, str):
            options["forward"] = attrgetter(self.forward)(model)
        if self.loss is not None:
            default_options.pop("task", None)
        if step is None and self.compute_loss is None:
            for name, default in default_options.items():
                if options[name] is None:
                    options[name] = default

        # Advancing the global generator would change the order of the training batches.
        with preserve_rng_state(model, batches):
            if self.seed is None:
                options["seed"] = draw_seed()
            try:
                if step is None:
                    report: Report | None = initialize(model, batches, **options)
                else:
                    report = _initialize_from_step(model, batches, step, options)
            except (ValueError, TypeError, RuntimeError) as error:
                error.add_note(_OPTIONS_NOTE if step is None else _STEP_NOTE)
                raise
        self.report = report
        mark_as_trained(model)
        return report

    def _get_group(self, world_size: int) -> Any:
        return _get_world_group() if self.group is None and world_size > 1 else self.group


def _initialize_from_step(
    model: nn.Module, batches: Iterable[Any], step: TrainingStep, options: dict[str, Any]
) -> Report | None:
    """Call `initialize` with the loss of `step`, or warn if it has none to minimize.

    Use within `preserve_rng_state`. The arguments are those of `_initialize_model`, and `options`
    are the keyword arguments of `initialize`.
    """
    check_model_supported(model)
    communicator = create_communicator(model, options["group"])
    with isolate_step(model, step, is_distributed=communicator.world_size > 1) as isolated_step:
        with communicator.propagate_errors():
            keep = select_modules(model, options["keep"], "keep")
            probe = partial(isolated_step.probe_step, model, seed=options["seed"])
            reason = _probe_on_all_ranks(probe, batches, communicator)
        if reason is None:
            keep |= set(model.modules()) & set(isolated_step.overwritten_layers)
            options.update(keep=keep, compute_loss=isolated_step.compute_loss)
            return initialize(model, batches, **options)
    if options["strict"]:
        raise ValueError(f"HeadstartCallback(strict=True) cannot initialize the model: {reason}.")
    warnings.warn(
        f"HeadstartCallback left the model unchanged: {reason}. To initialize it anyway, pass "
        "the callback compute_loss=, a function of the model and a batch that returns one loss.",
        stacklevel=1,
    )
    return None


def _probe_on_all_ranks(
    probe_step: Callable[[Any], None], batches: Iterable[Any], communicator: Communicator
) -> str | None:
    """Probe a step with the first batch of any rank, and return why it is unsupported, if it is."""
    batch = load_first_batch(batches)
    has_batch = communicator.all_gather(batch is not None)
    if not any(has_batch):
        return None  # `initialize` raises the error.
    communicator.leader_rank = has_batch.index(True)
    batch = communicator.broadcast(batch)
    try:
        probe_step(batch)
        reason = None
    except UnsupportedStepError as error:
        reason = str(error)
    return next(filter(None, communicator.all_gather(reason)), None)


def needs_initialization(model: nn.Module) -> bool:
    """Return whether any module of `model` has parameters that no callback marked as trained."""
    return not all(is_marked_as_trained(module) for module in model.modules() if module._parameters)


def check_not_sharded(strategy_name: str) -> None:
    """Check that a distributed strategy leaves the model's own parameters writable.

    Args:
        strategy_name: The framework's name for the strategy, such as "FSDPStrategy".

    Raises:
        TypeError: The strategy is FSDP or DeepSpeed.
    """
    if any(name in strategy_name.lower() for name in _SHARDED_STRATEGY_NAMES):
        raise TypeError(
            f"HeadstartCallback cannot initialize a model that {strategy_name} has wrapped. "
            "Call headstart.initialize before the model is wrapped, instead of using the callback."
        )


def get_report_metrics(report: Report) -> dict[str, float]:
    """Return the losses and the duration in `report`, keyed "headstart/<field>" for a logger."""
    return {f"headstart/{name}": getattr(report, name) for name in _LOGGED_REPORT_FIELDS}


def _get_world_group() -> Any:
    if not dist.is_initialized():
        raise ValueError(
            "Training runs in several processes, but torch.distributed is not initialized. Call "
            "headstart.initialize before the processes are launched, instead of using the callback."
        )
    return dist.group.WORLD
