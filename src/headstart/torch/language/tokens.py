"""Read token ids where the model looks them up, so that any batch format works."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from headstart.torch.analysis.trace import Trace, trace_model
from headstart.torch.data.batch import Batch, concatenate_batches
from headstart.torch.data.conversion import iter_tensors
from headstart.torch.execution import ModelRunner, ModuleCall
from headstart.torch.language import config
from headstart.torch.language.cooccurrence import SEPARATOR, Cooccurrence, CooccurrenceCounter
from headstart.torch.layers import AffineHandler, LayerHandler

# Labels that agree with the tokens, or with the next tokens, this often belong to a causal model.
MIN_CAUSAL_AGREEMENT = 0.9
# Small batches are concatenated up to this size before they are counted.
_GROUP_TOKENS = 2**16


@dataclass(frozen=True)
class TextModel:
    """A model that embeds sequences of tokens.

    Attributes:
        embedding: The first token embedding to run.
        head: The output layer, if it predicts the next, masked or translated tokens.
        has_attention: The model has an attention layer.
        is_first_layer: No other weight layer runs before the embedding, except embeddings.
        is_time_major: The token ids have the shape (positions, rows).
        is_encoder_decoder: The model embeds a second sequence.
        sequence_length: Of the analyzed batch.
    """

    embedding: nn.Embedding
    head: AffineHandler | None
    has_attention: bool
    is_first_layer: bool
    is_time_major: bool
    is_encoder_decoder: bool
    sequence_length: int

    @property
    def is_tied(self) -> bool:
        return self.head is not None and self.head.module.weight is self.embedding.weight

    @property
    def is_transformer_language_model(self) -> bool:
        return self.head is not None and self.has_attention


@dataclass(frozen=True)
class TokenRunner:
    """Runs the model on one batch, optionally with other tokens in place of its own.

    Attributes:
        token_ids: The batch's tokens, shape (rows, positions).
        is_valid: False at padding, same shape.
        is_start: True at the first token of each document, same shape.
    """

    runner: ModelRunner
    batch: Batch
    text_model: TextModel
    token_ids: Tensor
    is_valid: Tensor
    is_start: Tensor

    @classmethod
    def from_batch(cls, runner: ModelRunner, batch: Batch, text_model: TextModel) -> "TokenRunner":
        """Run `batch` as far as the embedding of `text_model`, and read its masks."""
        token_ids = runner.capture_calls(batch, text_model.embedding, max_calls=1)[0].input
        return cls.from_lookup(runner, batch, text_model, token_ids)

    @classmethod
    def from_lookup(
        cls, runner: ModelRunner, batch: Batch, text_model: TextModel, token_ids: Tensor
    ) -> "TokenRunner":
        """Like `from_batch`, given the `token_ids` in the layout that the embedding receives."""
        token_ids = token_ids.to(runner.reference_parameter.device, torch.long)
        token_ids = torch.atleast_2d(token_ids.T if text_model.is_time_major else token_ids)
        is_start = torch.zeros_like(token_ids, dtype=torch.bool)
        is_start[:, 0] = True
        is_valid = torch.ones_like(is_start)
        if (mask := _get_field(batch, "attention_mask", token_ids)) is not None:
            is_valid = mask != 0
            # A packed batch may number its documents in the mask.
            is_start[:, 1:] |= mask[:, 1:] != mask[:, :-1]
        elif text_model.embedding.padding_idx is not None:
            is_valid = token_ids != text_model.embedding.padding_idx
        if (positions := _get_field(batch, "position_ids", token_ids)) is not None:
            is_start[:, 1:] |= positions[:, 1:] <= positions[:, :-1]
        return cls(runner, batch, text_model, token_ids, is_valid, is_start)

    @property
    def embedding(self) -> nn.Embedding:
        return self.text_model.embedding

    @property
    def sequence_length(self) -> int:
        return self.token_ids.shape[1]

    def replace_tokens(self, token_ids: Tensor) -> "TokenRunner":
        """Return a runner that looks up `token_ids`, which have the shape of the batch's own."""
        return replace(self, token_ids=token_ids)

    def to_rows(self, activations: Tensor) -> Tensor:
        """Rearrange a layer's per-token input or output to (rows, positions, features)."""
        shape = self.token_ids.shape
        if activations.ndim == 3 and (activations.shape[:2] != shape or self._is_ambiguous):
            activations = activations.transpose(0, 1)
        return activations.reshape(*shape, -1)

    def run_with_pre_hooks(
        self, modules: Iterable[nn.Module], hook: Callable[[ModuleCall], None]
    ) -> None:
        """Call `ModelRunner.run_with_pre_hooks` on the batch, with `token_ids`."""
        with self._substitute_tokens():
            self.runner.run_with_pre_hooks(self.batch, modules, hook)

    def trace_model(self, layers: list[LayerHandler]) -> Trace:
        """Trace the batch's own tokens, with a single node for each call of one of `layers`."""
        return trace_model(replace(self.runner, enables_gradients=True), self.batch, layers)

    @property
    def _is_ambiguous(self) -> bool:
        """Whether the shape cannot show that activations are time-major, as the ids are."""
        return self.text_model.is_time_major and len(set(self.token_ids.shape)) == 1

    @contextmanager
    def _substitute_tokens(self) -> Iterator[None]:
        token_ids = self.token_ids.T if self.text_model.is_time_major else self.token_ids

        def substitute(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return token_ids.reshape(args[0].shape), *args[1:]

        with self.embedding.register_forward_pre_hook(substitute):
            yield


def count_tokens(
    runner: ModelRunner, batches: Iterable[Batch], text_model: TextModel
) -> Cooccurrence | None:
    """Count the tokens and token pairs of `batches`, or return `None` if there are no batches.

    Padding and tokens with ignored labels are left out, no pair spans two documents, and masked
    tokens are restored from their labels.

    Args:
        runner: Calls the model, as far as the embedding.
        batches: Read once.
        text_model: Identifies the embedding.
    """
    vocab_size = text_model.embedding.num_embeddings
    counter = CooccurrenceCounter(vocab_size, len(config.OFFSET_WEIGHTS))
    for tokens in _iter_token_batches(runner, iter(batches), text_model):
        for token_ids, is_valid, is_start in _iter_sequences(tokens):
            if ((token_ids < 0) | (token_ids >= vocab_size))[is_valid].any():
                raise ValueError(
                    f"The data has a token id outside the embedding's range [0, {vocab_size}). "
                    "Check that the model's vocab_size matches the tokenizer."
                )
            # A separator precedes each document and replaces each invalid token.
            separators = torch.full_like(token_ids, SEPARATOR)
            values = torch.stack([separators, token_ids.where(is_valid, separators)], -1)
            values = values[torch.stack([is_start, torch.ones_like(is_start)], -1)]
            # Of the accelerators, only CUDA has the sparse operations.
            counter.add_tokens(values if values.is_cuda else values.cpu())
    return counter.flush_counts()


def _iter_token_batches(
    runner: ModelRunner, batches: Iterator[Batch], text_model: TextModel
) -> Iterator[TokenRunner]:
    """Yield the tokens of `batches`, without running the model if it just looks up one field.

    A framework's training step costs far more for each batch than counting its tokens does.
    """
    first = next(batches, None)
    if first is None:
        return
    looked_up = runner.capture_calls(first, text_model.embedding, max_calls=1)[0].input
    # A step may drop the last position, which has no next token.
    is_source = [
        field.ndim == looked_up.ndim == 2
        and any(looked_up.equal(part.to(looked_up)) for part in (field, field[:, :-1]))
        for field in first.input_tensors
    ]
    batches = chain([first], batches)
    if not any(is_source):
        yield from (TokenRunner.from_batch(runner, batch, text_model) for batch in batches)
        return
    group_size = max(_GROUP_TOKENS // looked_up.numel(), 1)
    while group := list(islice(batches, group_size)):
        for batch in concatenate_batches(group, group_size * first.row_count):
            if batch.tree_spec == first.tree_spec:
                token_ids = batch.input_tensors[is_source.index(True)]
                yield TokenRunner.from_lookup(runner, batch, text_model, token_ids)
            else:
                yield TokenRunner.from_batch(runner, batch, text_model)


def _iter_sequences(tokens: TokenRunner) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the text of a batch as `(token_ids, is_valid, is_start)`, each (rows, positions)."""
    token_ids = tokens.token_ids
    labels = get_labels(tokens) if tokens.text_model.head else None
    is_valid = tokens.is_valid
    if labels is not None and tokens.text_model.is_encoder_decoder:
        is_start = torch.zeros_like(labels, dtype=torch.bool)
        is_start[:, 0] = True
        yield labels, labels >= 0, is_start
    elif labels is not None and labels.shape == token_ids.shape:
        is_labeled = labels >= 0
        agreements = (labels == token_ids).sum(), (labels[:, :-1] == token_ids[:, 1:]).sum()
        if max(agreements) >= MIN_CAUSAL_AGREEMENT * is_labeled[:, :-1].sum():
            is_valid = is_valid & is_labeled
        elif not is_labeled.all():
            token_ids = labels.where(is_labeled, token_ids)
    yield token_ids, is_valid, tokens.is_start


def get_labels(tokens: TokenRunner) -> Tensor | None:
    """Return the batch's integer labels of shape (rows, positions), if it shows any."""
    batch = tokens.batch
    labels: Any = batch.y
    if batch.is_opaque:
        item = batch.item
        tensors = list(iter_tensors(item)) if isinstance(item, tuple | list) else []
        labels = item.get("labels") if isinstance(item, Mapping) else None
        labels = tensors[-1] if len(tensors) == 2 else labels
    if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point():
        return None
    labels = labels.to(tokens.token_ids)
    return labels.T if batch.is_y_time_major else labels


def _get_field(batch: Batch, name: str, token_ids: Tensor) -> Tensor | None:
    """Return the batch's keyword input `name`, if it has the shape of `token_ids`."""
    fields = batch.item if batch.is_opaque else batch.arguments[1]
    value = fields.get(name) if isinstance(fields, Mapping) else None
    if isinstance(value, Tensor) and value.shape == token_ids.shape:
        return value.to(token_ids.device)
    return None
