"""The stored form of a network, in model files and in pickles.

A key map goes from field names, which may change, to stored keys, which never do.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from headstart.methods import METHODS, Method
from headstart.network.history import History
from headstart.network.model_file import FORMAT_VERSION, Arrays, Record, check_format_version

if TYPE_CHECKING:
    from headstart.network.network import Network

KeyMap = Mapping[str, str]
T = TypeVar("T")
NetworkT = TypeVar("NetworkT", bound="Network")

_NETWORK_KEYS = {
    "layers": "layers",
    "activation": "activation",
    "output": "output",
    "loss": "loss",
    "l2": "l2",
}
_HISTORY_KEYS = {
    "steps": "steps",
    "cost": "cost",
    "validation_steps": "held_out_steps",
    "validation_loss": "held_out_cost",
}


def encode_fields(instance: Any, keys: KeyMap) -> Record:
    """Return the fields of `instance` that `keys` lists, under their stored keys."""
    return {key: getattr(instance, field) for field, key in keys.items()}


def decode_fields(factory: Callable[..., T], record: Record, keys: KeyMap, **fields: Any) -> T:
    """Construct an object from a record.

    Args:
        factory: A class that takes its fields as keyword arguments.
        record: Values by stored key. A field whose key is absent gets its default.
        keys: The key map.
        **fields: Further arguments for `factory`.
    """
    stored_fields = {field: record[key] for field, key in keys.items() if key in record}
    return factory(**(stored_fields | fields))


def encode_method(method: Any) -> Any:
    """Replace a built-in initializer object by its name and options. Other values pass through."""
    if isinstance(method, Method) and type(method) in map(type, METHODS.values()):
        return {"method": method.name, "options": dict(vars(method))}
    return method


def decode_method(stored: Any) -> Any:
    """Invert `encode_method`."""
    if isinstance(stored, dict) and stored.keys() == {"method", "options"}:
        return type(METHODS[stored["method"]])(**stored["options"])
    return stored


def encode_network(network: "Network") -> tuple[Record, Arrays]:
    """Return the description of `network`, and its weight matrices by name."""
    description = encode_fields(network, _NETWORK_KEYS)
    description["classes"] = network.classes
    description["history"] = encode_fields(network.history, _HISTORY_KEYS)
    return description, {f"layer{index}": weight for index, weight in enumerate(network.weights)}


def decode_network(
    network_class: type[NetworkT], description: Record, arrays: Arrays, **options: Any
) -> NetworkT:
    """Invert `encode_network`.

    Args:
        network_class: `Network` or a subclass.
        description: The network's record.
        arrays: The weight matrices. They are copied.
        **options: Constructor arguments that a model file does not store.
    """
    network = decode_fields(network_class, description, _NETWORK_KEYS, **options)
    for index, weight in enumerate(network.weights):
        weight[:] = arrays[f"layer{index}"].reshape(weight.shape)
    network.random_theta = None
    network.history = decode_fields(History, deepcopy(description["history"]), _HISTORY_KEYS)
    network.classes = None if description["classes"] is None else np.array(description["classes"])
    return network


def create_pickle_state(**contents: Any) -> Record:
    """Return `contents` with the format version. They must not contain this package's objects."""
    return {"format_version": FORMAT_VERSION, **contents}


def upgrade_pickle_state(state: Record, migrate: Callable[[Record], Record]) -> Record:
    """Return a pickle's state in the current format.

    Args:
        state: The argument of `__setstate__`.
        migrate: Converts a state without a version, which is the `__dict__` that 0.1.0 pickled.
    """
    if "format_version" not in state:
        return migrate(state)
    check_format_version(state["format_version"], "This pickle")
    return state


def encode_network_pickle(network: "Network") -> Record:
    """Return the contents of the model file, plus what a later `fit` depends on."""
    description, arrays = encode_network(network)
    return create_pickle_state(
        description=description,
        arrays=arrays,
        init=encode_method(network.init),
        rng=network.rng,
        has_random_weights=network.has_random_weights,
    )


def decode_network_pickle(network_class: type[NetworkT], state: Record) -> NetworkT:
    """Invert `encode_network_pickle`, as an instance of `network_class`."""
    init = decode_method(state["init"])
    network = decode_network(network_class, state["description"], state["arrays"], init=init)
    network.rng = state["rng"]
    if state["has_random_weights"]:
        network.random_theta = network.theta.copy()
    return network
