"""The default initializer: one module for each layer type, and the tuned constants in `config`."""

from headstart.methods.auto.method import Auto, Head

__all__ = ["Auto", "Head"]
