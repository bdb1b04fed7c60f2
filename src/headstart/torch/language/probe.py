"""Measure attention and loss on a random sequence that is repeated once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from headstart.core.arrays import Rng
from headstart.torch.execution import ModuleCall, StopForward, to_compute_dtype
from headstart.torch.language.cooccurrence import Cooccurrence
from headstart.torch.language.structure import AttentionBranch
from headstart.torch.language.tokens import TokenRunner

# Longer periods would test the range of the circuit, not whether it works.
_MAX_PERIOD = 64
# The first positions have too few predecessors to be measured.
_SKIPPED_POSITIONS = 2
_SOFTMAX_FUNCTIONS = (functional.softmax, torch.softmax, Tensor.softmax)


@dataclass(frozen=True)
class RepetitionProbe:
    """A batch in which one document begins with `period` random tokens, twice.

    Attributes:
        runner: Runs that batch.
        row: The document's row.
        start: The document's first position.
    """

    runner: TokenRunner
    row: int
    start: int
    period: int

    @classmethod
    def from_runner(
        cls, runner: TokenRunner, cooccurrence: Cooccurrence, rng: Rng
    ) -> "RepetitionProbe":
        """Replace the beginning of the longest document of `runner` by tokens from the corpus."""
        is_boundary = runner.is_start | ~runner.is_valid | ~runner.is_valid.roll(1, 1)
        document_ids = is_boundary.flatten().cumsum(0)
        lengths = torch.bincount(document_ids, runner.is_valid.flatten().float())
        first_index = int((document_ids == lengths.argmax()).nonzero()[0])
        row, start = divmod(first_index, runner.sequence_length)
        period = min(int(lengths.max()) // 2, _MAX_PERIOD)
        # The square root makes a token less likely to occur twice within the period.
        weights = cooccurrence.token_counts.cpu().double().sqrt().numpy()
        is_small = (weights > 0).sum() < period
        tokens = rng.choice(len(weights), period, replace=is_small, p=weights / weights.sum())
        token_ids = runner.token_ids.clone()
        token_ids[row, start : start + 2 * period] = torch.from_numpy(tokens).repeat(2)
        return cls(runner.replace_tokens(token_ids), row, start, period)

    def measure_offset_margin(self, branch: AttentionBranch) -> float:
        """Return the margin of the previous position over its neighbors, in head 0 of `branch`."""
        logits = self._capture_logits(branch)
        at_offset = [logits.diagonal(-offset)[_SKIPPED_POSITIONS:].mean() for offset in range(3)]
        return float(at_offset[1] - (at_offset[0] + at_offset[2]) / 2)

    def measure_match_logit(self, branch: AttentionBranch) -> float:
        """Return by how much head 0 of `branch` prefers the token after the earlier occurrence."""
        logits = self._capture_logits(branch)[self.period :, : self.period]
        return float(logits.diagonal(1).mean() - logits.mean())

    def measure_repetition_gain(self, head: nn.Module, logit_scale: float) -> float:
        """Return the loss on the first period minus that on the second.

        Args:
            head: The output layer.
            logit_scale: The constant by which the model multiplies its output.
        """
        outputs: list[Tensor] = []

        def record_output(_: nn.Module, __: Any, output: Tensor) -> None:
            outputs.append(output)
            raise StopForward

        with head.register_forward_hook(record_output):
            self.runner.run_with_pre_hooks([], lambda _: None)
        span = slice(self.start, self.start + 2 * self.period)
        logits = to_compute_dtype(self.runner.to_rows(outputs[0].detach())[self.row, span])
        next_tokens = self.runner.token_ids[self.row, span].roll(-1)
        losses = functional.cross_entropy(logit_scale * logits, next_tokens, reduction="none").view(
            2, -1
        )
        return float((losses[0] - losses[1])[:-1].mean())

    def _capture_logits(self, branch: AttentionBranch) -> Tensor:
        """Return the attention logits of head 0 within the span, shape (2 period, 2 period)."""
        recorder = _LogitRecorder()

        def start_recording(_: ModuleCall) -> None:
            recorder.is_active = True

        with recorder:
            self.runner.run_with_pre_hooks([branch.entry], start_recording)
        span = slice(self.start, self.start + 2 * self.period)
        length = self.runner.sequence_length
        logits = recorder.logits.detach().reshape(len(self.runner.token_ids), -1, length, length)
        return to_compute_dtype(logits[self.row, 0, span, span])


class _LogitRecorder(TorchFunctionMode):
    """Once active, stores the logits of the next attention call and stops the forward pass."""

    is_active = False
    logits: Tensor

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.is_active:
            return func(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            operands = dict(zip(("query", "key"), args, strict=False)) | kwargs
            query = operands["query"]
            key = operands["key"]
            if query.ndim == 4:
                query = query[:, :1]
                key = key[:, :1]
            self.logits = query @ key.mT * (kwargs.get("scale") or query.shape[-1] ** -0.5)
        elif func is functional.multi_head_attention_forward:
            kwargs |= {"need_weights": True, "average_attn_weights": False}
            result: Any = func(*args, **kwargs)
            self.logits = result[1].log()
        elif func in _SOFTMAX_FUNCTIONS:
            self.logits = args[0]
        else:
            return func(*args, **kwargs)
        raise StopForward
