"""A dense network on NumPy: backpropagation, optimizers and the model file."""

from headstart.network.activations import ACTIVATIONS
from headstart.network.history import History
from headstart.network.model_file import write_atomically
from headstart.network.network import Network
from headstart.network.optimizers import OPTIMIZERS

__all__ = ["ACTIVATIONS", "OPTIMIZERS", "History", "Network", "write_atomically"]
