"""Write a transformer in one forward pass, each branch from the input that it receives."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from headstart.core.arrays import Rng
from headstart.torch.execution import ModuleCall, StopForward, to_compute_dtype
from headstart.torch.language import config
from headstart.torch.language.attention import (
    AttentionWeights,
    add_induction_heads,
    add_neighbor_heads,
    add_previous_token_heads,
    design_local_heads,
    design_token_code,
    has_position_signal,
)
from headstart.torch.language.mlp import write_mlp_inputs
from headstart.torch.language.parameters import Projection, write_gain
from headstart.torch.language.probe import RepetitionProbe
from headstart.torch.language.sampling import DeviceSampler
from headstart.torch.language.stream import Stream, compute_rms_norm, write_embeddings, write_head
from headstart.torch.language.structure import (
    AttentionBranch,
    Branch,
    MlpBranch,
    TransformerStructure,
)
from headstart.torch.language.tokens import TokenRunner
from headstart.torch.transaction import ParameterTransaction

# Bounds the correction of the logit scale, in case the measurement is only noise.
_MAX_LOGIT_CORRECTION = 30.0


@dataclass(frozen=True)
class TransformerInputs:
    """What the pass reads.

    Attributes:
        runner: Runs the rows from which activation statistics are taken.
        probe: Measures the scale of the attention logits.
    """

    structure: TransformerStructure
    stream: Stream
    runner: TokenRunner
    probe: RepetitionProbe


class TransformerPass:
    """Writes the embeddings, every branch and the head.

    Attributes:
        descriptions: After `write_model`, what each written module received, for the report.
    """

    def __init__(
        self,
        inputs: TransformerInputs,
        rng: Rng,
        sampler: DeviceSampler,
        transaction: ParameterTransaction,
    ) -> None:
        """Write an induction circuit if `inputs.stream` has coordinates for the previous token."""
        self._structure = inputs.structure
        self._stream = inputs.stream
        self._runner = inputs.runner
        self._probe = inputs.probe
        self._sampler = sampler
        self._transaction = transaction
        self._code = None
        if len(self._stream.layout.previous):
            first = self._structure.attention_branches[0]
            self._code = design_token_code(first, self._stream, sampler)
        positions = self._runner.is_valid.flatten().nonzero()[:, 0]
        self._positions = positions[torch.from_numpy(rng.permutation(len(positions)))]
        self._units: dict[Branch, Tensor | float] = {}
        # The factor on the logits that makes up for a scale other than 1 / √head_dim.
        self._logit_correction = 1.0
        self._calibration: Callable[[], None] | None = None
        self._head_inputs = torch.empty(0)
        self.descriptions: dict[nn.Module, str] = {}

    def write_model(self) -> None:
        """Run the pass."""
        structure = self._structure
        text_model = self._runner.text_model
        assert text_model.head is not None
        head = text_model.head.module
        for norm in structure.norms:
            write_gain(self._transaction, norm, 1.0)
        write_embeddings(text_model, structure, self._stream, self._transaction)
        if structure.head_transform is not None:
            identity = torch.eye(
                len(structure.head_transform.rows), text_model.embedding.embedding_dim
            )
            structure.head_transform.write_affine(
                self._transaction, identity.to(self._stream.features)
            )
        writers: dict[nn.Module, Callable[[Tensor], None]] = {}
        for branch in structure.branches:
            if isinstance(branch, AttentionBranch):
                writers[branch.entry] = partial(self._write_attention, branch)
            elif isinstance(branch, MlpBranch):
                writers[branch.entry] = partial(self._write_mlp_inputs, branch)
                writers[branch.output.module] = partial(self._write_mlp_output, branch)
        writers[head] = self._write_head

        def write_before_call(call: ModuleCall) -> None:
            rows = self._runner.to_rows(call.input)
            writers.pop(call.module)(to_compute_dtype(rows.flatten(0, 1)[self._positions]))
            if self._calibration is not None or not writers:
                raise StopForward

        # A calibration runs the model itself, so the pass stops for it and begins again.
        self._runner.run_with_pre_hooks(list(writers), write_before_call)
        while self._calibration is not None:
            self._calibration()
            self._calibration = None
            self._runner.run_with_pre_hooks(list(writers), write_before_call)

    def rescale_logits(self, factor: float) -> None:
        """Write the head again, after `write_model`, with `factor` times the usual logit scale."""
        write_head(
            self._runner.text_model,
            self._structure,
            self._stream,
            self._transaction,
            self._head_inputs,
            factor,
        )

    def _write_head(self, inputs: Tensor) -> None:
        self._head_inputs = inputs
        self.rescale_logits(1.0)

    def _write_attention(self, branch: AttentionBranch, inputs: Tensor) -> None:
        """Design the block's heads for `inputs`, shape (count, width)."""
        self._units[branch] = self._stream.get_unit(branch, inputs)
        is_causal = self._structure.is_causal
        index = self._structure.attention_branches.index(branch)
        weights = design_local_heads(branch, self._stream, inputs, is_causal, self._sampler)
        description = "attention to nearby positions"
        expected_logit = config.LOCAL_MARGIN if is_causal else config.BIDIRECTIONAL_MARGIN
        measure_logit = self._probe.measure_offset_margin
        is_calibrated = index == 0 and has_position_signal(branch, self._stream)
        if self._code is not None and index == 0:
            add_previous_token_heads(
                weights, branch, self._stream, self._code, inputs, self._sampler
            )
            description = "induction circuit: attention to the previous token"
            expected_logit = config.PREVIOUS_TOKEN_MARGIN
        elif self._code is not None and index == 1:
            add_induction_heads(weights, branch, self._stream, self._code, inputs, self._sampler)
            description = "induction circuit: copies what followed the current token"
            expected_logit = config.MATCH_LOGIT
            measure_logit = self._probe.measure_match_logit
            is_calibrated = True
        elif is_calibrated and not is_causal:
            add_neighbor_heads(weights, branch, self._stream, inputs)
            description = "predicts each token from its neighbors"
        self.descriptions |= dict.fromkeys([branch.entry, *branch.modules], description)

        branch.value.write_affine(self._transaction, weights.value)
        output = weights.output.flatten(1)
        self._write_output(branch, output, config.VALUE_STD * output.norm())
        self._write_query_key(branch, weights, self._logit_correction)

        def calibrate_logits() -> None:
            ratio = measure_logit(branch) / expected_logit
            ratio = min(max(ratio, 1 / _MAX_LOGIT_CORRECTION), _MAX_LOGIT_CORRECTION)
            correction = self._logit_correction / (ratio if math.isfinite(ratio) else 1)
            self._write_query_key(branch, weights, correction)
            # Under a query-key norm, the factor is specific to this block's weights.
            if index == 0 and branch.query.norm is None:
                self._logit_correction = correction

        if is_calibrated and 2 * self._probe.period >= config.MIN_CIRCUIT_LENGTH:
            self._calibration = calibrate_logits

    def _write_query_key(
        self, branch: AttentionBranch, weights: AttentionWeights, logit_factor: float
    ) -> None:
        """Write the queries and keys, scaled so that the logits are multiplied by a factor."""
        for projection, weight in (branch.query, weights.query), (branch.key, weights.key):
            self._write_scaled(projection, weight, logit_factor**0.5, logit_factor**0.5)

    def _write_mlp_inputs(self, branch: MlpBranch, inputs: Tensor) -> None:
        self._units[branch] = self._stream.get_unit(branch, inputs)
        write_mlp_inputs(branch, self._stream, inputs, self._sampler, self._transaction)
        self.descriptions |= dict.fromkeys(branch.modules, "MLP units that detect common contexts")

    def _write_mlp_output(self, branch: MlpBranch, hidden: Tensor) -> None:
        """Write small random outputs for the activations `hidden`, shape (count, unit_count)."""
        weight = self._sampler.sample_normal(len(branch.output.rows), hidden.shape[1])
        weight[self._stream.layout.reserved] = 0
        weight *= config.MLP_OUTPUT_NORM / (compute_rms_norm(hidden) * len(weight) ** 0.5)
        self._write_output(branch, weight, config.MLP_OUTPUT_NORM)

    def _write_output(self, branch: Branch, weight: Tensor, output_norm: Tensor | float) -> None:
        """Write a branch's last projection.

        Args:
            weight: Shape (width, in_features), relative to the norm of the token features.
            output_norm: The norm of its outputs, in the same unit.
        """
        unit = self._units[branch]
        self._write_scaled(branch.output, weight, unit, unit * output_norm / len(weight) ** 0.5)

    def _write_scaled(
        self, projection: Projection, weight: Tensor, factor: Tensor | float, gain: Tensor | float
    ) -> None:
        """Write `factor * weight` or, if a norm would undo the factor, `weight` and its `gain`."""
        if projection.norm is None:
            projection.write_affine(self._transaction, factor * weight)
        else:
            projection.write_affine(self._transaction, weight)
            write_gain(self._transaction, projection.norm, gain)
