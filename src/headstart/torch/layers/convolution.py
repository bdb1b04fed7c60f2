"""Convolutions of any dimension, handled as linear layers on patches."""

import math
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from headstart.core.linalg import Affine
from headstart.methods.contexts import ConvContext
from headstart.torch.execution import ModuleCall, to_compute_dtype
from headstart.torch.layers.base import MAX_FIT_POSITIONS, AffineHandler, BackbonePass, Grid


class ConvHandler(AffineHandler):
    """Pools the patches of all groups into one sample, so the cost is independent of `groups`."""

    module_types: ClassVar[tuple[type[nn.Module], ...]] = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    channel_axis = 1

    def get_output_grid(self, call: ModuleCall) -> Grid:
        images = self._get_batched_input(call)
        output_sizes = []
        for axis, input_size in enumerate(images.shape[2:]):
            padded_size = input_size + sum(self._get_padding(axis))
            travel = padded_size - self._get_dilated_kernel_size(axis)
            output_sizes.append(travel // self.module.stride[axis] + 1)
        return (len(images), *output_sizes)

    def gather_inputs(self, call: ModuleCall, positions: Tensor) -> Tensor:
        # Only the requested patches are indexed: `unfold` would copy the input once for each tap.
        conv = self.module
        images = self._get_batched_input(call)
        grid = self.get_output_grid(call)
        input_sizes = images.shape[2:]
        # Both grow to the shape (count, taps), one kernel axis at a time.
        pixel_indices = positions.new_zeros(len(positions), 1)
        is_inside = torch.ones_like(pixel_indices, dtype=torch.bool)
        for axis, input_size in enumerate(input_sizes):
            output_indices = positions // math.prod(grid[axis + 2 :]) % grid[axis + 1]
            taps = torch.arange(conv.kernel_size[axis], device=images.device)
            input_indices, is_valid = self._compute_input_indices(
                output_indices[:, None], taps * conv.dilation[axis], axis, input_size
            )
            input_indices = input_indices.clamp(0, input_size - 1)
            pixel_indices = pixel_indices[:, :, None] * input_size + input_indices[:, None]
            pixel_indices = pixel_indices.flatten(1)
            is_inside = (is_inside[:, :, None] & is_valid[:, None]).flatten(1)
        group_size = conv.in_channels // conv.groups
        group_indices = torch.arange(len(positions), device=images.device) % conv.groups
        image_indices = positions // math.prod(grid[1:])
        first_channels = image_indices * conv.in_channels + group_indices * group_size
        channels = first_channels[:, None] + torch.arange(group_size, device=images.device)
        patches = images.take(
            channels[:, :, None] * math.prod(input_sizes) + pixel_indices[:, None]
        )
        return to_compute_dtype(patches * is_inside[:, None]).flatten(1)

    def apply_affine(self, call: ModuleCall, affine: Affine) -> Tensor:
        weight = affine.weight.reshape(self.module.weight.shape)
        return self.module._conv_forward(to_compute_dtype(call.input), weight, affine.bias)

    def fit(self, call: ModuleCall, backbone: BackbonePass) -> str:
        conv = self.module
        grid = self.get_output_grid(call)
        positions, targets = backbone.sample_positions(grid, MAX_FIT_POSITIONS)
        patches = self.gather_inputs(call, positions)
        patch_context = replace(
            backbone.build_context(self, patches, self.out_features, targets),
            has_bias=self.has_trainable_bias,
            is_per_position=True,
        )
        images = self._get_batched_input(call)[:, : conv.in_channels // conv.groups]
        image_indices, image_targets = backbone.sample_positions((len(images),), len(images))
        context = ConvContext(
            **vars(patch_context),
            kernel_size=conv.kernel_size,
            is_strided=max(conv.stride) > 1,
            images=to_compute_dtype(images),
            image_targets=image_targets and image_targets[image_indices.argsort()],
        )
        self.write_affine(backbone.method.init_conv(context, backbone.rng), backbone.transaction)
        return f"{self.out_features} filters"

    def _get_batched_input(self, call: ModuleCall) -> Tensor:
        """Return the input as (rows, channels, *size), even if it was passed without a row axis."""
        return call.input if call.input.ndim == self.module.weight.ndim else call.input[None]

    def _get_dilated_kernel_size(self, axis: int) -> int:
        return self.module.dilation[axis] * (self.module.kernel_size[axis] - 1) + 1

    def _get_padding(self, axis: int) -> tuple[int, int]:
        """Return the padding before and after one spatial axis, even for `padding="same"`."""
        after, before = self.module._reversed_padding_repeated_twice[::-1][2 * axis : 2 * axis + 2]
        return before, after

    def _compute_input_indices(
        self, output_indices: Tensor, tap_offsets: Tensor, axis: int, input_size: int
    ) -> tuple[Tensor, Tensor]:
        """Find the input element that each kernel tap reads, along one spatial axis.

        Args:
            output_indices: Shape (count, 1), coordinates in the output.
            tap_offsets: Shape (kernel_size,), including the dilation.
            axis: The spatial axis, counted from 0.
            input_size: The length of that axis in the input.

        Returns:
            Input coordinates, and a mask that is false where a tap reads an implicit zero. Both
            have the shape (count, kernel_size).
        """
        conv = self.module
        # Padding the one-based indices themselves handles every padding mode; 0 marks a zero pad.
        one_based = torch.arange(1.0, input_size + 1, device=output_indices.device)[None]
        mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
        padded_indices = functional.pad(one_based, self._get_padding(axis), mode)[0].long() - 1
        input_indices = padded_indices[output_indices * conv.stride[axis] + tap_offsets]
        return input_indices, input_indices >= 0


class ConvTransposeHandler(ConvHandler):
    """Transposed convolutions, whose weight is (in_channels, out_channels / groups, *kernel)."""

    module_types = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

    def convert_to_matrix(self, weight: Tensor) -> Tensor:
        grouped = weight.unflatten(0, (self.module.groups, -1))
        return grouped.transpose(1, 2).reshape(self.module.out_channels, -1)

    def convert_from_matrix(self, matrix: Tensor) -> Tensor:
        conv = self.module
        shape = (conv.groups, conv.out_channels // conv.groups, conv.in_channels // conv.groups, -1)
        return matrix.reshape(shape).transpose(1, 2)

    def apply_affine(self, call: ModuleCall, affine: Affine) -> Tensor:
        conv = self.module
        axis_count = len(conv.kernel_size)
        output_size = call.bound_arguments.get("output_size")
        geometry = conv.stride, conv.padding, conv.kernel_size, axis_count, conv.dilation
        return getattr(functional, f"conv_transpose{axis_count}d")(
            to_compute_dtype(call.input),
            self.convert_from_matrix(affine.weight).reshape(conv.weight.shape),
            affine.bias,
            stride=conv.stride,
            padding=conv.padding,
            output_padding=conv._output_padding(call.input, output_size, *geometry),
            groups=conv.groups,
            dilation=conv.dilation,
        )

    def get_output_grid(self, call: ModuleCall) -> Grid:
        conv = self.module
        images = self._get_batched_input(call)
        if (requested_size := call.bound_arguments.get("output_size")) is not None:
            return (len(images), *requested_size[-len(conv.kernel_size) :])
        output_sizes = [
            (input_size - 1) * conv.stride[axis]
            - 2 * conv.padding[axis]
            + self._get_dilated_kernel_size(axis)
            + conv.output_padding[axis]
            for axis, input_size in enumerate(images.shape[2:])
        ]
        return (len(images), *output_sizes)

    def _compute_input_indices(
        self, output_indices: Tensor, tap_offsets: Tensor, axis: int, input_size: int
    ) -> tuple[Tensor, Tensor]:
        stride = self.module.stride[axis]
        upsampled_indices = output_indices + self.module.padding[axis] - tap_offsets
        input_indices = upsampled_indices // stride
        is_in_range = (input_indices >= 0) & (input_indices < input_size)
        return input_indices, is_in_range & (upsampled_indices % stride == 0)
