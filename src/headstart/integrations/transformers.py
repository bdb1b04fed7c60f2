"""The initialization callback for the Hugging Face `Trainer`."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from headstart._extras import import_extra

import_extra("transformers")

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher
from accelerate.state import AcceleratorState
from torch.utils.data import BatchSampler, DataLoader
from transformers import Trainer, TrainerCallback
from transformers.utils import logging

from headstart.core.losses import Task
from headstart.integrations.base import (
    BaseCallback,
    check_not_sharded,
    get_report_metrics,
    needs_initialization,
)
from headstart.integrations.loaders import clone_loader, clone_sampler, prefetch_batches
from headstart.integrations.overrides import do_nothing, mute_accelerator, override_attributes
from headstart.integrations.step import TrainingStep
from headstart.torch.analysis.pretrained import mark_as_trained
from headstart.torch.data.sources import is_map_style_loader

__all__ = ["HeadstartCallback"]

# A child of the "transformers" logger follows the `log_level` of the training arguments.
_logger = logging.get_logger("transformers.headstart")

_TASK_BY_PROBLEM_TYPE: dict[str, Task] = {
    "regression": "regression",
    "single_label_classification": "classification",
    "multi_label_classification": "multilabel",
}
# With num_labels=1, these model classes use mean squared error even if every target is 0 or 1.
_CLASSIFIER_CLASS_SUFFIXES = ("ForSequenceClassification", "ForImageClassification")


class HeadstartCallback(BaseCallback, TrainerCallback):
    """Initialize a model's new layers from the training set, immediately before the first step.

    The layers are fitted to the loss that the `Trainer` computes. Accepts the keyword options of
    `headstart.initialize`, and the following, with which the `Trainer`'s loss is not used.

    Args:
        forward: The callable to run on the inputs instead of the model, or the name of one of the
            model's methods or submodules.
        unpack: A function that converts a batch without a "labels" key to `(X, y)`.

    Attributes:
        report: The report of the most recent initialization, or `None` before the first.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Initialize the model, unless it is already trained or restored from a checkpoint."""
        model = kwargs["model"]
        if state.global_step > 0:
            mark_as_trained(model)
        if not needs_initialization(model):
            return
        check_not_sharded(AcceleratorState().distributed_type.value)
        read_batches = partial(self._read_batches, kwargs["train_dataloader"], args.process_index)
        report = self._initialize_model(
            model,
            self._open_batches(model, read_batches, args.world_size),
            args.world_size,
            _create_step(_find_trainer(state)) if self._uses_training_step else None,
            # For mixed precision, Accelerate wraps `forward` in autocast.
            forward=getattr(model, "_original_forward", None),
            task=_infer_task(model),
        )
        if report is None:
            return
        state.log_history.append({**get_report_metrics(report), "epoch": 0.0, "step": 0})
        if state.is_world_process_zero:
            _logger.info("headstart\n%s", report)

    def _read_batches(self, train_loader: Any, rank: int) -> Iterable[Any]:
        """Return this rank's unpacked batches, without changing those that training will read.

        Args:
            train_loader: The `Trainer`'s loader: usually Accelerate's wrapper of a base loader.
            rank: The index of this process.
        """
        # Accelerate's wrappers override `__class__`, which `isinstance` would consult.
        if issubclass(type(train_loader), DataLoaderDispatcher) and rank > 0:
            return []  # Rank 0 reads the batches and dispatches them to the other ranks.
        base_loader = getattr(train_loader, "base_dataloader", train_loader)
        if is_map_style_loader(base_loader):
            return clone_loader(base_loader, self.unpack, **_make_sampling_options(base_loader))
        if base_loader is train_loader:
            # A `Trainer` subclass created this loader, and iterates it again in every epoch.
            return map(self.unpack, base_loader) if self.unpack else base_loader

        batches, full_iterator = prefetch_batches(iter(base_loader), self.unpack, self.max_rows)

        def iterate_first_epoch() -> Iterator[Any]:
            del base_loader.__iter__
            return full_iterator

        # Accelerate calls `base_dataloader.__iter__()`, so an instance attribute overrides it.
        base_loader.__iter__ = iterate_first_epoch
        return batches


def _find_trainer(state: Any) -> Trainer:
    """Return the calling `Trainer` that owns `state`. No callback event receives the trainer."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and caller.state is state:
            return caller
        frame = frame.f_back
    raise RuntimeError(
        "HeadstartCallback.on_train_begin was not called by a Trainer. In your own training loop, "
        "call headstart.initialize instead."
    )


def _create_step(trainer: Any) -> TrainingStep:
    """Describe `trainer.training_step`, which prepares the inputs and calls `compute_loss`."""
    # The `device` parameter was added in transformers 4.50.
    has_device = len(inspect.signature(trainer.get_batch_samples).parameters) > 2
    device_arguments = (trainer.args.device,) if has_device else ()

    def run_step(batch: Any) -> None:
        (inputs,), item_count = trainer.get_batch_samples(iter([batch]), 1, *device_arguments)
        trainer.training_step(trainer.model_wrapped, inputs, item_count)

    return TrainingStep(
        run=run_step,
        calls_backward=True,
        mute_framework=partial(_mute_trainer, trainer),
        modules=[trainer.model_wrapped, trainer.model],
        optimizers=[trainer.optimizer],
        schedulers=[trainer.lr_scheduler] if trainer.lr_scheduler is not None else [],
        state_owners=[
            trainer,
            trainer.training_step,
            trainer.compute_loss,
            trainer.compute_loss_func,
            trainer.model.forward,
        ],
        datasets=[trainer.train_dataset, trainer.eval_dataset, trainer.processing_class],
    )


@contextmanager
def _mute_trainer(trainer: Any) -> Iterator[None]:
    """Make `trainer` log nothing, and compute the unscaled loss of one batch in one process."""
    with (
        override_attributes(trainer, log=do_nothing, current_gradient_accumulation_steps=1),
        override_attributes(trainer.args, gradient_accumulation_steps=1),
        mute_accelerator(trainer.accelerator),
    ):
        yield


@dataclass(frozen=True)
class _FlattenedBatchSampler:
    """A sampler that yields the indices of a batch sampler one at a time."""

    batch_sampler: Any
    batch_size: int

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.batch_sampler)

    def __len__(self) -> int:
        return len(self.batch_sampler) * self.batch_size


def _make_sampling_options(loader: DataLoader[Any]) -> dict[str, Any]:
    """Convert the loader's batch sampler to a sampler of this rank's rows and a batch size.

    Given a row sampler, `initialize` loads only the rows that it needs.

    Returns:
        The `sampler` and `batch_size` for `clone_loader`, or no options if the batch sampler is a
        custom one, whose batches must stay intact.
    """
    batch_sampler: Any = loader.batch_sampler
    is_sharded = isinstance(batch_sampler, BatchSamplerShard)
    unsharded_batch_sampler = batch_sampler.batch_sampler if is_sharded else batch_sampler
    if type(unsharded_batch_sampler) is not BatchSampler:
        return {}

    batch_size = unsharded_batch_sampler.batch_size
    sampler = clone_sampler(unsharded_batch_sampler.sampler, loader)
    if is_sharded and isinstance(sampler, range):
        sampler = sampler[batch_sampler.process_index :: batch_sampler.num_processes]
    elif is_sharded:
        sampler = _FlattenedBatchSampler(clone_sampler(batch_sampler, loader), batch_size)
    return {"sampler": sampler, "batch_size": batch_size}


def _infer_task(model: Any) -> Task | None:
    """Return the task that the model's config implies, or `None` to infer it from the targets."""
    config = getattr(model, "config", None)
    problem_type = getattr(config, "problem_type", None)
    if problem_type:
        return _TASK_BY_PROBLEM_TYPE.get(problem_type)
    has_single_output = getattr(config, "num_labels", None) == 1
    if has_single_output and type(model).__name__.endswith(_CLASSIFIER_CLASS_SUFFIXES):
        return "regression"
    return None
