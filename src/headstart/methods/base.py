"""The interface that every initializer implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

from headstart.core.arrays import Array, Rng, sample_normal
from headstart.core.linalg import Affine
from headstart.core.losses import Task
from headstart.methods.contexts import (
    ConvContext,
    EmbeddingContext,
    HeadContext,
    LinearContext,
    RecurrentContext,
    RecurrentWeights,
)

# Rows of noise that represent the recurrent state, which does not exist before the weights do.
_SYNTHETIC_STATE_ROWS = 256


@dataclass(frozen=True)
class Method(ABC):
    """An immutable initializer with one rule for each layer type.

    Only `init_linear` is required; the other rules fall back on it. Each rule takes the layer's
    `context` and an `rng`, its only source of randomness, and returns the new weights.

    Attributes:
        name: The value of `method=` that selects it.
        tasks: The tasks that it has rules for.
        reads_data: It uses the values of the data, not only their shape.
        fits_backbone: It initializes the hidden layers.
        solves_head: `init_head` uses the targets. If false, the head is one more linear layer.
        preserves_pretrained: Layers with evidence of training are kept.
        rolls_back_on_worse_loss: Rows are held out, and all writes are undone if their loss rises.
        simulates_dropout: Layers are fitted under the dropout that training will apply.
        uses_cooccurrence: Token embeddings, and language models, are fitted to token pair counts.
        masks_unreliable_columns: Input columns that are nearly zero in the sample are not used.
        refits_recurrence: Recurrent weights are fitted again, on the states of the first fit.
    """

    name: ClassVar[str]
    tasks: ClassVar[tuple[Task, ...]] = ("classification", "multilabel", "regression")
    reads_data: ClassVar[bool] = True
    fits_backbone: ClassVar[bool] = True
    solves_head: ClassVar[bool] = True
    preserves_pretrained: ClassVar[bool] = False
    rolls_back_on_worse_loss: ClassVar[bool] = False
    simulates_dropout: ClassVar[bool] = False
    uses_cooccurrence: ClassVar[bool] = False
    masks_unreliable_columns: ClassVar[bool] = False
    refits_recurrence: ClassVar[bool] = False

    @property
    def bounds_curvature(self) -> bool:
        """Whether weights are limited so that the model tolerates its usual learning rates."""
        return False

    def check_task(self, task: Task) -> None:
        """Raise `ValueError` if the method has no rule for `task`."""
        if task not in self.tasks:
            raise ValueError(f'"{self.name}" has no rule for a {task} task. Use "auto" instead.')

    @abstractmethod
    def init_linear(self, context: LinearContext, rng: Rng) -> Affine:
        """Return a hidden layer with weight of shape (out_features, in_features)."""

    def init_head(self, context: HeadContext, rng: Rng) -> Affine:
        """Return the output layer, with weight of shape (out_features, in_features)."""
        out_features = context.targets.out_features
        return self.init_linear(
            LinearContext(context.inputs, out_features, has_bias=context.has_bias), rng
        )

    def init_conv(self, context: ConvContext, rng: Rng) -> Affine:
        """Return the filters, with weight of shape (out_channels, channels * kernel elements)."""
        return self.init_linear(context, rng)

    def init_attention(self, context: LinearContext, role: str, shared_rng: Rng) -> Affine:
        """Return one projection of an attention block.

        Args:
            context: Of the projection.
            role: "query", "key", "value" or "output".
            shared_rng: Has the same initial state for query and key, and for value and output.
        """
        rng = shared_rng.spawn(2)[role in ("key", "output")]
        return self.init_linear(replace(context, targets=None), rng)

    def init_recurrent(self, context: RecurrentContext, rng: Rng) -> RecurrentWeights:
        """Return the weights of one direction of one recurrent layer."""
        steps = context.steps
        states = sample_normal(rng, (_SYNTHETIC_STATE_ROWS, context.state_size), steps.inputs)
        input_map = self.init_linear(steps, rng)
        state_map = self.init_linear(LinearContext(states, steps.out_features), rng)
        return RecurrentWeights(input_map, state_map.weight)

    def init_embedding(self, context: EmbeddingContext, rng: Rng) -> Array | None:
        """Return shape (num_embeddings, embedding_dim), or `None` to keep the embedding."""
        return None
