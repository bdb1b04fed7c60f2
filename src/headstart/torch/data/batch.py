"""A batch of model inputs and targets, with row selection and concatenation."""

import copy
import math
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from headstart.torch.data.conversion import (
    convert_targets,
    convert_to_arguments,
    has_labels_key,
    is_pytree_leaf,
    iter_attribute_tensors,
)

# Comparing a batch with the most recent groups only keeps concatenation linear in the number of
# batches when all their shapes differ.
_MAX_OPEN_GROUPS = 32
# A recurrent initial state has the shape (layers * directions, rows, hidden_size). A 3-D input
# whose first axis is at most this long may be one.
_MAX_RECURRENT_STATE_COUNT = 8
# The row count assumed for a batch without arrays, whose rows `compute_loss` generates itself.
_NOMINAL_ROW_COUNT = 256


@dataclass(frozen=True)
class Batch:
    """The flattened pytree `(args, kwargs, y)`. A row is one example.

    Attributes:
        leaves: The leaves of the pytree. The last `target_count` of them are the targets.
        tree_spec: The structure that `leaves` were flattened from.
        row_axes: For each leaf, the axis that indexes rows, or `None` if it has no such axis.
        row_count: The number of rows.
        has_model_labels: `y` was passed as `labels`, so it follows the model's own convention.
        target_count: The number of target tensors; 0 for unlabeled data and for an opaque batch.
        is_opaque: The only argument is a loader's item, which `compute_loss` receives unconverted.
        seed: Distinguishes the random numbers that the model draws for different batches.
        mapping_type: The class of an opaque item that is stored as a dict, such as `BatchEncoding`.
    """

    leaves: list[Any]
    tree_spec: TreeSpec
    row_axes: list[int | None]
    row_count: int
    has_model_labels: bool
    target_count: int = 1
    is_opaque: bool = False
    seed: int = 0
    mapping_type: type | None = None

    @classmethod
    def from_data(cls, X: Any, y: Any, time_major: bool = False) -> "Batch":
        """Build a batch from the user's inputs and targets.

        Args:
            X: One input, a tuple of positional inputs, or a mapping of keyword inputs.
            y: Targets of shape (rows, ...), or a tuple or dict of them. With `None`, they are
                `X["labels"]` if that exists.
            time_major: The inputs, and per-step targets, have the shape (time, rows, ...).

        Returns:
            A batch that shares memory with the data where possible.
        """
        has_model_labels = y is None and has_labels_key(X)
        if has_model_labels:
            y = X["labels"]
            X = {key: value for key, value in X.items() if key != "labels"}
        y = () if y is None else convert_targets(y)
        targets = tree_flatten(y)[0]
        if not all(isinstance(target, Tensor) and target.ndim for target in targets):
            raise ValueError("y must be a numeric array with an entry for each row of X.")
        leaves, tree_spec = tree_flatten((*convert_to_arguments(X), y), is_leaf=is_pytree_leaf)
        inputs = leaves[: len(leaves) - len(targets)]
        arrays = [leaf for leaf in inputs if _get_shape(leaf)]
        if not arrays:
            raise ValueError("X contains no array. Pass tensors, NumPy arrays or pandas objects.")
        input_shape = _get_shape(arrays[0])
        time_major = time_major and len(input_shape) > 1 and isinstance(arrays[0], Tensor)
        target_axes: list[int | None] = []
        row_counts = []
        for target in targets:
            axis = int(time_major and tuple(target.shape[:2]) == input_shape[:2])
            target_axes.append(axis)
            row_counts.append(target.shape[axis])
        if len(set(row_counts)) > 1:
            raise ValueError(f"The arrays in y have {row_counts} rows. They must be equally long.")
        row_count = row_counts[0] if targets else input_shape[int(time_major)]
        row_axes = [_find_row_axis(_get_shape(leaf), row_count, time_major) for leaf in inputs]
        if all(axis is None for axis in row_axes):
            raise ValueError(
                f"X has {input_shape[int(time_major)]} rows but y has {row_count}. "
                "They must have the same length."
            )
        row_axes += target_axes
        return cls(leaves, tree_spec, row_axes, row_count, has_model_labels, len(targets))

    @classmethod
    def from_item(cls, item: Any) -> "Batch":
        """Wrap one item of a loader for `compute_loss`, without interpreting or converting it.

        Args:
            item: Any object. It has row axes only if it consists of equally long tensors.
        """
        if isinstance(item, UserDict):
            return replace(cls.from_item(dict(item)), mapping_type=type(item))
        leaves, tree_spec = tree_flatten(((item,), {}, ()), is_leaf=is_pytree_leaf)
        tensors = list(iter_attribute_tensors(item))
        lengths = [shape[0] for shape in map(_get_shape, [*tensors, *leaves]) if shape]
        # The first axis of a batch of graphs counts their nodes.
        row_count = getattr(item, "num_graphs", lengths[0] if lengths else _NOMINAL_ROW_COUNT)
        is_aligned = set(lengths) == {row_count} and all(
            isinstance(leaf, Tensor | list | int | float | str | None) for leaf in leaves
        )
        row_axes = [0 if is_aligned and _get_shape(leaf) else None for leaf in leaves]
        return cls(leaves, tree_spec, row_axes, row_count, False, target_count=0, is_opaque=True)

    @property
    def y(self) -> Tensor:
        """The first target tensor, or an empty tensor if there is none."""
        return self.leaves[-self.target_count] if self.target_count else torch.empty(0)

    @property
    def targets(self) -> Any:
        """The targets, in the container in which the user passed them."""
        return tree_unflatten(self.leaves, self.tree_spec)[2]

    @property
    def item(self) -> Any:
        """What `compute_loss` receives: a loader's item, or these rows of `X` or of `(X, y)`."""
        args, kwargs, targets = tree_unflatten(self.leaves, self.tree_spec)
        if self.has_model_labels:
            return {**kwargs, "labels": targets}
        X = kwargs or (args[0] if len(args) == 1 else args)
        if self.mapping_type is not None:
            return self.mapping_type(X)
        return (X, targets) if self.target_count else X

    @property
    def is_y_time_major(self) -> bool:
        """Whether `y` has the shape (time, rows, ...)."""
        return bool(self.target_count) and self.row_axes[-self.target_count] == 1

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The `(args, kwargs)` of `forward`."""
        args, kwargs, _ = tree_unflatten(self.leaves, self.tree_spec)
        return args, kwargs

    @property
    def attention_mask(self) -> Tensor | None:
        """The `attention_mask` keyword input, if it has the shape (rows, positions)."""
        inputs = self.item if self.is_opaque else self.arguments[1]
        mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None

    @property
    def input_tensors(self) -> list[Tensor]:
        """Every tensor except the targets."""
        return list(iter_attribute_tensors(self.leaves[: self._input_count]))

    @property
    def _input_count(self) -> int:
        return len(self.leaves) - self.target_count

    @property
    def unaligned_inputs(self) -> list[Tensor]:
        """The arrays without a row axis, such as a mask that all rows share."""
        pairs = zip(self.leaves, self.row_axes, strict=True)
        return [leaf for leaf, axis in pairs if axis is None and getattr(leaf, "ndim", 0) > 0]

    @property
    def bytes_per_row(self) -> int:
        """The memory that one row occupies, rounded up to at least 1."""
        tensors = iter_attribute_tensors(self.leaves)
        byte_count = sum(tensor.nbytes for tensor in tensors if tensor.layout == torch.strided)
        return 1 + byte_count // max(self.row_count, 1)

    def select_rows(self, row_indices: np.ndarray) -> "Batch":
        """Copy some rows. They keep their order, as some models require sorted lengths.

        Args:
            row_indices: Shape (selected_rows,), in any order.
        """
        index = torch.from_numpy(np.sort(row_indices))
        leaves = [
            _select_leaf_rows(leaf, axis, index)
            for leaf, axis in zip(self.leaves, self.row_axes, strict=True)
        ]
        return replace(self, leaves=leaves, row_count=len(row_indices))

    def select_first_rows(self, max_rows: int) -> "Batch":
        """Copy the first rows.

        Args:
            max_rows: The number of rows to copy, if the batch has that many.
        """
        return self.select_rows(np.arange(min(self.row_count, max_rows)))

    def map_targets(self, transform: Callable[[Tensor], Tensor]) -> "Batch":
        """Return a batch with the same inputs and transformed targets.

        Args:
            transform: Applied to each target tensor. It must preserve the shape.
        """
        targets = map(transform, self.leaves[self._input_count :])
        return replace(self, leaves=[*self.leaves[: self._input_count], *targets])

    def map_inputs(self, transform: Callable[[Tensor], Tensor]) -> "Batch":
        """Return a batch with transformed inputs and the same targets.

        Args:
            transform: Applied to each input tensor. It must preserve the row axis.
        """

        def transform_leaf(leaf: Any) -> Any:
            if isinstance(leaf, PackedSequence):
                data = transform(leaf.data)
                return leaf.to(data.device)._replace(data=data)  # type: ignore[arg-type]
            if isinstance(leaf, Tensor):
                return transform(leaf)
            # A training step may modify the attributes of its batch in place.
            has_tensors = next(iter_attribute_tensors(leaf), None) is not None
            return copy.deepcopy(leaf) if self.is_opaque and has_tensors else leaf

        inputs = map(transform_leaf, self.leaves[: self._input_count])
        return replace(self, leaves=[*inputs, *self.leaves[self._input_count :]])

    def check_finite(self, checks_targets: bool = True) -> None:
        """Raise `ValueError` on NaN or infinity, except in an additive attention mask.

        Args:
            checks_targets: False for a loss of the user's, which may mask missing targets.
        """
        targets = self.leaves[self._input_count :] if checks_targets else []
        for name, tensors in (("X", self.input_tensors), ("y", targets)):
            for tensor in tensors:
                if tensor.is_floating_point() and not _is_finite_or_mask(tensor):
                    cause = "NaN" if tensor.isnan().any() else "infinity"
                    raise ValueError(
                        f"{name} contains {cause}. Drop those rows or impute the values."
                    )

    def can_concatenate(self, other: "Batch") -> bool:
        """Return whether two batches differ only along their row axes.

        Args:
            other: The batch to append to this one.
        """
        if self.tree_spec != other.tree_spec or self.row_axes != other.row_axes:
            return False
        return all(map(_can_concatenate_leaves, self.leaves, other.leaves, self.row_axes))


def concatenate_batches(batches: Iterable[Batch], max_rows: int) -> list[Batch]:
    """Concatenate the batches whose shapes are compatible.

    Args:
        batches: The batches to group.
        max_rows: A group accepts no further batch once it has this many rows.

    Returns:
        One batch for each group, in descending order of `row_count`.
    """
    groups: list[list[Batch]] = []
    row_counts: list[int] = []
    for batch in batches:
        for index in reversed(range(len(groups))[-_MAX_OPEN_GROUPS:]):
            if row_counts[index] < max_rows and groups[index][0].can_concatenate(batch):
                groups[index].append(batch)
                row_counts[index] += batch.row_count
                break
        else:
            groups.append([batch])
            row_counts.append(batch.row_count)
    return sorted(map(_concatenate_group, groups), key=lambda batch: -batch.row_count)


def _concatenate_group(group: Sequence[Batch]) -> Batch:
    leaves_by_position = zip(*(batch.leaves for batch in group), strict=True)
    leaves = list(map(_concatenate_leaves, leaves_by_position, group[0].row_axes))
    return replace(group[0], leaves=leaves, row_count=sum(batch.row_count for batch in group))


def _concatenate_leaves(leaves: Sequence[Any], row_axis: int | None) -> Any:
    if row_axis is None or len(leaves) == 1:
        return leaves[0]
    if isinstance(leaves[0], PackedSequence):
        sequences = [sequence for leaf in leaves for sequence in unpack_sequence(leaf)]
        return pack_sequence(sequences, enforce_sorted=False)
    if isinstance(leaves[0], Tensor):
        return torch.cat(list(leaves), row_axis)
    return [item for leaf in leaves for item in leaf]


def _can_concatenate_leaves(first: Any, second: Any, row_axis: int | None) -> bool:
    """Leaves without a row axis must be equal. Others must agree on every other axis."""
    if not isinstance(first, Tensor):
        is_equal_scalar = isinstance(first, int | float | str) and first == second
        return row_axis is not None or first is second or is_equal_scalar
    if not isinstance(second, Tensor):
        return False
    if row_axis is None:
        return first is second or (first.shape == second.shape and torch.equal(first, second))
    return (
        first.shape[:row_axis] == second.shape[:row_axis]
        and first.shape[row_axis + 1 :] == second.shape[row_axis + 1 :]
    )


def _select_leaf_rows(leaf: Any, row_axis: int | None, row_indices: Tensor) -> Any:
    if row_axis is None:
        return leaf
    if isinstance(leaf, Tensor):
        return leaf.index_select(row_axis, row_indices.to(leaf.device))
    is_packed = isinstance(leaf, PackedSequence)
    items = unpack_sequence(leaf) if is_packed else leaf
    selected = [items[index] for index in row_indices.tolist()]
    return pack_sequence(selected, enforce_sorted=False) if is_packed else selected


def _get_shape(leaf: Any) -> tuple[int, ...]:
    """Return the shape of an array, `(rows,)` for a list or `PackedSequence`, else `()`."""
    if isinstance(leaf, PackedSequence):
        return (int(leaf.batch_sizes[0]),)
    return (len(leaf),) if isinstance(leaf, list) else tuple(getattr(leaf, "shape", ()))


def _find_row_axis(shape: tuple[int, ...], row_count: int, time_major: bool) -> int | None:
    """Return the axis of `shape` that has length `row_count` and can index rows, if any."""
    if time_major:
        candidates = [1, 0]
    elif len(shape) == 3 and shape[0] <= _MAX_RECURRENT_STATE_COUNT:
        candidates = [0, 1]
    else:
        candidates = [0]
    return next((axis for axis in candidates if shape[axis : axis + 1] == (row_count,)), None)


def _is_finite_or_mask(tensor: Tensor) -> bool:
    if tensor.numel() == 0:
        return True
    minimum = float(tensor.amin())
    maximum = float(tensor.amax())
    # An additive attention mask consists of zeros and negative infinity.
    if minimum == -math.inf and maximum == 0:
        return bool((tensor.isinf() | (tensor == 0)).all())
    return math.isfinite(minimum) and math.isfinite(maximum)
