"""Data-dependent initialization of neural networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headstart.comparison import compare
    from headstart.network import Network
    from headstart.torch import (
        init_weights_classification,
        init_weights_regression,
        initialize,
    )

__version__ = "0.1.0"
__all__ = [
    "Network",
    "compare",
    "init_weights_classification",
    "init_weights_regression",
    "initialize",
]

# The submodule of each lazily imported attribute, so that `import headstart` loads no dependency.
_SUBMODULE_BY_ATTRIBUTE = {
    "Network": "network",
    "compare": "comparison",
    "init_weights_classification": "torch",
    "init_weights_regression": "torch",
    "initialize": "torch",
    "methods": "methods",
}


def __getattr__(name: str) -> Any:
    if name not in _SUBMODULE_BY_ATTRIBUTE:
        raise AttributeError(f"module 'headstart' has no attribute {name!r}")
    submodule_name = _SUBMODULE_BY_ATTRIBUTE[name]
    submodule = import_module(f"headstart.{submodule_name}")
    return submodule if name == submodule_name else getattr(submodule, name)


def __dir__() -> list[str]:
    return list(_SUBMODULE_BY_ATTRIBUTE)
