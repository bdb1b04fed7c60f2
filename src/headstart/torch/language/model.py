"""Fit a language model from scratch: choose what to write, check it, and report it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from headstart.core.arrays import Rng
from headstart.torch.data.batch import Batch
from headstart.torch.fitting.context import PipelineContext
from headstart.torch.fitting.plan import FitPlan
from headstart.torch.fitting.status import NEEDS_NO_FITTING, LayerStatus, LayerStatuses
from headstart.torch.language import config
from headstart.torch.language.attention import has_position_signal
from headstart.torch.language.cooccurrence import Cooccurrence
from headstart.torch.language.discovery import find_structure
from headstart.torch.language.graph import find_final_norm
from headstart.torch.language.parameters import write_gain
from headstart.torch.language.probe import RepetitionProbe
from headstart.torch.language.readout import align_readout
from headstart.torch.language.sampling import DeviceSampler
from headstart.torch.language.spectral import compute_rotated_features
from headstart.torch.language.stream import design_stream, write_token_embedding
from headstart.torch.language.structure import (
    TransformerStructure,
    UnsupportedStructureError,
)
from headstart.torch.language.tokens import TextModel, TokenRunner
from headstart.torch.language.transformer import TransformerInputs, TransformerPass
from headstart.torch.transaction import can_assign

# A narrower stream has too few coordinates to divide.
_MIN_WIDTH = 16


def fit_language_model(
    context: PipelineContext, plan: FitPlan, text_model: TextModel, cooccurrence: Cooccurrence
) -> LayerStatuses:
    """Write the whole transformer or, if its structure is not understood, only the embedding.

    Args:
        context: The results of the stages before planning.
        plan: Provides the rows, and the layers that must stay unchanged.
        text_model: The embedding and the head.
        cooccurrence: The counts of all ranks.

    Returns:
        The status of every layer.
    """
    model_runner = context.analysis.runner
    sampler = DeviceSampler(context.rng, model_runner.compute_reference)
    runner = TokenRunner.from_batch(model_runner, plan.batches[0], text_model)
    small_runner = TokenRunner.from_batch(
        model_runner, _select_probe_rows(context, runner), text_model
    )
    token_count = int(cooccurrence.token_counts.sum())
    descriptions: dict[nn.Module, str] = {}
    descriptions[text_model.embedding] = f"from the co-occurrence of {token_count:,} tokens"
    protected = _find_protected_parameters(context, plan)
    try:
        structure = _find_writable_structure(small_runner, protected, context.rng)
    except UnsupportedStructureError as error:
        reason = f"only the embedding can be fitted, because {error}"
        if cooccurrence.has_local_structure():
            _write_embedding_only(context, text_model, cooccurrence, protected, sampler)
        else:
            reason += "; and adjacent tokens are independent"
        return _collect_statuses(context, plan, descriptions, LayerStatus("kept", reason))

    probe = RepetitionProbe.from_runner(small_runner, cooccurrence, context.rng)
    obstacle = _find_circuit_obstacle(structure, probe)
    for has_circuit in (True, False) if obstacle is None else (False,):
        stream = design_stream(runner, structure, cooccurrence, has_circuit, sampler)
        if has_circuit and not has_position_signal(structure.attention_branches[0], stream):
            obstacle = "queries and keys do not depend on the position"
            continue
        inputs = TransformerInputs(structure, stream, runner, probe)
        transformer_pass = TransformerPass(inputs, context.rng, sampler, context.transaction)
        transformer_pass.write_model()
        if has_circuit:
            assert text_model.head is not None
            gain = probe.measure_repetition_gain(text_model.head.module, structure.logit_scale)
            if gain >= config.MIN_REPETITION_GAIN:
                break
            obstacle = f"it lowered the loss on a repeated sequence by only {gain:.2f}"
    # Text that is hard to predict needs less confident logits than those that train soonest.
    for logit_factor in config.FALLBACK_LOGIT_FACTORS:
        if context.compute_loss(plan.evaluation_batches) < plan.initial_loss - config.MIN_LOSS_GAIN:
            break
        transformer_pass.rescale_logits(logit_factor)
    descriptions |= transformer_pass.descriptions
    if obstacle is not None and structure.is_causal:
        for branch in structure.attention_branches[:2]:
            descriptions[branch.entry] += f"; no induction circuit: {obstacle}"
    return _collect_statuses(context, plan, descriptions, LayerStatus("kept", "no rule applies"))


def _select_probe_rows(context: PipelineContext, runner: TokenRunner) -> Batch:
    """Return the two rows of `runner` with the most tokens, if the batch can be divided."""
    if not context.analysis.is_batch_divisible or runner.batch.row_count != len(runner.token_ids):
        return runner.batch
    lengths = runner.is_valid.sum(1).cpu().numpy()
    return runner.batch.select_rows(np.argsort(-lengths, kind="stable")[:2])


def _find_writable_structure(
    runner: TokenRunner, protected: set[Tensor], rng: Rng
) -> TransformerStructure:
    """Return the structure without the branches that have `protected` parameters."""
    text_model = runner.text_model
    assert text_model.head is not None
    if text_model.is_encoder_decoder:
        raise UnsupportedStructureError("it has an encoder and a decoder")
    if text_model.embedding.embedding_dim < _MIN_WIDTH:
        raise UnsupportedStructureError(f"it has fewer than {_MIN_WIDTH} features")

    def is_writable(modules: list[nn.Module]) -> bool:
        return not any(protected.intersection(module.parameters()) for module in modules)

    if not is_writable([text_model.head.module]):
        raise UnsupportedStructureError("the output layer is kept")
    try:
        structure = find_structure(runner, text_model.head.module, rng)
    except RuntimeError as error:
        # Custom kernels and reentrant checkpointing hide their gradients.
        message = f"its attention cannot be differentiated ({str(error).splitlines()[0]})"
        raise UnsupportedStructureError(message) from error
    branches = [branch for branch in structure.branches if is_writable(branch.modules)]
    tables: list[Tensor | None] = [structure.learned_positions, *structure.segment_embeddings]
    transform = [structure.head_transform.module] if structure.head_transform else []
    is_shared_part_writable = is_writable(structure.norms + transform) and protected.isdisjoint(
        tables
    )
    structure = replace(structure, branches=branches)
    if not is_shared_part_writable or not structure.attention_branches:
        raise UnsupportedStructureError("its norms, positions or attention layers are kept")
    return structure


def _find_circuit_obstacle(structure: TransformerStructure, probe: RepetitionProbe) -> str | None:
    """Return why no induction circuit can be written, or `None`."""
    if not structure.is_causal:
        return "the attention is not causal"
    if len(structure.attention_branches) < 2:
        return "it needs two attention layers"
    if 2 * probe.period < config.MIN_CIRCUIT_LENGTH:
        return f"the sequences have fewer than {config.MIN_CIRCUIT_LENGTH} tokens"
    return None


def _write_embedding_only(
    context: PipelineContext,
    text_model: TextModel,
    cooccurrence: Cooccurrence,
    protected: set[Tensor],
    sampler: DeviceSampler,
) -> None:
    """Replace the embedding by token features of the same size, for which the rest is designed.

    A tied head also gets the signs that keep it from predicting each token to repeat.
    """
    weight = text_model.embedding.weight
    features = compute_rotated_features(cooccurrence, weight.shape[1], sampler)
    assert text_model.head is not None
    norm = find_final_norm(context.analysis.trace.first_nodes[text_model.head])
    if text_model.is_tied and norm is not None and protected.isdisjoint(norm.parameters()):
        features, readout = align_readout(text_model, True, cooccurrence, features, sampler)
        write_gain(context.transaction, norm, readout.diagonal())
    row_norm = torch.linalg.vector_norm(weight, dim=1, dtype=features.dtype).mean()
    write_token_embedding(text_model, features.mul_(row_norm), context.transaction)


def _find_protected_parameters(context: PipelineContext, plan: FitPlan) -> set[Tensor]:
    """Return the parameters that are frozen, kept for a reason, or impossible to assign."""
    protected: set[Tensor] = set()
    for layer in context.analysis.layers:
        layer_status = plan.unchanged_layers.get(layer, NEEDS_NO_FITTING)
        is_kept = layer_status.status == "kept" and layer_status != NEEDS_NO_FITTING
        if is_kept or not all(can_assign(*attribute) for attribute in layer.weight_attributes):
            protected.update(layer.parameters)
        protected.update(parameter for parameter in layer.parameters if not parameter.requires_grad)
    return protected


def _collect_statuses(
    context: PipelineContext,
    plan: FitPlan,
    descriptions: dict[nn.Module, str],
    fallback: LayerStatus,
) -> LayerStatuses:
    """Report each layer by whether its values changed.

    Args:
        descriptions: The reasons of the modules that have a specific one.
        fallback: The status of a layer that was planned to be fitted, and was not.
    """
    changed = context.transaction.find_changed_tensors()
    statuses = {}
    for layer in context.analysis.layers:
        if changed.isdisjoint(layer.parameters):
            statuses[layer] = plan.unchanged_layers.get(layer, fallback)
        else:
            default = "matched to the token features" if layer.has_weight_matrix else "rescaled"
            statuses[layer] = LayerStatus("fitted", descriptions.get(layer.module, default))
    return statuses
