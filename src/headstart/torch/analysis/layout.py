"""Reshape the model's output and `y` to matching rows of logits and targets."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headstart.core.losses import Task, get_loss
from headstart.core.targets import Targets

# The default `ignore_index` of `torch.nn.functional.cross_entropy`.
IGNORE_INDEX = -100


@dataclass(frozen=True)
class OutputLayout:
    """How the output tensor and `y` correspond. An *output row* is one vector of logits.

    Attributes:
        out_features: The length of an output row.
        feature_axis: The output's axis of that length, or `None` if a reshape gives the rows.
        has_class_indices: `y` has one class index for each output row, not one value per logit.
        shifts_labels: Each position predicts the label of the next, as in a causal language model.
    """

    out_features: int
    feature_axis: int | None
    has_class_indices: bool
    shifts_labels: bool = False

    @classmethod
    def from_tensors(
        cls, output: Tensor, y: Tensor, head_features: int | None, is_channels_first: bool
    ) -> "OutputLayout":
        """Infer the layout from shapes, or raise `ValueError` if they are incompatible.

        Args:
            output: The model's prediction for a batch.
            y: The targets of that batch.
            head_features: The `out_features` of the last weight layer, if it is affine.
            is_channels_first: Prefer axis 1 to the last axis as the feature axis.
        """
        shape = tuple(output.shape)
        shape_error = f"y has shape {tuple(y.shape)} but the model's output has shape {shape}."
        has_class_indices = y.numel() != output.numel()
        if not has_class_indices:
            axis_length = shape[1 if is_channels_first else -1] if len(shape) > 1 else 1
            candidates = (head_features, axis_length)
            out_features = next(size for size in candidates if size and y.numel() % size == 0)
        elif output.numel() % y.numel() == 0 and (
            y.ndim < output.ndim or 1 in (y.ndim, y.shape[-1]) or shape[0] == y.numel()
        ):
            out_features = output.numel() // y.numel()
        else:
            raise ValueError(
                f"{shape_error} y needs one class index for each row of logits, "
                "or one value for each output."
            )
        axes = [1, len(shape) - 1] if is_channels_first else [len(shape) - 1, 1]
        matches = (axis for axis in axes if 0 < axis < len(shape) and shape[axis] == out_features)
        feature_axis = next(matches, None)
        if has_class_indices and feature_axis is None:
            raise ValueError(
                f"{shape_error} Pass one label for each position, "
                "or pool the output over the positions."
            )
        return cls(out_features, feature_axis, has_class_indices)

    def flatten_output(self, output: Tensor) -> Tensor:
        """Reshape to (output_rows, out_features).

        Args:
            output: The model's prediction, or a tensor with the same feature axis.
        """
        if self.feature_axis is not None:
            output = output.movedim(self.feature_axis, -1)
        return output.reshape(-1, self.out_features)

    def encode_targets(self, y: Tensor, task: Task, reference: Tensor) -> tuple[Targets, Tensor]:
        """Convert `y` to one target for each output row.

        Args:
            y: The targets of a batch, as the user passed them.
            task: Selects the loss, and with it the encoding.
            reference: Gives the device, and the dtype of continuous targets.

        Returns:
            The targets, and a mask of shape (output_rows,) that is false where they are ignored.
        """
        y = y.to(reference.device)
        if self.shifts_labels:
            y = torch.cat([y[..., 1:], torch.full_like(y[..., :1], IGNORE_INDEX)], -1)
        if self.has_class_indices or (task == "classification" and self.out_features == 1):
            labels = y.flatten().long()
            return Targets(task, labels.clamp(min=0), self.out_features), labels != IGNORE_INDEX
        axis = self.feature_axis
        if axis is not None and y.shape[axis : axis + 1] == (self.out_features,):
            y = self.flatten_output(y)
        values = y.reshape(-1, self.out_features).to(reference.dtype)
        loss = get_loss(task, self.out_features)
        is_labeled = (values != IGNORE_INDEX).all(1) | loss.is_regression
        if loss.is_multiclass:
            values = values.argmax(1)
        return Targets(task, values, self.out_features), is_labeled
