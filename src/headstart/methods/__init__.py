"""The initializers: each maps a layer's inputs and targets to its weights."""

from headstart.core.linalg import Affine
from headstart.methods.auto import Auto, Head
from headstart.methods.base import Method
from headstart.methods.ideal import IDEAL
from headstart.methods.lsuv import LSUV
from headstart.methods.mlp import init_mlp
from headstart.methods.random import He, Uniform, Xavier
from headstart.methods.registry import METHODS, resolve_method
from headstart.methods.swim import SWIM

__all__ = [
    "IDEAL",
    "LSUV",
    "METHODS",
    "SWIM",
    "Affine",
    "Auto",
    "He",
    "Head",
    "Method",
    "Uniform",
    "Xavier",
    "init_mlp",
    "resolve_method",
]
