"""The parts of a transformer: one residual stream, and the branches that add to it."""

from dataclasses import dataclass

from torch import Tensor, nn

from headstart.torch.language.parameters import Projection


class UnsupportedStructureError(Exception):
    """The model is not a transformer with one residual stream. The message is for the report."""


@dataclass(frozen=True, eq=False)
class Branch:
    """A function of the residual stream that is added to it.

    Attributes:
        entry: The branch's first module to run, whose input is the normalized stream.
        output: The last projection.
        output_scale: A constant by which the model multiplies the branch before adding it.
        is_stream_normalized: The stream itself has been normalized, as in post-norm blocks.
    """

    entry: nn.Module
    output: Projection
    output_scale: float
    is_stream_normalized: bool

    @property
    def modules(self) -> list[nn.Module]:
        """The modules of all its projections."""
        return [value.module for value in vars(self).values() if isinstance(value, Projection)]


@dataclass(frozen=True, eq=False)
class AttentionBranch(Branch):
    """Self-attention. The rows of each projection are ordered by head.

    Attributes:
        rotated_signs: Shape (positions, head_dim): a constant query of ±1 after the rotary
            embedding. It is constant if there is none.
    """

    query: Projection
    key: Projection
    value: Projection
    rotated_signs: Tensor

    @property
    def head_dim(self) -> int:
        return self.rotated_signs.shape[1]

    @property
    def frequencies(self) -> Tensor:
        """About the angle by which each feature of a head rotates per position, (head_dim,)."""
        return self.rotated_signs.diff(dim=0).square().mean(0).sqrt()


@dataclass(frozen=True, eq=False)
class MlpBranch(Branch):
    """A two-layer perceptron.

    Attributes:
        activated: The projection to which the activation is applied.
        multiplier: In a gated unit, the projection that multiplies the activation.
    """

    activated: Projection
    multiplier: Projection | None


@dataclass(frozen=True)
class TransformerStructure:
    """The parts of a transformer.

    Attributes:
        branches: In execution order. Others, such as mixtures of experts, are left out.
        is_causal: No position attends to a later one.
        embedding_scale: A constant by which the model multiplies the token embedding.
        learned_positions: The parameter that is added to the tokens, (..., positions, width).
        fixed_positions: The constant that is added to the tokens, (positions, width).
        segment_embeddings: Other embeddings that are added to the tokens.
        norms: Every normalization layer that has a gain.
        final_norm: The one that precedes the head.
        head_transform: A projection between the stream and the head, as in BERT.
        logit_scale: A constant by which the model multiplies the head's output.
    """

    branches: list[Branch]
    is_causal: bool
    embedding_scale: float
    learned_positions: Tensor | None
    fixed_positions: Tensor | None
    segment_embeddings: list[Tensor]
    norms: list[nn.Module]
    final_norm: nn.Module | None
    head_transform: Projection | None
    logit_scale: float

    @property
    def attention_branches(self) -> list[AttentionBranch]:
        return [branch for branch in self.branches if isinstance(branch, AttentionBranch)]
