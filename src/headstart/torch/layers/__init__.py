"""One handler for each layer type. A handler converts a module to matrices and back."""

from torch import nn

from headstart.torch.layers.attention import AttentionHandler
from headstart.torch.layers.base import AffineHandler, LayerHandler, LayerTopology
from headstart.torch.layers.convolution import ConvHandler, ConvTransposeHandler
from headstart.torch.layers.embedding import EmbeddingHandler
from headstart.torch.layers.linear import GraphLinearHandler, LinearHandler, TransposedLinearHandler
from headstart.torch.layers.norm import NormHandler, PReLUHandler
from headstart.torch.layers.recurrent import RecurrentCellHandler, RecurrentHandler

__all__ = [
    "LAYER_HANDLERS",
    "AffineHandler",
    "ConvHandler",
    "EmbeddingHandler",
    "LayerHandler",
    "LayerTopology",
    "LinearHandler",
    "NormHandler",
    "PReLUHandler",
    "find_layers",
]

# The first handler that matches a module is used.
LAYER_HANDLERS: tuple[type[LayerHandler], ...] = (
    LinearHandler,
    GraphLinearHandler,
    TransposedLinearHandler,
    ConvHandler,
    ConvTransposeHandler,
    RecurrentHandler,
    RecurrentCellHandler,
    AttentionHandler,
    EmbeddingHandler,
    NormHandler,
    PReLUHandler,
)


def find_layers(model: nn.Module) -> list[LayerHandler]:
    """Return a handler for each supported module, and for each other one with its own parameters.

    Args:
        model: Searched in the order of `named_modules`. A supported module's submodules belong
            to it, and get no handler.
    """
    layers: list[LayerHandler] = []
    handled_modules: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module in handled_modules:
            continue
        matches = (handler for handler in LAYER_HANDLERS if handler.matches_module(module))
        layer = next(matches, LayerHandler)(name, module, len(layers))
        if layer.is_supported:
            handled_modules.update(module.modules())
        if layer.is_supported or layer.parameters:
            layers.append(layer)
    return layers
