"""Convert the user's arrays and loader items to tensors and model arguments."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def iter_tensors(value: Any) -> Iterator[Tensor]:
    """Yield every tensor in a nested structure, depth first.

    Args:
        value: A tensor or `PackedSequence`, or mappings, tuples and lists that contain them.
    """
    if isinstance(value, PackedSequence):
        yield value.data
    elif isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from iter_tensors(item)


def iter_attribute_tensors(value: Any) -> Iterator[Tensor]:
    """Yield every tensor in a nested structure, including those in the attributes of an object.

    Args:
        value: Any batch, such as a dataclass or a `torch_geometric` graph.
    """
    if isinstance(value, Tensor | PackedSequence):
        yield from iter_tensors(value)
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from iter_attribute_tensors(item)
    else:
        yield from iter_tensors(getattr(value, "__dict__", None))


def is_pytree_leaf(value: Any) -> bool:
    """Return whether `value` is a container that represents one input and must not be flattened.

    Args:
        value: Any node of the inputs. True for a `PackedSequence` and for a list of strings.
    """
    is_string_list = isinstance(value, list) and bool(value) and isinstance(value[0], str)
    return is_string_list or isinstance(value, PackedSequence)


def split_batch(item: Any, requires_targets: bool = True) -> tuple[Any, Any]:
    """Split one item of a loader into inputs and targets.

    Args:
        item: `(X, y)`, `(X1, ..., Xn, y)`, or a mapping with a "labels" key.
        requires_targets: If false, `X` or `(X,)` is accepted too.

    Returns:
        `(X, y)`. For a mapping, `y` is `None` and the targets remain in `X["labels"]`.
    """
    if has_labels_key(item):
        return item, None
    is_sequence = isinstance(item, tuple | list) and not isinstance(item, PackedSequence)
    if is_sequence and len(item) > 1:
        X = item[0] if len(item) == 2 else tuple(item[:-1])
        # `default_collate` converts a tuple of inputs to a list.
        if isinstance(X, list) and X and isinstance(X[0], Tensor):
            X = tuple(X)
        return X, item[-1]
    if not requires_targets:
        return (tuple(item) if is_sequence else item), None
    raise ValueError(
        f"The loader yielded a {type(item).__name__} without targets. Each batch must be a pair "
        '(X, y) or a dict with a "labels" key. For arrays, pass y as well as X. For any other '
        "batch, pass compute_loss=lambda model, batch: ..., which returns the training loss."
    )


def has_labels_key(X: Any) -> bool:
    """Return whether the inputs are a mapping that contains the targets as "labels".

    Args:
        X: The user's inputs, or one item of a loader.
    """
    return isinstance(X, Mapping) and "labels" in X


def convert_targets(y: Any) -> Any:
    """Convert targets to a tensor, or to a tuple, list or dict of tensors.

    Args:
        y: One array, or a container with one array for each output of the model.
    """
    if isinstance(y, tuple) or (isinstance(y, list) and y and isinstance(y[0], Tensor)):
        items = [convert_targets(item) for item in y]
        return type(y)(*items) if hasattr(y, "_fields") else type(y)(items)
    return convert_to_tensor(y, "y")


def convert_to_arguments(X: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Convert the inputs to the arguments of `forward`.

    Args:
        X: One input, a tuple of positional inputs, or a mapping of keyword inputs.

    Returns:
        `(args, kwargs)`, with numeric arrays converted to tensors.
    """
    if isinstance(X, Mapping):
        return (), {key: convert_to_tensor(value, f"X[{key!r}]") for key, value in X.items()}
    is_argument_tuple = isinstance(X, tuple) and not isinstance(X, PackedSequence)
    values = X if is_argument_tuple else (X,)
    return tuple(convert_to_tensor(value, "X") for value in values), {}


def convert_to_tensor(value: Any, name: str) -> Any:
    """Convert numeric data to a dense tensor, sharing its memory where possible.

    Args:
        value: A tensor, array, pandas object or list of numbers, or a mapping of those.
        name: The argument's name, for error messages.

    Returns:
        A tensor of the same shape, or `value` itself if it is not array data.
    """
    if isinstance(value, Tensor):
        return value.detach().to_dense()
    if isinstance(value, Mapping):
        return {key: convert_to_tensor(item, name) for key, item in value.items()}
    if hasattr(value, "toarray"):
        raise ValueError(f"{name} is a sparse matrix. Pass {name}.toarray(), or a loader.")
    is_number_list = isinstance(value, list | range) and next(iter_tensors(value[:1]), None) is None
    is_array = is_number_list or hasattr(value, "__array__")
    if not is_array or (is_pytree_leaf(value) and name != "y"):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} contains strings or missing values ({error}). Encode it as numbers, "
                "and class labels as integers from 0."
            ) from None
    # Few PyTorch operators support unsigned integers wider than one byte.
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    # PyTorch warns about read-only arrays. The tensor is never written to.
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)
