"""Migration of the networks that release 0.1.0 pickled.

That release pickled each object's `__dict__` under its class's module path. Those paths resolve to
placeholders here, and the attributes are then converted to the current pickle state.
"""

import sys
import zlib
from collections.abc import Mapping, Sequence
from importlib import import_module
from types import ModuleType, SimpleNamespace

import numpy as np

from headstart.network.architecture import create_architecture
from headstart.network.format import create_pickle_state
from headstart.network.model_file import Record

_NETWORK_ATTRIBUTES = {
    "architecture",
    "l2",
    "init",
    "history",
    "classes",
    "_rng",
    "_theta",
    "_untouched",
}


def register_pickled_classes(
    class_names: Mapping[str, Sequence[str]], placeholder: type = SimpleNamespace
) -> None:
    """Let `pickle` resolve classes that no longer exist.

    Args:
        class_names: Class names by module path. Those that still exist are left alone: `pickle`
            fills them with the old attributes, as it does a placeholder.
        placeholder: The class that the missing names resolve to.
    """
    for module_name, names in class_names.items():
        try:
            module = import_module(module_name)
        except ModuleNotFoundError as error:
            if error.name != module_name:
                raise
            module = sys.modules[module_name] = ModuleType(module_name)
        for name in names:
            vars(module).setdefault(name, placeholder)


register_pickled_classes(
    {
        "headstart.network.backprop": ["Architecture"],
        "headstart.network.history": ["History"],
        "headstart.network.optimizers": ["Recipe", "Descent", "Adam", "Preconditioned"],
        "headstart.network.trainer": ["Trainer"],
    }
)


def matches_checksum(theta: np.ndarray, checksum: int | None) -> bool:
    """Return whether `theta` is unchanged since 0.1.0 recorded its `checksum`."""
    return zlib.crc32(theta.tobytes()) == checksum


def migrate_network(attributes: Record) -> Record:
    """Convert the `attributes` of a 0.1.0 `Network` to the current pickle state."""
    old = attributes["architecture"]
    weights = create_architecture(old.sizes, old.activation, old.output).split_layers(
        attributes["_theta"]
    )
    return create_pickle_state(
        description={
            "layers": old.sizes,
            "activation": old.activation,
            "output": old.output,
            "l2": attributes["l2"],
            "classes": attributes["classes"],
            "history": vars(attributes["history"]),
        },
        arrays={f"layer{index}": weight for index, weight in enumerate(weights)},
        init=attributes["init"],
        rng=attributes["_rng"],
        has_random_weights=matches_checksum(attributes["_theta"], attributes["_untouched"]),
        attributes={name: attributes[name] for name in attributes.keys() - _NETWORK_ATTRIBUTES},
    )
