"""Initializers by name."""

from headstart.methods.auto import Auto, Head
from headstart.methods.base import Method
from headstart.methods.ideal import IDEAL
from headstart.methods.lsuv import LSUV
from headstart.methods.random import He, Uniform, Xavier
from headstart.methods.swim import SWIM

METHODS: dict[str, Method] = {
    method.name: method
    for method in (Auto(), IDEAL(), Head(), LSUV(), SWIM(), He(), Xavier(), Uniform())
}


def resolve_method(method: str | Method) -> Method:
    """Return the initializer that `method` names, or `method` itself if it is one."""
    if isinstance(method, Method):
        return method
    if not isinstance(method, str) or method.lower() not in METHODS:
        raise ValueError(
            f"Unknown method {method!r}. Use one of {', '.join(METHODS)}, "
            "or an object such as headstart.methods.IDEAL()."
        )
    return METHODS[method.lower()]
