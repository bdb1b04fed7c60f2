"""RNN, LSTM and GRU, and their cells."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from headstart.core.linalg import Affine, sample_orthogonal
from headstart.methods.contexts import RecurrentContext, RecurrentWeights
from headstart.torch.execution import ModuleCall, to_compute_dtype
from headstart.torch.layers.base import (
    MAX_FIT_POSITIONS,
    BackbonePass,
    LayerHandler,
    gather_positions,
    is_trainable,
)
from headstart.torch.transaction import ParameterTransaction

_REVERSE_SUFFIX = "_reverse"
_MODULE_TYPES_BY_CELL = {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}


@dataclass(frozen=True)
class PaddedSequences:
    """The input of one level of a recurrent stack.

    Attributes:
        steps: Shape (rows, time, features), padded at the end.
        lengths: Shape (rows,), on the CPU.
    """

    steps: Tensor
    lengths: Tensor

    @classmethod
    def from_unpadded(cls, steps: Tensor) -> "PaddedSequences":
        """Wrap sequences that all have the full length.

        Args:
            steps: Shape (rows, time, features).
        """
        return cls(to_compute_dtype(steps), torch.full((len(steps),), steps.shape[1]))


class RecurrentHandler(LayerHandler):
    """Fits one level and direction at a time, and runs each level to get the next one's input.

    A `suffix` such as "_l1_reverse" selects the parameters of one level and direction.
    """

    module_types: ClassVar[tuple[type[nn.Module], ...]] = (nn.RNN, nn.LSTM, nn.GRU)
    is_supported = True
    provides_padding_mask = True
    has_weight_matrix = True
    module: Any

    @property
    def weight_attributes(self) -> list[tuple[nn.Module, str]]:
        names = ["weight_ih", "weight_hh"]
        if self._proj_size:
            names.append("weight_hr")
        suffixes = [suffix for level in self._suffixes_by_level for suffix in level]
        return [(self.module, name + suffix) for suffix in suffixes for name in names]

    def get_padding_mask(self, call: ModuleCall) -> Tensor | None:
        if not isinstance(call.input, PackedSequence):
            return None
        steps, lengths = pad_packed_sequence(call.input, batch_first=True)
        return (torch.arange(steps.shape[1]) >= lengths[:, None]).to(steps.device)

    def fit(self, call: ModuleCall, backbone: BackbonePass) -> str:
        sequences = self._collect_sequences(call, backbone)
        for level, suffixes in enumerate(self._suffixes_by_level):
            for suffix in suffixes:
                self._fit_direction(sequences, suffix, level, backbone)
            if level + 1 < len(self._suffixes_by_level):
                states = [self.compute_states(sequences, suffix) for suffix in suffixes]
                sequences = replace(sequences, steps=torch.cat(states, -1))
        return f"input and recurrent weights, for {sequences.steps.shape[1]} steps"

    def scale_outputs(self, factor: float, transaction: ParameterTransaction) -> None:
        # In a GRU and an LSTM, the third gate computes the candidate state.
        start = 0 if self._cell == "rnn" else 2 * self.module.hidden_size
        for suffix in self._suffixes_by_level[-1]:
            for name in (f"weight_ih{suffix}", f"bias_ih{suffix}"):
                if is_trainable(self.module, name):
                    value = getattr(self.module, name).clone()
                    value[start : start + self.module.hidden_size] *= factor
                    transaction.write_attribute(self.module, name, value)

    def compute_states(self, sequences: PaddedSequences, suffix: str) -> Tensor:
        """Run one direction of one level, using a single-level copy of the module.

        Args:
            sequences: The level's input.
            suffix: Selects the level and direction.

        Returns:
            The states, with shape (rows, time, state_size), in the time order of the input.
        """
        steps = sequences.steps
        options: dict[str, Any] = {"bias": self.module.bias, "batch_first": True}
        if self._proj_size:
            options["proj_size"] = self._proj_size
        if self._cell == "rnn":
            options["nonlinearity"] = self.module.nonlinearity
        module_type = _MODULE_TYPES_BY_CELL[self._cell]
        single_level = module_type(steps.shape[2], self.module.hidden_size, **options).to(steps)
        for name, parameter in single_level.named_parameters():
            parameter.copy_(getattr(self.module, name.removesuffix("_l0") + suffix))
        if not suffix.endswith(_REVERSE_SUFFIX):
            return single_level(steps)[0]
        # Reverses each sequence within its own length. The permutation is its own inverse.
        time_indices = torch.arange(steps.shape[1])
        reversal = (sequences.lengths[:, None] - 1 - time_indices) % len(time_indices)
        reversal = reversal[..., None].to(steps.device)
        return single_level(steps.take_along_dim(reversal, 1))[0].take_along_dim(reversal, 1)

    @property
    def _cell(self) -> Literal["rnn", "gru", "lstm"]:
        if isinstance(self.module, nn.LSTM | nn.LSTMCell):
            return "lstm"
        return "gru" if isinstance(self.module, nn.GRU | nn.GRUCell) else "rnn"

    @property
    def _suffixes_by_level(self) -> list[list[str]]:
        directions = ["", _REVERSE_SUFFIX] if self.module.bidirectional else [""]
        return [
            [f"_l{level}{direction}" for direction in directions]
            for level in range(self.module.num_layers)
        ]

    @property
    def _proj_size(self) -> int:
        return getattr(self.module, "proj_size", 0)

    def _collect_sequences(self, first_call: ModuleCall, backbone: BackbonePass) -> PaddedSequences:
        """Return the module's input, batch first. Repeated calls are concatenated in time."""
        if isinstance(first_call.input, PackedSequence):
            steps, lengths = pad_packed_sequence(first_call.input, batch_first=True)
            return PaddedSequences(to_compute_dtype(steps), lengths)
        segments = []
        for call in backbone.collect_calls(self, first_call):
            if call.input.ndim == 2:
                segments.append(call.input[None])
            else:
                segments.append(call.input.transpose(0, 0 if self.module.batch_first else 1))
        segments = [segment for segment in segments if len(segment) == len(segments[0])]
        return PaddedSequences.from_unpadded(torch.cat(segments, 1))

    def _fit_direction(
        self, sequences: PaddedSequences, suffix: str, level: int, backbone: BackbonePass
    ) -> None:
        """Fit the weights that `suffix` selects. `sequences` is the input of `level`."""
        row_count, sequence_length, _ = sequences.steps.shape
        hidden_size = self.module.hidden_size
        out_features = len(getattr(self.module, f"weight_ih{suffix}"))
        is_reverse = suffix.endswith(_REVERSE_SUFFIX)

        grid = (row_count, sequence_length)
        positions, step_targets = backbone.sample_positions(grid, MAX_FIT_POSITIONS)
        step_inputs = gather_positions(sequences.steps, positions)
        steps = backbone.build_context(self, step_inputs, out_features, step_targets)
        steps = replace(
            steps,
            activation=getattr(self.module, "nonlinearity", "tanh"),
            has_bias=is_trainable(self.module, f"bias_ih{suffix}"),
            is_input_layer=steps.is_input_layer and level == 0,
            is_per_position=True,
        )

        row_indices, row_targets = backbone.sample_positions((row_count,), MAX_FIT_POSITIONS)
        if is_reverse:
            last_indices = torch.zeros_like(row_indices)
        else:
            last_indices = sequences.lengths.to(row_indices)[row_indices] - 1
        last_inputs = sequences.steps[row_indices, last_indices]
        context = RecurrentContext(
            steps=steps,
            last_steps=replace(steps, inputs=last_inputs, targets=row_targets),
            cell=self._cell,
            hidden_size=hidden_size,
            state_size=self._proj_size or hidden_size,
            sequence_length=sequence_length,
        )

        if self._proj_size:
            projection = sample_orthogonal(backbone.rng, self._proj_size, hidden_size, step_inputs)
            backbone.transaction.write_attribute(self.module, f"weight_hr{suffix}", projection)
        self._write_weights(backbone.method.init_recurrent(context, backbone.rng), suffix, backbone)

        if backbone.method.refits_recurrence and sequence_length > 1 and row_targets is not None:
            previous_indices = last_indices + 1 if is_reverse else (last_indices - 1).clamp(min=0)
            states = self.compute_states(sequences, suffix)[row_indices, previous_indices]
            self._write_weights(_refit_with_states(context, states, backbone), suffix, backbone)

    def _write_weights(
        self, weights: RecurrentWeights, suffix: str, backbone: BackbonePass
    ) -> None:
        values = {
            "weight_ih": weights.input_map.weight,
            "weight_hh": weights.state_weight,
            "bias_ih": weights.input_map.bias,
            "bias_hh": 0 * weights.input_map.bias,
        }
        for name, value in values.items():
            if is_trainable(self.module, name + suffix):
                backbone.transaction.write_attribute(self.module, name + suffix, value)


class RecurrentCellHandler(RecurrentHandler):
    """A cell is a single level whose sequence arrives as one call for each time step."""

    module_types = (nn.RNNCell, nn.LSTMCell, nn.GRUCell)

    @property
    def _suffixes_by_level(self) -> list[list[str]]:
        return [[""]]

    def _collect_sequences(self, first_call: ModuleCall, backbone: BackbonePass) -> PaddedSequences:
        steps = [torch.atleast_2d(call.input) for call in backbone.collect_calls(self, first_call)]
        steps = [step for step in steps if step.shape == steps[0].shape]
        return PaddedSequences.from_unpadded(torch.stack(steps, 1))


def _refit_with_states(
    context: RecurrentContext, states: Tensor, backbone: BackbonePass
) -> RecurrentWeights:
    """Fit the input and state weights jointly, as one linear map of the last time step.

    Args:
        context: The context of the first fit.
        states: Shape (rows, state_size), the state that enters each row of `context.last_steps`.
        backbone: The current pass.
    """
    inputs = context.last_steps.inputs
    last_steps = replace(context.last_steps, inputs=torch.cat([inputs, states], 1))
    joint = backbone.method.init_recurrent(replace(context, last_steps=last_steps), backbone.rng)
    input_weight, state_weight = joint.input_map.weight.split([inputs.shape[1], states.shape[1]], 1)
    return RecurrentWeights(Affine(input_weight, joint.input_map.bias), state_weight)
