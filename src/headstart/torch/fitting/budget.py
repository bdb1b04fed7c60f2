"""The number of rows that each stage uses.

Measured in training steps, a row costs about the same in any model, so the counts depend mainly
on how much each row reveals and on memory. Batch sizes are prime, so that another axis is unlikely
to be mistaken for the row axis.
"""

import math
from dataclasses import dataclass

from headstart.methods.head import MAX_GRAM_FEATURES, MAX_LOGISTIC_OUTPUTS
from headstart.torch.analysis.model import ModelAnalysis
from headstart.torch.analysis.trace import Node
from headstart.torch.layers import EmbeddingHandler, LinearHandler, NormHandler

# The largest activation of any forward pass, in elements: 128 MB in float32.
_MAX_ACTIVATION_ELEMENTS = 2**25
# The preferred largest activation of a pass that can be split freely: 8 MB in float32.
_TARGET_ACTIVATION_ELEMENTS = 2**21
# The head's stored features, or its logits for them, in elements: 64 MB.
_MAX_STORED_ELEMENTS = 2**24
# The inputs that are held at once for a fit by gradients, in elements: 256 MB.
_MAX_SAMPLE_ELEMENTS = 2**26

# Backbone rows. A layer that sees many positions of each row needs few rows; a linear layer that
# sees one vector for each row needs more. A small model can afford the most.
_SMALL_MODEL_BACKBONE_ROWS = 2039
_PER_ROW_BACKBONE_ROWS = 1021
_PER_POSITION_BACKBONE_ROWS = 251
_MIN_BACKBONE_ROWS = 7
# The largest activation of a small model, in elements for each row.
_SMALL_PER_ROW_ACTIVATION = 1024
_SMALL_PER_POSITION_ACTIVATION = 256
# Embeddings need more rows to cover the vocabulary, and run only the start of the model.
_EMBEDDING_ROWS = 8 * _SMALL_MODEL_BACKBONE_ROWS

# Evaluation rows, as (largest activation for each row, row count). The loss is evaluated at least
# twice, which in a large model is a significant part of the total time.
_EVALUATION_ROWS_BY_ACTIVATION = ((2048, 251), (2**16, 127))
_LARGE_MODEL_EVALUATION_ROWS = 61
_LARGE_MODEL_PARAMETERS = 2**21
# With a vocabulary-sized head, a position costs as much as a row does in other models.
_VOCABULARY_EVALUATION_POSITIONS = 1024
_VOCABULARY_HEAD_POSITIONS = 8192

# Rows on which the curvature is measured, as a fraction of the evaluation rows. Each measurement
# costs about as much as ten forward passes.
_CURVATURE_ROW_DIVISOR = 7
_MIN_CURVATURE_ROWS = 2

# Head rows on a trainable backbone, whose features will change, so that a rough solution suffices.
_HEAD_ROWS = 2048
_SMALL_MODEL_HEAD_ROWS = 4096
_HEAD_ROWS_PER_OUTPUT = 16
# A head with a single output must see the outliers, and in a small model its rows are cheap.
_SINGLE_OUTPUT_ROW_MULTIPLIER = 4
# The positions of one row are correlated: this many count as one independent row.
_POSITIONS_PER_INDEPENDENT_ROW = 8
# A head that is shrunk afterward gets half as many rows, but at least this many.
_MIN_BOUNDED_HEAD_ROWS = 1024
# Fine-tuning soon changes the features, so its head gains little from more rows than this.
_FINE_TUNING_HEAD_ROWS = 512
# A fit by gradients passes over its rows in every step. Keyed by whether the backbone trains.
_GRADIENT_HEAD_ROWS = {True: 2039, False: 8192}

# The batch size of the head's forward passes: enough to amortize the overhead of a call.
_MIN_HEAD_BATCH_SIZE = 16
_MAX_HEAD_BATCH_SIZE = 4093
# Feature rows stored for calibration and logistic descent. With many outputs there is no descent.
_MIN_STORED_ROWS = 256
_MAX_STORED_ROWS = 8192
_MANY_OUTPUTS_STORED_ROWS = 1024


@dataclass(frozen=True)
class SampleBudget:
    """Row counts, summed over all ranks.

    Attributes:
        backbone_rows: Rows in the forward pass that fits the backbone.
        sample_rows: Rows for embeddings and for `gradient_head_rows`. They include the backbone's.
        evaluation_rows: Rows on which the loss is measured.
        curvature_rows: Those of them on which the curvature is measured.
        head_rows: Rows that the head is solved from.
        bounded_head_rows: The same, if the head will be shrunk to bound the curvature.
        fine_tuning_head_rows: The same, if the backbone is pretrained and trainable.
        gradient_head_rows: Rows that heads without a closed form are fitted on.
        head_batch_size: Rows in one of the head's forward passes, on each rank.
        stored_feature_rows: Rows of head features that are stored, not only summed.
        uses_moments: The head has few enough inputs to accumulate their Gram matrix.
        backbone_trains: The backbone has a weight layer that is not frozen.
        text_rows: Rows whose token pairs are counted.
    """

    backbone_rows: int
    sample_rows: int
    evaluation_rows: int
    curvature_rows: int
    head_rows: int
    bounded_head_rows: int
    fine_tuning_head_rows: int
    gradient_head_rows: int
    head_batch_size: int
    stored_feature_rows: int
    uses_moments: bool
    backbone_trains: bool
    text_rows: int = 0


def compute_sample_budget(analysis: ModelAnalysis, max_rows: int) -> SampleBudget:
    """Choose the row counts for a model.

    Args:
        analysis: The model's structure.
        max_rows: The user's limit on the rows of any stage.
    """
    head = analysis.output.head
    out_features = analysis.output.layout.out_features
    in_features = head.in_features if head else 1

    nodes = _find_trainable_backbone_nodes(analysis)
    backbone_trains = any(node.is_weight_layer for node in nodes)
    has_per_row_layer = any(
        isinstance(node.layer, LinearHandler) and node.value.ndim == 2 for node in nodes
    )
    has_token_embedding = any(
        isinstance(node.layer, EmbeddingHandler) and node.depends_on_input for node in nodes
    )
    activation_size = analysis.max_activation_size
    if has_per_row_layer:
        is_small = activation_size <= _SMALL_PER_ROW_ACTIVATION
        preferred_rows = _SMALL_MODEL_BACKBONE_ROWS if is_small else _PER_ROW_BACKBONE_ROWS
    else:
        is_small = activation_size <= _SMALL_PER_POSITION_ACTIVATION
        preferred_rows = _SMALL_MODEL_BACKBONE_ROWS if is_small else _PER_POSITION_BACKBONE_ROWS
    rows_in_memory = _MAX_ACTIVATION_ELEMENTS // activation_size
    backbone_rows = min(preferred_rows, max(rows_in_memory, _MIN_BACKBONE_ROWS), max_rows)

    position_count = analysis.position_count
    evaluation_rows = min(backbone_rows, _compute_max_evaluation_rows(analysis))
    if backbone_trains:
        head_rows = _SMALL_MODEL_HEAD_ROWS if is_small else _HEAD_ROWS
        head_rows = max(head_rows, _HEAD_ROWS_PER_OUTPUT * out_features)
        if has_per_row_layer and is_small and out_features == 1:
            head_rows *= _SINGLE_OUTPUT_ROW_MULTIPLIER
        if position_count > 1:
            head_positions = _POSITIONS_PER_INDEPENDENT_ROW * head_rows
            head_rows = max(math.ceil(head_positions / position_count), backbone_rows)
        if position_count > 1 and out_features > MAX_LOGISTIC_OUTPUTS:
            head_rows = min(head_rows, math.ceil(_VOCABULARY_HEAD_POSITIONS / position_count))
            max_evaluation_rows = math.ceil(_VOCABULARY_EVALUATION_POSITIONS / position_count)
            evaluation_rows = min(evaluation_rows, max_evaluation_rows)
    else:
        head_rows = max_rows // _POSITIONS_PER_INDEPENDENT_ROW if position_count > 1 else max_rows
    head_rows = max(min(head_rows, max_rows), 1)
    fine_tuning_rows = max(_FINE_TUNING_HEAD_ROWS, _HEAD_ROWS_PER_OUTPUT * out_features)

    input_nodes = (node for node in analysis.trace.nodes if node.op == "input")
    input_size = sum(node.value.numel() for node in input_nodes) // analysis.trace.row_count + 1
    max_sample_rows = _MAX_SAMPLE_ELEMENTS // input_size + 1
    embedding_rows = min(_EMBEDDING_ROWS, max_rows, max_sample_rows) if has_token_embedding else 0
    sample_rows = max(embedding_rows, backbone_rows)
    gradient_head_rows = min(head_rows, _GRADIENT_HEAD_ROWS[backbone_trains], max_sample_rows)
    if analysis.runner.returns_loss or (head is None and analysis.output.heads):
        sample_rows = max(sample_rows, gradient_head_rows)

    preferred_batch_size = max(_TARGET_ACTIVATION_ELEMENTS // activation_size, _MIN_HEAD_BATCH_SIZE)
    uses_moments = in_features <= MAX_GRAM_FEATURES[backbone_trains]
    skips_descent = uses_moments and backbone_trains and out_features > MAX_LOGISTIC_OUTPUTS
    stored_rows = min(
        max(_MAX_STORED_ELEMENTS // max(out_features, in_features), _MIN_STORED_ROWS),
        _MANY_OUTPUTS_STORED_ROWS if skips_descent else _MAX_STORED_ROWS,
    )
    return SampleBudget(
        backbone_rows=backbone_rows,
        sample_rows=sample_rows,
        evaluation_rows=evaluation_rows,
        curvature_rows=max(evaluation_rows // _CURVATURE_ROW_DIVISOR, _MIN_CURVATURE_ROWS),
        head_rows=head_rows,
        bounded_head_rows=min(
            head_rows, max(head_rows // 2, _MIN_BOUNDED_HEAD_ROWS, fine_tuning_rows)
        ),
        fine_tuning_head_rows=min(head_rows, fine_tuning_rows),
        gradient_head_rows=gradient_head_rows,
        head_batch_size=min(preferred_batch_size, _MAX_HEAD_BATCH_SIZE, max(rows_in_memory, 1)),
        stored_feature_rows=stored_rows,
        uses_moments=uses_moments,
        backbone_trains=backbone_trains,
    )


def _find_trainable_backbone_nodes(analysis: ModelAnalysis) -> list[Node]:
    """Return the first node of each unfrozen weight or normalization layer, except the head."""
    return [
        node
        for layer, node in analysis.trace.first_nodes.items()
        if layer not in analysis.output.heads
        and not layer.is_frozen
        and (node.is_weight_layer or isinstance(layer, NormHandler))
    ]


def _compute_max_evaluation_rows(analysis: ModelAnalysis) -> int:
    parameter_count = sum(parameter.numel() for parameter in analysis.runner.model.parameters())
    if parameter_count <= _LARGE_MODEL_PARAMETERS:
        for max_activation_size, row_count in _EVALUATION_ROWS_BY_ACTIVATION:
            if analysis.max_activation_size <= max_activation_size:
                return row_count
    return _LARGE_MODEL_EVALUATION_ROWS
