"""The initialization callback for skorch."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from headstart._extras import import_extra

import_extra("skorch")

import numpy as np
import torch
import torch.distributed as dist
from skorch.callbacks import Callback
from skorch.dataset import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, default_collate

from headstart.core.losses import Task
from headstart.integrations.base import BaseCallback, needs_initialization
from headstart.integrations.loaders import clone_loader, clone_sampler, prefetch_batches
from headstart.integrations.overrides import do_nothing, mute_accelerator, override_attributes
from headstart.integrations.step import TrainingStep
from headstart.torch.analysis.pretrained import mark_as_trained
from headstart.torch.data.sources import is_map_style_loader
from headstart.torch.modules import unwrap_model

__all__ = ["HeadstartCallback"]

# skorch prints a history key with the prefix "event_" as a "+" in its table of epochs.
_HISTORY_EVENT_KEY = "event_headstart"
_REGRESSION_CRITERIA = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)


class HeadstartCallback(BaseCallback, Callback):
    """Initialize a new module from the training split, immediately before the first step.

    The layers are fitted to the loss of the net's `get_loss`. Accepts the keyword options of
    `headstart.initialize`, and the following, with which that loss is not used. `set_params` and
    grid searches can set all of them.

    Args:
        forward: The callable to run on the inputs instead of the module, or the name of one of the
            module's methods or submodules.
        unpack: A function that converts one training batch to `(X, y)`.

    Attributes:
        report: The report of the most recent initialization, or `None` before the first.
    """

    # The net's history at the previous epoch. Pickled nets store it under this name.
    history_: Any = None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's options by name, as scikit-learn's `get_params` does."""
        return self._get_options()

    def on_epoch_begin(self, net: Any, **kwargs: Any) -> None:
        """Schedule the initialization if the module of `net` is new.

        `on_train_begin` is too early: it runs before the validation split is made and before a
        checkpoint is loaded.
        """
        module = unwrap_model(net.module_)
        # Loading a checkpoint replaces the history. `set_params` keeps it and builds a new module.
        if len(net.history) > 1 and net.history is not self.history_:
            mark_as_trained(module)
        self.history_ = net.history
        net.history.record(_HISTORY_EVENT_KEY, False)
        if needs_initialization(module):
            # No hook receives the loader or runs after the callbacks that freeze layers, so an
            # instance attribute overrides the method for one call.
            net.run_single_epoch = partial(self._initialize_and_run_epoch, net)

    def _initialize_and_run_epoch(
        self, net: Any, loader: Any, training: bool, prefix: str, step_fn: Any, **fit_params: Any
    ) -> Any:
        """Initialize the module from `loader`, then call the original `net.run_single_epoch`.

        The arguments after `net` are those of `run_single_epoch`.
        """
        del net.run_single_epoch
        module = unwrap_model(net.module_)
        # For mixed precision, Accelerate wraps `forward` in autocast.
        forward = getattr(module, "_original_forward", module)

        def read_batches() -> Iterable[Any]:
            nonlocal loader
            if is_map_style_loader(loader):
                array_loader = _make_array_loader(loader) if self.unpack is None else None
                return array_loader or clone_loader(loader, self.unpack)
            batches, loader = prefetch_batches(iter(loader), self.unpack, self.max_rows)
            return batches

        is_distributed = isinstance(net.module_, nn.parallel.DistributedDataParallel)
        world_size = dist.get_world_size() if is_distributed else 1
        report = self._initialize_model(
            module,
            self._open_batches(module, read_batches, world_size),
            world_size,
            _create_step(net, fit_params) if self._uses_training_step else None,
            task=_infer_task(net.criterion_),
            forward=partial(forward, **fit_params) if fit_params else forward,
        )
        net.history.record(_HISTORY_EVENT_KEY, report is not None)
        if net.verbose and report is not None:
            print(f"{report}\n")
        return net.run_single_epoch(
            loader, training=training, prefix=prefix, step_fn=step_fn, **fit_params
        )


def _create_step(net: Any, fit_params: dict[str, Any]) -> TrainingStep:
    """Describe `net.train_step`, which calls `infer` and `get_loss`."""

    def run_step(batch: Any) -> None:
        net.history.new_batch()  # `get_loss` may record values for the current batch.
        net.train_step(batch, **fit_params)

    components = [getattr(net, f"{name}_") for name in (*net._modules, *net._criteria)]
    return TrainingStep(
        run=run_step,
        calls_backward=True,
        mute_framework=partial(_mute_net, net),
        modules=[component for component in components if isinstance(component, nn.Module)],
        optimizers=[getattr(net, f"{name}_") for name in net._optimizers],
        state_owners=[
            net,
            net.history[-1],
            net.history[-1]["batches"],
            net.train_step,
            net.train_step_single,
            net.get_loss,
        ],
    )


@contextmanager
def _mute_net(net: Any) -> Iterator[None]:
    """Keep a step of `net` from calling the callbacks, and mute its accelerator if it has one."""
    with ExitStack() as stack:
        stack.enter_context(override_attributes(net, notify=do_nothing))
        if hasattr(net, "accelerator"):
            stack.enter_context(mute_accelerator(net.accelerator))
        yield


def _infer_task(criterion: Any) -> Task | None:
    """Return the task that `criterion` implies, or `None` to infer it from the targets."""
    return "regression" if isinstance(criterion, _REGRESSION_CRITERIA) else None


def _make_array_loader(loader: DataLoader[Any]) -> DataLoader[Any] | None:
    """Create an equivalent loader that indexes a whole batch at once; skorch indexes each row.

    Args:
        loader: A loader over a map-style dataset.

    Returns:
        The new loader, or `None` unless `loader` batches a plain skorch `Dataset` of two arrays, or
        a subset of one, with the default collate function.
    """
    dataset: Any = loader.dataset
    dataset_indices: Any = np.arange(len(dataset))
    if type(dataset) is Subset:
        dataset_indices = np.asarray(dataset.indices)
        dataset = dataset.dataset
    has_default_batching = loader.collate_fn is default_collate and loader.batch_size
    if type(dataset) is not Dataset or not has_default_batching:
        return None
    if not all(isinstance(array, np.ndarray | Tensor) for array in (dataset.X, dataset.y)):
        return None

    def select_rows(row_indices: list[int]) -> tuple[Tensor, Tensor]:
        return torch.as_tensor(dataset.X[row_indices]), torch.as_tensor(dataset.y[row_indices])

    sampler = clone_sampler(loader.sampler, loader)
    return DataLoader(dataset_indices, loader.batch_size, sampler=sampler, collate_fn=select_rows)
