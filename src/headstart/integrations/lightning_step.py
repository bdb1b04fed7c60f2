"""Run a Lightning module's `training_step` as the training loop does, without logging."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from headstart.integrations.overrides import (
    call_backward,
    disable_updates,
    do_nothing,
    override_attributes,
)
from headstart.integrations.step import TrainingStep

# A step that takes `dataloader_iter` may read several batches, or loop until it is exhausted.
_MAX_BATCHES_PER_STEP = 16
# Toggling an optimizer freezes parameters, which would hide them from `initialize`.
_MUTED_MODULE_METHODS = (
    "log",
    "log_dict",
    "print",
    "clip_gradients",
    "toggle_optimizer",
    "untoggle_optimizer",
)


def create_step(trainer: Any) -> TrainingStep:
    """Describe the first step of the trainer's module, with the hooks that precede it.

    Args:
        trainer: A trainer that is about to run its first step.
    """
    module = trainer.lightning_module
    takes_iterator = is_param_in_hook_signature(
        module.training_step, "dataloader_iter", explicit=True
    )
    takes_index = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)

    def run_step(batch: Any) -> Tensor | None:
        if takes_iterator:
            arguments: tuple[Any, ...] = (_RepeatingFetcher(batch),)
        else:
            batch = transfer_batch(trainer, batch)
            if batch is None or module.on_train_batch_start(batch, 0) == -1:
                return None
            arguments = (batch, 0) if takes_index else (batch,)
        with trainer.precision_plugin.train_step_context():
            result = module.training_step(*arguments)
        return result.get("loss") if isinstance(result, Mapping) else result

    return TrainingStep(
        run=run_step,
        calls_backward=not module.automatic_optimization,
        mute_framework=partial(_mute_trainer, trainer),
        modules=[module],
        optimizers=trainer.optimizers,
        schedulers=[config.scheduler for config in trainer.lr_scheduler_configs],
        state_owners=[
            trainer,
            trainer.datamodule,
            *trainer.callbacks,
            module.training_step,
            module.on_train_batch_start,
            module.forward,
        ],
    )


def transfer_batch(trainer: Any, batch: Any) -> Any:
    """Apply the precision plugin and the batch transfer hooks, as the training loop does.

    Args:
        trainer: The trainer.
        batch: One batch of its training loader.
    """
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


class _RepeatingFetcher(Iterator[tuple[Any, int, int]]):
    """A `dataloader_iter` that yields copies of one batch, with Lightning's public attributes."""

    length = _MAX_BATCHES_PER_STEP

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        self.fetched = 0

    @property
    def done(self) -> bool:
        """Whether the iterator is exhausted."""
        return self.fetched >= self.length

    def __next__(self) -> tuple[Any, int, int]:
        if self.done:
            raise StopIteration
        self.fetched += 1
        return deepcopy(self._batch), self.fetched - 1, 0


class _MutedLogger:
    """Has the attributes of a logger, such as `log_dir`, but methods that do nothing."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger
        self.experiment = DummyLogger().experiment

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._logger, name)
        return do_nothing if callable(value) else value


@contextmanager
def _mute_trainer(trainer: Any) -> Iterator[None]:
    """Keep a step from logging, from stepping an optimizer and from seeing other ranks."""
    strategy = trainer.strategy
    module_overrides = dict.fromkeys(_MUTED_MODULE_METHODS, do_nothing)
    with ExitStack() as stack:
        for module in trainer.lightning_module.modules():
            # Matches the `LightningModule` of either package.
            if hasattr(module, "manual_backward"):
                stack.enter_context(
                    override_attributes(module, manual_backward=call_backward, **module_overrides)
                )
        muted_loggers = [_MutedLogger(logger) for logger in trainer.loggers]
        stack.enter_context(override_attributes(trainer, _loggers=muted_loggers))
        stack.enter_context(disable_updates(strategy._lightning_optimizers, ()))
        if trainer.world_size > 1:
            stack.enter_context(
                override_attributes(
                    strategy.cluster_environment, global_rank=lambda: 0, world_size=lambda: 1
                )
            )
        yield
