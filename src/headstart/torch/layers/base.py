"""The interface between layer handlers and the forward pass that fits them.

A *grid* is the shape of an activation without its feature axis: (rows,) for a table,
(rows, time) for sequences, (rows, height, width) for images. A *position* is a flat index into it.
"""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeAlias

from torch import Tensor, nn

from headstart.core.arrays import Rng
from headstart.core.linalg import Affine
from headstart.core.targets import Targets
from headstart.methods.base import Method
from headstart.methods.contexts import LinearContext
from headstart.torch.execution import ModuleCall, to_compute_dtype
from headstart.torch.transaction import ParameterTransaction, get_stored_tensors

Grid: TypeAlias = tuple[int, ...]

# The number of positions that a hidden layer is fitted on. It bounds the cost of each layer.
MAX_FIT_POSITIONS = 4096


@dataclass
class LayerTopology:
    """A layer's role in the computation graph. `LinearContext` documents the shared fields.

    Attributes:
        model_depth: The number of weight layers on the model's longest path.
        call_count: The number of calls of the layer in one forward pass.
        depends_on_input: False for a layer with constant input, such as a position embedding.
        attention_roles: Maps "query", "key", "value" or "output" to output feature indices.
        attention_block_id: Equal for all projections of one attention block.
        skip_input_layer: For a residual output, a layer whose input is the skip connection.
        position_embedding: The module's bare parameter that acts as a position embedding.
    """

    model_depth: int
    call_count: int
    is_input_layer: bool
    depends_on_input: bool
    follows_dropout: bool
    activation: str = "identity"
    is_normalized: bool = False
    is_residual_output: bool = False
    in_residual_branch: bool = False
    attention_roles: dict[str, Tensor] = field(default_factory=dict)
    attention_block_id: int = 0
    head_dim: int = 1
    skip_input_layer: "LayerHandler | None" = None
    position_embedding: Tensor | None = None


class BackbonePass(Protocol):
    """The services that `LayerHandler.fit` gets from the forward pass that fits the backbone.

    Attributes:
        method: Computes the new weights.
        rng: The generator to pass to `method`.
        transaction: All writes go through it.
        topologies: The topology of each layer that the model uses.
        has_tied_head: The head shares its weight with a layer of the backbone.
        token_features: For a text embedding, (num_embeddings, embedding_dim) from co-occurrence.
    """

    method: Method
    rng: Rng
    transaction: ParameterTransaction
    topologies: dict["LayerHandler", LayerTopology]
    has_tied_head: bool
    token_features: dict[nn.Module, Tensor]

    def sample_positions(self, grid: Grid, max_count: int) -> tuple[Tensor, Targets | None]:
        """Sample positions without replacement, excluding padding and ignored labels.

        Args:
            grid: The grid of the layer's input or output.
            max_count: The maximum number of positions.

        Returns:
            Positions of shape (count,), and their targets if the grid aligns with `y`.
        """

    def build_context(
        self, layer: "LayerHandler", inputs: Tensor, out_features: int, targets: Targets | None
    ) -> LinearContext:
        """Combine a layer's sampled inputs with its topology.

        Args:
            layer: The layer being fitted.
            inputs: Shape (count, in_features).
            out_features: The number of affine functions to fit.
            targets: One for each row of `inputs`, or `None`.
        """

    def create_attention_rng(self, block_id: int, role: str) -> Rng:
        """Create a generator that is identical for query and key, and for value and output.

        Args:
            block_id: Identifies the attention block.
            role: "query", "key", "value" or "output".
        """

    def collect_calls(self, layer: "LayerHandler", call: ModuleCall) -> list[ModuleCall]:
        """Return all calls of a layer in one forward pass, rerunning the model if necessary.

        Args:
            layer: The layer being fitted.
            call: Its first call.
        """

    def iter_further_calls(self, layer: "LayerHandler") -> Generator[ModuleCall, None, None]:
        """Yield a layer's first call on each other batch of the sample.

        While the iteration lasts, `sample_positions` refers to the batch of the latest call.

        Args:
            layer: The layer being fitted.
        """

    def collect_lookups(
        self, layer: "LayerHandler", call: ModuleCall
    ) -> tuple[Tensor, Targets | None]:
        """Gather an embedding's lookups over all batches of the sample.

        Args:
            layer: The embedding being fitted.
            call: Its first call.

        Returns:
            Token ids of shape (token_count,), and their targets if they align with `y`.
        """


class LayerHandler:
    """Adapts one module. This base class also represents modules of unsupported types.

    Attributes:
        module_types: The classes that the default `matches_module` accepts.
        is_supported: The module is traced as a single node, and `fit` may be called.
        provides_padding_mask: `get_padding_mask` may return a mask.
        name: The module's qualified name.
        module: The module.
        index: The handler's index in the result of `find_layers`.
        parameters: The module's parameters; with those of its submodules if it is supported.
    """

    module_types: ClassVar[tuple[type[nn.Module], ...]] = ()
    is_supported: ClassVar[bool] = False
    provides_padding_mask: ClassVar[bool] = False

    def __init__(self, name: str, module: nn.Module, index: int) -> None:
        self.name = name
        self.module = module
        self.index = index
        self.parameters = list(module.parameters(recurse=self.is_supported))

    @classmethod
    def matches_module(cls, module: nn.Module) -> bool:
        """Return whether this handler applies to a module.

        Args:
            module: A subclass that overrides `forward` does not match, because it may use its
                weights in any way.
        """
        return any(
            isinstance(module, module_type) and type(module).forward is module_type.forward
            for module_type in cls.module_types
        )

    @property
    def kind(self) -> str:
        """The module's class name, as the report shows it."""
        return type(self.module).__name__.removeprefix("Parametrized")

    @property
    def has_weight_matrix(self) -> bool:
        """Whether the layer mixes features, as opposed to scaling or shifting each one."""
        return any(parameter.squeeze().ndim > 1 for parameter in self.parameters)

    @property
    def weight_attributes(self) -> list[tuple[nn.Module, str]]:
        """The `(module, attribute name)` of each weight matrix that `fit` writes."""
        return []

    @property
    def is_frozen(self) -> bool:
        """Whether any weight matrix is frozen or, without weight matrices, all parameters are."""
        weights = [
            tensor
            for module, name in self.weight_attributes
            for tensor in get_stored_tensors(module, name)
        ]
        if weights:
            return not all(weight.requires_grad for weight in weights)
        is_any_trainable = any(parameter.requires_grad for parameter in self.parameters)
        return bool(self.parameters) and not is_any_trainable

    def convert_to_matrix(self, weight: Tensor) -> Tensor:
        """Rearrange a weight to the shape (out_features, in_features).

        Args:
            weight: In the layout that the module stores.
        """
        return weight.flatten(1)

    def convert_from_matrix(self, matrix: Tensor) -> Tensor:
        """Invert `convert_to_matrix`, up to a reshape.

        Args:
            matrix: Shape (out_features, in_features).
        """
        return matrix

    def get_padding_mask(self, call: ModuleCall) -> Tensor | None:
        """Return a mask of shape (rows, time) that is true at padding, or `None` if unknown.

        Args:
            call: A call of the module.
        """
        return None

    def get_lookups(self, call: ModuleCall) -> tuple[Tensor, Tensor, Grid]:
        """Return what an embedding looks up.

        Args:
            call: A call of the module.

        Returns:
            Token ids and their positions, both of shape (token_count,), and the grid.
        """
        raise NotImplementedError

    def fit(self, call: ModuleCall, backbone: BackbonePass) -> str | None:
        """Write new values, immediately before the module runs.

        Args:
            call: The module's first call. Its inputs come from layers that are already fitted.
            backbone: Provides the method, the sampling of positions and the transaction.

        Returns:
            A description of the new values for the report, or `None` if the layer is kept.
        """
        return None

    def scale_outputs(self, factor: float, transaction: ParameterTransaction) -> None:
        """Scale a fitted layer's output, or what it writes to its state. By default, do nothing.

        Args:
            factor: A positive number.
            transaction: Records the previous values.
        """


class AffineHandler(LayerHandler):
    """A layer that applies one affine map at every position. Only these can be heads.

    Attributes:
        channel_axis: The feature axis of the module's output.
    """

    is_supported = True
    has_weight_matrix = True
    channel_axis: ClassVar[int]
    module: Any

    @property
    def weight_attributes(self) -> list[tuple[nn.Module, str]]:
        return [(self.module, "weight")]

    @property
    def out_features(self) -> int:
        """The number of outputs of the affine map."""
        return len(self.convert_to_matrix(self.module.weight))

    @property
    def in_features(self) -> int:
        """The number of inputs of the affine map; for a convolution, the size of a patch."""
        return self.module.weight.numel() // self.out_features

    @property
    def has_trainable_bias(self) -> bool:
        """Whether the bias exists and is not frozen."""
        return is_trainable(self.module, "bias")

    def get_output_grid(self, call: ModuleCall) -> Grid:
        """Return the shape of the output without its feature axis.

        Args:
            call: A call of the module.
        """
        raise NotImplementedError

    def gather_inputs(self, call: ModuleCall, positions: Tensor) -> Tensor:
        """Return the inputs of the affine map, with shape (count, in_features).

        Args:
            call: A call of the module.
            positions: Shape (count,), flat indices into `get_output_grid(call)`.
        """
        raise NotImplementedError

    def scale_outputs(self, factor: float, transaction: ParameterTransaction) -> None:
        self.write_affine(self.read_affine().scale_outputs(factor), transaction)

    def read_affine(self) -> Affine:
        """Return a copy of the weight and bias in the compute dtype. A missing bias is zero."""
        weight = to_compute_dtype(self.convert_to_matrix(self.module.weight)).detach().clone()
        bias = self.module.bias
        return Affine(
            weight,
            weight.new_zeros(len(weight)) if bias is None else bias.to(weight, copy=True).detach(),
        )

    def apply_affine(self, call: ModuleCall, affine: Affine) -> Tensor:
        """Return the output that the module would give with other weights, in the compute dtype.

        Args:
            call: A call of the module.
            affine: Weight of shape (out_features, in_features), bias of shape (out_features,).
        """
        raise NotImplementedError

    def write_affine(self, affine: Affine, transaction: ParameterTransaction) -> None:
        """Write the weight, and the bias if it is trainable.

        Args:
            affine: Weight of shape (out_features, in_features), bias of shape (out_features,).
            transaction: Records the previous values.
        """
        transaction.write_attribute(self.module, "weight", self.convert_from_matrix(affine.weight))
        if self.has_trainable_bias:
            transaction.write_attribute(self.module, "bias", affine.bias)


def is_trainable(module: nn.Module, name: str) -> bool:
    """Return whether `module.<name>` exists and requires gradients.

    Args:
        module: Any module.
        name: The attribute, which may be parametrized.
    """
    tensors = get_stored_tensors(module, name)
    return bool(tensors) and all(tensor.requires_grad for tensor in tensors)


def gather_positions(activations: Tensor, positions: Tensor) -> Tensor:
    """Return feature vectors of shape (count, features), in the compute dtype.

    Args:
        activations: Shape (*grid, features).
        positions: Shape (count,), flat indices into the grid.
    """
    vectors = activations.reshape(-1, activations.shape[-1])
    return to_compute_dtype(vectors.index_select(0, positions))
