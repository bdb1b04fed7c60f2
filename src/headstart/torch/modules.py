"""Unwrap and validate the model, and resolve the modules that arguments name."""

from collections.abc import Iterable
from typing import TypeAlias

import torch
from torch import nn

ModuleSelection: TypeAlias = nn.Module | str | Iterable[nn.Module | str] | bool | None

# The number of valid module names that an error message lists.
_EXAMPLE_NAME_COUNT = 5


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the user's module inside any wrappers.

    Args:
        model: A module, possibly wrapped by `torch.compile`, `DataParallel` or DDP.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    uncompiled = getattr(model, "_orig_mod", None)
    return model if uncompiled is None else unwrap_model(uncompiled)


def check_model_supported(model: nn.Module) -> None:
    """Raise `TypeError` or `ValueError` if the model cannot be traced or written to.

    Args:
        model: The unwrapped model.
    """
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("Cannot inspect a TorchScript module. Initialize it before scripting.")
    parameters = list(model.parameters())
    type_names = {type(item).__name__ for item in (*model.modules(), *parameters)}
    if type_names & {"FullyShardedDataParallel", "DTensor"}:
        raise TypeError("The model is sharded. Initialize it before wrapping it in FSDP.")
    if not parameters:
        raise ValueError("The model has no parameters to initialize.")
    if any(parameter.is_meta for parameter in parameters):
        raise ValueError("The model is on the meta device. Call model.to_empty(device=...) first.")
    if any(parameter.is_complex() for parameter in parameters):
        raise TypeError("Complex parameters are not supported. Use a real floating-point dtype.")


def select_modules(
    model: nn.Module, selection: ModuleSelection, argument_name: str
) -> set[nn.Module]:
    """Resolve an argument such as `keep=` to a set of modules.

    Args:
        model: The unwrapped model.
        selection: Modules or their qualified names. `True` is all; `False` and `None` are none.
        argument_name: The argument's name, for error messages.

    Returns:
        The selected modules and all their descendants.
    """
    if selection is None or isinstance(selection, bool):
        return set(model.modules()) if selection else set()
    modules_by_name = dict(model.named_modules(remove_duplicate=False))
    selected: set[nn.Module] = set()
    for item in [selection] if isinstance(selection, nn.Module | str) else selection:
        module = modules_by_name.get(item) if isinstance(item, str) else item
        if module is None or not any(module is other for other in modules_by_name.values()):
            examples = ", ".join(map(repr, list(modules_by_name)[1 : 1 + _EXAMPLE_NAME_COUNT]))
            raise ValueError(
                f"{argument_name}={item!r} is not a module of this model. "
                f"Pass modules, or their names such as {examples}."
            )
        selected.update(module.modules())
    return selected
