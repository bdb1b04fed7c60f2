"""Record the computation graph of one forward pass."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from headstart.torch.data.batch import Batch
from headstart.torch.data.conversion import iter_tensors
from headstart.torch.dropout import is_dropout_call
from headstart.torch.execution import ModelRunner
from headstart.torch.layers import EmbeddingHandler, LayerHandler

# Libraries implement these activations with elementary operations, so only the class name
# identifies them. All are traced as "gelu".
_COMPOSITE_ACTIVATION_PATTERN = re.compile("gelu|silu|swish|mish", re.IGNORECASE)
# These read only the dtype, device or shape of their other arguments.
_FIRST_ARGUMENT_OPS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
# Each output of these gets its own node, so that a fused query, key and value stay distinct.
_SPLIT_OPS = {"chunk", "split", "split_with_sizes", "tensor_split", "unbind"}


@dataclass(eq=False)
class Node:
    """One operation, or one whole call of a supported layer.

    Attributes:
        op: The function's name without underscores, or "layer", "input", "parameter", "constant".
        value: The first output tensor.
        parents: The nodes that produced its inputs.
        layer: The layer that was called, or that owns the parameter.
        depends_on_input: A path leads to it from the model's inputs.
        children: The nodes that consume its outputs.
        is_dropout: It drops values in training mode.
        options: The keyword arguments of the call.
        ancestor_mask: Bit `layer.index` is set for each layer it depends on, including its own.
        depth: The number of weight layers on the longest path from the model's inputs.
    """

    op: str
    value: Tensor
    parents: list["Node"] = field(default_factory=list)
    layer: LayerHandler | None = None
    depends_on_input: bool = False
    children: list["Node"] = field(default_factory=list)
    is_dropout: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    ancestor_mask: int = 0
    depth: int = 0

    @property
    def is_weight_layer(self) -> bool:
        """Whether it is a layer, or a parameter of one, that has a weight matrix."""
        return self.layer is not None and self.layer.has_weight_matrix

    def depends_on(self, layer: LayerHandler) -> bool:
        """Return whether this node is, or is downstream of, a use of a layer.

        Args:
            layer: A layer of the traced model.
        """
        return bool(self.ancestor_mask >> layer.index & 1)


@dataclass(frozen=True)
class Trace:
    """The graph of one forward pass.

    Attributes:
        nodes: All nodes, in execution order.
        first_nodes: Each used layer's first call, or else its first parameter use, in order.
        call_counts: The number of calls of each supported layer.
        get_node: Returns the node that last wrote a given tensor.
        result: The return value of `forward`, or the loss if the runner returns that.
        row_count: The number of rows in the traced batch.
    """

    nodes: list[Node]
    first_nodes: dict[LayerHandler, Node]
    call_counts: Counter[LayerHandler]
    get_node: Callable[[Tensor], Node]
    result: Any
    row_count: int


def trace_model(runner: ModelRunner, batch: Batch, layers: list[LayerHandler]) -> Trace:
    """Run one forward pass and record its graph.

    Args:
        runner: Calls the model.
        batch: A few rows; every intermediate tensor is retained.
        layers: The result of `find_layers`. A call of a supported layer becomes a single node.
    """
    tracer = _Tracer(layers, infers_inputs=runner.compute_loss is not None)
    prepared = runner.prepare_batch(batch)
    for tensor in prepared.input_tensors:
        tracer.add_node(Node("input", tensor, depends_on_input=True), [tensor])
    layers_by_module = {layer.module: layer for layer in layers if layer.is_supported}
    with ExitStack() as stack:
        for module in runner.model.modules():
            if module in layers_by_module or _is_composite_activation(module):
                tracer.register_leaf_module(module, layers_by_module.get(module), stack)
        with tracer:
            result = runner.run_prepared(prepared)
    return Trace(
        nodes=tracer.nodes,
        first_nodes=tracer.first_nodes,
        call_counts=tracer.call_counts,
        get_node=tracer.get_node,
        result=result,
        row_count=batch.row_count,
    )


def traverse_graph(
    start_nodes: Iterable[Node], get_neighbors: Callable[[Node], Iterable[Node]]
) -> Iterator[Node]:
    """Yield each reachable node once, breadth first.

    Args:
        start_nodes: Yielded first.
        get_neighbors: Returns the nodes to visit after a given node.
    """
    queue = list(dict.fromkeys(start_nodes))
    visited = set(queue)
    for node in queue:
        yield node
        unvisited = [other for other in dict.fromkeys(get_neighbors(node)) if other not in visited]
        visited.update(unvisited)
        queue += unvisited


def traverse_to_weight_layers(start_nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield nodes toward the inputs, up to and including the nearest weight layer on each path.

    Args:
        start_nodes: Yielded first.
    """
    return traverse_graph(start_nodes, lambda node: () if node.is_weight_layer else node.parents)


def find_upstream_layers(nodes: Iterable[Node]) -> list[Node]:
    """Return the nodes of the nearest weight layers toward the inputs.

    Args:
        nodes: Where the search starts. One that is a weight layer is itself a result.
    """
    return [node for node in traverse_to_weight_layers(nodes) if node.is_weight_layer]


def find_downstream_layers(node: Node) -> list[Node]:
    """Return the nodes of the nearest weight layers toward the outputs.

    Args:
        node: The search starts at its children.
    """
    descendants = traverse_graph(
        node.children, lambda current: () if current.is_weight_layer else current.children
    )
    return [descendant for descendant in descendants if descendant.is_weight_layer]


class _Tracer(TorchFunctionMode):
    """Adds a node for each PyTorch function that is called outside a leaf module."""

    def __init__(self, layers: list[LayerHandler], infers_inputs: bool) -> None:
        super().__init__()
        self._infers_inputs = infers_inputs
        self.nodes: list[Node] = []
        self.first_nodes: dict[LayerHandler, Node] = {}
        self.call_counts: Counter[LayerHandler] = Counter()
        # Storing the tensor prevents its id from being reused.
        self._producers: dict[int, tuple[Tensor, Node]] = {}
        # A tied parameter belongs to the first layer that has it.
        self._parameter_owners = {
            id(parameter): layer for layer in reversed(layers) for parameter in layer.parameters
        }
        self._leaf_nesting = 0

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._leaf_nesting:
            op = getattr(func, "__name__", "").strip("_")
            inputs = args[:1] if op in _FIRST_ARGUMENT_OPS else (args, kwargs)
            is_factory = op.endswith("_like") or op.startswith("new_")
            if not is_factory:
                outputs = args[0] if op == "setitem" else result
                self._record_operation(op, inputs, outputs, options=kwargs)
            if is_dropout_call(func, kwargs):
                self.nodes[-1].is_dropout = True
        return result

    def get_node(self, tensor: Tensor) -> Node:
        """Return the node that produced `tensor`, adding one for a parameter or constant."""
        if id(tensor) not in self._producers:
            owner = self._parameter_owners.get(id(tensor))
            self.add_node(Node("parameter" if owner else "constant", tensor, layer=owner), [tensor])
        return self._producers[id(tensor)][1]

    def register_leaf_module(
        self, module: nn.Module, layer: LayerHandler | None, stack: ExitStack
    ) -> None:
        """Record each call of a module as a single node.

        Args:
            module: A supported layer or a composite activation.
            layer: Its handler, or `None` for an activation.
            stack: Removes the hooks when it closes.
        """

        def enter_module(*_: Any) -> None:
            self._leaf_nesting += 1

        def exit_module(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            if self._leaf_nesting == 1:
                self._record_operation("layer" if layer else "gelu", (args, kwargs), output, layer)
            self._leaf_nesting -= 1

        stack.enter_context(module.register_forward_pre_hook(enter_module))
        stack.enter_context(
            module.register_forward_hook(exit_module, with_kwargs=True, prepend=True)
        )

    def add_node(self, node: Node, outputs: list[Tensor]) -> None:
        """Link `node` to its parents, and register it as the producer of `outputs`."""
        for parent in node.parents:
            parent.children.append(node)
            node.depends_on_input |= parent.depends_on_input
            node.ancestor_mask |= parent.ancestor_mask
            node.depth = max(node.depth, parent.depth)
        if self._infers_inputs and node.op == "layer" and not node.ancestor_mask:
            node.depends_on_input |= not self._is_position_lookup(node)
        if node.is_weight_layer and node.depends_on_input:
            node.depth += 1
        if node.layer is not None:
            node.ancestor_mask |= 1 << node.layer.index
            is_call = node.op == "layer"
            self.call_counts[node.layer] += is_call
            if node.layer not in self.first_nodes or (
                is_call and self.call_counts[node.layer] == 1
            ):
                self.first_nodes[node.layer] = node
        self.nodes.append(node)
        self._producers.update({id(tensor): (tensor, node) for tensor in outputs})

    def _is_position_lookup(self, node: Node) -> bool:
        """A training step may create its inputs, so only positions count as constant there."""
        if not isinstance(node.layer, EmbeddingHandler):
            return False
        ancestors = traverse_graph(node.parents, lambda current: current.parents)
        has_batch_inputs = self.nodes[0].op == "input"
        return has_batch_inputs or any(ancestor.op == "arange" for ancestor in ancestors)

    def _record_operation(
        self,
        op: str,
        inputs: Any,
        result: Any,
        layer: LayerHandler | None = None,
        options: Any = None,
    ) -> None:
        """Add a node from the tensors in `inputs` to those in `result`, if there are any."""
        outputs = list(iter_tensors(result))
        if not outputs:
            return
        parents = [self.get_node(tensor) for tensor in iter_tensors(inputs)]
        groups = [[output] for output in outputs] if op in _SPLIT_OPS else [outputs]
        for group in groups:
            self.add_node(Node(op, group[0], list(parents), layer, options=options or {}), group)


def _is_composite_activation(module: nn.Module) -> bool:
    is_stateless = not module._modules and not module._parameters
    is_third_party = not type(module).__module__.startswith("torch.")
    has_activation_name = bool(_COMPOSITE_ACTIVATION_PATTERN.search(type(module).__name__))
    return is_stateless and is_third_party and has_activation_name
