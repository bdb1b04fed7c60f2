"""Temporary overrides that keep a training step from having effects outside the model."""

import builtins
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeAlias
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor, nn

ContextFactory: TypeAlias = Callable[[], AbstractContextManager[Any]]


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """Accept any arguments, as the replacement for a method with side effects."""


def call_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
    """Replace a framework's `backward`, which scales the loss and calls hooks, by a plain one.

    Args:
        loss: The loss.
        *args: Ignored.
        **kwargs: Only `gradient` is used.
    """
    loss.backward(kwargs.get("gradient"))


@contextmanager
def override_attributes(owner: Any, **values: Any) -> Iterator[None]:
    """Set instance attributes, which take precedence over methods, and restore them on exit.

    Args:
        owner: The object. Its `__setattr__` is bypassed.
        **values: The temporary value of each attribute.
    """
    attributes = vars(owner)
    original_values = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values.keys() - original_values.keys():
            attributes.pop(name, None)
        attributes.update(original_values)


@contextmanager
def disable_updates(optimizers: Iterable[Any], schedulers: Iterable[Any]) -> Iterator[None]:
    """Make `step` do nothing, except that an optimizer still calls its closure.

    Args:
        optimizers: Optimizers, or a framework's wrappers of them.
        schedulers: Learning rate schedulers.
    """

    def call_closure(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        return None if closure is None else closure()

    with ExitStack() as stack:
        for optimizer in optimizers:
            stack.enter_context(override_attributes(optimizer, step=call_closure))
        for scheduler in schedulers:
            stack.enter_context(override_attributes(scheduler, step=do_nothing))
        yield


@contextmanager
def make_modules_traceable(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Turn off the parts of training mode that would repeat, move or distribute a layer's call.

    Args:
        modules: Every module that the step may call, wrappers included.
    """
    with ExitStack() as stack:
        for module in modules:
            overrides: dict[str, Any] = {}
            if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
                overrides["forward"] = module.module
            if isinstance(module, nn.RNNBase):
                overrides["flatten_parameters"] = do_nothing
            if vars(module).get("gradient_checkpointing") is True:
                overrides["gradient_checkpointing"] = False
            stack.enter_context(override_attributes(module, **overrides))
        yield


@contextmanager
def mute_accelerator(accelerator: Any) -> Iterator[None]:
    """Keep Accelerate from logging, from scaling a loss and from seeing other ranks.

    Args:
        accelerator: An `accelerate.Accelerator`.
    """
    from accelerate import DistributedType, PartialState

    local_state = {"distributed_type": DistributedType.NO, "num_processes": 1, "process_index": 0}
    with (
        override_attributes(accelerator, backward=call_backward, log=do_nothing),
        override_attributes(accelerator.state, **local_state),
        override_attributes(PartialState(), **local_state),
    ):
        yield


@contextmanager
def mute_console() -> Iterator[None]:
    """Drop this thread's `print` output, and its log records below the level of a warning."""
    muted_threads = {threading.get_ident()}
    original_print = builtins.print
    original_handle = logging.Logger.handle

    def print_unless_muted(*args: Any, **kwargs: Any) -> None:
        # A debugger prints to an explicit file.
        if threading.get_ident() not in muted_threads or "file" in kwargs:
            original_print(*args, **kwargs)

    def handle_unless_muted(logger: logging.Logger, record: logging.LogRecord) -> None:
        if threading.get_ident() not in muted_threads or record.levelno >= logging.WARNING:
            original_handle(logger, record)

    with ExitStack() as stack:
        # A module that is imported meanwhile may keep a reference to the replacement.
        stack.callback(muted_threads.clear)
        stack.enter_context(override_attributes(builtins, print=print_unless_muted))
        stack.enter_context(patch.object(logging.Logger, "handle", handle_unless_muted))
        yield


@contextmanager
def create_local_world(is_distributed: bool) -> Iterator[ContextFactory]:
    """Create a process group of this rank alone, and destroy it on exit.

    The ranks run the step different numbers of times, so a collective in it would never complete.

    Args:
        is_distributed: If false, no group is needed.

    Yields:
        A factory of contexts in which that group is the default group.
    """
    if not is_distributed:
        yield nullcontext
        return
    world_group = dist.group.WORLD
    local_group = dist.new_group([dist.get_rank()], use_local_synchronization=True)

    @contextmanager
    def use_local_group() -> Iterator[None]:
        dist.group.WORLD = local_group
        try:
            yield
        finally:
            dist.group.WORLD = world_group

    try:
        yield use_local_group
    finally:
        dist.destroy_process_group(local_group)
