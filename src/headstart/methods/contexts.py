"""What an initializer receives about a layer: the interface between methods and layer types."""

from dataclasses import dataclass
from typing import Literal

from headstart.core.arrays import Array
from headstart.core.linalg import Affine
from headstart.core.moments import Moments
from headstart.core.targets import Targets


@dataclass(frozen=True)
class LinearContext:
    """A hidden layer, as `out_features` affine functions of the rows of `inputs`.

    Attributes:
        inputs: Shape (row_count, in_features).
        activation: The key in `ACTIVATIONS` of the function applied to the output.
        targets: One for each row, where the rows have targets of their own.
        is_input_layer: The layer reads the data, not another layer's output.
        is_normalized: A normalization layer precedes the activation.
        is_residual_output: The output is added to a skip connection.
        in_residual_branch: The output feeds a layer that `is_residual_output`.
        follows_dropout: The inputs have passed through dropout.
        is_per_position: A row is one token or pixel of an example, not a whole example.
        is_reused: The layer runs more than once in a forward pass.
        bounds_gain: The optimizer may be SGD, which large weights would destabilize.
        depth: The number of weight layers in the model.
        head_dim: For an attention projection, the size of one head.
        residual_std: For a residual output, the standard deviation of the skip connection.
    """

    inputs: Array
    out_features: int
    activation: str = "identity"
    targets: Targets | None = None
    has_bias: bool = True
    is_input_layer: bool = False
    is_normalized: bool = False
    is_residual_output: bool = False
    in_residual_branch: bool = False
    follows_dropout: bool = False
    is_per_position: bool = False
    is_reused: bool = False
    bounds_gain: bool = False
    depth: int = 1
    head_dim: int = 1
    residual_std: Array = 1.0

    @property
    def in_features(self) -> int:
        """The number of columns of `inputs`."""
        return int(self.inputs.shape[1])


@dataclass(frozen=True)
class ConvContext(LinearContext):
    """A convolution. Each row of `inputs` is a patch, flattened from (channels, *kernel_size).

    Attributes:
        images: The input of one group, shape (example_count, channels, *size).
        image_targets: One for each image.
    """

    kernel_size: tuple[int, ...] = ()
    is_strided: bool = False
    images: Array = None
    image_targets: Targets | None = None


@dataclass(frozen=True)
class RecurrentContext:
    """One direction of one recurrent layer. Gates are stacked in PyTorch's order.

    Attributes:
        steps: Every unpadded time step; its `out_features` counts all gates.
        last_steps: The last time step of each sequence.
        state_size: Equal to `hidden_size`, except in a projected LSTM.
    """

    steps: LinearContext
    last_steps: LinearContext
    cell: Literal["rnn", "gru", "lstm"]
    hidden_size: int
    state_size: int
    sequence_length: int

    @property
    def gate_count(self) -> int:
        """1 for a plain RNN, 3 for a GRU and 4 for an LSTM."""
        return self.steps.out_features // self.hidden_size


@dataclass(frozen=True)
class RecurrentWeights:
    """The weights of one direction of one recurrent layer.

    Attributes:
        input_map: Input to gates, with `gate_count * hidden_size` outputs.
        state_weight: State to gates, shape (gate_count * hidden_size, state_size).
    """

    input_map: Affine
    state_weight: Array


@dataclass(frozen=True)
class EmbeddingContext:
    """An embedding and the indices that the data looks up in it.

    Attributes:
        weight: The current values, shape (num_embeddings, embedding_dim).
        token_ids: Shape (token_count,).
        targets: One for each token.
        is_positional: The indices are positions, not tokens.
        is_tied: The output layer shares this embedding, or the one that it is added to.
        token_features: For text, unit vectors from token co-occurrence, in the shape of `weight`.
    """

    weight: Array
    token_ids: Array
    targets: Targets | None
    is_positional: bool
    is_tied: bool
    token_features: Array | None = None


@dataclass(frozen=True)
class HeadContext:
    """The output layer.

    Attributes:
        moments: Of every row that was read; `None` if `in_features` is too large for them.
        inputs: A sample of those rows, shape (row_count, in_features).
        targets: Of `inputs`.
        backbone_trains: The layers below will be trained, so the features will change.
        depth: The number of weight layers in the model.
    """

    moments: Moments | None
    inputs: Array
    targets: Targets
    has_bias: bool = True
    backbone_trains: bool = True
    depth: int = 1
