"""Save and restore the state that a training step may change: attributes, containers, tensors."""

import inspect
import random
import sys
import threading
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import is_
from types import CellType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset

# Restores one object, and returns whether it had changed.
RestoreFn: TypeAlias = Callable[[], bool]

# Reaches the meters inside a collection of meters, but not a library's whole object graph.
_MAX_OBJECT_DEPTH = 2
# A longer container holds data. It is saved, but its items are not.
_MAX_TRAVERSED_LENGTH = 256
# Larger tensors are copied only when `record_writes` sees a write to them.
_MAX_EAGER_COPY_BYTES = 2**16
# Writes to NumPy arrays cannot be observed, so they are always copied, up to this size.
_MAX_ARRAY_BYTES = 2**23
# An object with an attribute from one of these modules is connected to a file or to another
# thread, which would not be restored with it.
_RESOURCE_MODULE_NAMES = frozenset({"_io", "_thread", "threading", "queue", "socket", "subprocess"})
# `initialize` changes the attributes or buffers of their subclasses too.
_MANAGED_LAYER_TYPES = (_NormBase, nn.RNNBase, LazyModuleMixin)
# `initialize` changes the hooks and the `training` flag, and restores them itself.
_MODULE_INTERNAL_NAMES = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
# Immutable values, and proxies, which pass for objects that their holder does not own.
_SKIPPED_TYPES = frozenset({str, int, float, bool, type(None), *weakref.ProxyTypes})
_MISSING = object()


class StateSnapshot:
    """The state of some objects, and of the modules, containers and objects that they hold.

    Objects are restored in place, so references to them stay valid. The values of parameters are
    not part of the snapshot.

    Args:
        model: The model to initialize. `initialize` manages the state of its `torch.nn` layers, so
            that is not saved.
        roots: The objects to save. For a function or method, the variables outside it that it
            refers to are saved.
        ignored: Objects not to save, such as datasets.
    """

    def __init__(self, model: nn.Module, roots: Iterable[Any], ignored: Iterable[Any] = ()) -> None:
        self._managed_layers = set(filter(_is_torch_layer, model.modules()))
        self._restore_fns: list[RestoreFn] = []
        self._restore_rng_fns: list[Callable[[], Any]] = []
        self._tensors: list[Tensor] = []
        self._arrays: list[np.ndarray] = []
        # The memory that `initialize` writes. Other tensors and arrays may be views of it.
        self._weight_addresses: set[int] = set()
        self._visited = {id(item): item for item in ignored}
        # Breadth first, so that an object is visited at its lowest depth.
        self._queue: deque[tuple[Any, int]] = deque()
        for root in (model, *roots):
            if inspect.isroutine(root):
                self._save_outer_variables(root)
            else:
                self._enqueue_items([root], 0)
        while self._queue:
            self._save_item(*self._queue.popleft())
        self._copy_values()

    def restore_state(self) -> list[RestoreFn]:
        """Restore everything but random generators, and return the functions that had an effect."""
        return [restore for restore in self._restore_fns if restore()]

    def restore_generators(self) -> None:
        """Restore the random generators that the objects hold."""
        for restore in self._restore_rng_fns:
            restore()

    @contextmanager
    def record_writes(self) -> Iterator[dict[Tensor, Tensor]]:
        """Undo the block's writes to any tensor that the objects hold, parameters included.

        Yields:
            A mapping that, after the block, has the original value of each written tensor.
        """
        recorder = _WriteRecorder(self._tensors)
        aliases = {tensor: tensor.data for tensor in self._tensors}
        try:
            with recorder:
                yield recorder.original_values
        finally:
            for tensor, alias in aliases.items():
                if not tensor.is_set_to(alias):  # Assigning to `data` calls no operator.
                    recorder.original_values.setdefault(tensor, alias.clone())
                    tensor.data = alias
            for tensor, value in recorder.original_values.items():
                restore_tensor(tensor, value)

    def _enqueue_items(self, items: Iterable[Any], depth: int) -> None:
        for item in items:
            if type(item) not in _SKIPPED_TYPES and id(item) not in self._visited:
                self._visited[id(item)] = item
                self._queue.append((item, depth))

    def _save_item(self, item: Any, depth: int) -> None:
        if isinstance(item, nn.Module):
            self._save_module(item)
        elif isinstance(item, Tensor):
            self._save_tensor(item)
        elif isinstance(item, np.ndarray):
            self._arrays.append(item)
        elif isinstance(item, dict | list | set | deque | tuple):
            self._save_container(item, depth)
        elif (restore_rng := _save_generator(item)) is not None:
            self._restore_rng_fns.append(restore_rng)
        elif depth <= _MAX_OBJECT_DEPTH and _is_restorable_object(item):
            self._save_attributes(item, depth)

    def _save_module(self, module: nn.Module) -> None:
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if module in self._managed_layers:
            self._weight_addresses.update(map(_get_address, filter(_is_dense_tensor, tensors)))
        else:
            self._save_attributes(module, 0, _MODULE_INTERNAL_NAMES)
        self._enqueue_items([*module.children(), *tensors], 0)

    def _save_attributes(self, owner: Any, depth: int, ignored_names: Collection[str] = ()) -> None:
        attributes = vars(owner)
        self._restore_fns.append(partial(_restore_dict, attributes, {**attributes}, ignored_names))
        values = [value for name, value in attributes.items() if name not in ignored_names]
        self._enqueue_items(values, depth + 1)
        if _is_main_thread():
            class_values = vars(type(owner)).values()
            self._enqueue_items((value for value in class_values if type(value) is list), depth + 1)

    def _save_container(self, container: Any, depth: int) -> None:
        if isinstance(container, dict):
            saved_items = dict(dict.items(container))
            self._restore_fns.append(partial(_restore_dict, container, saved_items))
            items = list(saved_items.values())
        else:
            items = list(container)
            if not isinstance(container, tuple):
                self._restore_fns.append(partial(_restore_collection, container, items))
        if len(items) <= _MAX_TRAVERSED_LENGTH:
            self._enqueue_items(items, depth)

    def _save_tensor(self, tensor: Tensor) -> None:
        if not _is_dense_tensor(tensor) or tensor.is_inference():
            return
        self._tensors.append(tensor)
        if isinstance(tensor, nn.Parameter):
            self._weight_addresses.add(_get_address(tensor))
            flags = (tensor.requires_grad, tensor.grad)
            self._restore_fns.append(partial(_restore_gradient_state, tensor, *flags))

    def _copy_values(self) -> None:
        """Save the values of the small tensors and arrays that are not views of a weight."""
        for tensor in self._tensors:
            if tensor.nbytes <= _MAX_EAGER_COPY_BYTES and not self._is_weight_view(tensor):
                self._restore_fns.append(partial(restore_tensor, tensor, tensor.detach().clone()))
        for array in self._arrays:
            if array.nbytes <= _MAX_ARRAY_BYTES and not self._is_weight_view(array):
                self._restore_fns.append(partial(_restore_array, array, array.copy()))

    def _is_weight_view(self, values: Any) -> bool:
        while isinstance(values, np.ndarray):
            values = values.base
        return _is_dense_tensor(values) and _get_address(values) in self._weight_addresses

    def _save_outer_variables(self, routine: Any) -> None:
        """Save the global and nonlocal variables that a function or method refers to."""
        function = inspect.unwrap(getattr(routine, "__func__", routine))
        if not (inspect.isfunction(function) and _is_main_thread()):
            return
        namespace = function.__globals__
        for name in namespace.keys() & function.__code__.co_names:
            self._restore_fns.append(partial(_restore_key, namespace, name, namespace[name]))
            self._enqueue_items([namespace[name]], 1)
        for cell in function.__closure__ or ():
            if cell != CellType():
                self._restore_fns.append(partial(_restore_cell, cell, cell.cell_contents))
                self._enqueue_items([cell.cell_contents], 1)


class _WriteRecorder(TorchDispatchMode):
    """Copies each of some tensors immediately before the first in-place operation on its memory."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.original_values: dict[Tensor, Tensor] = {}
        self._tensors_by_address: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            self._tensors_by_address.setdefault(_get_address(tensor), []).append(tensor)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments if func._schema.is_mutable else ()):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                for written in filter(_is_dense_tensor, tree_leaves(value)):
                    for tensor in self._tensors_by_address.pop(_get_address(written), ()):
                        self.original_values[tensor] = tensor.detach().clone()
        return func(*args, **kwargs)


def restore_tensor(tensor: Tensor, value: Tensor) -> bool:
    """Give a tensor a saved value, without invalidating an autograd graph that uses it.

    Args:
        tensor: Modified in place.
        value: Its original value. It does not share memory with `tensor` afterward.

    Returns:
        Whether the values differed.
    """
    if (tensor.shape, tensor.dtype, tensor.device) != (value.shape, value.dtype, value.device):
        tensor.data = value.clone()
    elif torch.equal(tensor, value):
        return False
    else:
        tensor.data.copy_(value)
    # `total += loss` attaches the graph of a step to a tensor that outlives it.
    if tensor.grad_fn is not None and not tensor._is_view():
        tensor.detach_()
    return True


def _restore_dict(mapping: Any, saved: dict[Any, Any], ignored_keys: Collection[Any] = ()) -> bool:
    if len(mapping) == len(saved) and all(map(is_, dict.values(mapping), saved.values())):
        return False
    keys = [key for key in {**saved, **mapping} if key not in ignored_keys]
    return sum(_restore_key(mapping, key, saved.get(key, _MISSING)) for key in keys) > 0


def _restore_key(mapping: Any, key: Any, value: Any) -> bool:
    if dict.get(mapping, key, _MISSING) is value:
        return False
    if value is _MISSING:
        del mapping[key]
    else:
        mapping[key] = value
    return True


def _restore_collection(collection: Any, items: list[Any]) -> bool:
    if len(collection) == len(items) and all(map(is_, collection, items)):
        return False
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)
    return True


def _restore_array(array: np.ndarray, value: np.ndarray) -> bool:
    is_changed = array.tobytes() != value.tobytes()
    if is_changed:
        array[...] = value
    return is_changed


def _restore_cell(cell: CellType, value: Any) -> bool:
    is_changed = cell.cell_contents is not value
    cell.cell_contents = value
    return is_changed


def _restore_gradient_state(parameter: Tensor, requires_grad: bool, grad: Tensor | None) -> bool:
    is_changed = parameter.requires_grad != requires_grad or parameter.grad is not grad
    parameter.requires_grad = requires_grad
    parameter.grad = grad
    return is_changed


def _save_generator(item: Any) -> Callable[[], Any] | None:
    """Return a function that restores `item` if it is a random generator, else `None`."""
    if isinstance(item, torch.Generator):
        return partial(item.set_state, item.get_state())
    if isinstance(item, np.random.RandomState):
        return partial(item.set_state, item.get_state())
    if isinstance(item, np.random.Generator):
        return partial(setattr, item.bit_generator, "state", item.bit_generator.state)
    if type(item) is random.Random:
        return partial(item.setstate, item.getstate())
    return None


def _is_torch_layer(module: nn.Module) -> bool:
    is_builtin = type(module).__module__.startswith("torch.nn")
    return is_builtin or isinstance(module, _MANAGED_LAYER_TYPES)


def _is_restorable_object(item: Any) -> bool:
    """Return whether the attributes of `item` are all of its state, and it is not a data source."""
    if isinstance(item, SimpleNamespace | Namespace):
        return True
    is_standard = type(item).__module__.partition(".")[0] in sys.stdlib_module_names
    if is_standard or isinstance(item, type | Dataset | DataLoader | Iterator):
        return False
    attributes = getattr(item, "__dict__", None)
    if not isinstance(attributes, dict) or inspect.ismodule(item):
        return False
    return _RESOURCE_MODULE_NAMES.isdisjoint(
        type(value).__module__ for value in attributes.values()
    )


def _is_main_thread() -> bool:
    """Worker threads share global and class variables: one must not undo another's changes."""
    return threading.current_thread() is threading.main_thread()


def _is_dense_tensor(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter)
    return is_plain and value.layout == torch.strided and not (value.is_nested or value.is_meta)


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
