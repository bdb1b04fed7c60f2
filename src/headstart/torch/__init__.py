"""Data-dependent initialization of PyTorch models."""

from headstart._extras import import_extra

import_extra("torch")

from headstart.torch.api import (  # noqa: E402
    init_weights_classification,
    init_weights_regression,
    initialize,
)
from headstart.torch.report import LayerReport, Report  # noqa: E402

__all__ = [
    "LayerReport",
    "Report",
    "init_weights_classification",
    "init_weights_regression",
    "initialize",
]
