"""Validate the options of `initialize`, and resolve them against the model."""

from dataclasses import dataclass
from numbers import Integral
from typing import get_args

from torch import nn

from headstart.core.losses import Task
from headstart.methods import Method, resolve_method
from headstart.torch.global_state import draw_seed
from headstart.torch.layers import AffineHandler, find_layers
from headstart.torch.modules import ModuleSelection, select_modules

# Enough to solve a head on a frozen backbone, the only stage that uses this many rows.
DEFAULT_MAX_ROWS = 65_536


@dataclass(frozen=True)
class Options:
    """The options of `initialize`, with names resolved to modules.

    Attributes:
        preserves_pretrained: Trained layers are kept, by the method or by `overwrite=False`.
        has_loss: False if the data has no targets and no loss is given, as some methods allow.
    """

    method: Method
    task: Task | None
    head: nn.Module | None
    keep: set[nn.Module]
    overwrite: set[nn.Module]
    preserves_pretrained: bool
    strict: bool
    max_rows: int
    seed: int
    has_loss: bool = True


def resolve_options(
    model: nn.Module,
    *,
    method: str | Method,
    task: Task | None,
    head: nn.Module | str | None,
    keep: ModuleSelection,
    overwrite: ModuleSelection,
    strict: bool,
    max_rows: int,
    seed: int | None,
) -> Options:
    """Validate the keyword arguments of `initialize`, which documents them.

    Args:
        model: The unwrapped model.
    """
    if not isinstance(max_rows, Integral) or max_rows < 2:
        raise ValueError(f"max_rows must be an integer of at least 2, not {max_rows!r}.")
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise ValueError(f"seed must be a non-negative integer, not {seed!r}.")
    if task is not None and task not in get_args(Task):
        raise ValueError(f"task must be one of {', '.join(get_args(Task))}, not {task!r}.")
    method = resolve_method(method)
    return Options(
        method=method,
        task=task,
        head=_resolve_head(model, head),
        keep=select_modules(model, keep, "keep"),
        overwrite=select_modules(model, overwrite, "overwrite"),
        preserves_pretrained=method.preserves_pretrained or overwrite is False,
        strict=strict,
        max_rows=int(max_rows),
        seed=draw_seed() if seed is None else int(seed),
    )


def _resolve_head(model: nn.Module, head: nn.Module | str | None) -> nn.Module | None:
    """Return the module that `head` names; for a container, its last affine layer."""
    if head is None:
        return None
    selected = select_modules(model, head, "head")
    affine_modules = [
        layer.module
        for layer in find_layers(model)
        if layer.module in selected and isinstance(layer, AffineHandler)
    ]
    if not affine_modules:
        raise ValueError(
            f"head={head!r} contains no linear or convolutional layer. Name a module that does."
        )
    return affine_modules[-1]
