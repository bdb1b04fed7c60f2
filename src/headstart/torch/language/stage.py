"""The pipeline stage for a model of text."""

import math
from dataclasses import replace

from headstart.torch.distributed import Communicator
from headstart.torch.fitting.budget import SampleBudget
from headstart.torch.fitting.context import PipelineContext
from headstart.torch.fitting.plan import FitPlan
from headstart.torch.fitting.sampling import Shard
from headstart.torch.language import config
from headstart.torch.language.cooccurrence import sum_counts
from headstart.torch.language.model import fit_language_model
from headstart.torch.language.sampling import DeviceSampler
from headstart.torch.language.spectral import compute_rotated_features
from headstart.torch.language.tokens import TextModel, count_tokens
from headstart.torch.transaction import can_assign

# Positions in the pass that writes a transformer, which needs only the scale of its activations.
_TRANSFORMER_POSITIONS = 1024
# Tokens in each batch that is counted: enough to amortize the overhead of a call.
_COUNTING_BATCH_TOKENS = 2**18
# The token ids of one rank's rows may be held in memory, so their number is bounded.
_MAX_TOKENS = 2**26


def adapt_budget(budget: SampleBudget, text_model: TextModel, max_rows: int) -> SampleBudget:
    """Add the rows to count, and remove those that a transformer language model does not need.

    Args:
        budget: The general budget.
        text_model: Gives the vocabulary size and the sequence length.
        max_rows: The user's limit on the rows of any stage.
    """
    length = text_model.sequence_length
    if not text_model.is_transformer_language_model:
        return replace(budget, text_rows=budget.sample_rows)
    token_count = config.TOKENS_PER_VOCABULARY_ENTRY * text_model.embedding.num_embeddings
    token_count = min(max(token_count, config.MIN_TOKENS), _MAX_TOKENS)
    backbone_rows = min(max(math.ceil(_TRANSFORMER_POSITIONS / length), 2), budget.backbone_rows)
    return replace(
        budget,
        backbone_rows=backbone_rows,
        sample_rows=backbone_rows,
        text_rows=min(math.ceil(token_count / length), max_rows),
    )


def fit_text_model(
    context: PipelineContext,
    plan: FitPlan | None,
    text_model: TextModel,
    shard: Shard,
    communicator: Communicator,
) -> FitPlan | None:
    """Count token pairs on all ranks, and use them on the leader. All ranks must call this.

    Nothing is counted if the embedding is kept, as it is in a pretrained model.

    Args:
        context: The results of the stages before planning.
        plan: The leader's plan, and `None` on the other ranks.
        text_model: The embedding and the head.
        shard: This rank's rows.
        communicator: Sums the counts.

    Returns:
        What is left of `plan`. A transformer language model is written here, which leaves nothing
        to fit. Any other model's plan gets the features for its embedding.
    """
    if not communicator.broadcast(plan is not None and _is_embedding_free(plan, text_model)):
        return plan
    batch_size = math.ceil(_COUNTING_BATCH_TOKENS / text_model.sequence_length)
    if not (text_model.is_transformer_language_model and text_model.is_first_layer):
        # Other inputs, such as images, and the layers that read them may need far more memory.
        batch_size = min(batch_size, context.budget.head_batch_size)
    batches = shard.iter_batches(context.budget.text_rows, batch_size)
    counts = count_tokens(context.analysis.runner, batches, text_model)
    counts = communicator.reduce(counts, lambda first, second: sum_counts([first, second]))
    if plan is None or counts is None or not counts.token_counts.any():
        return plan
    if text_model.is_transformer_language_model:
        statuses = fit_language_model(context, plan, text_model, counts)
        return replace(
            plan,
            unchanged_layers=statuses,
            backbone_layers=[],
            tied_layer=None,
            head_request=None,
            gradient_heads=[],
        )
    if not counts.has_local_structure():
        return plan
    sampler = DeviceSampler(context.rng, context.analysis.runner.compute_reference)
    features = compute_rotated_features(counts, text_model.embedding.embedding_dim, sampler)
    return replace(plan, token_features={text_model.embedding: features})


def _is_embedding_free(plan: FitPlan, text_model: TextModel) -> bool:
    """A subclass of `nn.Embedding` counts as skipped in the plan, but can be written here."""
    embedding = text_model.embedding
    is_kept = any(
        layer.module is embedding and layer_status.status == "kept"
        for layer, layer_status in plan.unchanged_layers.items()
    )
    return not is_kept and can_assign(embedding, "weight")
