"""The initialization callback for PyTorch Lightning."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import PurePath
from typing import Any

from headstart._extras import import_extra

import_extra("lightning")

import lightning.pytorch as pl
import pytorch_lightning
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from headstart.integrations.base import (
    BaseCallback,
    check_not_sharded,
    get_report_metrics,
    needs_initialization,
)
from headstart.integrations.lightning_step import create_step, transfer_batch
from headstart.integrations.loaders import UnpackFn, clone_loader, prefetch_batches
from headstart.integrations.overrides import override_attributes
from headstart.torch.analysis.pretrained import mark_as_trained
from headstart.torch.data.sources import is_map_style_loader

__all__ = ["HeadstartCallback"]

# The hooks in which users normalize or augment a batch before `training_step` receives it.
_BATCH_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)
# The module's hooks that run after a callback's `on_train_start`, and may prepare for its step.
_PREPARATION_HOOKS = ("on_train_start", "on_train_epoch_start")
# The tuner saves the untrained module under these names, and loads it again after its search.
_TUNER_CHECKPOINT_PREFIXES = (".lr_find_", ".scale_batch_size_")
_PRUNING_CALLBACK_TYPES = (pl.callbacks.ModelPruning, pytorch_lightning.callbacks.ModelPruning)


# Lightning installs under two package names, and each Trainer accepts only its own Callback class.
class HeadstartCallback(BaseCallback, pl.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Initialize a new module from its training loader, immediately before the first step.

    The layers are fitted to the loss of `training_step`. Accepts the keyword options of
    `headstart.initialize`, and the following, with which `training_step` is not run.

    Args:
        forward: The callable to run on the inputs instead of the module, or the name of one of the
            module's methods or submodules.
        unpack: A function that converts a batch, as `training_step` receives it, to `(X, y)`.

    Attributes:
        report: The report of the most recent initialization, or `None` before the first.
    """

    # The batches for an initialization that is deferred from `on_train_start` to the first step.
    _pending_batches: Iterable[Any] | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Initialize `pl_module`, unless it is already trained or restored from a checkpoint.

        This hook precedes those in which a weight average copies the model. But if the step may
        depend on later hooks, the initialization is deferred.
        """
        self._pending_batches = None
        if _is_resuming(trainer):
            mark_as_trained(pl_module)
        if not needs_initialization(pl_module):
            return
        check_not_sharded(type(trainer.strategy).__name__)
        read_batches = partial(self._read_batches, trainer)
        batches = self._open_batches(pl_module, read_batches, trainer.world_size)
        if not self._uses_training_step:
            self._initialize_module(trainer, batches)
            return
        if all(_is_inherited(pl_module, name, "ModelHooks") for name in _PREPARATION_HOOKS):
            try:
                self._initialize_module(trainer, batches)
            except Exception:
                # The step may need a later callback's hook. If not, the error recurs when deferred.
                if not needs_initialization(pl_module):
                    raise
        if needs_initialization(pl_module):
            self._pending_batches = batches

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        """Run a deferred initialization."""
        batches = self._pending_batches
        if batches is not None:
            self._pending_batches = None
            self._initialize_module(trainer, batches)

    def _initialize_module(self, trainer: Any, batches: Iterable[Any]) -> None:
        """Initialize the trainer's module from `batches`, and log the report."""
        module = trainer.lightning_module
        step = create_step(trainer) if self._uses_training_step else None
        needs_forward = step is None and self.forward is None and self.compute_loss is None
        forward = _find_forward_module(module) if needs_forward else None
        report = self._initialize_model(module, batches, trainer.world_size, step, forward=forward)
        if report is None:
            return
        _update_pruning_callbacks(trainer.callbacks)
        rank_zero_info(f"headstart\n{report}")
        for logger in trainer.loggers:
            logger.log_metrics(get_report_metrics(report), step=0)

    def _read_batches(self, trainer: Any) -> Iterable[Any]:
        """Return training batches, without changing those that `trainer` will read."""
        loader = trainer.train_dataloader
        unpack = None if self._uses_training_step else self._make_unpack_fn(trainer)
        if is_map_style_loader(loader):
            return clone_loader(loader, unpack)
        needs_pairs = not self._uses_training_step and self.compute_loss is None
        if needs_pairs and isinstance(loader, dict | list | tuple) and self.unpack is None:
            raise ValueError(
                f"train_dataloader is a {type(loader).__name__} of loaders. Select the batch that "
                'holds (X, y), as in HeadstartCallback(unpack=lambda batch: batch["labeled"]).'
            )

        def unpack_item(item: tuple[Any, int, int]) -> Any:
            batch, _batch_index, _loader_index = item
            return batch if unpack is None else unpack(batch)

        # Lightning has already created the iterator, and may have prefetched a batch from it.
        fetcher = trainer.fit_loop._data_fetcher
        fetched_items = iter(getattr(fetcher, "batches", ()))
        fetched_batches, _ = prefetch_batches(fetched_items, unpack_item, self.max_rows)
        next_batches, fetcher.iterator = prefetch_batches(
            _iterate_without_reset(fetcher.iterator), unpack_item, self.max_rows
        )
        return fetched_batches + next_batches

    def _make_unpack_fn(self, trainer: Any) -> UnpackFn | None:
        """Return `self.unpack`, preceded by the batch transfer hooks if the user overrides any."""
        module = trainer.lightning_module
        hook_owners = [owner for owner in (module, trainer.datamodule) if owner is not None]
        if all(
            _is_inherited(owner, hook_name, "DataHooks")
            for owner in hook_owners
            for hook_name in _BATCH_TRANSFER_HOOKS
        ):
            return self.unpack

        is_training = module.training

        def transfer_and_unpack(batch: Any) -> Any:
            # `initialize` loads batches in eval mode.
            with override_attributes(module, training=is_training):
                batch = transfer_batch(trainer, batch)
            return batch if self.unpack is None else self.unpack(batch)

        return transfer_and_unpack


def _is_resuming(trainer: Any) -> bool:
    """Return whether `trainer` continues earlier training, or has loaded a user's checkpoint."""
    if trainer.global_step > 0:
        return True
    path = trainer.ckpt_path
    return path is not None and not PurePath(path).name.startswith(_TUNER_CHECKPOINT_PREFIXES)


def _update_pruning_callbacks(callbacks: Iterable[Any]) -> None:
    """Make `ModelPruning` rewind to the new initial weights, not to those that it has copied."""
    for callback in callbacks:
        if isinstance(callback, _PRUNING_CALLBACK_TYPES):
            for original_layer in (callback._original_layers or {}).values():
                (parameter_index, _), *_ = original_layer["names"]
                layer, _ = callback._parameters_to_prune[parameter_index]
                original_layer["data"].load_state_dict(layer.state_dict())


def _iterate_without_reset(iterator: Any) -> Iterator[Any]:
    """Wrap Lightning's iterator, whose `__iter__` would reset it to the first batch."""
    return iter(iterator.__next__, None)


def _find_forward_module(module: nn.Module) -> nn.Module:
    """Return `module` if it defines `forward`, and otherwise its only child with parameters."""
    if not _is_inherited(module, "forward", "LightningModule"):
        return module
    children = {name: child for name, child in module.named_children() if list(child.parameters())}
    if len(children) != 1:
        raise ValueError(
            f"{type(module).__name__} has no forward method, and its submodules with parameters "
            f"are {list(children)}. Name the method or submodule that predicts y from X, as in "
            'HeadstartCallback(forward="net").'
        )
    return next(iter(children.values()))


def _is_inherited(instance: Any, method_name: str, base_class_name: str) -> bool:
    """Return whether `instance` inherits the method, not overridden, from the named class.

    The class is matched by name because each of Lightning's two packages has its own copy.
    """
    qualified_name = getattr(getattr(instance, method_name), "__qualname__", None)
    return qualified_name == f"{base_class_name}.{method_name}"
