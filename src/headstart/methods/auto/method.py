"""The `auto` and `head` initializers, which dispatch to the rule for each layer type."""

from dataclasses import dataclass

from headstart.core.arrays import Array, Rng
from headstart.core.linalg import Affine
from headstart.methods.auto.attention import init_attention
from headstart.methods.auto.convolution import init_conv
from headstart.methods.auto.embedding import init_embedding
from headstart.methods.auto.head import init_head
from headstart.methods.auto.linear import init_linear
from headstart.methods.auto.recurrent import init_recurrent
from headstart.methods.base import Method
from headstart.methods.contexts import (
    ConvContext,
    EmbeddingContext,
    HeadContext,
    LinearContext,
    RecurrentContext,
    RecurrentWeights,
)


@dataclass(frozen=True)
class Auto(Method):
    """Hidden layers fitted to their inputs, and an output layer solved from the targets.

    Each rule minimizes the training time to a target loss, not the loss at step 0.

    Args:
        stable: In a PyTorch model, bound the curvature of the loss, so that the learning rates of
            the model's own initialization still work. Without it the loss at step 0 is lower, but
            the rate must be tuned again, and SGD may diverge.
    """

    name = "auto"
    preserves_pretrained = True
    rolls_back_on_worse_loss = True
    simulates_dropout = True
    uses_cooccurrence = True
    masks_unreliable_columns = True

    stable: bool = True

    @property
    def bounds_curvature(self) -> bool:
        return self.stable and self.fits_backbone

    def init_linear(self, context: LinearContext, rng: Rng) -> Affine:
        return init_linear(context, rng)

    def init_conv(self, context: ConvContext, rng: Rng) -> Affine:
        return init_conv(context, rng)

    def init_attention(self, context: LinearContext, role: str, shared_rng: Rng) -> Affine:
        return init_attention(context, role, shared_rng)

    def init_recurrent(self, context: RecurrentContext, rng: Rng) -> RecurrentWeights:
        return init_recurrent(context, rng)

    def init_embedding(self, context: EmbeddingContext, rng: Rng) -> Array:
        return init_embedding(context, rng)

    def init_head(self, context: HeadContext, rng: Rng) -> Affine:
        return init_head(context, rng)


@dataclass(frozen=True)
class Head(Auto):
    """Fit the output layer as `auto` does, and keep the backbone."""

    name = "head"
    fits_backbone = False
    uses_cooccurrence = False
    preserves_pretrained = False
    rolls_back_on_worse_loss = False
