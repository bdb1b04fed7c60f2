"""Write a model's parameters and buffers in place, with rollback."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm

# The test values of `can_assign`. They are asymmetric and exceed 1, so that no positivity, norm
# or orthogonality constraint reproduces them.
_ROUND_TRIP_RANGE = (-1, 2)
# Allows for bfloat16 rounding of those values.
_ROUND_TRIP_TOLERANCE = 0.03
# Replaces exact zeros, because weight normalization cannot represent a row of zero norm.
_ZERO_SUBSTITUTE = 1e-7
# The parameter itself, weight normalization's pair, and the original under pruning or spectral
# normalization.
_STORAGE_SUFFIXES = ("", "_g", "_v", "_orig")


class ParameterTransaction:
    """Records the original value of every tensor that it writes."""

    def __init__(self, model: nn.Module) -> None:
        """Begin a transaction.

        Args:
            model: The module whose parameters and buffers will be written.
        """
        self._model = model
        self._original_values: dict[Tensor, Tensor] = {}
        # A forward pass can rebind or modify buffers, and renormalizes embeddings with `max_norm`.
        self._buffer_bindings = [
            (module, dict(module._buffers)) for module in model.modules() if module._buffers
        ]
        renormalized: list[Any] = [
            module.weight for module in model.modules() if getattr(module, "max_norm", None)
        ]
        self._volatile_values = {
            tensor: tensor.detach().clone()
            for tensor in (*model.buffers(), *renormalized)
            if not is_lazy(tensor)
        }

    @property
    def written_tensors(self) -> set[Tensor]:
        """The tensors that have been written and not rolled back."""
        return set(self._original_values)

    def find_changed_tensors(self) -> set[Tensor]:
        """Return the written tensors whose values differ from their original ones."""
        originals = self._original_values.items()
        return {tensor for tensor, original in originals if not tensor.equal(original)}

    def write_tensor(self, tensor: Tensor, value: Tensor) -> None:
        """Copy a value into a tensor.

        Args:
            tensor: A parameter or buffer of the model.
            value: The same shape as `tensor`, with any dtype and device.
        """
        if tensor not in self._original_values:
            original = self._volatile_values.get(tensor, tensor)
            self._original_values[tensor] = original.detach().clone()
        tensor.copy_(value)
        # Autocast caches the low-precision copy of each weight until its outermost block exits.
        torch.clear_autocast_cache()

    def write_attribute(self, module: nn.Module, name: str, value: Tensor) -> None:
        """Make `module.<name>` equal a value, through its parametrization if it has one.

        Args:
            module: A module of the model.
            name: The attribute, such as "weight".
            value: Reshaped to the attribute's shape.
        """
        value = value.reshape(getattr(module, name).shape)
        stored_values = _invert_parametrization(module, name, value)
        for tensor, stored_value in zip(
            get_stored_tensors(module, name), stored_values, strict=True
        ):
            self.write_tensor(tensor, stored_value)
        _recompute_weight_norm(module)

    def rollback(self, tensors: set[Tensor] | None = None) -> None:
        """Restore original values, and revert the side effects of forward passes.

        Args:
            tensors: The tensors to restore. `None` restores all.
        """
        for tensor in list(self._original_values):
            if tensors is None or tensor in tensors:
                tensor.detach().copy_(self._original_values.pop(tensor))
        torch.clear_autocast_cache()
        self.revert_side_effects()

    def revert_side_effects(self) -> None:
        """Revert what forward passes changed, except in tensors that this transaction wrote."""
        for module, buffers in self._buffer_bindings:
            module._buffers.update(buffers)
        for tensor, original in self._volatile_values.items():
            if tensor not in self._original_values and tensor.shape == original.shape:
                tensor.detach().copy_(original)
        for module in self._model.modules():
            _recompute_weight_norm(module)
            # An activation that `forward` stored would retain its graph, and prevent `deepcopy`.
            for name, value in vars(module).items():
                if isinstance(value, Tensor) and value.grad_fn is not None:
                    vars(module)[name] = value.detach()


def can_assign(module: nn.Module, name: str) -> bool:
    """Return whether arbitrary values written to `module.<name>` are read back unchanged.

    Args:
        module: Left unchanged.
        name: The attribute, such as "weight".
    """
    if name in module._parameters:
        return True
    transaction = ParameterTransaction(module)
    current = getattr(module, name)
    expected = torch.linspace(*_ROUND_TRIP_RANGE, current.numel()).reshape(current.shape)
    expected = expected.to(current)
    try:
        transaction.write_attribute(module, name, expected)
        return torch.allclose(getattr(module, name), expected, atol=_ROUND_TRIP_TOLERANCE)
    except (AttributeError, KeyError, NotImplementedError, RuntimeError, ValueError):
        return False
    finally:
        transaction.rollback()


def get_stored_tensors(module: nn.Module, name: str) -> list[Tensor]:
    """Return the parameters or buffers from which `module.<name>` is computed.

    Args:
        module: Any module.
        name: The attribute, such as "bias". The result is empty if it is absent or `None`.
    """
    if parametrize.is_parametrized(module, name):
        return list(module.get_submodule(f"parametrizations.{name}").parameters(recurse=False))
    parameters = (module._parameters.get(name + suffix) for suffix in _STORAGE_SUFFIXES)
    return [tensor for tensor in (module._buffers.get(name), *parameters) if tensor is not None]


def _invert_parametrization(module: nn.Module, name: str, value: Any) -> list[Tensor]:
    """Return the values of `get_stored_tensors(module, name)` that make the attribute `value`."""
    if name in module._parameters or name in module._buffers:
        return [value]
    value = torch.where(value == 0, _ZERO_SUBSTITUTE, value)
    if not parametrize.is_parametrized(module, name):
        hooks_by_name = {hook.name: hook for hook in _get_weight_norm_hooks(module)}
        return [torch.norm_except_dim(value, 2, hooks_by_name[name].dim), value]
    parametrizations: list[Any] = list(module.get_submodule(f"parametrizations.{name}").children())
    for parametrization in reversed(parametrizations):
        value = parametrization.right_inverse(value)
    return [value] if isinstance(value, Tensor) else list(value)


def _get_weight_norm_hooks(module: nn.Module) -> list[WeightNorm]:
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, WeightNorm)]


def _recompute_weight_norm(module: nn.Module) -> None:
    """Refresh the weight that hook-based weight normalization caches as a plain attribute."""
    for hook in _get_weight_norm_hooks(module):
        hook(module, None)
