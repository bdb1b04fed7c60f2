"""Recognize a model of text, and whether it is a language model."""

from dataclasses import replace

from torch import nn

from headstart.torch.analysis.model import ModelAnalysis
from headstart.torch.analysis.topology import match_attention
from headstart.torch.analysis.trace import Node
from headstart.torch.data.batch import Batch
from headstart.torch.execution import ModuleCall, StopForward
from headstart.torch.language import config
from headstart.torch.language.tokens import MIN_CAUSAL_AGREEMENT, TextModel, TokenRunner, get_labels
from headstart.torch.layers import AffineHandler

# Shorter than any sequence that is counted, so that the shape shows which axis holds the rows.
_INSPECTED_ROWS = 2


def find_text_model(analysis: ModelAnalysis, batch: Batch) -> TextModel | None:
    """Find the embedding that looks up sequences from the input, or return `None`.

    Of several, it is the one whose vocabulary the head predicts, or else the largest.

    Args:
        analysis: The model's structure.
        batch: The first batch of the data.
    """
    weights = {
        module.weight for module in map(_get_looked_up_module, analysis.trace.nodes) if module
    }
    if not weights:
        return None
    head = analysis.output.head or next(iter(analysis.output.heads), None)
    out_features = head.out_features if head else 0
    batch = batch.select_first_rows(_INSPECTED_ROWS) if analysis.is_batch_divisible else batch
    calls = _record_calls(analysis, batch, head)
    lookups = [
        (call.module, call.input.shape)
        for call in calls
        if isinstance(call.module, nn.Embedding) and call.module.weight in weights
    ]
    if not lookups:
        return None
    embedding, shape = max(
        lookups, key=lambda pair: (pair[0].num_embeddings == out_features, pair[0].num_embeddings)
    )
    if len(shape) != 2:
        return None
    is_time_major = shape[0] != batch.row_count and shape[1] == batch.row_count
    sequence_length = shape[0 if is_time_major else 1]
    if sequence_length <= len(config.OFFSET_WEIGHTS):
        return None
    modules = [call.module for call in calls]
    earlier_modules = modules[: modules.index(embedding)]
    text_model = TextModel(
        embedding=embedding,
        head=head if out_features == embedding.num_embeddings else None,
        has_attention=any(map(_is_attention, analysis.trace.nodes)),
        is_first_layer=all(isinstance(module, nn.Embedding) for module in earlier_modules),
        is_time_major=is_time_major,
        is_encoder_decoder=sum(module.weight is embedding.weight for module, _ in lookups) > 1,
        sequence_length=sequence_length,
    )
    if text_model.head and not _predicts_text(
        TokenRunner.from_batch(analysis.runner, batch, text_model)
    ):
        return replace(text_model, head=None)
    return text_model


def _get_looked_up_module(node: Node) -> nn.Embedding | None:
    """Return an embedding that owns the weight in which `node` looks up sequences of the input."""
    if node.op not in ("layer", "embedding") or not node.depends_on_input or node.value.ndim != 3:
        return None
    # A subclass with its own `forward` is traced as a function of its weight.
    owners = [node.layer] if node.op == "layer" else [parent.layer for parent in node.parents]
    modules = (owner.module for owner in owners if owner is not None)
    return next((module for module in modules if isinstance(module, nn.Embedding)), None)


def _record_calls(
    analysis: ModelAnalysis, batch: Batch, head: AffineHandler | None
) -> list[ModuleCall]:
    """Return the calls of weight layers before `head`; the trace confuses those that are tied."""
    calls = []

    def record_call(call: ModuleCall) -> None:
        if head is not None and call.module is head.module:
            raise StopForward
        calls.append(call if isinstance(call.module, nn.Embedding) else replace(call, args=()))

    modules = [layer.module for layer in analysis.layers if layer.has_weight_matrix]
    leaves = [
        module for module in modules if not module._modules or isinstance(module, nn.Embedding)
    ]
    analysis.runner.run_with_pre_hooks(batch, leaves, record_call)
    return calls


def _is_attention(node: Node) -> bool:
    is_module = node.layer is not None and isinstance(node.layer.module, nn.MultiheadAttention)
    # Third-party kernels are recognized by name. Only the embedding is fitted beside them.
    is_kernel = "attention" in node.op or "attn" in node.op
    return is_module or is_kernel or match_attention(node) is not None


def _predicts_text(tokens: TokenRunner) -> bool:
    """Return false for an explicit `y` that labels every token with other than the next one."""
    batch = tokens.batch
    if batch.has_model_labels or not batch.target_count or tokens.text_model.is_encoder_decoder:
        return True
    labels = get_labels(tokens)
    if labels is None or labels.shape != tokens.token_ids.shape:
        return False
    is_next = labels[:, :-1] == tokens.token_ids[:, 1:]
    return bool((labels < 0).any() or is_next.float().mean() >= MIN_CAUSAL_AGREEMENT)
