"""Compare initialization methods and optimizers by training the same model with each."""

from headstart._extras import import_extra

import_extra("torch")

from headstart.comparison.api import compare
from headstart.comparison.result import Comparison

__all__ = ["Comparison", "compare"]
